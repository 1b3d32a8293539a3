"""Attacking a trained model with the records that it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from silotune.api.model_lock import model_lock
from silotune.data.readers.table import locate
from silotune.errors import InputError
from silotune.io.files import apply_overrides, describe, full_path
from silotune.progress import Watcher, watching
from silotune.schema.audit import Audit, Auditing
from silotune.schema.base import Strict
from silotune.schema.settings import Compute
from silotune.server_app.adapters import open_adapter
from silotune.server_app.folder import LOCK, RunFolder, held
from silotune.server_app.jobs import load_job
from silotune.studies.audits.runner import run_audit, save_apart, save_in_run
from silotune.studies.audits.subject import at_site, of_simulation

_FILES = {"audit.json", "report.html"}


@dataclass(frozen=True)
class AuditResult:
    """What an audit found, and where its files are."""

    folder: Path
    report: Path
    audit: Audit


class _Settable(Strict):
    audit: Auditing
    compute: Compute


@model_lock()
def audit(
    run: str | Path,
    *,
    site: str | Path | None = None,
    members: str | Path | None = None,
    non_members: str | Path | None = None,
    overrides: Sequence[str] = (),
    out: str | Path | None = None,
    watcher: Watcher | None = None,
) -> AuditResult:
    """Audit a simulation's run folder, or with `site` an adapter on the data of that site file. Nothing is sent.

    `members` and `non_members` are files to use instead of the training and held-out ones. `overrides` set keys of
    `[audit]` and `[compute]`. A simulation's own audit goes into its run folder, a site's into `audit/` beside its site
    file, and any other into `out`. A failed gate raises nothing: read `audit.verdict`.
    """
    if (members is None) != (non_members is None):
        raise InputError("Give both --members and --non-members, or neither.")
    if members and not out:
        raise InputError("An audit on other files is not the run's own. Name a folder for it with --out.")
    adapter = open_adapter(Path(run))
    folder = RunFolder(adapter.absolute().parent)
    if site:
        subject, settings = at_site(adapter, full_path(site)), Auditing()
    elif folder.manifest.is_file() and adapter.resolve() == folder.adapter.resolve():
        job = load_job(folder.job)
        subject, settings = of_simulation(folder, job), job.audit
    else:
        raise InputError(f"{adapter} is an adapter without its run. Name the site file of your records with --site.")
    document = _Settable(audit=settings, compute=subject.compute).model_dump(exclude_none=True)
    try:
        given = _Settable.model_validate(apply_overrides(document, overrides))
    except ValidationError as error:
        raise InputError(describe(error)) from None
    subject = replace(subject, compute=given.compute)
    if members and non_members:
        subject = subject.on_files(*(locate(str(file), Path.cwd()) for file in (members, non_members)))

    place = full_path(out) if out else full_path(site).with_name("audit") if site else None
    with watching(watcher):
        if place is None:
            found = run_audit(subject, given.audit)
            save_in_run(found, folder)
            return AuditResult(folder.path, folder.report, found)
        if place.is_dir() and {entry.name for entry in place.iterdir()} - {LOCK} not in (set(), _FILES):
            raise InputError(f"{place} is neither empty nor an earlier audit. Choose another --out.")
        with held(place):
            found = run_audit(subject, given.audit)
            save_apart(found, place)
    return AuditResult(place, place / "report.html", found)
