"""What the report of a run, and of a comparison, holds."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from rich.filesize import decimal

from silotune.privacy.statement import stages_in_words
from silotune.report import charts
from silotune.report.answer import comparison_answer, run_answer
from silotune.report.audits import audit_section
from silotune.report.clinical import calibration_lines, clinical_charts, clinical_tables
from silotune.report.guarantee import caveats_section, guarantee_section
from silotune.report.page import Section, page
from silotune.report.tables import Table, comparison_tables, fairness_tables, number, score_table, title
from silotune.schema.audit import Audit
from silotune.schema.metrics import CLINICAL_METRICS, METRICS, Scores
from silotune.schema.run import Evaluation, Round, Summary
from silotune.schema.study import MEAN, Comparison

_VALIDATION = "(validation)"
_NOT_DRAWN = ("accuracy", "auroc", "precision", "recall", *CLINICAL_METRICS)


def run_report(
    summary: Summary, history: Sequence[Round], evaluation: Evaluation | None = None, audit: Audit | None = None
) -> str:
    sites = f"{len(summary.sites)} {'simulated ' if summary.simulated else ''}site{'s' * (len(summary.sites) > 1)}"
    sections = [
        run_answer(summary, audit),
        caveats_section(summary),
        _scores(summary),
        _evaluation(evaluation),
        audit_section({"": audit} if audit else {}),
        guarantee_section(summary),
        *_progress(summary, history),
        _traffic(summary),
        _versions(summary.versions),
    ]
    return page("Silotune run", f"{summary.model}, {summary.task}; {summary.rounds} rounds at {sites}", sections)


def comparison_report(comparison: Comparison, summary: Summary | None, history: Sequence[Round]) -> str:
    """`summary` and `history` are those of the job's first run, if the job is one of the arms."""
    warning = (
        "A comparison is a simulation for those who hold the data. It trains on the same records many times and prints "
        "exact scores, so no guarantee covers this report or its folder as a whole."
    )
    arms, metric = comparison.arms, comparison.metric
    rows = [[name, arm.description, _guarantees(arm.guarantees)] for name, arm in arms.items()]
    means = {name: figure for name, arm in arms.items() if (figure := arm.figures[MEAN].get(metric))}
    curves = {
        name: line
        for name, arm in arms.items()
        if (line := {at: value for at, value in enumerate(arm.curve, 1) if value is not None})
    }
    pictures = [charts.ranges(f"Mean {title(metric)}, with 95% intervals", means)]
    if curves:
        pictures.append(charts.lines(f"Mean {title(metric)} by round", curves, level=comparison.target))
    sections = [
        comparison_answer(comparison, summary, warning),
        *([caveats_section(summary)] if summary else ()),
        Section(
            "Comparison",
            [("Notes", comparison.notes)] if comparison.notes else [],
            pictures,
            [*comparison_tables(comparison), Table("The arms", ["Arm", "What it is", "Guarantee of one run"], rows)],
        ),
        audit_section(comparison.audits),
        *([guarantee_section(summary, "The guarantee of one run"), *_progress(summary, history)] if summary else ()),
        _versions(comparison.versions),
    ]
    runs = f"{len(arms)} arms, {comparison.seeds} run{'s' * (comparison.seeds > 1)} of each"
    return page("Silotune comparison", f"{comparison.model}, {comparison.task}; {runs}", sections)


def _guarantees(by_site: Mapping[str, str]) -> str:
    if len(set(by_site.values())) == 1:
        return next(iter(by_site.values()))
    return "; ".join(f"{site}: {statement}" for site, statement in by_site.items()) or "-"


