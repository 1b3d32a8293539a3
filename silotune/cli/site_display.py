"""A site's jobs, ledger and own comparison, for the terminal."""

import json
from collections.abc import Sequence
from pathlib import Path

import typer

from silotune.cli.terminal import print_table
from silotune.deploy.review import JobRequest, RunCost, Statement
from silotune.privacy.statement import condition
from silotune.report.tables import number, ranged, score_table, title
from silotune.schema.evidence import Sent
from silotune.schema.spec import SHORT
from silotune.schema.study import OwnComparison

_STATES = {"waiting": "WAITING FOR APPROVAL", "approved": "approved", "used": "has run", "rejected": "rejected"}
_ARMS = {"base": "the base model", "local": "training only here", "tuned": "itself tuned further here"}


def show_jobs(requests: Sequence[JobRequest], *, whole: bool, as_json: bool) -> None:
    if as_json:
        print(json.dumps([request.model_dump(mode="json") for request in requests], indent=2))
        return
    for request in requests:
        print(f"{request.digest[:SHORT]}  {_STATES[request.state]}, since {request.asked} UTC")
        if whole or request.state in ("waiting", "approved"):
            for heading, text in request.plan.items():
                print(f"    {heading:12}{text}")
            _show_trial(request)
        else:
            print(f"    {request.plan['Model']}")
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
            print(f"    {heading:12}{text}")
    elif "Now refused" not in request.plan:
        print(f"  `silotune site jobs {request.digest[:SHORT]}` tries it on this site's own data.")
    for concern in request.concerns:
        print(f"    {'WARNING':12}{concern}")


def show_ledger(found: Statement, entries: Sequence[Sent], head: str, *, last: int, as_json: bool) -> None:
    if as_json:
        log = [entry.model_dump(mode="json") for entry in entries]
        print(json.dumps(found.model_dump(mode="json") | {"log": log, "last_hash": head}, indent=2))
        return
    for name, each in found.populations.items():
        state = "VOID, since a run had no guarantee" if each.void else f"{each.used:.1%} used"
        bound = f"lifetime epsilon {each.epsilon:g}, delta {each.delta:g}" if each.epsilon else "no lifetime budget"
        print(f"{name}: {bound} for each {each.unit}; {state}.", *each.conditions, sep="\n    ")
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
                *(" ".join(filter(None, (entry.kind, entry.rule, entry.label and "masked"))), str(entry.round or "-")),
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


def _epsilon(run: RunCost) -> str:
    if not (run.dishonest_sites and run.epsilon):
        return number(run.epsilon, "g")
    return f"{run.epsilon:g} if {condition(run.dishonest_sites)}, else {number(run.epsilon_if_all_collude, 'g')}"
