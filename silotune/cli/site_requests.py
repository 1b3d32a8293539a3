"""The jobs that were asked of a site, for the terminal. It imports little, so that a long list is still quick."""

import json
import shutil
import sys
from collections.abc import Sequence

import typer
from rich.console import Console
from rich.text import Text

from silotune.errors import InputError
from silotune.schema.review import COST, PENDING, REFUSED, Decision, JobRequest
from silotune.schema.spec import CLAIMS, SHORT

_STATES = {"waiting": "WAITING FOR APPROVAL", "approved": "approved", "used": "has run", "rejected": "rejected"}
_INDENT = " " * 16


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
        _show_decisions(request.decisions if whole else request.decisions[-1:])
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


def warn_of_earlier_decision(request: JobRequest, *, ask: bool) -> None:
    """A script may approve a job again unasked, but a person may not know what a colleague has done."""
    done = (
        "was rejected, and this undoes that" if request.state == "rejected" else "has run, and this permits another run"
    )
    print(f"The job {done}.")
    _show_decisions(request.decisions[-1:])
    if ask and not typer.confirm("Go on?"):
        raise InputError("The job is not approved.")


def _show_decisions(decisions: Sequence[Decision]) -> None:
    for decision in decisions:
        who, via, why = decision.signature.who, decision.signature.via, decision.signature.why
        _line(decision.action.title(), f"by {who} ({via}) at {decision.at[:19]} UTC: {why or 'no reason was given'}")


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
