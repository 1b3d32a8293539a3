"""A site's consent. An approval is of one job's digest, and the first run that uses it uses it up."""

import hashlib
import sqlite3

from silotune.errors import FullDiskError, InputError, RefusalError
from silotune.privacy.approvals import WAITING, applications, check_open, take_effect
from silotune.privacy.flood import AUTOMATIC_RUN, count_written
from silotune.privacy.ledger import Ledger, LedgerError, count_charges
from silotune.privacy.outbound_log import OutboundLog
from silotune.schema.evidence import DECISION, Action, Signature
from silotune.schema.review import JobRequest, State
from silotune.schema.spec import SHORT, JobSpec

_MOST_WAITING, _MOST_WAITING_BYTES = 100, 2**23


class ChangedError(InputError):
    """The job no longer stands as it did when it was shown."""


def require_consent(ledger: Ledger, run: str, spec: JobSpec, rule: str | None, *, use: bool) -> None:
    """Raises `RefusalError` unless this run may go on. A job that needs a decision is noted for one.

    `rule` is the key of the policy that lets the job through without one, if any does.
    """
    with ledger.transaction() as db:
        check_open(db, run)
        bound = db.execute("SELECT spec FROM runs JOIN approvals USING (digest) WHERE run = ?", (run,)).fetchone()
        if bound:
            if not spec.continues(JobSpec.model_validate_json(bound[0])):
                raise RefusalError("job", "This run began with other settings, and cannot change. Start a new one.")
            return
        (state,) = db.execute("SELECT state FROM approvals WHERE digest = ?", (spec.digest,)).fetchone() or (None,)
        # A restored ledger may know a job only from the log's line about it.
        last = "SELECT action FROM decisions WHERE job = ? ORDER BY rowid DESC"
        if state == "rejected" or (not state and db.execute(last, (spec.digest,)).fetchone() == ("rejected",)):
            raise RefusalError("rejected", f"The site has rejected the job {spec.digest[:SHORT]}. Ask it why.")
        size = len(spec.model_dump_json().encode())
        if not state and size > _MOST_WAITING_BYTES // 2:
            raise RefusalError(
                "queue", f"The job's settings are over {_MOST_WAITING_BYTES >> 21} MB. Use fewer labels."
            )
        if state == "approved" or rule:
            if use:
                count_written(db, 0 if state == "approved" else max(size, AUTOMATIC_RUN))
                _set(db, spec, "used")
                row = (run, spec.digest, None if state == "approved" else rule)
                db.execute("INSERT INTO runs (run, digest, approved_by_rule) VALUES (?, ?, ?)", row)
            return
        if state != "waiting":
            _check_queue(db, size)
            _set(db, spec, "waiting")
    raise RefusalError(WAITING, f"The job {spec.digest[:SHORT]} is waiting for approval.")


def approve(outbound: OutboundLog, shown: JobRequest, signature: Signature) -> None:
    """Raises `ChangedError` if the job has been decided on or run since it was shown, so that two people who approve
    at once permit one run, and an approval never undoes a rejection that its maker did not see."""
    with outbound.appending() as db:
        (now,) = applications(db, "WHERE digest = ?", shown.digest)
        if (now.state, now.runs, now.decisions) != (shown.state, shown.runs, shown.decisions):
            raise ChangedError("The job was decided on, or has run, since you looked. Read it again before you decide.")
        _decide(db, outbound, "approved", signature, shown)


def restrict(outbound: OutboundLog, action: Action, signature: Signature, shown: JobRequest | None = None) -> None:
    """Reject a job or pause the site. That takes effect whatever has happened meanwhile, and even with no log."""
    try:
        with outbound.appending() as db:
            _decide(db, outbound, action, signature, shown)
    except (LedgerError, FullDiskError) as error:
        with outbound.ledger.transaction() as db:
            take_effect(db, action, shown.digest if shown else None)
        raise LedgerError(f"The {'job' if shown else 'site'} is {action}, but that is not logged. {error}") from None


def unpause(outbound: OutboundLog, signature: Signature) -> None:
    with outbound.appending() as db:
        _decide(db, outbound, "unpaused", signature, None)


def _decide(
    db: sqlite3.Connection, outbound: OutboundLog, action: Action, signature: Signature, shown: JobRequest | None
) -> None:
    """The log's line holds the hash of what was shown, and the ledger holds the thing itself."""
    digest = shown.digest if shown else None
    kept = shown.model_dump_json(exclude={"trial": {"details"}, "decisions": True}) if shown else None
    head, seal = outbound.settled(db), hashlib.sha256(kept.encode()).hexdigest() if kept else ""
    about = {"kind": DECISION, "rule": action, "job": digest, "digest": seal}
    outbound.append(db, head, signature=signature, charges=count_charges(db), **about)
    db.execute("UPDATE decisions SET shown = ? WHERE rowid = (SELECT MAX(rowid) FROM decisions)", (kept,))
    take_effect(db, action, digest)


def _check_queue(db: sqlite3.Connection, size: int) -> None:
    query = "SELECT COUNT(*), TOTAL(LENGTH(CAST(spec AS BLOB))) FROM approvals WHERE state = 'waiting'"
    count, held = db.execute(query).fetchone()
    if count >= _MOST_WAITING or held + size > _MOST_WAITING_BYTES:
        raise RefusalError("queue", "Too many jobs are waiting at this site. Ask it to decide on them.")


def _set(db: sqlite3.Connection, spec: JobSpec, state: State) -> None:
    db.execute(
        "INSERT INTO approvals (digest, spec, state) VALUES (?, ?, ?) "
        "ON CONFLICT DO UPDATE SET state = excluded.state, at = CURRENT_TIMESTAMP",
        (spec.digest, spec.model_dump_json(), state),
    )
