"""The ledger's checksums. SQLite has none, so without them one flipped bit could turn 4 steps into 0.

Each table has one. The stored replies are large, so each of those has its own, which is checked when it is read.
"""

import hashlib
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from silotune.privacy.ledger_format import FORMAT, migrate

_COVERED = {"replies": "WHERE kind IN ('exact', 'unsent')"}
_WRITES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)

_TRUSTED_FOR = 60.0


@dataclass
class _Known:
    """A ledger as this process left it. A request takes many transactions, and verifying reads every row, so this is
    believed for `_TRUSTED_FOR` seconds."""

    verified: float = field(default_factory=time.monotonic)
    stamp: tuple[int, ...] = ()
    checksums: dict[str, str] = field(default_factory=dict)
    events: "hashlib._Hash | None" = None
    last_event: int = 0

    def checksum(self, db: sqlite3.Connection, table: str, definition: str) -> str:
        """Events are only ever added, and there may be years of them, so only the new ones are read."""
        digest, rows = hashlib.sha256(definition.encode()), _COVERED.get(table, "")
        if table == "events":
            digest, rows = (self.events, f"WHERE id > {self.last_event}") if self.events else (digest, rows)
            self.events, (self.last_event,) = digest, db.execute("SELECT COALESCE(MAX(id), 0) FROM events").fetchone()
        for row in db.execute(f"SELECT * FROM {_quoted(table)} NOT INDEXED {rows}"):
            digest.update(ascii(row).encode())
        return digest.hexdigest()


_known: dict[Path, _Known] = {}


@contextmanager
def checked_transaction(db: sqlite3.Connection, path: Path, afresh: bool) -> Iterator[None]:
    """Verify, migrate, and commit with new checksums. Raises `sqlite3.DatabaseError` for damage.

    `afresh` reads every row, however recently that was done. Whatever lets something leave the site asks for it.
    """
    db.execute("BEGIN IMMEDIATE")
    if afresh:
        _known.pop(path, None)
    written: set[str | None] = set()
    rewritten: set[str | None] = set()

    def note(action: int, table: str | None, *_: str | None) -> int:
        if action in _WRITES:
            written.add(table)
            rewritten.update([table] * (action != sqlite3.SQLITE_INSERT))
        return sqlite3.SQLITE_OK

    db.set_authorizer(note)
    known = _verified(db, path)
    migrate(db)
    yield
    if rewritten & {"events", "sqlite_master"}:
        known.events = None
    # A statement that changed no row must not give a new checksum to rows that were not verified just now.
    for table, definition in _tables(db).items() if db.total_changes or "sqlite_master" in written else ():
        if written & {table, "sqlite_master"}:
            known.checksums[table] = known.checksum(db, table, definition)
            _record(db, table, known.checksums[table])
    db.execute("COMMIT")
    known.stamp, _known[path] = _stamp(path), known


def _verified(db: sqlite3.Connection, path: Path) -> _Known:
    """An older ledger gets its checksums here."""
    known = _known.pop(path, None)
    if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
        # What its checksums cover is not known, and `migrate` refuses it by its number.
        return _Known()
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'checksums'").fetchone():
        check_structure(db)
        db.execute("CREATE TABLE checksums (name TEXT PRIMARY KEY, sha256 TEXT NOT NULL) WITHOUT ROWID")
        return _Known()
    if known and time.monotonic() - known.verified < _TRUSTED_FOR:
        if known.stamp == _stamp(path):
            return known
        # New checksums that hold show that another process has just verified the file and added to it, as a site's
        # worker does all the time while its console watches.
        with suppress(sqlite3.DatabaseError):
            before = dict(known.checksums)
            if _verify(db, known).checksums != before:
                return known
    return _verify(db, _Known())


def check_structure(db: sqlite3.Connection, table: str | None = None) -> None:
    if db.execute(f"PRAGMA integrity_check({_quoted(table) if table else 1})").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("it fails SQLite's integrity check")


def record_reply(db: sqlite3.Connection, run: str, kind: str, request: str, content: bytes) -> None:
    _record(db, f"{run} {kind}", _of_reply(request, content))


def reply_is_sound(db: sqlite3.Connection, run: str, kind: str, request: str, content: bytes) -> bool:
    """One that an earlier version stored has no checksum."""
    return _stored(db, f"{run} {kind}") in (None, _of_reply(request, content))


def _verify(db: sqlite3.Connection, known: _Known) -> _Known:
    for table, definition in _tables(db).items():
        known.checksums[table] = known.checksum(db, table, definition)
        if _stored(db, table) != known.checksums[table]:
            raise sqlite3.DatabaseError(f"its table of {table} does not match its checksum")
        # A damaged index hides rows from a query, and not from the checksum.
        if table not in _COVERED:
            check_structure(db, table)
    return known


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _record(db: sqlite3.Connection, name: str, digest: str) -> None:
    db.execute("INSERT OR REPLACE INTO checksums VALUES (?, ?)", (name, digest))


def _stored(db: sqlite3.Connection, name: str) -> str | None:
    row = db.execute("SELECT sha256 FROM checksums WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def _of_reply(request: str, content: bytes) -> str:
    digest = hashlib.sha256(request.encode())
    digest.update(content)
    return digest.hexdigest()


def _tables(db: sqlite3.Connection) -> dict[str, str]:
    query = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    return {name: definition for name, definition in db.execute(query).fetchall() if name != "checksums"}


def _quoted(name: str) -> str:
    return '"' + str(name).replace('"', '""') + '"'
