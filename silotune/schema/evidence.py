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


class Sent(Strict):
    """A line of a site's log, written before the reply leaves."""

    format: Literal[1] = 1
    number: int
    previous: str
    """The SHA-256 of the line before."""
    at: str
    kind: str
    """Of the answer; `break`, where a lost log was given up; or `assumption`, where a lifetime took on a condition."""
    rule: str | None = None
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
