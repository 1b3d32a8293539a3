"""From the arms' runs to figures with intervals.

An interval covers two kinds of luck. Which units are in the held-out file: all arms share the same resamplings, so a
difference is paired. And the run itself: each resampling is shifted by a draw from Student's t for the mean of the
runs.
"""

import zlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import fmean

import numpy as np

from silotune.eval.fairness import spreads
from silotune.eval.scores import Samples, interval
from silotune.schema.metrics import METRICS, Figures, Metric, limits, signed
from silotune.schema.study import MEAN, Arm, Cost, Estimate, Figure, Verdict
from silotune.studies.arms import ArmPlan, Kind
from silotune.studies.trials import Outcome

_Key = tuple[str, str]
"""A site, or `MEAN`, and a metric."""


def tabulate(
    plans: Sequence[ArmPlan], outcomes: Mapping[str, Sequence[Outcome]], metric: Metric, target: float | None
) -> dict[str, Arm]:
    by_seed = {name: _by_seed(runs) for name, runs in outcomes.items()}
    pooled = {name: {key: over_runs(rows, name) for key, rows in each.items()} for name, each in by_seed.items()}
    arms = {}
    for plan in plans:
        name, runs = plan.name, outcomes[plan.name]
        figures: dict[str, dict[str, Figure]] = {MEAN: {}}
        for key, samples in pooled[name].items():
            job = pooled.get("job", {}).get(key) if name != "job" else None
            figures.setdefault(key[0], {})[key[1]] = _figure(key[1], samples, by_seed[name][key][:, 0], job)
        figures[MEAN] = figures.pop(MEAN)
        sites = {
            site: Figures.model_validate({key: each[key].value for key in METRICS if key in each})
            for site, each in figures.items()
            if site != MEAN
        }
        curves = [_curve(outcome, metric, plan.kind) for outcome in runs if outcome.runs]
        reached = [cost for curve in curves if (cost := _to_target(curve, metric, target))]
        arms[name] = Arm(
            description=plan.description,
            guarantees={site: s.privacy.statement for summary, _ in runs[0].runs for site, s in summary.sites.items()},
            figures=figures,
            fairness=spreads(sites),
            gain_kept=_gain_kept(name, pooled),
            curve=_mean_curve([[value for value, _ in curve] for curve in curves]),
            cost=_mean_cost([Cost(rounds=len(curve), bytes=curve[-1][1]) for curve in curves]),
            to_target=_mean_cost(reached),
            seeds_at_target=len(reached),
            seconds=round(fmean(sum(summary.seconds for summary, _ in outcome.runs) for outcome in runs), 1),
        )
    return arms


def over_runs(rows: np.ndarray, arm: str) -> np.ndarray:
    """One row of samples from a row for each run."""
    samples, runs = rows.mean(0), len(rows)
    if runs > 1:
        draws = np.random.default_rng(zlib.crc32(arm.encode())).standard_t(runs - 1, len(samples) - 1)
        samples[1:] += draws * rows[:, 0].std(ddof=1) / runs**0.5
    return samples


def _by_seed(outcomes: Sequence[Outcome]) -> dict[_Key, np.ndarray]:
    """Only what every run defines, so that a run that broke down cannot drop out of a mean."""
    runs = [_with_means(outcome.samples) for outcome in outcomes]
    return {key: np.stack([run[key] for run in runs]) for key in runs[0] if all(key in run for run in runs)}


def _with_means(sites: Mapping[str, Samples]) -> dict[_Key, np.ndarray]:
    found = {(site, key): values for site, samples in sites.items() for key, values in samples.items()}
    for metric in METRICS:
        if rows := [samples[metric] for samples in sites.values() if metric in samples]:
            found[MEAN, metric] = np.mean(rows, axis=0)
    return found


def estimate(samples: np.ndarray) -> Estimate:
    low, high = interval(samples) or (None, None)
    return Estimate(value=float(samples[0]), low=low, high=high)


def _figure(key: str, samples: np.ndarray, seeds: np.ndarray, job: np.ndarray | None) -> Figure:
    difference = None if job is None else estimate(job - samples)
    return Figure(
        **estimate(samples.clip(*limits(key))).model_dump(),
        seeds=seeds.tolist(),
        job_minus_this=difference,
        job_is=verdict(difference, key) if difference else None,
    )


def verdict(difference: Estimate, metric: str) -> Verdict:
    if difference.low is None or difference.high is None:
        return "no interval"
    if difference.low <= 0 <= difference.high:
        return "within the interval"
    return "better" if signed(difference.low, metric) > 0 else "worse"


def _gain_kept(name: str, pooled: Mapping[str, Mapping[_Key, np.ndarray]]) -> dict[Metric, Estimate]:
    kept = {}
    for metric in METRICS if name not in ("base", "non-private") else ():
        own, base, plain = (pooled.get(arm, {}).get((MEAN, metric)) for arm in (name, "base", "non-private"))
        if own is None or base is None or plain is None or verdict(estimate(plain - base), metric) != "better":
            continue
        with np.errstate(divide="ignore", invalid="ignore"):
            kept[metric] = estimate((own - base) / (plain - base))
    return kept


def _curve(outcome: Outcome, metric: Metric, kind: Kind) -> list[tuple[float | None, int]]:
    """After each round: the mean over the sites if all were scored, and the bytes so far."""
    everyone = 1 if kind == "pooled" else max(1, sum(metric in samples for samples in outcome.samples.values()))
    histories = [history for _, history in outcome.runs]
    means, sent = [], []
    for at in range(max(map(len, histories))):
        sites = [site for history in histories for site in history[min(at, len(history) - 1)].sites.values()]
        values = [value for site in sites if (value := getattr(site.metrics, metric, None)) is not None]
        means.append(fmean(values) if len(values) >= everyone else None)
        sent.append(sum(site.bytes_down + site.bytes_up for site in sites) if kind == "federated" else 0)
    return list(zip(means, accumulate(sent), strict=True))


def _to_target(curve: Sequence[tuple[float | None, int]], metric: Metric, target: float | None) -> Cost | None:
    for number, (value, sent) in enumerate(curve, 1):
        if value is not None and target is not None and signed(value - target, metric) >= 0:
            return Cost(rounds=number, bytes=sent)
    return None


def _mean_curve(curves: Sequence[Sequence[float | None]]) -> list[float | None]:
    """A run that stopped early stays at its last score."""
    points = ([curve[min(at, len(curve) - 1)] for curve in curves] for at in range(max(map(len, curves), default=0)))
    return [None if None in values else fmean(value or 0.0 for value in values) for values in points]


def _mean_cost(costs: Sequence[Cost]) -> Cost | None:
    return Cost(rounds=fmean(c.rounds for c in costs), bytes=fmean(c.bytes for c in costs)) if costs else None
