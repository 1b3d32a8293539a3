"""A site's runs, and what came of them, as far as the site itself can tell."""

import json
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from silotune.io.files import full_path
from silotune.privacy.ledger import Ledger
from silotune.schema.base import one_line
from silotune.schema.site import Site
from silotune.schema.spec import JobSpec

Status = Literal["under way", "quiet", "finished", "left", "ended"]

_GIVEN = "IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True)
class RunState:
    run: str
    digest: str
    spec: JobSpec
    status: Status
    """It is `quiet` when the server has asked for nothing for longer than the job waits for a round."""
    round: int
    last_charge: str | None
    has_model: bool


def run_states(site: Site, folder: Path, ledger: Ledger, skip: int, most: int) -> tuple[list[RunState], int]:
    """Some runs, newest first, and how many there are."""
    with ledger.transaction() as db:
        (total,) = db.execute("SELECT COUNT(*) FROM runs JOIN approvals USING (digest)").fetchone()
        query = "SELECT run, digest, spec, ended, at FROM runs JOIN approvals USING (digest) ORDER BY runs.rowid DESC"
        found = []
        for run, digest, stored, ended, asked in db.execute(f"{query} LIMIT ? OFFSET ?", (most, skip)).fetchall():
            latest = "SELECT COALESCE(MAX(round), 0), MAX(at), strftime('%s', COALESCE(MAX(at), ?)) FROM events"
            round_, charged, seconds = db.execute(f"{latest} WHERE run = ?", (asked, run)).fetchone()
            spec, has_model = JobSpec.model_validate_json(stored), (full_path(site.adapters, folder) / run).is_dir()
            status: Status = "quiet" if time.time() - int(seconds) > spec.server.timeout else "under way"
            if has_model or (spec.statistics and charged):
                status = "finished"
            elif ended:
                status = "left" if ended == "rejected" else "ended"
            found.append(RunState(run, digest, spec, status, round_, charged, has_model))
    return found, total


def specs_of(ledger: Ledger, runs: Collection[str]) -> dict[str, JobSpec]:
    query = f"SELECT run, spec FROM runs JOIN approvals USING (digest) WHERE run {_GIVEN}"
    with ledger.transaction() as db:
        return {run: JobSpec.model_validate_json(spec) for run, spec in db.execute(query, (json.dumps([*runs]),))}


def purposes_of(ledger: Ledger, digests: Collection[str]) -> dict[str, str]:
    query = f"SELECT digest, json_extract(spec, '$.purpose') FROM approvals WHERE digest {_GIVEN}"
    with ledger.transaction() as db:
        return {digest: one_line(text or "") for digest, text in db.execute(query, (json.dumps([*digests]),))}


def jobs_that_mention(ledger: Ledger, words: str) -> set[str]:
    """In their purpose, requester or reference."""
    query = "SELECT digest, json_extract(spec, '$.purpose', '$.requester', '$.reference') FROM approvals"
    with ledger.transaction() as db:
        rows = db.execute(query).fetchall()
    wanted = words.casefold()
    return {digest for digest, said in rows if any(wanted in (each or "").casefold() for each in json.loads(said))}


def approving_rules(ledger: Ledger, digest: str) -> dict[str, int]:
    """How many of a job's runs each key of the policy let through, with no person's decision."""
    query = "SELECT approved_by_rule, COUNT(*) FROM runs WHERE digest = ? AND approved_by_rule NOTNULL GROUP BY 1"
    with ledger.transaction() as db:
        return dict(db.execute(query, (digest,)))


def received_adapters(site: Site, folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(full_path(site.adapters, folder).glob("[0-9a-f]*"), key=lambda path: path.stat().st_mtime)


def result_folder(ledger: Ledger, kind: Literal["evaluations", "audits"], run: str) -> Path:
    return ledger.path.with_name(kind) / run
