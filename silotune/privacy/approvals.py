"""A site's consent. An approval is of one job's digest, and the first run that uses it uses it up."""

import sqlite3
from dataclasses import dataclass
from typing import Literal

from silotune.errors import InputError, RefusalError
from silotune.privacy.ledger import Ledger
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.site import Policy
from silotune.schema.spec import SHORT, JobSpec

State = Literal["waiting", "approved", "used", "rejected"]

WAITING = "approval"
"""The rule of a refusal that the site may yet lift."""
PAUSED = "paused"
_MOST_WAITING = 100


@dataclass(frozen=True)
class Application:
    digest: str
    spec: JobSpec
    state: State
    asked: str
    runs: list[str]


class Approvals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def require(self, run: str, spec: JobSpec, policy: Policy, name: str, *, use: bool) -> None:
        """Raises `RefusalError` unless this run may go on. A job that needs a decision is noted for one."""
        with self._ledger.transaction() as db:
            check_open(db, run)
            bound = db.execute("SELECT spec FROM runs JOIN approvals USING (digest) WHERE run = ?", (run,)).fetchone()
            if bound:
                if JobSpec.model_validate_json(bound[0]).digest != spec.digest:
                    raise RefusalError("job", "This run began with other settings, and cannot change. Start a new one.")
                return
            (state,) = db.execute("SELECT state FROM approvals WHERE digest = ?", (spec.digest,)).fetchone() or (None,)
            if state == "rejected":
                raise RefusalError("rejected", f"The site has rejected the job {spec.digest[:SHORT]}. Ask it why.")
            if state == "approved" or _automatic(spec, policy, name):
                if use:
                    _set(db, spec, "used")
                    db.execute("INSERT INTO runs VALUES (?, ?, NULL)", (run, spec.digest))
                return
            if state != "waiting":
                if db.execute("SELECT COUNT(*) FROM approvals WHERE state = 'waiting'").fetchone()[0] >= _MOST_WAITING:
                    raise RefusalError("queue", "Too many jobs are waiting at this site. Ask it to decide on them.")
                _set(db, spec, "waiting")
        raise RefusalError(WAITING, f"The job {spec.digest[:SHORT]} is waiting for approval.")

    def all(self) -> list[Application]:
        with self._ledger.transaction() as db:
            runs = db.execute("SELECT digest, run FROM runs ORDER BY rowid").fetchall()
            rows = db.execute("SELECT digest, spec, state, at FROM approvals ORDER BY at, rowid").fetchall()
        return [
            Application(digest, JobSpec.model_validate_json(spec), state, at, [run for of, run in runs if of == digest])
            for digest, spec, state, at in rows
        ]

    def find(self, start: str) -> Application:
        """The one job whose digest starts like this. An operator could forge a match for a shorter start."""
        found = [each for each in self.all() if each.digest.startswith(start.strip().lower())]
        if len(start.strip()) < SHORT or len(found) != 1:
            raise InputError(f"'{start}' names no single job. Give a digest as `silotune site jobs` shows it.")
        return found[0]

    def approve(self, application: Application) -> None:
        with self._ledger.transaction() as db:
            db.execute("UPDATE approvals SET state = 'approved' WHERE digest = ?", (application.digest,))

    def reject(self, application: Application) -> None:
        """Also ends the job's runs, for good."""
        with self._ledger.transaction() as db:
            db.execute("UPDATE approvals SET state = 'rejected' WHERE digest = ?", (application.digest,))
            db.execute("UPDATE runs SET ended = 'rejected' WHERE digest = ?", (application.digest,))

    @property
    def paused(self) -> bool:
        with self._ledger.transaction() as db:
            return bool(db.execute("SELECT paused FROM site").fetchone()[0])

    def pause(self, paused: bool) -> None:
        with self._ledger.transaction() as db:
            db.execute("UPDATE site SET paused = ?", (paused,))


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


def _automatic(spec: JobSpec, policy: Policy, name: str) -> bool:
    epsilon = spec.budgets[name]
    small = epsilon is not None and epsilon <= (policy.approve_up_to or 0)
    return (small and mechanism_of(spec).approves_automatically) or policy.approval == "automatic"


def _set(db: sqlite3.Connection, spec: JobSpec, state: State) -> None:
    db.execute(
        "INSERT INTO approvals (digest, spec, state) VALUES (?, ?, ?) "
        "ON CONFLICT DO UPDATE SET state = excluded.state, at = CURRENT_TIMESTAMP",
        (spec.digest, spec.model_dump_json(), state),
    )
