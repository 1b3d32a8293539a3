"""Fitting a calibration, and its thresholds, to a statistic that may hold noise.

A yes-or-no label gets Platt scaling: its log-odds are multiplied by a slope and shifted. More classes get one
temperature, at which the likeliest class is on average as sure as it is right.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.ndimage import convolve1d
from scipy.special import expit

from silotune.data.record import Example, Record
from silotune.eval.metrics import ratio
from silotune.schema.calibration import Calibrating, Calibration
from silotune.schema.spec import Recipe
from silotune.tasks import head_task
from silotune.tasks.measures import Measures
from silotune.training.calibration import SCALES, calibrated, edges, statistic

Source = Literal["validation", "release", "own"]

# Where there is no noise, many bins cost nothing.
_EXACT_BINS, _FOLDS = 256, 5
_LEAST_OF_A_KIND, _LEAST_ROWS = 5, 20
_ITERATIONS, _LEAST_SLOPE = 60, 0.01
# Deviations of the priors on a slope and a shift, for standardised scores: of all labels together, and of each one.
_VAGUE, _NEAR_THE_OTHERS = np.array([5.0, 20.0]), np.array([0.5, 1.5])


def fit_exactly(recipe: Recipe, logits: np.ndarray, records: Sequence[Record], source: Source) -> Calibration | None:
    return fit(recipe, statistic(recipe, logits, records, _EXACT_BINS), len(records), 0.0, source)


def cross_fitted(recipe: Recipe, logits: np.ndarray, examples: Sequence[Example]) -> Measures:
    """The rows, each under a calibration and a threshold that were fitted without its unit."""
    task, numbers, parts = head_task(recipe), dict[str, int](), []
    folds = np.array([numbers.setdefault(example.record.unit, len(numbers)) for example in examples]) % _FOLDS
    for fold in np.unique(folds):
        inside, others = np.flatnonzero(folds == fold).tolist(), np.flatnonzero(folds != fold).tolist()
        found = fit_exactly(recipe, logits[others], [examples[at].record for at in others], "validation")
        own = [examples[at] for at in inside]
        parts.append(task.measure(own, calibrated(logits[inside], found), found.thresholds if found else {}))
    return Measures(
        [record for part in parts for record in part.records],
        {key: np.concatenate([part.tallies[key] for part in parts]) for key in parts[0].tallies},
        recipe.labels,
        np.concatenate([part.confidence for part in parts]),
        np.concatenate([part.truth for part in parts]),
    )


def fit(recipe: Recipe, total: np.ndarray, rows: float, noise: float, source: Source) -> Calibration | None:
    """`total` is the `statistic` of about so many `rows`, with noise of this deviation in each entry. None where that
    is too little to go by."""
    count = len(recipe.labels)
    if not recipe.is_yes_or_no:
        if rows < max(_LEAST_ROWS, 10 * noise):
            return None
        # Of the scales that fit within the noise, and within one row, the one that changes least.
        low, high = np.interp([-1 - noise, 1 + noise], np.sort(total), np.log(SCALES))
        return Calibration(source=source, scale=[float(np.exp(np.clip(0.0, low, high)))] * count, shift=[0.0] * count)
    bounds = edges(total.shape[-1])
    centres, pooled = (bounds[1:] + bounds[:-1]) / 2, total.sum(0, keepdims=True)
    pooled_noise = noise * len(total) ** 0.5
    if not _has_enough(pooled, pooled_noise)[0]:
        return None
    mass = _occupied(pooled, pooled_noise)[0]
    mean = np.average(centres, weights=mass)
    spread = max(np.average((centres - mean) ** 2, weights=mass) ** 0.5, np.diff(bounds).min())
    inputs = np.column_stack([(centres - mean) / spread, np.ones(len(centres))])
    lines = _platt(pooled, pooled_noise, inputs, np.zeros((1, 2)), _VAGUE)
    if len(total) > 1:
        lines = _platt(total, noise, inputs, lines.repeat(len(total), 0), _NEAR_THE_OTHERS)
    slope, shift = lines[:, 0] / spread, lines[:, 1] - lines[:, 0] * mean / spread
    counts, names = _denoised(total, noise, expit(lines @ inputs.T)), recipe.labels[-len(total) :]
    thresholds = {
        names[at]: float(expit(slope[at] * score + shift[at]))
        for at in np.flatnonzero(_has_enough(total, noise) & recipe.calibration.has_target)
        if (score := _threshold(counts[at], bounds, recipe.calibration)) is not None
    }
    if recipe.traits.exclusive:
        slope, shift = slope.repeat(2), shift * [-0.5, 0.5]
    areas = [area for area in _auroc(counts)[_has_enough(total, noise)] if np.isfinite(area)]
    return Calibration(
        source=source,
        scale=slope.tolist(),
        shift=shift.tolist(),
        thresholds=thresholds,
        target=recipe.calibration,
        auroc=min(1.0, float(np.mean(areas))) if areas else None,
    )


def _occupied(total: np.ndarray, noise: float) -> np.ndarray:
    """`[labels, bins]`: the rows in each bin, or 0 where it and its neighbours hold no more than noise would."""
    rows = total.sum(1)
    if not noise:
        return rows
    smooth = convolve1d(rows, [0.25, 0.5, 0.25], axis=1, mode="constant")
    return np.where(smooth > 1.5 * noise, np.maximum(rows, 0.0), 0.0)


def _has_enough(total: np.ndarray, noise: float) -> np.ndarray:
    """Whether each label's negatives and positives both stand out of the noise."""
    occupied = _occupied(total, noise)[:, None] > 0
    return ((total * occupied).sum(2) >= np.maximum(_LEAST_OF_A_KIND, 3 * noise * occupied.sum(2) ** 0.5)).all(1)


