"""From measured rows to scores: intervals, single labels and groups."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from silotune.eval.metrics import figures
from silotune.eval.probabilities import curves, probability_figures
from silotune.schema.metrics import CLINICAL_METRICS, MAX_GROUPS, METRICS, Confusion, Figures, Scores
from silotune.tasks.measures import CONFUSION, Measures

RESAMPLES = 1000

_WEIGHTS_AT_ONCE = 2**22
_PLAIN = ("majority", "mean_risk", "prevalence")
_ONLY_AT_THE_END = tuple(f"{metric}/" for metric in (*CLINICAL_METRICS, CONFUSION))

Samples = dict[str, np.ndarray]
"""For each metric, the score and then the score on each resampling."""


def weighted(measures: Measures, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric under each row of `weights`, which says how often every record counts. NaN is undefined."""
    totals = {key: np.tensordot(weights, rows, 1) for key, rows in measures.tallies.items()}
    return figures(totals, measures.labels, measures.width) | probability_figures(measures, weights)


def resample(measures: Measures, site: str, resamples: int = RESAMPLES, group: str | None = None) -> Samples:
    """Draw units with replacement, since one patient's rows rise and fall together.

    The draws depend on the site's name and units alone, so two models' samples pair up, and can be subtracted.
    """
    inside = np.array([group in (None, record.group) for record in measures.records], dtype=bool)
    numbers: dict[str, int] = {}
    owners = np.zeros(len(inside), dtype=int)
    for at in np.flatnonzero(inside).tolist():
        owners[at] = numbers.setdefault(measures.records[at].unit, len(numbers))
    parts = [weighted(measures, inside[None].astype(float))]
    if (units := len(numbers)) < 2:
        return {key: np.pad(value, (0, resamples), constant_values=np.nan) for key, value in parts[0].items()}
    generator, step = np.random.default_rng(zlib.crc32(site.encode())), max(1, _WEIGHTS_AT_ONCE // len(inside))
    for done in range(0, resamples, step):
        draws = generator.multinomial(units, np.full(units, 1 / units), size=min(step, resamples - done))
        parts.append(weighted(measures, (draws[:, owners] * inside).astype(float)))
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def interval(samples: np.ndarray) -> tuple[float, float] | None:
    """95%, by percentiles. None if most resamplings leave the metric undefined."""
    finite = samples[1:][np.isfinite(samples[1:])]
    if 2 * len(finite) <= len(samples) - 1:
        return None
    # As `np.percentile` does, which with thousands of labels would take most of the time.
    low, high = np.interp(np.array([0.025, 0.975]) * (len(finite) - 1), np.arange(len(finite)), np.sort(finite))
    return float(low), float(high)


def score(measures: Measures, site: str, *, intervals: bool = True) -> Scores:
    resamples = RESAMPLES if intervals else 0
    sizes = Counter(record.group for record in measures.records if record.group is not None)
    groups = {
        name: Figures(**_fields(resample(measures, site, resamples, name)))
        for name in sorted(name for name, _ in sizes.most_common(MAX_GROUPS))
    }
    samples = resample(measures, site, resamples)
    if not intervals:
        # These would make every round's record several times as long.
        samples = {key: value for key, value in samples.items() if not key.startswith(_ONLY_AT_THE_END)}
    more = {"groups": groups or None, "curves": curves(measures) if intervals else None}
    return to_scores(samples, measures.labels).model_copy(update=more)


def to_scores(samples: Mapping[str, np.ndarray], labels: Sequence[str]) -> Scores:
    each = {label: Figures(**_fields(samples, f"/{label}")) for label in labels}
    plain: dict[str, Any] = {
        key: float(value[0]) for key, value in samples.items() if key.startswith(_PLAIN) and _defined(value)
    }
    return Scores(
        **_fields(samples) | plain,
        confusion=_confusion(samples),
        labels={label: figures for label, figures in each.items() if figures.measured()} or None,
    )


def _confusion(samples: Mapping[str, np.ndarray]) -> Confusion | None:
    classes = range(math.isqrt(sum(key.startswith(f"{CONFUSION}/") for key in samples)))
    cells = [[samples[f"{CONFUSION}/{true}/{said}"] for said in classes] for true in classes]
    if not any(cell[0] for row in cells for cell in row):
        return None
    intervals = [[bounds for cell in row if (bounds := interval(cell))] for row in cells]
    counts = [[round(float(cell[0]), 1) for cell in row] for row in cells]
    return Confusion(counts=counts, intervals=intervals if all(intervals) else [])


def _fields(samples: Mapping[str, np.ndarray], suffix: str = "") -> dict[str, Any]:
    found = {metric: values for metric in METRICS if _defined(values := samples.get(metric + suffix, np.zeros(0)))}
    intervals = {metric: bounds for metric, values in found.items() if (bounds := interval(values))}
    return {metric: float(values[0]) for metric, values in found.items()} | {"intervals": intervals}


def _defined(values: np.ndarray) -> bool:
    return len(values) > 0 and math.isfinite(values[0])
