"""Each population's lifetime budget, over time."""

import threading
from dataclasses import dataclass
from datetime import UTC, datetime

from fastapi import APIRouter, Response

from silotune.console.guard import Visiting
from silotune.console.rendering import PageNumber, Paging, show
from silotune.deploy.activity import specs_of
from silotune.deploy.spending import lifetime_meaning, room_for_jobs, spending
from silotune.report.charts import Chart, left_over_time
from silotune.schema.review import Lifetime

router = APIRouter()

_ON_A_PAGE = 20
# Matplotlib's settings belong to the whole process.
_drawing = threading.Lock()


@dataclass(frozen=True)
class _Population:
    lifetime: Lifetime
    meaning: str
    room: list[tuple[str, float, int]]
    chart: Chart | None


@router.get("/budget")
def budget(visit: Visiting, page: PageNumber = 1) -> Response:
    site, ledger = visit.hospital.site, visit.outbound.ledger
    found, over_time = spending(site, visit.outbound)
    populations = {}
    for name, lifetime in found.populations.items():
        bounded, chart = lifetime.epsilon is not None and not lifetime.void, None
        if bounded and over_time[name]:
            with _drawing:
                points = [(datetime.fromisoformat(at).replace(tzinfo=UTC), 1 - used) for at, used in over_time[name]]
                chart = left_over_time(points, datetime.now(UTC))
        room = room_for_jobs(site, ledger, name, found) if bounded else []
        populations[name] = _Population(lifetime, lifetime_meaning(lifetime), room, chart)
    runs = found.runs[::-1][(page - 1) * _ON_A_PAGE :][:_ON_A_PAGE]
    specs, paging = specs_of(ledger, [run.run for run in runs]), Paging(page, _ON_A_PAGE, len(found.runs))
    return show(visit, "budget.html", populations=populations, runs=runs, specs=specs, paging=paging)
