"""What every request must pass: the right host and origin, a session, its token against forgery, and a role."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse

from silotune.api.hospital import Hospital
from silotune.console.accounts import Accounts, Session
from silotune.console.tasks import Tasks
from silotune.console.trials import Trials
from silotune.errors import InputError
from silotune.privacy.outbound_log import OutboundLog
from silotune.schema.deployment import split_address
from silotune.schema.site import Console

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # Under `no-referrer` a browser would send no origin with a form.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_LARGEST_FORM = 2**15


@dataclass(frozen=True)
class Services:
    """What the pages share."""

    name: str
    file: Path
    settings: Console
    accounts: Accounts
    trials: Trials
    tasks: Tasks

    @property
    def cookie(self) -> str:
        """A browser sends a host's cookies to all of its ports, and one machine may have several consoles."""
        prefix = "__Host-" if self.settings.certificate else ""
        return f"{prefix}silotune-{split_address(self.settings.listen)[1]}"


class SignedInHospital(Hospital):
    """Its decisions are signed with the name of a console account."""

    def __init__(self, file: Path, name: str) -> None:
        super().__init__(file)
        self._name = name

    def _account(self) -> tuple[str, str]:
        return self._name, "the console"


@dataclass(frozen=True)
class Visit:
    """A request from someone who is signed in."""

    request: Request
    services: Services
    session: Session
    hospital: Hospital
    outbound: OutboundLog
    form: dict[str, str] = field(repr=False)


class SignedOutError(Exception):
    pass


async def check_host_and_origin(request: Request, go_on: Callable[[Request], Awaitable[Response]]) -> Response:
    """Another site's page can neither post here, nor read a page by pointing its own name at this address."""
    settings, host = services_of(request).settings, request.headers.get("host", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    origin = f"{'https' if settings.certificate else 'http'}://{host}"
    response: Response
    if name not in settings.names:
        response = PlainTextResponse("The console does not answer to this name. Add it to `console.hosts`.", 400)
    elif request.method not in ("GET", "HEAD") and request.headers.get("origin", "").lower() != origin:
        response = PlainTextResponse("This form did not come from the console's own page, so nothing was done.", 403)
    else:
        response = await go_on(request)
    response.headers.update(HEADERS)
    return response


def services_of(request: Request) -> Services:
    return request.app.state.services


async def _form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_FORM:
            raise HTTPException(413, "The form is too large, so nothing was done. Go back and shorten it.")
    return dict(parse_qsl(body.decode(errors="replace")))


Form = Annotated[dict[str, str], Depends(_form)]


def _signed_in(request: Request, form: Form) -> Session:
    services = services_of(request)
    token, refreshes = request.cookies.get(services.cookie, ""), "x-refresh" in request.headers
    if (session := services.accounts.session(token, used=not refreshes)) is None:
        raise SignedOutError
    request.state.session = session
    if request.method == "POST" and not secrets.compare_digest(form.get("csrf", "").encode(), session.csrf.encode()):
        raise HTTPException(403, "This form is not from your session, so nothing was done. Open the page again.")
    return session


SignedIn = Annotated[Session, Depends(_signed_in)]


def _visit(request: Request, session: SignedIn, form: Form) -> Visit:
    """Whatever is posted here changes something, so it takes the deciding role."""
    if request.method == "POST" and session.role != "decide":
        raise HTTPException(403, "Your account may look, but not decide. Ask whoever runs the site for that role.")
    services = services_of(request)
    try:
        hospital = SignedInHospital(services.file, session.name)
    except InputError:
        # The cause may quote a line of the file, and so a proxy's password or a secret seed.
        raise HTTPException(503, "The site file cannot be used. `silotune site check` says why.") from None
    return Visit(request, services, session, hospital, OutboundLog.of(hospital.site, hospital.folder), form)


Visiting = Annotated[Visit, Depends(_visit)]
