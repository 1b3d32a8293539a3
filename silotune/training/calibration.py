"""What a calibration is fitted to, and how it enters the weights. `eval/calibrating.py` fits it."""

from collections.abc import Sequence

import numpy as np

from silotune.data.record import Record
from silotune.schema.calibration import Calibration
from silotune.schema.spec import Recipe
from silotune.tasks.multi_label import flags_of
from silotune.training.architecture import Architecture, Weights

RELEASED_BINS = 32
SCALES = np.geomspace(1 / 16, 16, 33)
"""With more than two classes, the factors of the logits that are tried."""

_LARGEST_SCORE = 40.0


def edges(bins: int) -> np.ndarray:
    """Of the log-odds. Bins are narrow near 0, and wide where an uncalibrated model is very sure."""
    return np.sinh(np.linspace(-1, 1, bins + 1) * np.arcsinh(_LARGEST_SCORE))


def statistic_shape(recipe: Recipe, bins: int = RELEASED_BINS) -> tuple[int, ...]:
    return (len(recipe.labels) if recipe.traits.independent else 1, 2, bins) if recipe.is_yes_or_no else SCALES.shape


def row_norm(recipe: Recipe) -> float:
    """The most that one row's `statistic` can have."""
    return statistic_shape(recipe)[0] ** 0.5


def statistic(recipe: Recipe, logits: np.ndarray, records: Sequence[Record], bins: int = RELEASED_BINS) -> np.ndarray:
    """A sum over rows. For yes-or-no labels it is each label's histogram of log-odds, for its negatives and for its
    positives. For more classes it is, at each scale, the likeliest class's probability less whether it is right."""
    finite = np.flatnonzero(np.isfinite(logits).all(1))
    logits, records = logits[finite].astype(float), [records[at] for at in finite.tolist()]
    if recipe.traits.independent:
        scores, truth = logits, flags_of(records, len(recipe.labels))
    else:
        scores, truth = logits[:, -1:] - logits[:, :1], np.array([record.label for record in records], int)[:, None]
    if not recipe.is_yes_or_no:
        sure = sum(1 / np.exp(np.outer(SCALES, row - row.max())).sum(1) for row in logits) + np.zeros(len(SCALES))
        return sure - (logits.argmax(1) == truth[:, 0]).sum()
    counts, (rows, labels) = np.zeros(statistic_shape(recipe, bins)), np.nonzero(truth >= 0)
    np.add.at(counts, (labels, truth[rows, labels], np.searchsorted(edges(bins)[1:-1], scores[rows, labels])), 1)
    return counts


def calibrated(logits: np.ndarray, calibration: Calibration | None) -> np.ndarray:
    return logits * calibration.scale + calibration.shift if calibration and calibration.scale else logits


def folded(
    recipe: Recipe, architecture: Architecture, weights: Weights, calibration: Calibration
) -> tuple[Weights, Calibration]:
    """The weights with the calibration in their head, and what is left of it. So stock code is calibrated too.

    That cannot be done for label words, for pooled windows, or for a shift where the head has no bias.
    """
    slots, scale, shift = [s for s in architecture.slots if s.kind == "head"], calibration.scale, calibration.shift
    if not scale or recipe.label_words or not recipe.cuts_texts or (len(slots) == 1 and any(shift)):
        return weights, calibration
    head = {slots[0].name: weights[slots[0].name] * np.array(scale)[:, None]}
    head |= {bias.name: weights[bias.name] * scale + shift for bias in slots[1:]}
    changed = {name: value.astype(np.float32) for name, value in head.items()}
    return weights | changed, calibration.model_copy(update={"scale": [], "shift": []})
