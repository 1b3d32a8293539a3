"""Whether a model serves some sites, or some groups, worse than others."""

from collections.abc import Mapping
from statistics import fmean

from silotune.schema.metrics import METRICS, Figures, Metric, Scores, Spread, signed


def spreads(scores: Mapping[str, Figures]) -> dict[Metric, Spread]:
    found = {}
    for metric in METRICS:
        values = {name: value for name, each in scores.items() if (value := getattr(each, metric)) is not None}
        if values:
            _, worst = min((signed(value, metric), name) for name, value in values.items())
            spread = max(values.values()) - min(values.values())
            found[metric] = Spread(mean=fmean(values.values()), worst=values[worst], worst_at=worst, spread=spread)
    return found


def by_group(scores: Mapping[str, Scores]) -> dict[str, Figures]:
    """Each group at each site."""
    return {f"{site}: {name}": group for site, each in scores.items() for name, group in (each.groups or {}).items()}