def _progress(summary: Summary, history: Sequence[Round]) -> list[Section]:
    scores: dict[str, dict[int, Scores]] = {name: {} for name in (*summary.sites, _VALIDATION)}
    used: dict[str, dict[int, float]] = {}
    for name, site in summary.sites.items():
        if site.initial_metrics:
            scores[name][0] = site.initial_metrics
    for result in history:
        if result.validation:
            scores[_VALIDATION][result.round] = result.validation
        for name, each in result.sites.items():
            if each.metrics:
                scores[name][result.round] = each.metrics
            if each.budget_used is not None:
                used.setdefault(name, {0: 0.0})[result.round] = each.budget_used
    curves: list[charts.Chart] = []
    for metric in METRICS:
        series = {
            name: line
            for name, rounds in scores.items()
            if (line := {at: value for at, each in rounds.items() if (value := getattr(each, metric)) is not None})
        }
        if len(curves) < 2 and metric not in _NOT_DRAWN and any(len(line) > 1 for line in series.values()):
            curves.append(charts.lines(title(metric), series))

    lowered = {before.round: after for before, after in pairwise(history) if after.noise_factor < before.noise_factor}
    note = "The guarantee states the whole budget, even if the run used less of it."
    steps = [f"to {after.noise_factor:.0%} after round {at}" for at, after in lowered.items()]
    facts = [("Feedback", f"Scores fell short, so the noise was lowered: {', '.join(steps)}.")] if steps else []
    if retired := [f"{name} in round {at}" for name, site in summary.sites.items() if (at := site.retired_in_round)]:
        facts.append(("Retired", f"These sites spent their budgets early: {', '.join(retired)}."))
    budget = (
        [charts.lines("Share of this job's budget used", used, note, events=[*lowered], shares=True)] if used else []
    )
    return [Section("Learning", charts=curves), Section("Budget", facts, budget)]


def _scores(summary: Summary) -> Section:
    final = {name: site.metrics for name, site in summary.sites.items() if site.metrics}
    before = {name: site.initial_metrics for name, site in summary.sites.items() if site.initial_metrics}
    shown = final | ({_VALIDATION: summary.validation} if summary.validation else {})
    majority = [
        [name, number(each.majority_macro_f1), number(each.majority_accuracy)]
        for name, each in final.items()
        if each.majority_accuracy is not None
    ]
    which = f"The adapter is from round {summary.best_round or summary.rounds}."
    if summary.best_round:
        which += " That round scored best on the public validation file."
    if summary.stopped_early:
        which += f" The run stopped early, because {summary.stopped_early}."
    if summary.stages:
        which += f" {stages_in_words(summary.stages)}"
    if not shown:
        which += " No site released scores, and the job has no validation file."
    tables = [
        score_table("On held-out data", shown, summary.scorers),
        score_table("Before training", before, {}),
        Table("Always answering the commonest class", ["Site", "macro-F1", "accuracy"], majority),
        *clinical_tables(shown, summary.labels),
        *fairness_tables(summary.fairness, summary.group_fairness, len(final)),
    ]
    facts = {"The adapter": [which], "Calibration": calibration_lines(summary.calibration)}
    return Section(
        "Scores", [(term, " ".join(lines)) for term, lines in facts.items() if lines], clinical_charts(shown), tables
    )


def _evaluation(evaluation: Evaluation | None) -> Section:
    if evaluation is None:
        return Section("")
    sizes = [[name, *(f"{n:,}" for n in (s.rows, s.units, s.answers))] for name, s in evaluation.sites.items()]
    scores = {name: site.metrics for name, site in evaluation.sites.items()}
    tables = [
        score_table("", scores, evaluation.scorers),
        *clinical_tables(scores, evaluation.labels),
        *fairness_tables(evaluation.fairness, evaluation.group_fairness, len(evaluation.sites)),
        Table("What was scored", ["Site", "Rows", "Units", "Generated answers"], sizes),
    ]
    warning = "These figures are exact, and were made from the held-out files. No guarantee covers anyone in them."
    return Section("Latest evaluation", charts=clinical_charts(scores), tables=tables, warning=warning)


def _traffic(summary: Summary) -> Section:
    rows = [
        [name, f"{site.size:,}", f"{site.steps:,}", decimal(site.bytes_down), decimal(site.bytes_up)]
        for name, site in summary.sites.items()
    ]
    note = "This counts the tensors sent for training. Each evaluation sends the weights to the site once more."
    table = Table("", ["Site", "Units", "Steps", "Received", "Sent"], rows, note)
    return Section(
        "Traffic and time", [("Time", f"{summary.seconds:,.0f} s in {summary.rounds} rounds")], tables=[table]
    )


def _versions(versions: Mapping[str, str]) -> Section:
    return Section("Versions", [("Software", ", ".join(f"{name} {version}" for name, version in versions.items()))])
