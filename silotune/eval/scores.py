"""From measured rows to scores: intervals, single labels and groups."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from silotune.eval.measures import Measures
from silotune.schema.metrics import MAX_GROUPS, METRICS, Figures, Scores

RESAMPLES = 1000

_WEIGHTS_AT_ONCE = 2**22

Samples = dict[str, np.ndarray]
"""For each metric, the score and then the score on each resampling."""


def resample(measures: Measures, site: str, resamples: int = RESAMPLES, group: str | None = None) -> Samples:
    """Draw units with replacement, since one patient's rows rise and fall together.

    The draws depend on the site's name and units alone, so two models' samples pair up, and can be subtracted.
    """
    inside = np.array([group in (None, record.group) for record in measures.records], dtype=bool)
    numbers: dict[str, int] = {}
    owners = np.zeros(len(inside), dtype=int)
    for at in np.flatnonzero(inside).tolist():
        owners[at] = numbers.setdefault(measures.records[at].unit, len(numbers))
    parts = [measures.figures(inside[None].astype(float))]
    if (units := len(numbers)) < 2:
        return {key: np.pad(value, (0, resamples), constant_values=np.nan) for key, value in parts[0].items()}
    generator, step = np.random.default_rng(zlib.crc32(site.encode())), max(1, _WEIGHTS_AT_ONCE // len(inside))
    for done in range(0, resamples, step):
        draws = generator.multinomial(units, np.full(units, 1 / units), size=min(step, resamples - done))
        parts.append(measures.figures((draws[:, owners] * inside).astype(float)))
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def interval(samples: np.ndarray) -> tuple[float, float] | None:
    """95%, by percentiles. None if most resamplings leave the metric undefined."""
    finite = samples[1:][np.isfinite(samples[1:])]
    if 2 * len(finite) <= len(samples) - 1:
        return None
    low, high = np.percentile(finite, [2.5, 97.5])
    return float(low), float(high)


def score(measures: Measures, site: str, *, intervals: bool = True) -> Scores:
    resamples = RESAMPLES if intervals else 0
    sizes = Counter(record.group for record in measures.records if record.group is not None)
    groups = {
        name: Figures(**_fields(resample(measures, site, resamples, name)))
        for name in sorted(name for name, _ in sizes.most_common(MAX_GROUPS))
    }
    return to_scores(resample(measures, site, resamples), measures.labels).model_copy(update={"groups": groups or None})


def to_scores(samples: Mapping[str, np.ndarray], labels: Sequence[str]) -> Scores:
    each = {label: Figures(**_fields(samples, f"/{label}")) for label in labels}
    majority: dict[str, Any] = {
        key: float(value[0]) for key, value in samples.items() if key.startswith("majority") and _defined(value)
    }
    return Scores(
        **_fields(samples) | majority,
        labels={label: figures for label, figures in each.items() if figures.measured()} or None,
    )


def _fields(samples: Mapping[str, np.ndarray], suffix: str = "") -> dict[str, Any]:
    found = {metric: values for metric in METRICS if _defined(values := samples.get(metric + suffix, np.zeros(0)))}
    intervals = {metric: bounds for metric, values in found.items() if (bounds := interval(values))}
    return {metric: float(values[0]) for metric, values in found.items()} | {"intervals": intervals}


def _defined(values: np.ndarray) -> bool:
    return len(values) > 0 and math.isfinite(values[0])
