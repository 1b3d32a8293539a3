"""The metrics and curves of a classifier's probabilities, which no sum of tallies gives."""

import numpy as np
from scipy.sparse import csc_array

from silotune.data.record import UNSUPERVISED
from silotune.eval.metrics import Found, over_labels, ratio
from silotune.schema.metrics import Curves
from silotune.tasks.measures import FLAGS, Measures

BANDS = 10
"""Of equal width, in which the calibration error and the reliability curve compare probabilities with outcomes."""
_POINTS, _LEAST_IN_A_BAND = 41, 5


def probability_figures(measures: Measures, weights: np.ndarray) -> Found:
    """Under each row of `weights`, which says how often every record counts."""
    if not measures.truth.size or not np.isfinite(measures.confidence).all():
        return {}
    # Resampled counts are small whole numbers, which fp32 adds exactly and twice as fast.
    by_record = np.ascontiguousarray(weights.T, np.float32 if len(weights) > 1 else np.float64)
    named = measures.labels if FLAGS in measures.tallies else ()
    confidence, truth = _positives(measures)
    areas = np.array([_areas(*column, by_record) for column in zip(confidence.T, truth.T, strict=True)])
    found = over_labels("auroc", areas[:, 0].T, named) | over_labels("auprc", areas[:, 1].T, named)
    risks, outcomes = _risks(measures)
    errors = np.array([_calibration_error(*column, by_record) for column in zip(risks.T, outcomes.T, strict=True)])
    found |= over_labels("calibration_error", errors.T, named)
    if named or len(measures.labels) == 2:
        known = outcomes != UNSUPERVISED
        found["mean_risk"] = ratio(weights @ (risks * known).sum(1), weights @ known.sum(1))
    return found


def curves(measures: Measures) -> Curves | None:
    confidence, truth = _positives(measures)
    if not ((truth == 1).any() and (truth == 0).any() and np.isfinite(confidence).all()):
        return None
    yes, no = (np.sort(confidence[truth == side]) for side in (1, 0))
    # Evenly along both axes, so that the curve is drawn well where either changes fast.
    cuts = np.unique([np.quantile(each, np.linspace(0, 1, _POINTS), method="lower") for each in (yes, no)])[::-1]
    tp, fp = (len(each) - np.searchsorted(each, cuts) for each in (yes, no))
    risks, outcomes = _risks(measures)
    risks, outcomes = risks[outcomes != UNSUPERVISED], outcomes[outcomes != UNSUPERVISED]
    count, said, happened = (np.bincount(_band(risks), each, BANDS) for each in (None, risks, outcomes))
    shown = count >= _LEAST_IN_A_BAND
    return Curves(
        roc=[(0.0, 0.0), *_points(fp / len(no), tp / len(yes))],
        precision_recall=_points(tp[tp > 0] / len(yes), (tp / (tp + fp))[tp > 0]),
        reliability=_points(said[shown] / count[shown], happened[shown] / count[shown]),
    )


def _positives(measures: Measures) -> tuple[np.ndarray, np.ndarray]:
    """Of two classes, the first only mirrors the second."""
    first = int(FLAGS not in measures.tallies and len(measures.labels) == 2)
    return measures.confidence[:, first:], measures.truth[:, first:]


def _risks(measures: Measures) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities, and whether each came true. Of more than two classes, only the likeliest counts."""
    confidence, truth = _positives(measures)
    if FLAGS not in measures.tallies:
        likeliest = confidence.argmax(1, keepdims=True)
        confidence, truth = (np.take_along_axis(each, likeliest, 1) for each in (confidence, truth))
    return np.exp(confidence), truth


def _areas(confidence: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """AUROC, with a tie as a half, and average precision. Both need only the weight at and between the positives."""
    levels = np.unique(confidence[truth == 1])
    if not len(levels):
        return np.full((2, weights.shape[1]), np.nan)
    above, gaps = np.searchsorted(levels, confidence), 2 * len(levels) + 1
    places = np.where(truth == 1, gaps + above, above + np.searchsorted(levels, confidence, "right"))
    negatives, positives = np.split(_sums(places, truth != UNSUPERVISED, gaps + len(levels), weights), [gaps])
    running = negatives.cumsum(0)
    below, found = running[:-1:2], positives[::-1].cumsum(0)[::-1]
    outranked = (positives * (below + negatives[1::2] / 2)).sum(0, dtype=float)
    precise = (positives * found / np.maximum(found + running[-1] - below, 1e-9)).sum(0, dtype=float)
    return np.array([ratio(outranked, found[0].astype(float) * running[-1]), ratio(precise, found[0])]).clip(max=1)


def _calibration_error(risks: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    known = outcomes != UNSUPERVISED
    gaps = _sums(_band(risks), (risks - outcomes) * known, BANDS, weights)
    return ratio(abs(gaps).sum(0, dtype=float), known.astype(weights.dtype) @ weights)


def _sums(places: np.ndarray, values: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
    """`[count, resamples]`: at each place, the weighted sum of the values of its records."""
    return csc_array((values.astype(weights.dtype), places, np.arange(len(places) + 1)), (count, len(places))) @ weights


def _band(risks: np.ndarray) -> np.ndarray:
    return np.minimum((risks * BANDS).astype(int), BANDS - 1)


def _points(xs: np.ndarray, ys: np.ndarray) -> list[tuple[float, float]]:
    return list(zip(xs.round(4).tolist(), ys.round(4).tolist(), strict=True))
