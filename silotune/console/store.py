"""The console's own SQLite file, beside the ledger. Losing it loses no budget and no decision."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.files import full_path
from silotune.schema.site import Site

_FORMAT = 1
_TABLES = (
    "CREATE TABLE accounts (name TEXT PRIMARY KEY COLLATE NOCASE, role TEXT NOT NULL, password TEXT NOT NULL)",
    "CREATE TABLE sessions (hash TEXT PRIMARY KEY, name TEXT NOT NULL COLLATE NOCASE, csrf TEXT NOT NULL, "
    "began REAL NOT NULL, seen REAL NOT NULL)",
    "CREATE TABLE guesses (name TEXT NOT NULL, address TEXT NOT NULL, at REAL NOT NULL)",
    "CREATE TABLE trials (digest TEXT PRIMARY KEY, basis TEXT NOT NULL, at REAL NOT NULL, content TEXT NOT NULL)",
    f"PRAGMA user_version = {_FORMAT}",
)


class Store:
    def __init__(self, site: Site, folder: Path) -> None:
        self.path = full_path(site.ledger, folder).with_suffix(".console.sqlite")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        if not self.path.exists():
            write_atomically(self.path, b"", secret=True)
        try:
            with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as db:
                db.execute("BEGIN IMMEDIATE")
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > _FORMAT:
                    raise InputError(f"{self.path} was written by a newer Silotune. Upgrade this one.")
                for statement in () if version else _TABLES:
                    db.execute(statement)
                yield db
                db.execute("COMMIT")
        except sqlite3.Error as error:
            raise InputError(
                f"{self.path} cannot be used ({error}). If the disk has room and the file is damaged, delete it and "
                "add the accounts again with `silotune site account add`."
            ) from None
