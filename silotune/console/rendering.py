"""Templates, and what every page is given."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import urlencode

import jinja2
from fastapi import Query, Request
from fastapi.responses import HTMLResponse, RedirectResponse
from rich.filesize import decimal

from silotune.console.guard import Visit, services_of
from silotune.privacy.approvals import Approvals
from silotune.privacy.flood import was_flooded
from silotune.schema.spec import CLAIMS, SHORT

PageNumber = Annotated[int, Query(ge=1, le=10**7)]

_DONE = {
    "approved": "You approved the job, for one run.",
    "rejected": "You rejected the job. The site takes no further part in it.",
    "cleared": "You rejected those requests.",
    "paused": "You paused the site.",
    "unpaused": "The site answers again.",
}


@dataclass(frozen=True)
class Paging:
    number: int
    size: int
    total: int
    key: str = "page"

    @property
    def last(self) -> int:
        return max(1, math.ceil(self.total / self.size))


def _when(stamp: str | datetime) -> str:
    """Every time that a site stores is in UTC."""
    moment = datetime.fromisoformat(stamp) if isinstance(stamp, str) else stamp
    return f"{moment.day} {moment:%b %Y, %H:%M} UTC"


def _share(value: float) -> str:
    return "under 0.1%" if 0 < value < 0.0005 else f"{value:.1%}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("silotune.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_templates.filters |= {
    "when": _when,
    "share": _share,
    "short": lambda digest: digest[:SHORT],
    "commas": "{:,}".format,
    "size": decimal,
}
_templates.globals["CLAIMS"] = CLAIMS


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    def link(**changes: object) -> str:
        """This page, with some of its parameters changed."""
        return "?" + urlencode({**request.query_params, "done": "", **changes})

    # A link can claim anything, so a page confirms an action only if it finds the result.
    done = request.query_params.get("done", "")
    common = {
        "site_name": services_of(request).name,
        "session": getattr(request.state, "session", None),
        "done": _DONE[done] if values.get("true_now", {}).get(done) else None,
        "link": link,
        "error": None,
        "standing": None,
    }
    return HTMLResponse(_templates.get_template(template).render(common | values), status)


def show(visit: Visit, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    approvals = Approvals(visit.outbound.ledger)
    standing = {
        "paused": approvals.paused,
        "flooded": was_flooded(visit.outbound),
        "waiting": approvals.page(["waiting"], 0, 0)[1],
    }
    return render(visit.request, template, status, standing=standing, decides=visit.session.role == "decide", **values)


def go_to(path: str) -> RedirectResponse:
    return RedirectResponse(path, 303)
