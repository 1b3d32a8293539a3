"""Runs as they go, the connection, and the pause."""

from fastapi import APIRouter, Response

from silotune.console.guard import Visiting
from silotune.console.pages.requests import reason_of
from silotune.console.rendering import PageNumber, Paging, go_to, show
from silotune.deploy import node
from silotune.deploy.activity import run_states
from silotune.privacy.approvals import Approvals

router = APIRouter()

_ON_A_PAGE = 10


@router.get("/runs")
def runs(visit: Visiting, page: PageNumber = 1) -> Response:
    site, folder, ledger = visit.hospital.site, visit.hospital.folder, visit.outbound.ledger
    found, total = run_states(site, folder, ledger, (page - 1) * _ON_A_PAGE, _ON_A_PAGE)
    values = {"runs": found, "health": node.health(site, folder), "last_pause": Approvals(ledger).last_pause()}
    paused = Approvals(ledger).paused
    return show(
        visit,
        "runs.html",
        true_now={"paused": paused, "unpaused": not paused},
        paging=Paging(page, _ON_A_PAGE, total),
        **values,
    )


@router.post("/pause")
def pause(visit: Visiting) -> Response:
    visit.hospital.pause(reason=reason_of(visit))
    return go_to("/runs?done=paused")


@router.post("/unpause")
def unpause(visit: Visiting) -> Response:
    visit.hospital.pause(False, reason=reason_of(visit))
    return go_to("/runs?done=unpaused")
