"""A site's backups. Restoring one never lowers what is known to have been spent, and deletes nothing."""

import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from silotune.deploy.site_folder import SITE
from silotune.errors import InputError
from silotune.io.atomic import replacing_folder, write_atomically
from silotune.io.files import full_path
from silotune.privacy import recovery
from silotune.privacy.approvals import take_effect
from silotune.privacy.keys import NODE, ROSTER
from silotune.privacy.ledger import Ledger, LedgerError, count_charges
from silotune.privacy.outbound_log import Head, OutboundLog
from silotune.schema.evidence import SiteRecord, Spending
from silotune.schema.site import Site

_LEDGER, _LOG = "ledger.sqlite", "outbound.jsonl"


def back_up(site: Site, file: Path, out: Path) -> None:
    """Safe while the site runs."""
    if out.exists():
        raise InputError(f"{out} exists already. Name a new folder for each backup.")
    outbound, folder = OutboundLog.of(site, file.parent), file.parent
    outbound.verify()
    with replacing_folder(out, secret=True) as partial:
        write_atomically(partial / SITE, file.read_bytes(), secret=True)
        write_atomically(partial / _LEDGER, b"", secret=True)
        with (
            outbound.ledger.transaction(),
            closing(sqlite3.connect(outbound.ledger.path)) as source,
            closing(sqlite3.connect(partial / _LEDGER)) as copy,
        ):
            source.backup(copy)
            write_atomically(partial / _LOG, outbound.path.read_bytes() if outbound.path.exists() else b"", secret=True)
        for name, path in _fixtures(site, folder).items():
            if path.exists():
                write_atomically(partial / name, path.read_bytes(), secret=True)


def rebuild(backup: Path, file: Path) -> None:
    """The first step for a site whose whole folder is lost."""
    if not (backup / SITE).is_file():
        raise InputError(f"{backup} has no {SITE}. Name a folder that `silotune site backup` made.")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, (backup / SITE).read_bytes())


def restore(site: Site, file: Path, backup: Path | None, record: SiteRecord | None, new_log: bool) -> list[str]:
    """Returns what was done, in sentences. If anything was, the site is left paused."""
    outbound, done = OutboundLog.of(site, file.parent), []
    recorded = _recorded(site, record) if record else {}
    if backup:
        done += _copy_back(site, file, outbound, backup)
    lost = 0
    try:
        lost += recovery.catch_up_with_log(outbound)
        outbound.verify()
    except LedgerError:
        if not new_log:
            raise
        lost += recovery.start_new_log(site, outbound, _aside(outbound.path))
        done.append("A new log begins with a line that records the break. Check the ledger with --record.")
    if record:
        lost += recovery.catch_up_with_record(outbound.ledger, recorded, record.charges)
    if lost:
        done.append(f"{lost} later charges were added to the ledger. Runs that were under way cannot go on.")
    if done:
        with outbound.ledger.transaction() as db:
            take_effect(db, "paused")
        done.append("The site is paused. Later decisions may be lost: read `silotune site jobs`, and then unpause it.")
    return done


def _copy_back(site: Site, file: Path, outbound: OutboundLog, backup: Path) -> list[str]:
    saved, folder, done = OutboundLog(Ledger(backup / _LEDGER), backup / _LOG), file.parent, []
    if not saved.ledger.path.is_file():
        raise InputError(f"{backup} has no {_LEDGER}. Name a folder that `silotune site backup` made.")
    lines = [head for _, head in saved.lines(Head())]
    held = _whole_lines(outbound)
    if (both := min(len(lines), len(held))) and lines[0] != held[0]:
        raise InputError(f"The log in {backup} does not begin as this site's does. Name a backup of this site.")
    copies = {path: backup / name for name, path in _fixtures(site, folder).items() if not path.exists()}
    if _age(saved.ledger) > _age(outbound.ledger):
        copies[outbound.ledger.path] = saved.ledger.path
    # A log that is damaged further on may still show later spending, so only a shorter file gives way.
    if both < len(lines) and (not outbound.path.exists() or outbound.path.stat().st_size <= lines[-1].end):
        copies[outbound.path] = saved.path
    for path, source in copies.items():
        if source.exists():
            content = source.read_bytes()
            for old in (path, path.with_name(f"{path.name}-journal")):
                if old.exists():
                    done.append(f"The earlier {old.name} is kept as {old.rename(_aside(old)).name}.")
            write_atomically(path, content, secret=True)
            done.append(f"{path} is from the backup.")
    if outbound.ledger.path in copies:
        recovery.end_runs(outbound.ledger)
        if outbound.path in copies or not held:
            done.append("No log shows what was spent after the backup. Get the server's record, and give --record.")
    for name, path in {SITE: file, **_fixtures(site, folder)}.items() if done else ():
        if (backup / name).exists() and path.exists() and (backup / name).read_bytes() != path.read_bytes():
            done.append(f"{path} differs from the backup's, and was kept. If it is not the true one, copy that back.")
    return done


def _fixtures(site: Site, folder: Path) -> dict[str, Path]:
    files = {name: full_path(site.keys, folder) / name for name in (NODE, ROSTER)}
    return files | ({"ca.crt": full_path(site.connection.ca, folder)} if site.connection else {})


def _whole_lines(outbound: OutboundLog) -> list[Head]:
    """Up to the first fault."""
    heads = []
    with suppress(LedgerError):
        for _, head in outbound.lines(Head()):
            heads.append(head)
    return heads


def _age(ledger: Ledger) -> tuple[int, int]:
    try:
        with ledger.transaction() as db:
            if db.execute("PRAGMA integrity_check").fetchone() == ("ok",):
                return count_charges(db), db.execute("SELECT log_lines FROM site").fetchone()[0]
    except LedgerError:
        pass
    return -1, -1


def _recorded(site: Site, record: SiteRecord) -> dict[str, Spending]:
    if record.site != site.name:
        raise InputError(f"That record is of the site '{record.site}'. Ask the operator for {site.name}.json.")
    if unknown := {run.dataset for run in record.runs.values()} - site.datasets.keys():
        raise InputError(f"The record names the data set '{min(unknown)}'. List it in the site file, as it was then.")
    return {
        name: Spending(population=site.datasets[run.dataset].population, **{k: v for k, v in run if k != "dataset"})
        for name, run in record.runs.items()
    }


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.before-{datetime.now(UTC):%Y%m%dT%H%M%S%f}")
