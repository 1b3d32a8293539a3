"""What is measured on each row, and the metrics that follow from sums of it.

Every metric but AUROC is a function of sums over rows. So one piece of code serves a plain score, a resampling (a
weighted sum) and a private release (a noisy sum).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_expit, log_softmax

from silotune.data.record import UNSUPERVISED, Record

Tallies = dict[str, np.ndarray]
"""Along the first axis lie rows, or else sums of rows. A mean is a `[total, count]`; the other two keys are:"""

CLASSES = "classes"
"""`[classes, 3]`: true positives, false positives and false negatives."""
FLAGS = "flags"
"""`[labels, 4]`: the same three, and true negatives."""


@dataclass(frozen=True)
class Measures:
    records: Sequence[Record]
    tallies: Tallies
    labels: Sequence[str] = ()
    confidence: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """`[rows, labels]`, for AUROC."""
    truth: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """`[rows, labels]`: 1, 0 or `UNSUPERVISED`."""

    def figures(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Each metric under each row of `weights`, which says how often every record counts. NaN is undefined."""
        found = figures({key: np.tensordot(weights, rows, 1) for key, rows in self.tallies.items()}, self.labels)
        if self.labels:
            columns = zip(self.confidence.T, self.truth.T, strict=True)
            areas = np.stack([_auroc(confidence, truth, weights) for confidence, truth in columns], axis=1)
            found |= _over_labels("auroc", areas, self.labels if FLAGS in self.tallies else ())
        return found


def single_label(records: Sequence[Record], logits: np.ndarray, labels: Sequence[str]) -> Measures:
    classes = np.arange(len(labels))
    truth = np.array([record.label for record in records], dtype=int)[:, None] == classes
    said = logits.argmax(1)[:, None] == classes
    chances = log_softmax(logits.astype(np.float64), axis=1)
    tallies = {
        CLASSES: np.stack([truth & said, ~truth & said, truth & ~said], axis=2).astype(float),
        "loss": np.column_stack([-chances[truth], np.ones(len(records))]),
    }
    return Measures(records, tallies, labels, chances, truth.astype(int))


def multi_label(records: Sequence[Record], logits: np.ndarray, labels: Sequence[str]) -> Measures:
    """Each label is a two-class task on the rows that have it; the totals are means over the labels."""
    flags = np.array([record.flags for record in records], dtype=int).reshape(logits.shape)
    yes, no, said, known = flags == 1, flags == 0, logits > 0, flags != UNSUPERVISED
    losses = np.where(known, -log_expit(np.where(yes, logits, -logits)), 0.0)
    tallies = {
        FLAGS: np.stack([yes & said, no & said, yes & ~said, no & ~said], axis=2).astype(float),
        "loss": np.column_stack([losses.sum(1), known.sum(1)]),
    }
    return Measures(records, tallies, labels, logits, flags)


def by_frequency(measures: Measures) -> Measures:
    """The same rows under a classifier that reads no text, and knows only how common each class is among them."""
    yes, no = ((measures.truth == side).sum(0) + 1e-9 for side in (1, 0))
    flags = FLAGS in measures.tallies
    logits = np.tile(np.log(yes / no if flags else yes), (len(measures.records), 1))
    return (multi_label if flags else single_label)(measures.records, logits, measures.labels)


def figures(totals: Tallies, labels: Sequence[str]) -> dict[str, np.ndarray]:
    """The metrics of sums. A single label's are under `METRIC/LABEL`."""
    found = {key: _ratio(*total.T) for key, total in totals.items() if key not in (CLASSES, FLAGS)}
    if CLASSES in totals:
        found |= _class_figures(totals[CLASSES])
    if FLAGS in totals:
        for metric, values in _class_figures(totals[FLAGS][..., [[0, 1, 2], [3, 2, 1]]]).items():
            found |= _over_labels(metric, values, () if metric.startswith("majority") else labels)
    return found


def _class_figures(counts: np.ndarray) -> dict[str, np.ndarray]:
    """As in scikit-learn, macro-F1 leaves out a class that neither occurs nor is predicted."""
    right, wrongly_said, missed = np.moveaxis(counts, -1, 0)
    actual = right + missed
    commonest = _ratio(actual.max(-1), actual.sum(-1))
    return {
        "macro_f1": _mean(_ratio(2 * right, 2 * right + wrongly_said + missed)),
        "accuracy": _ratio(right.sum(-1), actual.sum(-1)),
        "majority_macro_f1": _ratio(2 * commonest / (1 + commonest), (actual > 0).sum(-1)),
        "majority_accuracy": commonest,
    }


def _auroc(confidence: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a positive outranks a negative, with a tie as a half."""
    if not np.isfinite(confidence).all() or not (truth == 1).any():
        return np.full(len(weights), np.nan)
    order = np.argsort(confidence)
    ties = np.flatnonzero(np.diff(confidence[order], prepend=-np.inf))
    positives, negatives = (np.add.reduceat((weights * (truth == side))[:, order], ties, axis=1) for side in (1, 0))
    outranked = negatives.cumsum(1) - negatives / 2
    return _ratio((positives * outranked).sum(1), positives.sum(1) * negatives.sum(1))


def _over_labels(metric: str, values: np.ndarray, labels: Sequence[str]) -> dict[str, np.ndarray]:
    return {metric: _mean(values)} | {f"{metric}/{label}": values[:, at] for at, label in enumerate(labels)}


def _mean(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(-1))


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.divide(total, count, out=np.full(np.shape(total), np.nan), where=count > 0)
