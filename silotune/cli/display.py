"""Plans and results as tables."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from silotune.schema.messages import Scores
from silotune.server_app.lines import notes, shared_lines

if TYPE_CHECKING:
    from silotune.api.planning import JobPlan
    from silotune.api.running import RunResult


def show_plan(plan: "JobPlan") -> None:
    rows = [
        [
            name,
            f"{site.size:,}{'' if site.size_declared else '*'}",
            f"{site.batch_size:,}",
            f"{site.steps:,}",
            _number(site.noise_multiplier, ".2f"),
            _number(site.lifetime_share, ".0%"),
            decimal(site.bytes_per_round),
            site.guarantee,
        ]
        for name, site in plan.sites.items()
    ]
    print(f"{plan.model}: {plan.trainable_weights:,} trainable weights, {plan.rounds} rounds")
    _table(["Site", "Units", "Batch", "Steps", "Noise", "Lifetime", "A round", "Guarantee"], rows)
    if any(site.epsilon for site in plan.sites.values()):
        print("Noise is in clipping norms. Lifetime is the share of the site's lifetime budget that this job takes.")
    if not all(site.size_declared for site in plan.sites.values()):
        print("* The true count, which is then treated as public. Set `size` to declare a round figure.")
    for line in shared_lines(plan.shared_records) + plan.warnings:
        print(line)


def show_result(result: "RunResult") -> None:
    summary, generates = result.summary, result.summary.task == "generation"
    rows = []
    for name, site in summary.sites.items():
        scores = site.metrics or Scores()
        if generates:
            figures = [scores.loss, (site.initial_metrics or Scores()).loss]
        else:
            figures = [scores.macro_f1, scores.majority_macro_f1, scores.accuracy, scores.majority_accuracy]
        rows.append([name, *map(_number, figures), site.privacy.statement])
        for label, each in (scores.labels or {}).items():
            rows.append([f"  {label}", _number(each.macro_f1), "", _number(each.accuracy), "", ""])
    titles = ["Loss", "before"] if generates else ["Macro-F1", "majority", "Accuracy", "majority"]
    _table(["Site", *titles, "Guarantee"], rows)
    for line in notes(summary):
        print(line)
    print(f"Adapter: {result.adapter}")


def _table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in header:
        table.add_column(title, justify="left" if title in (header[0], header[-1]) else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    # Names are the user's text, not markup. A log has no width to fit.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)
