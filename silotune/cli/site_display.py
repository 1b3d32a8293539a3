"""A site's ledger and own comparison, for the terminal."""

import json
from collections.abc import Sequence
from pathlib import Path

from silotune.cli.terminal import print_table
from silotune.deploy.spending import lifetime_meaning
from silotune.privacy.statement import condition
from silotune.report.findings import findings_in_use, lead_in_words
from silotune.report.tables import number, score_table
from silotune.schema.evidence import Sent
from silotune.schema.review import RunCost, Statement
from silotune.schema.spec import SHORT
from silotune.schema.study import OwnComparison


def show_ledger(found: Statement, entries: Sequence[Sent], head: str, *, last: int, as_json: bool) -> None:
    if as_json:
        log = [entry.model_dump(mode="json") for entry in entries]
        print(json.dumps(found.model_dump(mode="json") | {"log": log, "last_hash": head}, indent=2))
        return
    for name, each in found.populations.items():
        state = "VOID, because a run had no guarantee" if each.void else f"{each.used:.1%} used"
        bound = f"lifetime epsilon {each.epsilon:g}, delta {each.delta:g}" if each.epsilon else "no lifetime budget"
        said = filter(None, [lifetime_meaning(each), *each.conditions])
        print(f"{name}: {bound} for each {each.unit}; {state}.", *said, sep="\n    ")
    if found.runs:
        rows = [
            [
                *(run.run[:12], (run.job or "-")[:SHORT], run.began, run.population, ", ".join(run.mechanisms)),
                *(f"{run.steps:,}", _epsilon(run), number(run.lifetime_share, ".1%")),
            ]
            for run in found.runs
        ]
        print_table(["Run", "Job", "Began (UTC)", "Population", "Mechanism", "Steps", "Epsilon", "Lifetime"], rows, 5)
    print(f"The log has {len(entries):,} lines, and is intact.{' The site is paused.' if found.paused else ''}")
    if entries and last:
        rows = [
            [
                *(str(entry.number), entry.at[:19], (entry.job or "-")[:12], (entry.run or "-")[:12]),
                *(_what(entry), str(entry.round or "-")),
                *(f"{entry.bytes:,}", entry.digest[:12]),
            ]
            for entry in entries[-last:]
        ]
        print_table(["Line", "When (UTC)", "Job", "Run", "What left", "Round", "Bytes", "Digest"], rows, 5)


def show_own_comparison(result: OwnComparison, folder: Path) -> None:
    table = score_table("", {name: arm.metrics for name, arm in result.arms.items()}, result.scorers)
    print_table(["Model", *table.header[1:]], table.rows)
    print("The joint model is the one called `federated`.")
    print(*filter(None, (lead_in_words(result, name) for name in result.arms)), *findings_in_use(result), sep="\n")
    print(f"The figures, and the `local` and `tuned` models, carry no guarantee. Keep them here: {folder}")


def _what(entry: Sent) -> str:
    if entry.signature:
        return f"nothing: {entry.rule} by {entry.signature.who}"
    return " ".join(filter(None, (entry.kind, entry.rule, entry.label and "masked")))


def _epsilon(run: RunCost) -> str:
    if not (run.dishonest_sites and run.epsilon):
        return number(run.epsilon, "g")
    return f"{run.epsilon:g} if {condition(run.dishonest_sites)}, else {number(run.epsilon_if_all_collude, 'g')}"
