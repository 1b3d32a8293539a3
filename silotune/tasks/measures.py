"""What a task measures on each row. Most metrics are functions of sums of these tallies.

So one piece of code serves a plain score, a resampling (a weighted sum) and a private release (a noisy sum).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from silotune.data.record import Record

Tallies = dict[str, np.ndarray]
"""Along the first axis lie rows, or else sums of rows. A mean is a `[total, count]`; the other keys are:"""

CLASSES = "classes"
"""`[classes, 3]`: true positives, false positives and false negatives."""
CONFUSION = "confusion"
"""`[classes, classes]`: by the true class, and then by the one that was given. Only for a few, and more than two."""
FLAGS = "flags"
"""`[labels, 4]`: the three of `CLASSES`, and true negatives."""
SPANS = "spans"
"""`[labels, 3]`: the three of `CLASSES`, for entities whose start, end and label must all be right."""
MOMENTS = "moments"
"""`[6]`: 1, x, y, xx, yy and xy, for a prediction x and its truth y as shares of the range."""


@dataclass(frozen=True)
class Measures:
    records: Sequence[Record]
    tallies: Tallies
    labels: Sequence[str] = ()
    confidence: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """`[rows, labels]`, for a classifier: the logarithm of each probability."""
    truth: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """`[rows, labels]`: 1, 0 or `UNSUPERVISED`."""
    width: float = 1.0
    """Of a regression's range. Its absolute errors are tallied as shares of this."""


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis, in float64. A probability that is nearly 1 keeps its distance from 1."""
    logits = logits.astype(np.float64)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.logaddexp.reduce(shifted, axis=-1, keepdims=True)


def log_sigmoid(logits: np.ndarray) -> np.ndarray:
    return -np.logaddexp(0.0, -logits.astype(np.float64))
