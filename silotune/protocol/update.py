"""A site's change to the weights in one round."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from silotune.schema.run import SiteRound
from silotune.training.architecture import Weights

# No adapter's weight moves this far in a round, and a change that does would overflow whatever used it.
_LARGEST_CHANGE = 1e4
_TOO_FAR = f"it moved a weight by more than {_LARGEST_CHANGE:g}"

DIVERGED = (
    "Training seems to have diverged. Start a new run with a lower `training.learning_rate`, "
    "`training.head_learning_rate` or `server.learning_rate`."
)


@dataclass(frozen=True)
class Update:
    change: Weights
    size: int
    supervised: Sequence[bool]
    """For each head row, whether the site has that label."""


def implausible(change: Weights) -> str | None:
    fits = all((np.abs(value) <= _LARGEST_CHANGE).all() for value in change.values())
    return None if fits else _TOO_FAR


def any_diverged(sites: Iterable[SiteRound]) -> bool:
    """Whether an update was dropped as huge or as not finite."""
    return any(site.dropped.endswith((_TOO_FAR, "is not finite")) for site in sites if site.dropped)
