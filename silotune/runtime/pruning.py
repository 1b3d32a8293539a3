"""Removing the sites' messages from a SuperLink's database, where deleted rows also linger in free pages."""

import sqlite3
from contextlib import closing
from pathlib import Path

from silotune.errors import RunError

_PAYLOADS = (
    "object_push_session_pending",
    "object_push_session_roots",
    "object_push_sessions",
    "object_children",
    "run_objects",
    "objects",
    "message_res",
    "message_ins",
    "task_message",
    "message",
)


def prune(database: Path) -> int:
    """For when no run is under way. Keys and the runs' history stay. Returns the bytes that were freed."""
    before = _size(database)
    try:
        uri = f"{database.resolve().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)) as db:
            db.execute("PRAGMA secure_delete = ON")
            db.execute("BEGIN IMMEDIATE")
            for table in _PAYLOADS:
                db.execute(f"DELETE FROM {table}")
            db.execute("COMMIT")
            db.execute("VACUUM")
            (busy, *_) = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    except sqlite3.Error as error:
        raise RunError(f"Cannot prune {database}: {error}. Check the disk's free space, and try again.") from None
    if busy:
        raise RunError(f"{database} is busy, so its journal may still hold payloads. Try again.")
    return max(0, before - _size(database))


def _size(database: Path) -> int:
    return sum(path.stat().st_size for path in database.parent.glob(f"{database.name}*"))
