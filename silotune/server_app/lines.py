"""A run's progress and result as plain lines, for logs."""

from pathlib import Path

from silotune.privacy.mechanisms import weakest_meaning
from silotune.privacy.statement import shared_lines, stages_in_words
from silotune.progress import Watcher
from silotune.report.answer import warnings
from silotune.report.clinical import calibration_lines
from silotune.schema.metrics import TITLES, Scores
from silotune.schema.run import Round, SiteRound, Summary

_LISTED = 6


class LineWatcher(Watcher):
    def comparing(self, run: str) -> None:
        print(run, flush=True)

    def waiting(self, what: str) -> None:
        print(what, flush=True)

    def finished_round(self, result: Round) -> None:
        parts = [f"{name}: {site_state(site)}" for name, site in list(result.sites.items())[:_LISTED]]
        if len(result.sites) > _LISTED:
            parts.append(f"{len(result.sites) - _LISTED} more sites")
        if result.validation:
            parts.append(f"validation: {headline(result.validation)}")
        if result.noise_factor < 1:
            parts.append(f"noise at {result.noise_factor:.0%}")
        print(f"Round {result.round} | {' | '.join(parts)}", flush=True)


def headline(scores: Scores) -> str:
    return next((f"{TITLES[metric]} {value:.3f}" for metric, value in scores.measured().items()), "no score")


def site_state(site: SiteRound) -> str:
    parts = [headline(site.metrics)] if site.metrics else []
    if site.budget_used is not None:
        parts.append(f"{site.budget_used:.0%} of the job's budget used")
    if site.dropped:
        parts.append("dropped")
    return ", ".join(parts) or f"{site.steps} step{'s' * (site.steps != 1)}"


def notes(summary: Summary) -> list[str]:
    """What a reader of the scores and guarantees should also know."""
    meaning = weakest_meaning({name: site.privacy for name, site in summary.sites.items()})
    lines = [meaning] if meaning else []
    if summary.stopped_early:
        lines.append(f"Stopped after round {summary.rounds}: {summary.stopped_early}.")
    if summary.stages:
        lines.append(stages_in_words(summary.stages))
    if summary.best_round:
        lines.append(f"The adapter is from round {summary.best_round}, the best on the validation file.")
    retired = {name: site.retired_in_round for name, site in summary.sites.items() if site.retired_in_round}
    lines += [f"{name} spent its budget and retired in round {number}." for name, number in retired.items()][:_LISTED]
    if summary.trust and (summary.server_noise or any(s.privacy.dishonest_sites for s in summary.sites.values())):
        lines.append(summary.trust)
    if summary.undelivered:
        lines.append(f"The adapter has not reached {', '.join(summary.undelivered)}. Resume the run to send it again.")
    lines += calibration_lines(summary.calibration) + warnings(summary)
    return lines + shared_lines(summary.shared_records) + summary.caveats


def closing_lines(summary: Summary, adapter: Path) -> list[str]:
    lines = []
    for name, site in summary.sites.items():
        score = headline(site.metrics) if site.metrics else "no score"
        if site.metrics and site.metrics.majority_macro_f1 is not None:
            score += f" (majority baseline {site.metrics.majority_macro_f1:.3f})"
        if site.initial_metrics:
            score += f" (before training: {headline(site.initial_metrics)})"
        lines.append(f"{name}: {score}; {site.privacy.statement}")
    return [*lines, *notes(summary), f"Report: {adapter.with_name('report.html')}", f"Adapter: {adapter}"]
