"""The jobs that were asked of a site, and where each stands. `consent.py` changes that."""

import hashlib
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from silotune.errors import InputError, RefusalError
from silotune.privacy.ledger import Ledger
from silotune.schema.evidence import Action, Sent, Signature
from silotune.schema.review import Decision, JobRequest, State
from silotune.schema.spec import SHORT, JobSpec

WAITING = "approval"
"""The rule of a refusal that the site may yet lift."""
PAUSED = "paused"


class UnknownJobError(InputError):
    pass


@dataclass(frozen=True)
class Application:
    digest: str
    spec: JobSpec
    state: State
    asked: str
    runs: list[str]
    decisions: list[Decision]


class Approvals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def all(self) -> list[Application]:
        """Oldest first."""
        with self._ledger.transaction() as db:
            return applications(db, "ORDER BY at, rowid")

    def page(self, states: Sequence[State], skip: int, most: int) -> tuple[list[Application], int]:
        """Some of those in these states, newest first, and how many there are."""
        among = f"WHERE state IN ({', '.join('?' * len(states))})"
        with self._ledger.transaction() as db:
            found = applications(db, f"{among} ORDER BY at DESC, rowid DESC LIMIT ? OFFSET ?", *states, most, skip)
            return found, db.execute(f"SELECT COUNT(*) FROM approvals {among}", states).fetchone()[0]

    def find(self, start: str) -> Application:
        """The one job whose digest starts like this. An operator could forge a match for a shorter start."""
        given = start.strip().lower()
        with self._ledger.transaction() as db:
            found = applications(db, "WHERE digest >= ? AND digest < ? LIMIT 2", given, f"{given}g")
        if len(given) < SHORT or len(found) != 1:
            raise UnknownJobError(f"'{start}' names no single job. Give a digest as `silotune site jobs` shows it.")
        return found[0]

    def new_digests(self) -> list[str]:
        """Of the jobs that wait, and have never run."""
        query = "SELECT digest FROM approvals WHERE state = 'waiting' AND digest NOT IN (SELECT digest FROM runs)"
        with self._ledger.transaction() as db:
            return [digest for (digest,) in db.execute(query)]

    def shown(self, decision: Sent) -> JobRequest | None:
        """The job as it stood before whoever made this decision, if the ledger has what the log's line vouches for."""
        with self._ledger.transaction() as db:
            rows = db.execute("SELECT shown FROM decisions WHERE job = ? AND shown NOTNULL", (decision.job,)).fetchall()
        kept = next((text for (text,) in rows if hashlib.sha256(text.encode()).hexdigest() == decision.digest), None)
        return JobRequest.model_validate_json(kept) if kept else None

    @property
    def paused(self) -> bool:
        with self._ledger.transaction() as db:
            return bool(db.execute("SELECT paused FROM site").fetchone()[0])

    def last_pause(self) -> Decision | None:
        """The latest decision to pause or to go on."""
        with self._ledger.transaction() as db:
            query = "SELECT line, at, action, signature FROM decisions WHERE job IS NULL ORDER BY rowid DESC"
            return next((_decision(*row) for row in db.execute(query)), None)


def applications(db: sqlite3.Connection, clause: str, *values: Any) -> list[Application]:
    chosen = f"IN (SELECT digest FROM approvals {clause}) ORDER BY rowid"
    runs, decisions = defaultdict[str, list[str]](list), defaultdict[str, list[Decision]](list)
    for digest, run in db.execute(f"SELECT digest, run FROM runs WHERE digest {chosen}", values):
        runs[digest].append(run)
    for job, *row in db.execute(f"SELECT job, line, at, action, signature FROM decisions WHERE job {chosen}", values):
        decisions[job].append(_decision(*row))
    return [
        Application(digest, JobSpec.model_validate_json(spec), state, at, runs[digest], decisions[digest])
        for digest, spec, state, at in db.execute(f"SELECT digest, spec, state, at FROM approvals {clause}", values)
    ]


def take_effect(db: sqlite3.Connection, action: Action, digest: str | None = None) -> None:
    """A rejection also ends the job's runs, for good."""
    if action in ("paused", "unpaused"):
        db.execute("UPDATE site SET paused = ?", (action == "paused",))
        return
    db.execute("UPDATE approvals SET state = ? WHERE digest = ?", (action, digest))
    if action == "rejected":
        db.execute("UPDATE runs SET ended = 'rejected' WHERE digest = ?", (digest,))


def check_unpaused(db: sqlite3.Connection) -> None:
    if db.execute("SELECT paused FROM site").fetchone()[0]:
        raise RefusalError(PAUSED, "The site is paused. Ask it when it will go on.")


def check_open(db: sqlite3.Connection, run: str) -> None:
    """Asked when a request arrives, and again as its reply is about to leave."""
    check_unpaused(db)
    (ended,) = db.execute("SELECT ended FROM runs WHERE run = ?", (run,)).fetchone() or (None,)
    if ended == "rejected":
        raise RefusalError("rejected", "The site has withdrawn from this run. Ask it why.")
    if ended:
        raise RefusalError("restored", "The site's ledger was restored during this run. Start a new one.")


def _decision(line: int, at: str, action: Action, signature: str) -> Decision:
    return Decision(line=line, at=at, action=action, signature=Signature.model_validate_json(signature))
