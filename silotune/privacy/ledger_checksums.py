"""The ledger's checksums. SQLite has none, so without them one flipped bit could turn 4 steps into 0.

Each table has one. The stored replies are large, so each of those has its own, which is checked when it is read.
"""

import hashlib
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from silotune.privacy.ledger_format import FORMAT, migrate

_COVERED = {"replies": "WHERE kind IN ('exact', 'unsent')"}
_WRITES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)

# A request takes many transactions, and verifying reads every row. So a file that is as this process left it is
# verified again only after this many seconds.
_TRUSTED_FOR = 60.0
_left: dict[Path, tuple[tuple[int, ...], float]] = {}


@contextmanager
def checked_transaction(db: sqlite3.Connection, path: Path) -> Iterator[None]:
    """Verify, migrate, and commit with new checksums. Raises `sqlite3.DatabaseError` for damage."""
    db.execute("BEGIN IMMEDIATE")
    stamp, verified = _left.pop(path, ((), 0.0))
    written: set[str | None] = set()

    def note(action: int, table: str | None, *_: str | None) -> int:
        if action in _WRITES:
            written.add(table)
        return sqlite3.SQLITE_OK

    db.set_authorizer(note)
    if stamp != _stamp(path) or time.monotonic() - verified > _TRUSTED_FOR:
        verified = time.monotonic()
        _verify(db)
    migrate(db)
    yield
    for table, definition in _tables(db).items() if written else ():
        if written & {table, "sqlite_master"}:
            _record(db, table, _of_table(db, table, definition))
    db.execute("COMMIT")
    _left[path] = _stamp(path), verified


def check_structure(db: sqlite3.Connection, table: str | None = None) -> None:
    if db.execute(f"PRAGMA integrity_check({_quoted(table) if table else 1})").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("it fails SQLite's integrity check")


def record_reply(db: sqlite3.Connection, run: str, kind: str, request: str, content: bytes) -> None:
    _record(db, f"{run} {kind}", _of_reply(request, content))


def reply_is_sound(db: sqlite3.Connection, run: str, kind: str, request: str, content: bytes) -> bool:
    """One that an earlier version stored has no checksum."""
    return _stored(db, f"{run} {kind}") in (None, _of_reply(request, content))


def _verify(db: sqlite3.Connection) -> None:
    """An older ledger gets its checksums here."""
    if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
        # What its checksums cover is not known, and `migrate` refuses it by its number.
        return
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'checksums'").fetchone():
        check_structure(db)
        db.execute("CREATE TABLE checksums (name TEXT PRIMARY KEY, sha256 TEXT NOT NULL) WITHOUT ROWID")
        return
    for table, definition in _tables(db).items():
        if _stored(db, table) != _of_table(db, table, definition):
            raise sqlite3.DatabaseError(f"its table of {table} does not match its checksum")
        # A damaged index hides rows from a query, and not from the checksum.
        if table not in _COVERED:
            check_structure(db, table)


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


def _of_table(db: sqlite3.Connection, table: str, definition: str) -> str:
    rows = db.execute(f"SELECT * FROM {_quoted(table)} NOT INDEXED {_COVERED.get(table, '')}").fetchall()
    return hashlib.sha256(ascii((definition, rows)).encode()).hexdigest()


def _tables(db: sqlite3.Connection) -> dict[str, str]:
    query = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    return {name: definition for name, definition in db.execute(query).fetchall() if name != "checksums"}


def _quoted(name: str) -> str:
    return '"' + str(name).replace('"', '""') + '"'
