"""Signing in and out."""

import re
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response

from silotune.console.accounts import TooManyGuessesError
from silotune.console.guard import Form, SignedIn, services_of
from silotune.console.rendering import go_to, render

router = APIRouter()

_OWN_PAGE = re.compile(r"(/[a-z0-9]+)+")


def ask_to_sign_in(request: Request, _: Exception) -> Response:
    if request.method == "POST":
        return _form(request, 401, "", "Your session has ended, so nothing was done. Sign in, and try again.")
    return go_to(
        "/sign-in" + (f"?{urlencode({'next': path})}" if _OWN_PAGE.fullmatch(path := request.url.path) else "")
    )


@router.get("/sign-in")
def form(request: Request) -> Response:
    return _form(request, 200, "", None)


@router.post("/sign-in")
def sign_in(request: Request, form: Form) -> Response:
    services, name = services_of(request), form.get("name", "").strip()
    try:
        token = services.accounts.sign_in(name, form.get("password", ""), request.client.host if request.client else "")
    except TooManyGuessesError as error:
        return _form(request, 429, name, str(error))
    if token is None:
        return _form(request, 401, name, "The name or the password is wrong.")
    response = go_to(_next(request) or "/")
    response.set_cookie(services.cookie, token, httponly=True, samesite="strict", secure=_is_secure(request))
    return response


@router.post("/sign-out")
def sign_out(request: Request, _: SignedIn) -> Response:
    services, response = services_of(request), go_to("/sign-in")
    services.accounts.sign_out(request.cookies[services.cookie])
    response.delete_cookie(services.cookie, secure=_is_secure(request))
    return response


def _form(request: Request, status: int, name: str, error: str | None) -> Response:
    empty = not services_of(request).accounts.roles()
    return render(request, "sign_in.html", status, name=name, error=error, no_accounts=empty, next=_next(request))


def _next(request: Request) -> str:
    return wanted if _OWN_PAGE.fullmatch(wanted := request.query_params.get("next", "")) else ""


def _is_secure(request: Request) -> bool:
    return services_of(request).settings.certificate is not None
