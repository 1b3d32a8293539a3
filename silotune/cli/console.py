"""`silotune site console` and `silotune site account`."""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

import silotune
from silotune.cli.options import HERE, SiteFile, group
from silotune.errors import InputError

if TYPE_CHECKING:
    from silotune.console.accounts import Accounts

accounts = group("Manage who may sign in to the console.")

AccountName = Annotated[str, typer.Argument(metavar="NAME", hidden=True)]


class _Role(StrEnum):
    view = "view"
    decide = "decide"


def console(
    site: SiteFile = HERE,
    listen: Annotated[
        str | None,
        typer.Option(help="Where to listen, as host:port. Default: the site file's address, or 127.0.0.1:8470."),
    ] = None,
) -> None:
    """Serve the web page on which the privacy officer reads requests and decides."""
    from pydantic import ValidationError

    from silotune.console.app import serve
    from silotune.io.files import describe
    from silotune.schema.site import Console

    hospital = silotune.Hospital(site)
    given = (hospital.site.console or Console()).model_dump() | ({"listen": listen} if listen else {})
    try:
        settings = Console.model_validate(given)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    serve(hospital, settings)


@accounts.command()
def add(
    name: AccountName,
    role: Annotated[_Role, typer.Option(help="`view` may read every page, and `decide` may also act.")] = _Role.view,
    site: SiteFile = HERE,
) -> None:
    """Make an account for one person. The password is asked for, or read from standard input."""
    _accounts(site).add(name, role.value, _password())
    print(f"{name} can sign in to the console, and may {role.value}.")


@accounts.command()
def password(name: AccountName, site: SiteFile = HERE) -> None:
    """Set a new password, and sign the account out everywhere."""
    _accounts(site).set_password(name, _password())
    print(f"{name} has a new password.")


@accounts.command()
def remove(name: AccountName, site: SiteFile = HERE) -> None:
    """Remove an account and end its sessions. Its decisions stay in the log."""
    _accounts(site).remove(name)
    print(f"{name} can no longer sign in.")


@accounts.command("list")
def list_accounts(site: SiteFile = HERE) -> None:
    """List the accounts and their roles."""
    lines = [f"{name}: {role}" for name, role in _accounts(site).roles().items()]
    print("\n".join(lines) or "There is no account. Make one with `silotune site account add NAME --role decide`.")


def _accounts(site: SiteFile) -> "Accounts":
    from silotune.console.accounts import Accounts
    from silotune.console.store import Store

    hospital = silotune.Hospital(site)
    return Accounts(Store(hospital.site, hospital.folder))


def _password() -> str:
    """Never an option, which other users could read in the list of processes."""
    if sys.stdin.isatty():
        return typer.prompt("Password", hide_input=True, confirmation_prompt=True)
    return sys.stdin.readline().rstrip("\r\n")
