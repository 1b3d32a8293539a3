"""The two records that can show a ledger to be out of date: the site's log, and the server's."""

from typing import Literal

from silotune.schema.base import Count, Name, Strict, added
from silotune.schema.messages import Event
from silotune.schema.settings import MechanismName


class Spending(Strict):
    """All that one run has cost so far."""

    population: str
    events: list[Event]
    unbounded: dict[MechanismName, Count] = {}
    """Steps that had no guarantee."""
    mechanism: MechanismName | None = added(None)
    """None where it is not known, as in the lines of version 0.1."""
    exact_scores: bool = added(False)


Action = Literal["approved", "rejected", "paused", "unpaused"]
DECISION = "decision"


class Signature(Strict):
    """Who made a decision, and why. It stays at the site."""

    who: str
    via: str
    """How the site knows that: from a console account, or from an account of the operating system."""
    why: str


class Sent(Strict):
    """A line of a site's log. That of a reply is written before the reply leaves."""

    format: Literal[1] = 1
    number: int
    previous: str
    """The SHA-256 of the line before."""
    at: str
    kind: str
    """Of the answer. Nothing left with these: `decision`, a person's; `break`, where a lost log was given up;
    `assumption`, where a lifetime took on a condition; and `flood`, where the site stopped taking requests."""
    rule: str | None = None
    """Of a refusal, or a decision's action."""
    run: str | None = None
    job: str | None = None
    round: int = 0
    bytes: int = 0
    digest: str = ""
    label: str | None = None
    """Of the masks, under a secure sum."""
    masked: str | None = None
    """The digest of the tensors alone that went out under that label."""
    charges: int
    """How many the ledger held."""
    spent: Spending | None = None
    signature: Signature | None = added(None)


class RecordedRun(Strict):
    dataset: Name
    events: list[Event]
    unbounded: dict[MechanismName, Count] = {}
    mechanism: MechanismName | None = added(None)
    exact_scores: bool = added(False)


class SiteRecord(Strict):
    """What a server has heard from one site, over all its jobs."""

    format: Literal[1] = 1
    site: Name
    charges: int = 0
    runs: dict[str, RecordedRun] = {}
