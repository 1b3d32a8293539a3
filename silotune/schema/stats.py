"""stats.json: noisy counts of the sites' training data. The guarantee covers all of it, so it may be shared."""

from typing import Literal

from silotune.schema.base import Strict, added

TOTAL = "all sites"


class Noisy(Strict):
    """An estimate with its 95% interval. A count can be negative, since raising it to zero would bias it."""

    value: float
    low: float
    high: float


class Counts(Strict):
    """Of units. One with several rows is divided evenly between them."""

    usable: Noisy
    unusable: Noisy
    usable_share: Noisy | None
    """None where the noise hides whether there are any rows."""
    labels: dict[str, Noisy]
    """In a regression, by tenths of the range."""
    lengths: dict[str, Noisy]
    """By the texts' tokens."""


class Stats(Strict):
    format: Literal[1] = 1
    job: str
    """The digest that the sites approved."""
    guarantees: dict[str, str]
    meaning: str = added("")
    """What the weakest of them means, in plain words."""
    counts: dict[str, Counts]
    """By site, and under `all sites` their total. A secure sum gives only that."""
    suggested: dict[str, dict[str, float] | int | str] = {}
    """Keys of the job, with their values."""
    notes: list[str] = []