def _platt(total: np.ndarray, noise: float, inputs: np.ndarray, prior: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Each label's slope and shift, by Fisher scoring. A bin counts by its precision, so with no noise this is
    logistic regression."""
    rows, lines = _occupied(total, noise), prior.copy()
    for _ in range(_ITERATIONS):
        risks = expit(lines @ inputs.T)
        excess, slope = total[:, 1] - total.sum(1) * risks, rows * risks * (1 - risks)
        trust = (slope + 1e-30 * (not noise)) / (slope + noise**2 * (risks**2 + (1 - risks) ** 2) + 1e-30)
        gradient = (trust * excess) @ inputs - (lines - prior) / deviation**2
        curvature = np.einsum("lb,bi,bj->lij", trust * slope, inputs, inputs) + np.diag(deviation**-2)
        step = np.linalg.solve(curvature, gradient[:, :, None])[:, :, 0]
        lines += step / np.maximum(abs(step).max(1, keepdims=True), 1.0)
        lines[:, 0] = np.maximum(lines[:, 0], _LEAST_SLOPE)
    return lines


def _denoised(total: np.ndarray, noise: float, risks: np.ndarray) -> np.ndarray:
    """Each count, drawn towards what the fit expects by as much as it is noise."""
    if not noise:
        return total
    expected = _occupied(total, noise)[:, None] * np.stack([1 - risks, risks], axis=1)
    return (expected + (total - expected) * expected / (expected + noise**2)).clip(min=0)


def _threshold(counts: np.ndarray, bounds: np.ndarray, target: Calibrating) -> float | None:
    """The score from which a label is given. None where no score reaches the PPV."""
    scores = np.interp(np.linspace(0, len(bounds) - 1, 8 * len(bounds)), range(len(bounds)), bounds)
    false, true = (PchipInterpolator(bounds, [*side[::-1].cumsum()[::-1], 0.0])(scores) for side in counts)
    if target.sensitivity:
        # A part of a case cannot be found, and stopping short of a whole one would miss the target on a small file.
        cases = min(true[0], np.ceil(target.sensitivity * true[0] - 1e-9))
        return float(scores[true >= cases - 1e-9][-1])
    reached = scores[(true >= 1) & (true >= (target.ppv or 0.0) * (true + false))]
    return float(reached[0]) if len(reached) else None


def _auroc(counts: np.ndarray) -> np.ndarray:
    negatives, positives = counts[:, 0], counts[:, 1]
    return ratio((positives * (negatives.cumsum(1) - negatives / 2)).sum(1), positives.sum(1) * negatives.sum(1))
