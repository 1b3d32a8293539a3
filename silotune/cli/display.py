"""Plans and results as tables."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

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
    summary = result.summary
    if summary.task == "generation":
        columns = {"Loss": "loss"}
    else:
        columns = {"Macro-F1": "macro_f1", "(majority)": "majority_macro_f1"}
        columns |= {"Accuracy": "accuracy", "(majority) ": "majority_accuracy"}
    rows = []
    for name, site in summary.sites.items():
        rows.append(
            [name, *(_number(getattr(site.metrics, key, None)) for key in columns.values()), site.privacy.statement]
        )
        for label, scores in ((site.metrics and site.metrics.labels) or {}).items():
            rows.append([f"  {label}", _number(scores.macro_f1), "", _number(scores.accuracy), "", ""])
    _table(["Site", *columns, "Guarantee"], rows)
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
