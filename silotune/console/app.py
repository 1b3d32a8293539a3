"""The console as an application, and serving it."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from silotune.api.hospital import Hospital
from silotune.console.accounts import Accounts
from silotune.console.guard import HEADERS, Services, SignedOutError, check_host_and_origin
from silotune.console.pages import budget, log, models, requests, runs, sign_in
from silotune.console.rendering import render
from silotune.console.store import Store
from silotune.console.tasks import Tasks
from silotune.console.trials import Trials
from silotune.errors import InputError, SilotuneError
from silotune.io.files import full_path
from silotune.privacy.accounting import step_cost
from silotune.privacy.exact import total_precision
from silotune.schema.deployment import split_address
from silotune.schema.site import Console


def create_app(hospital: Hospital, settings: Console) -> FastAPI:
    store, tasks = Store(hospital.site, hospital.folder), Tasks(hospital.file)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(_load_the_accountants)
        yield
        tasks.stop()

    # FastAPI's own pages of documentation would fetch scripts from outside.
    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=lifespan)
    app.state.services = Services(hospital.site.name, hospital.file, settings, Accounts(store), Trials(store), tasks)
    app.middleware("http")(check_host_and_origin)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for page in (sign_in, requests, budget, log, runs, models):
        app.include_router(page.router)
    app.add_exception_handler(SignedOutError, sign_in.ask_to_sign_in)
    for kind in (HTTPException, RequestValidationError, SilotuneError, Exception):
        app.add_exception_handler(kind, _error_page)
    return app


def serve(hospital: Hospital, settings: Console) -> None:
    """Until SIGINT or SIGTERM."""
    app, (host, port) = create_app(hospital, settings), split_address(settings.listen)
    certificate, key = (file and str(full_path(file, hospital.folder)) for file in (settings.certificate, settings.key))
    try:
        if certificate:
            ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(certificate, key, lambda: b"")
    except OSError as error:
        raise InputError(
            f"The console cannot use {certificate} with {key}: {error}. Give a PEM certificate and its key, with no "
            "passphrase."
        ) from None
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"The console cannot listen on {settings.listen}: {error}. Choose another port.") from None
    print(f"The console of {hospital.site.name} is at {settings.url}", flush=True)
    if not app.state.services.accounts.roles():
        print("WARNING: It has no account yet. Make one with `silotune site account add NAME --role decide`.")
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    options = {"log_config": None, "access_log": False, "server_header": False, "proxy_headers": False, "ws": "none"}
    config = uvicorn.Config(app, ssl_certfile=certificate, ssl_keyfile=key, timeout_graceful_shutdown=5, **options)  # type: ignore[arg-type]
    with listener:
        uvicorn.Server(config).run([listener])


def _load_the_accountants() -> None:
    """Their libraries take seconds to import, which would otherwise fall on whoever first opens a request."""
    step_cost(1.0, total_precision(1.0, 1e-5) ** -0.5, 2)


def _error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, text = error.status_code, error.detail if error.status_code != 404 else "There is no such page."
    elif isinstance(error, RequestValidationError):
        status, text = 404, "There is no such page."
    elif isinstance(error, SilotuneError):
        signed_in = hasattr(request.state, "session")
        status, text = 409, str(error) if signed_in else "The console cannot read its accounts. Tell whoever runs it."
    else:
        status, text = 500, "Something went wrong in the console. The site's log says what."
    response = render(request, "error.html", status, text=text)
    response.headers.update(HEADERS)
    return response
