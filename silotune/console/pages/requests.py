"""The jobs that were asked of the site, the decision on each, and its record."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Response

from silotune.api.hospital import LONGEST_REASON
from silotune.console.guard import Visit, Visiting
from silotune.console.rendering import PageNumber, Paging, go_to, show
from silotune.console.trials import basis_of
from silotune.deploy.activity import approving_rules
from silotune.deploy.outline import outline
from silotune.errors import InputError
from silotune.privacy.approvals import Approvals, UnknownJobError
from silotune.privacy.consent import ChangedError
from silotune.privacy.ledger import LedgerError
from silotune.schema.base import one_line
from silotune.schema.review import COST, REFUSED, WHY, JobRequest, State

router = APIRouter()

Digest = Annotated[str, Path(pattern=r"^[0-9a-f]{64}$")]
_ON_A_PAGE, _LONGEST_SETTINGS = 10, 20_000
_GROUPS: dict[str, list[State]] = {"waiting": ["waiting"], "approved": ["approved"], "past": ["used", "rejected"]}


@router.get("/")
def listing(visit: Visiting, waiting: PageNumber = 1, approved: PageNumber = 1, past: PageNumber = 1) -> Response:
    approvals, groups = Approvals(visit.outbound.ledger), {}
    for (name, states), number in zip(_GROUPS.items(), (waiting, approved, past), strict=True):
        found, total = approvals.page(states, (number - 1) * _ON_A_PAGE, _ON_A_PAGE)
        groups[name] = [outline(each) for each in found], Paging(number, _ON_A_PAGE, total, name)
    flood = approvals.new_digests() if groups["waiting"][1].total > _ON_A_PAGE else []
    return show(visit, "requests.html", groups=groups, flood=flood, true_now={"cleared": True})


@router.post("/requests/reject")
def reject_those_listed(visit: Visiting) -> Response:
    """Only those that waited when the page was shown, still do, and have no run that this would end."""
    why, waiting = reason_of(visit), set(Approvals(visit.outbound.ledger).new_digests())
    for digest in waiting.intersection(visit.form.get("digests", "").split()):
        visit.hospital.reject(digest, reason=why)
    return go_to("/?done=cleared")


@router.get("/requests/{digest}")
def detail(visit: Visiting, digest: Digest) -> Response:
    return _detail(visit, _request(visit, digest))


@router.post("/requests/{digest}/trial")
def try_it(visit: Visiting, digest: Digest) -> Response:
    visit.services.tasks.start("trial", _request(visit, digest).digest)
    return go_to(f"/requests/{digest}#trial")


@router.post("/requests/{digest}/approve")
def approve(visit: Visiting, digest: Digest) -> Response:
    request, form = _request(visit, digest), visit.form
    try:
        if (form.get("digest"), form.get("shown")) != (digest, _fingerprint(request)):
            raise ChangedError("The request has changed since you opened it, so it is not approved. Read it again.")
        why = reason_of(visit)
        if request.trial is None or REFUSED in request.plan:
            raise InputError("The job has not been tried on this site's data as it is now. Run the trial first.")
        if request.concerns and form.get("confirm") != _sealed(request.concerns):
            raise InputError("The job has warnings. Read them, and tick the box to approve it all the same.")
        visit.hospital.approve(request, confirm=True, reason=why)
    except LedgerError:
        raise
    except InputError as error:
        return _detail(visit, _request(visit, digest), 409 if isinstance(error, ChangedError) else 422, str(error))
    return go_to(f"/requests/{digest}?done=approved")


@router.post("/requests/{digest}/reject")
def reject(visit: Visiting, digest: Digest) -> Response:
    try:
        why = reason_of(visit)
    except InputError as error:
        return _detail(visit, _request(visit, digest), 422, str(error))
    visit.hospital.reject(_request(visit, digest), reason=why)
    return go_to(f"/requests/{digest}?done=rejected")


@router.get("/requests/{digest}/record/{line}")
def record(visit: Visiting, digest: Digest, line: int) -> Response:
    """Everything on it is checked against the log, which holds the decision and the hash of what was shown."""
    entry, line_hash = visit.outbound.line(line)
    if not (entry and entry.signature and entry.job == digest):
        raise HTTPException(404)
    approvals = Approvals(visit.outbound.ledger)
    shown = approvals.shown(entry)
    job = shown or outline(approvals.find(digest))
    return show(visit, "record.html", job=job, lost=not shown, entry=entry, line_hash=line_hash, now=datetime.now(UTC))


def reason_of(visit: Visit) -> str:
    if not (why := one_line(visit.form.get("reason", ""))):
        raise InputError("Nothing was done, because a decision needs a reason. Write one.")
    if len(why) > LONGEST_REASON:
        raise InputError(f"Nothing was done, because a reason has at most {LONGEST_REASON:,} characters. Shorten it.")
    return why


def _request(visit: Visit, digest: str) -> JobRequest:
    try:
        application = Approvals(visit.outbound.ledger).find(digest)
    except UnknownJobError:
        raise HTTPException(404) from None
    try:
        request = visit.hospital.request(digest)
    except LedgerError as error:
        # With a damaged log a job has no terms, but it can still be rejected.
        request = outline(application)
        return request.model_copy(update={"plan": request.plan | {REFUSED: str(error)}})
    trial = visit.services.trials.get(digest, basis_of(visit.hospital))
    return request.with_trial(trial) if trial and REFUSED not in request.plan else request


def _detail(visit: Visit, request: JobRequest, status: int = 200, error: str | None = None) -> Response:
    settings = json.dumps(request.spec.model_dump(mode="json", exclude_none=True), indent=2)
    return show(
        visit,
        "request.html",
        status,
        job=request,
        true_now={"approved": request.state in ("approved", "used"), "rejected": request.state == "rejected"},
        error=error,
        reason=visit.form.get("reason", ""),
        shown=_fingerprint(request),
        confirmation=_sealed(request.concerns),
        task=visit.services.tasks.latest("trial", request.digest),
        rules=approving_rules(visit.outbound.ledger, request.digest),
        settings=settings[:_LONGEST_SETTINGS],
        cut=len(settings) > _LONGEST_SETTINGS,
    )


def _fingerprint(request: JobRequest) -> str:
    """Of the job, its standing and its terms. What is spent moves with every round of another run, so that is left
    out, and the record has it as it was at the decision."""
    terms = {heading: text for heading, text in request.plan.items() if heading not in (COST, WHY)}
    cost = request.cost and (request.cost.lifetime_epsilon, request.cost.conditions)
    return _sealed([request.digest, request.state, request.runs, len(request.decisions), terms, cost])


def _sealed(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
