"""The log of all that leaves a site, and of its decisions: JSON lines, each with the hash of the one before.

The ledger holds the hash of the last line, and each line the ledger's number of charges. So an edited or shortened log
shows against the ledger, and an older ledger against the log.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from silotune.errors import FullDiskError, RefusalError
from silotune.io.disk import writing
from silotune.io.files import full_path
from silotune.privacy.approvals import PAUSED, check_open, check_unpaused, take_effect
from silotune.privacy.ledger import Ledger, LedgerError, count_charges, spending
from silotune.schema.evidence import DECISION, Sent
from silotune.schema.messages import LABEL_USED, ONE_ATTEMPT, Request
from silotune.schema.site import Site


@dataclass(frozen=True)
class Head:
    """The last line: its number and hash, and where it lies in the file."""

    number: int = 0
    hash: str = ""
    start: int = 0
    end: int = 0

    def after(self, line: bytes) -> "Head":
        return Head(self.number + 1, hashlib.sha256(line).hexdigest(), self.end, self.end + len(line))


class OutboundLog:
    def __init__(self, ledger: Ledger, path: Path) -> None:
        self.ledger, self.path = ledger, path

    @staticmethod
    def of(site: Site, folder: Path) -> "OutboundLog":
        ledger = full_path(site.ledger, folder)
        log = full_path(site.log, folder) if site.log else ledger.with_suffix(".outbound.jsonl")
        return OutboundLog(Ledger(ledger), log)

    def check(self, witnessed: int = 0) -> None:
        """That the ledger is as new as the log's end, and as the server's count of its charges."""
        with self.ledger.transaction() as db:
            self.settled(db)
            if witnessed > (held := count_charges(db)):
                raise RefusalError(
                    "ledger",
                    f"The server has seen {witnessed} charges from this site, whose ledger has {held}. Give the site "
                    "the server's record of it, for `silotune site restore --record`.",
                )

    @contextmanager
    def appending(self) -> Iterator[sqlite3.Connection]:
        """A transaction in which a line may be added.

        A line that the ledger missed is first committed by itself. Were this commit to fail too, on a full disk, the
        log would be two lines ahead, which should show only that the ledger is an older copy.
        """
        self.check()
        with self.ledger.transaction() as db:
            yield db

    def check_label(self, request: Request, label: str, *, again: bool) -> None:
        """Before anything is spent on a vector that could not be sent. `again`: the vector is a stored one."""
        with self.ledger.transaction() as db:
            if _masked_before(db, request, label) and not again:
                raise _label_used()

    def note_assumption(self, request: Request, population: str, dishonest_sites: int) -> None:
        """Log that a population's lifetime now rests on this few dishonest sites, unless it already did."""
        with self.appending() as db:
            head = self.settled(db)
            if db.execute(
                "UPDATE populations SET dishonest_sites = :most WHERE name = :name "
                "AND (dishonest_sites IS NULL OR dishonest_sites > :most)",
                {"name": population, "most": dishonest_sites},
            ).rowcount:
                rule = f"{population}: dishonest_sites = {dishonest_sites}"
                about = {"run": request.run, "job": request.spec.digest, "charges": count_charges(db)}
                self.append(db, head, kind="assumption", rule=rule, **about)

    def record(self, request: Request | None, kind: str, fields: dict[str, Any], label: str | None = None) -> int:
        """Put a reply on disk, after which it may leave. Returns the ledger's number of charges, or 0 in a pause.

        Raises `RefusalError` where the site has since paused or withdrawn, or has masked another vector this way.
        """
        with self.appending() as db:
            head, charges = self.settled(db), count_charges(db)
            if not (notice := fields.get("rule") == PAUSED):
                check_unpaused(db)
            if request:
                if kind not in ("refused", "failed"):
                    check_open(db, request.run)
                if label and _masked_before(db, request, label) not in (None, fields["masked"]):
                    raise _label_used()
                about = {"run": request.run, "job": request.spec.digest, "round": request.round, "label": label}
                fields = fields | about | {"spent": spending(db, request.run)}
            self.append(db, head, kind=kind, charges=charges, **fields)
        return 0 if notice else charges

    def verify(self) -> tuple[list[Sent], str]:
        """Every line, and the hash of the last. Raises `LedgerError` at the first fault."""
        end = self.end()
        return [self._parsed(line, number) for number, line in enumerate(self.verified(end), 1)], end.hash

    def line(self, number: int) -> tuple[Sent | None, str]:
        """One line and its hash, if there is such a line. The whole log is verified."""
        found = [line for at, line in enumerate(self.verified(self.end()), 1) if at == number]
        return (self._parsed(found[0], number), hashlib.sha256(found[0]).hexdigest()) if found else (None, "")

    def end(self) -> Head:
        with self.ledger.transaction() as db:
            return self.settled(db)

    def verified(self, end: Head) -> Iterator[bytes]:
        """The lines up to `end`, as they are written. They are known to be true once the last has been taken."""
        last = ""
        for line, last in islice(self._chain(Head()), end.number):  # noqa: B007
            yield line
        if last != end.hash:
            raise self._damaged("it does not end where the ledger says")

    def lines(self, head: Head) -> Iterator[tuple[Sent, Head]]:
        """The whole lines after `head`, checked against it and each other."""
        for line, digest in self._chain(head):
            head = Head(head.number + 1, digest, head.end, head.end + len(line))
            yield self._parsed(line, head.number), head

    def _chain(self, head: Head) -> Iterator[tuple[bytes, str]]:
        """Each line with its hash. Parsing is slow, and a line's start is fixed. A torn last line never left."""
        if not self.path.exists():
            return
        previous = head.hash
        try:
            with self.path.open("rb") as file:
                file.seek(head.end)
                for number, line in enumerate(file, head.number + 1):
                    if not line.endswith(b"\n"):
                        return
                    if not line.startswith(f'{{"format":1,"number":{number},"previous":"{previous}",'.encode()):
                        self._parsed(line, number)
                        raise self._damaged(f"line {number} does not follow from the one before")
                    previous = hashlib.sha256(line).hexdigest()
                    yield line, previous
        except OSError as error:
            raise self._damaged(error.strerror or "it cannot be read") from None

    def _parsed(self, line: bytes, number: int) -> Sent:
        try:
            return Sent.model_validate_json(line)
        except ValueError:
            raise self._damaged(f"line {number} cannot be read") from None

    def ahead(self, db: sqlite3.Connection) -> list[tuple[Sent, Head]]:
        """The lines that the ledger does not know of."""
        head = _head(db)
        if head.number:
            try:
                with self.path.open("rb") as file:
                    file.seek(head.start)
                    last = file.read(head.end - head.start)
            except OSError as error:
                raise self._damaged(error.strerror or "it cannot be read") from None
            if hashlib.sha256(last).hexdigest() != head.hash:
                raise self._damaged(f"line {head.number} is missing, has moved or was changed")
        return list(self.lines(head))

    def append(self, db: sqlite3.Connection, head: Head, **fields: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = Sent(number=head.number + 1, previous=head.hash, at=now, **fields)
        line = entry.model_dump_json(exclude_none=True).encode() + b"\n"
        try:
            with writing(self.path), os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                file.truncate(head.end)
                file.seek(head.end)
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except FullDiskError:
            raise
        except OSError as error:
            raise LedgerError(f"Cannot write to {self.path}: {error.strerror}. Nothing leaves until it can.") from None
        adopt(db, entry, head.after(line))

    def settled(self, db: sqlite3.Connection) -> Head:
        """A crash can leave the log one line ahead, but with no charge that the ledger lacks."""
        ahead = self.ahead(db)
        if len(ahead) > 1 or any(entry.charges > count_charges(db) for entry, _ in ahead):
            raise LedgerError(
                f"The ledger {self.ledger.path} is older than the log {self.path}. "
                "Bring it up to date with `silotune site restore`."
            )
        for entry, head in ahead:
            adopt(db, entry, head)
        return _head(db)

    def _damaged(self, fault: str) -> LedgerError:
        return LedgerError(
            f"The log {self.path} fails verification: {fault}. Put back a true copy, or give it up with "
            "`silotune site restore --new-log`."
        )


def adopt(db: sqlite3.Connection, entry: Sent, head: Head) -> None:
    """Make a line of the log known to the ledger."""
    db.execute(
        "UPDATE site SET log_lines = ?, log_hash = ?, log_start = ?, log_end = ?",
        (head.number, head.hash, head.start, head.end),
    )
    if entry.label:
        row = (entry.label, entry.run, entry.round, entry.masked)
        db.execute("INSERT OR IGNORE INTO labels VALUES (?, ?, ?, ?)", row)
    if entry.kind == DECISION and entry.signature:
        decision = (entry.number, entry.at, entry.job, entry.rule, entry.signature.model_dump_json())
        db.execute("INSERT INTO decisions VALUES (?, ?, ?, ?, ?, NULL)", decision)
        # A line that the ledger missed may forbid something, but it never permits anything.
        if entry.rule == "rejected":
            take_effect(db, "rejected", entry.job)
        elif entry.rule == "paused":
            take_effect(db, "paused")


def _head(db: sqlite3.Connection) -> Head:
    return Head(*db.execute("SELECT log_lines, log_hash, log_start, log_end FROM site").fetchone())


def _masked_before(db: sqlite3.Connection, request: Request, label: str) -> str | None:
    """The digest of what was sent under this label, if anything was."""
    # The mechanisms bring PyTorch, which merely reading a log should not wait for.
    from silotune.privacy.mechanisms import mechanism_of

    query = "SELECT label, digest FROM labels WHERE run = ? AND round = ?"
    used = dict(db.execute(query, (request.run, request.round)).fetchall())
    if used.keys() - {label} and not mechanism_of(request.spec).repeats_sums:
        raise RefusalError(
            ONE_ATTEMPT, "Without DP-SGD this site answers each round only once. Go on to the next round."
        )
    return used.get(label)


def _label_used() -> RefusalError:
    return RefusalError(LABEL_USED, "This site has already used this mask for another update. Make a new attempt.")
