"""A site's change to the weights in one round."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from silotune.training.architecture import Weights

# No adapter's weight moves this far in a round, and a change that does would overflow whatever used it.
_LARGEST_CHANGE = 1e4


@dataclass(frozen=True)
class Update:
    change: Weights
    size: int
    supervised: Sequence[bool]
    """For each head row, whether the site has that label."""


def implausible(change: Weights) -> str | None:
    fits = all((np.abs(value) <= _LARGEST_CHANGE).all() for value in change.values())
    return None if fits else f"it moved a weight by more than {_LARGEST_CHANGE:g}"
