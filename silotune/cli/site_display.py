"""A site's jobs, ledger and own comparison, for the terminal."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text

from silotune.cli.terminal import print_table
from silotune.privacy.statement import condition
from silotune.report.tables import number, ranged, score_table, title
from silotune.schema.evidence import Sent
from silotune.schema.review import COST, PENDING, REFUSED, JobRequest, RunCost, Statement
from silotune.schema.spec import CLAIMS, SHORT
from silotune.schema.study import OwnComparison

_STATES = {"waiting": "WAITING FOR APPROVAL", "approved": "approved", "used": "has run", "rejected": "rejected"}
_INDENT = " " * 16
_ARMS = {"base": "the base model", "local": "training only here", "tuned": "itself tuned further here"}


def show_jobs(requests: Sequence[JobRequest], *, whole: bool, as_json: bool) -> None:
    if as_json:
        print(json.dumps([request.model_dump(mode="json") for request in requests], indent=2))
        return
    for request in requests:
        print(f"{request.digest[:SHORT]}  {_STATES[request.state]}, since {request.asked} UTC")
        planned = whole or (request.state in PENDING and bool({COST, REFUSED} & request.plan.keys()))
        claims = request.spec.claims
        for key, heading in CLAIMS.items():
            if planned or (key == "purpose" and key in claims):
                _line(
                    heading.split()[-1].title(),
                    f'The operator says: "{claims[key]}"' if key in claims else "None is given.",
                )
        for heading, text in request.plan.items():
            if planned or heading == "Model":
                _line(heading, text)
        for decision in request.decisions[-(len(request.decisions) if whole else 1) :]:
            who, via, why = decision.signature.who, decision.signature.via, decision.signature.why
            _line(
                decision.action.title(), f"by {who} ({via}) at {decision.at[:19]} UTC: {why or 'no reason was given'}"
            )
        if planned or request.state in PENDING:
            _show_trial(request)
        print(json.dumps(request.spec.model_dump(mode="json", exclude_none=True), indent=2) if whole else "")
    if any(request.state == "waiting" for request in requests):
        print("Decide with `silotune site approve DIGEST` or `silotune site reject DIGEST`.")
    elif not requests:
        print("No job has been asked of this site.")


def confirmed(request: JobRequest) -> bool:
    _show_trial(request)
    return typer.confirm("A budget is never refunded. Approve the job all the same?")


def _show_trial(request: JobRequest) -> None:
    if request.trial:
        print("  Tried on this site's own data. None of this is sent.")
        for heading, text in request.trial.findings.items():
            _line(heading, text)
        for detail in request.trial.details:
            print(f"{_INDENT}{detail}")
    elif REFUSED not in request.plan:
        print(f"  `silotune site jobs {request.digest[:SHORT]}` tries it on this site's own data.")
    for concern in request.concerns:
        _line("WARNING", concern)


def _line(heading: str, text: str) -> None:
    """In a terminal it is wrapped here, so that no words of the operator's can come to stand where a heading does."""
    start = f"    {heading:12}"
    if sys.stdout.isatty():
        room = max(20, shutil.get_terminal_size().columns - len(start))
        text = f"\n{_INDENT}".join(line.plain.rstrip() for line in Text(text).wrap(Console(), room))
    print(start + text)


def show_ledger(found: Statement, entries: Sequence[Sent], head: str, *, last: int, as_json: bool) -> None:
    from silotune.deploy.spending import lifetime_meaning

    if as_json:
        log = [entry.model_dump(mode="json") for entry in entries]
        print(json.dumps(found.model_dump(mode="json") | {"log": log, "last_hash": head}, indent=2))
        return
    for name, each in found.populations.items():
        state = "VOID, since a run had no guarantee" if each.void else f"{each.used:.1%} used"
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
    for name, arm in result.arms.items():
        if arm.federated_is:
            lead = ranged(arm.federated_minus_this, "+.3f")
            print(f"The federated adapter against {_ARMS[name]}: {title(result.metric)} {lead}, {arm.federated_is}.")
    print(f"The figures, and the `local` and `tuned` models, carry no guarantee. Keep them here: {folder}")


def _what(entry: Sent) -> str:
    if entry.signature:
        return f"nothing: {entry.rule} by {entry.signature.who}"
    return " ".join(filter(None, (entry.kind, entry.rule, entry.label and "masked")))


def _epsilon(run: RunCost) -> str:
    if not (run.dishonest_sites and run.epsilon):
        return number(run.epsilon, "g")
    return f"{run.epsilon:g} if {condition(run.dishonest_sites)}, else {number(run.epsilon_if_all_collude, 'g')}"
