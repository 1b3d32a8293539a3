"""The results of trying jobs on the site's own data, kept while they still say something about it."""

import hashlib
import time
from contextlib import suppress

from silotune.api.hospital import Hospital
from silotune.console.store import Store
from silotune.io.files import full_path
from silotune.schema.review import Rehearsal

_GOOD_FOR = 24 * 3600


class Trials:
    def __init__(self, store: Store) -> None:
        self._store = store

    def keep(self, digest: str, basis: str, trial: Rehearsal) -> None:
        row = (digest, basis, time.time(), trial.model_dump_json(exclude={"details"}))
        with self._store.transaction() as db:
            db.execute("DELETE FROM trials WHERE at < ?", (time.time() - _GOOD_FOR,))
            db.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?)", row)

    def get(self, digest: str, basis: str) -> Rehearsal | None:
        query = "SELECT content FROM trials WHERE digest = ? AND basis = ? AND at > ?"
        with self._store.transaction() as db:
            row = db.execute(query, (digest, basis, time.time() - _GOOD_FOR)).fetchone()
        return Rehearsal.model_validate_json(row[0]) if row else None


def basis_of(hospital: Hospital) -> str:
    """It changes with the site file, and when a training file is replaced."""
    digest = hashlib.sha256(hospital.site.model_dump_json().encode())
    for dataset in hospital.site.datasets.values():
        for file in (dataset.train, *([dataset.join.file] if dataset.join else ())):
            with suppress(OSError):
                found = full_path(file, hospital.folder).stat()
                digest.update(f"{found.st_mtime_ns} {found.st_size}".encode())
    return digest.hexdigest()
