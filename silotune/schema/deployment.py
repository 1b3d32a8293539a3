"""The files of a real federation, and those that its members exchange."""

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from silotune.schema.base import Name, Strict
from silotune.schema.messages import Enrolled, RosterKey

RECORDS = "SILOTUNE_RECORDS"
"""The variable that tells a federation's ServerApp where its records of the sites are."""
STATS = "stats"
"""The value of `ask` in the run config that asks for statistics, and not for the sites' consent."""


def split_address(address: str) -> tuple[str, int]:
    """Raises `ValueError` for anything but a host and a port. Both end up in configuration files."""
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][A-Za-z0-9.-]{0,252})):(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[3]) < 2**16:
        raise ValueError(f"{address!r} is no address. Write a host and a port, such as flower.example.org:8443.")
    return str(ipaddress.IPv6Address(found[1])) if found[1] else found[2], int(found[3])


def _checked(address: str) -> str:
    split_address(address)
    return address


Address = Annotated[str, AfterValidator(_checked)]


class Coordinator(Strict):
    """federation.toml."""

    format: Literal[1] = Field(1, description="The version of this format.")
    address: Address = Field(description="Where hospitals reach the gateway, as `host:port`.")
    listen: Address = Field(description="Where the gateway listens on this host.")
    control_port: int = Field(8000, gt=0, lt=2**16, description="The SuperLink's port, which is on 127.0.0.1 alone.")


class Invitation(Strict):
    """invitation.toml: from the operator to a hospital. It holds no secret."""

    format: Literal[1] = 1
    address: Address
    ca: str


class Card(Strict):
    """card.toml: a site's public keys, for the operator and the other sites."""

    format: Literal[1] = 1
    name: Name
    node_key: str
    roster_key: RosterKey


class Submission(Strict):
    """Which of Flower's runs last took up a job."""

    format: Literal[1] = 1
    flower_run: int


class SiteAnswer(Strict):
    state: Literal["accepts", "waiting for approval", "refuses", "offline", "failed"]
    reason: str = ""
    enrolled: Enrolled | None = None


class Answers(Strict):
    """What the sites say to a job, at no cost to them."""

    format: Literal[1] = 1
    job: str
    """The digest that the sites approve."""
    sites: dict[str, SiteAnswer]
    conflict: str | None = None
    """Why the sites that accept could not train together."""
    warnings: list[str] = []

    @property
    def accepted(self) -> bool:
        return not self.conflict and all(site.state == "accepts" for site in self.sites.values())

    @property
    def undecided(self) -> list[str]:
        """The sites that have yet to decide, if nothing else stands in the way."""
        waiting = [name for name, site in self.sites.items() if site.state == "waiting for approval"]
        willing = sum(site.state == "accepts" for site in self.sites.values())
        return waiting if not self.conflict and willing + len(waiting) == len(self.sites) else []


State = Literal["stopped", "connecting", "online", "offline"]


class SiteState(Strict):
    """Beside the ledger, while `site start` runs. The file's modification time says when it last held."""

    format: Literal[1] = 1
    state: State
    detail: str


class WorkerReport(Strict):
    """From a site's worker to its supervisor, after each heartbeat and each call that fails."""

    node: int | None
    """The node's id, from its activation until it has signed off."""
    ready: bool = False
    cause: str | None = None
    """Why the last call failed."""
