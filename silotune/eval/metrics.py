"""The metrics that follow from sums of tallies."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from silotune.tasks.measures import CLASSES, CONFUSION, FLAGS, MOMENTS, SPANS, Tallies

Found = dict[str, np.ndarray]
"""A value for each sum. A single label's are under `METRIC/LABEL`, and a cell of the matrix under `confusion/I/J`."""


def figures(totals: Tallies, labels: Sequence[str], width: float = 1.0, least: float = 0.0) -> Found:
    """NaN is undefined. `width` is that of a regression's range, and a rate needs more than `least` rows."""
    special = (CLASSES, CONFUSION, FLAGS, MOMENTS, SPANS)
    found = {key: ratio(*total.T) for key, total in totals.items() if key not in special}
    if CLASSES in totals:
        found |= _of_classes(least, *np.moveaxis(totals[CLASSES], -1, 0))
    if CONFUSION in totals:
        found |= _cells(np.moveaxis(totals[CONFUSION], 0, -1))
    if FLAGS in totals:
        found |= _of_flags(labels, least, *np.moveaxis(totals[FLAGS], -1, 0).copy())
    if SPANS in totals:
        each, overall = (_of_spans(*np.moveaxis(counts, -1, 0)) for counts in (totals[SPANS], totals[SPANS].sum(1)))
        for metric, values in each.items():
            found |= over_labels(metric, values, labels) | {metric: overall[metric]}
    if MOMENTS in totals:
        found |= {key: values * width for key, values in found.items() if key.endswith("mae")}
        found["pearson"] = _correlation(*totals[MOMENTS].T)
    return found


def over_labels(metric: str, values: np.ndarray, labels: Sequence[str]) -> Found:
    """From `[sums, labels]`: the mean over those that define it, and each of `labels` by itself."""
    return {metric: _mean(values)} | {f"{metric}/{label}": values[:, at] for at, label in enumerate(labels)}


def ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.divide(total, count, out=np.full(np.shape(total), np.nan), where=count > 0)


def _of_classes(least: float, right: np.ndarray, wrongly_said: np.ndarray, missed: np.ndarray) -> Found:
    """As in scikit-learn, macro-F1 leaves out a class that neither occurs nor is predicted. Unlike there, it is
    undefined unless two classes occur: a model that never says anything else would score 1."""
    actual = right + missed
    commonest, occurring = ratio(actual.max(-1), actual.sum(-1)), (actual > 0).sum(-1)
    found = {
        "macro_f1": np.where(occurring > 1, _mean(ratio(2 * right, 2 * right + wrongly_said + missed)), np.nan),
        "accuracy": ratio(right.sum(-1), actual.sum(-1)),
        "majority_macro_f1": ratio(2 * commonest / (1 + commonest), occurring * (occurring > 1)),
        "majority_accuracy": commonest,
    }
    if right.shape[1] == 2:
        counts = right[:, 1], wrongly_said[:, 1], missed[:, 1], right[:, 0]
        return found | _clinical(least, *counts) | _two_by_two(*counts)
    rest = (actual.sum(-1, keepdims=True) - actual - wrongly_said).clip(min=0)
    return found | {metric: _mean(each) for metric, each in _clinical(least, right, wrongly_said, missed, rest).items()}


def _of_flags(
    labels: Sequence[str], least: float, tp: np.ndarray, fp: np.ndarray, fn: np.ndarray, tn: np.ndarray
) -> Found:
    yes, no, wrong = tp + fn, tn + fp, fp + fn
    both, commonest = (yes > 0) & (no > 0), ratio(np.maximum(yes, no), yes + no)
    each = _clinical(least, tp, fp, fn, tn) | {
        "macro_f1": np.where(both, ratio(tp, 2 * tp + wrong) + ratio(tn, 2 * tn + wrong), np.nan),
        "accuracy": ratio(tp + tn, yes + no),
    }
    found = {
        "majority_macro_f1": _mean(np.where(both, commonest / (1 + commonest), np.nan)),
        "majority_accuracy": _mean(commonest),
    }
    for metric, values in each.items():
        found |= over_labels(metric, values, labels)
    return found | _two_by_two(*(counts.sum(1) for counts in (tp, fp, fn, tn)))


def _clinical(least: float, tp: np.ndarray, fp: np.ndarray, fn: np.ndarray, tn: np.ndarray) -> Found:
    parts = {"sensitivity": (tp, fn), "specificity": (tn, fp), "ppv": (tp, fp), "npv": (tn, fn)}
    return {name: ratio(right, (right + wrong) * (right + wrong > least)) for name, (right, wrong) in parts.items()}


def _two_by_two(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray, tn: np.ndarray) -> Found:
    return _cells(np.array([[tn, fp], [fn, tp]])) | {"prevalence": ratio(tp + fn, tp + fp + fn + tn)}


def _cells(matrix: np.ndarray) -> Found:
    return {f"{CONFUSION}/{true}/{said}": matrix[true, said] for true, said in product(range(len(matrix)), repeat=2)}


def _of_spans(right: np.ndarray, wrongly_said: np.ndarray, missed: np.ndarray) -> Found:
    return {
        "f1": ratio(2 * right, 2 * right + wrongly_said + missed),
        "precision": ratio(right, right + wrongly_said),
        "recall": ratio(right, right + missed),
    }


def _correlation(count: np.ndarray, *sums: np.ndarray) -> np.ndarray:
    x, y, xx, yy, xy = (ratio(total, count) for total in sums)
    # The variance of a constant is only rounding.
    spread_x, spread_y = (np.sqrt(np.where(each > 1e-12, each, 0.0)) for each in (xx - x * x, yy - y * y))
    return ratio(xy - x * y, spread_x * spread_y).clip(-1, 1)


def _mean(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(-1))
