"""Plans and results as tables."""

from typing import TYPE_CHECKING

from rich.filesize import decimal

from silotune.cli.terminal import print_table
from silotune.io.logs import printable
from silotune.privacy.statement import shared_lines
from silotune.report import tables
from silotune.report.audit_tables import audit_tables
from silotune.report.clinical import clinical_tables
from silotune.report.stats import EXPLAINED, stats_tables, suggestions
from silotune.report.tables import number
from silotune.schema.metrics import ANSWER_METRICS, TITLES, Scores
from silotune.schema.run import Evaluation
from silotune.schema.tasks import traits_of
from silotune.server_app.lines import notes

if TYPE_CHECKING:
    from silotune.api.auditing import AuditResult
    from silotune.api.comparing import CompareResult
    from silotune.api.counting import StatsResult
    from silotune.api.planning import JobPlan
    from silotune.api.running import RunResult


def show_plan(plan: "JobPlan") -> None:
    rows = [
        [
            name,
            f"{site.size:,}{'' if site.size_declared else '*'}",
            f"{site.batch_size:,}",
            f"{site.steps:,}",
            number(site.noise_multiplier, ".2f"),
            number(site.lifetime_share, ".0%"),
            decimal(site.bytes_per_round),
            site.guarantee,
        ]
        for name, site in plan.sites.items()
    ]
    print(f"{plan.model}: {plan.trainable_weights:,} trainable weights, {plan.rounds} rounds")
    print_table(["Site", "Units", "Batch", "Steps", "Noise", "Lifetime", "A round", "Guarantee"], rows)
    if any(site.epsilon for site in plan.sites.values()):
        added = "the site asks the server to add" if plan.server_noise else "is added in each step"
        last = " The batch and the noise are those of the last stage." if len(plan.stages) > 1 else ""
        print(
            f"Noise shows how much random noise {added}. A value of 2 means twice the most that one unit can "
            f"contribute.{last} Lifetime is the share of the site's `lifetime_epsilon` that the job takes, if it "
            "has one."
        )
    if noise := plan.server_noise:
        bound = "factors' bound" if noise.settings.noise == "output" else "clipping norm"
        print(
            f"The server adds noise of {noise.deviations[0]:.3g} to each number, or a norm of {noise.noise_norm:,.3g} "
            f"over the adapter, beside a {bound} of {noise.signal_norm:.3g}. It must be trusted: the sites add none."
        )
    if not all(site.size_declared for site in plan.sites.values()):
        print("* This is the true count, which is then treated as public. Set `size` to declare a round figure.")
    for name, site in plan.sites.items():
        if site.score_noise:
            print(
                f"{name} adds noise to its scores, with the multiplier {site.score_noise:.1f}, within the same budget."
            )
    for line in plan.notes + shared_lines(plan.shared_records) + plan.warnings:
        print(line)


def show_stats(result: "StatsResult", *, as_json: bool) -> None:
    stats = result.stats
    if as_json:
        print(stats.model_dump_json(indent=2))
        return
    for table in stats_tables(stats):
        _titled(table)
    spent = [f"Each site spent {statement}." for statement in dict.fromkeys(stats.guarantees.values())]
    for line in [
        EXPLAINED,
        *spent,
        stats.meaning,
        *stats.notes,
        *(f"Suggested: {each}" for each in suggestions(stats)),
    ]:
        print(printable(line))
    print(f"Charts: {result.report}, beside stats.json")


def show_result(result: "RunResult") -> None:
    summary, rows = result.summary, []
    traits = traits_of(summary.task)
    keys = (
        ("macro_f1", "majority_macro_f1", "accuracy", "majority_accuracy") if traits.classifies else traits.metrics[:-1]
    )
    for name, site in summary.sites.items():
        own = site.metrics or Scores()
        if traits.generates:
            figures = [own.loss, (site.initial_metrics or Scores()).loss]
        else:
            figures = [getattr(own, key) for key in keys]
        rows.append([name, *map(number, figures), site.privacy.statement])
        for label, each in list((own.labels or {}).items())[: tables.MOST_LABELS]:
            cells = [number(getattr(each, key), missing="n/a") if hasattr(each, key) else "" for key in keys]
            rows.append([f"  {printable(label)}", *cells, ""])
    titles = [TITLES[key][0].upper() + TITLES[key][1:] if key in TITLES else "majority" for key in keys]
    print_table(["Site", *(["Loss", "before"] if traits.generates else titles), "Guarantee"], rows)
    scores = {name: site.metrics for name, site in summary.sites.items() if site.metrics}
    if any(each.noise or each.measured().keys() & set(ANSWER_METRICS) for each in scores.values()) or not scores:
        public = {"(validation)": summary.validation} if summary.validation else {}
        _titled(tables.score_table("All scores", scores | public, summary.scorers))
    for line in notes(summary):
        print(line)
    print(f"Report: {result.report}")
    print(f"Adapter: {result.adapter}")


def show_evaluation(evaluation: Evaluation) -> None:
    sites = evaluation.sites
    rows, answers = (sum(getattr(site, key) for site in sites.values()) for key in ("rows", "answers"))
    heading = f"Scores on {rows:,} rows" + (f" and {answers:,} generated answers" if answers else "")
    scores = {name: site.metrics for name, site in sites.items()}
    for table in (tables.score_table(heading, scores, evaluation.scorers), *clinical_tables(scores, evaluation.labels)):
        _titled(table)
    for table in tables.fairness_tables(evaluation.fairness, evaluation.group_fairness, len(sites)):
        _titled(table)
    if answers and not evaluation.scorers:
        print("More metrics: --metric bertscore --metric toxicity --metric label_accuracy")
    print("These scores are exact. No guarantee covers anyone in the files that were scored.")


def show_comparison(result: "CompareResult") -> None:
    print()
    for table in tables.comparison_tables(result.comparison) + audit_tables(result.comparison.audits):
        _titled(table)
    for name, audit in result.comparison.audits.items():
        if audit.reasons:
            print(f"The gate of {name} is {audit.verdict}.", *audit.reasons)
    audited = dict.fromkeys(note for audit in result.comparison.audits.values() for note in audit.notes)
    for line in [*audited, *result.comparison.notes]:
        print(line)
    print(f"Report: {result.report}, beside comparison.json and comparison.csv")


def show_audit(result: "AuditResult") -> None:
    print()
    for table in audit_tables({"": result.audit}):
        _titled(table)
    for line in result.audit.notes:
        print(line)
    if result.audit.verdict == "passed":
        print("The gate is passed.", *result.audit.reasons)
    print("These figures are exact. No guarantee covers them, so keep them with the records.")
    print(f"Report: {result.report}, beside audit.json")


def _titled(table: tables.Table) -> None:
    if table.rows:
        print(table.title)
        print_table(table.header, table.rows)
        if table.note:
            print(f"{table.note}\n")
