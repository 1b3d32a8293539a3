"""A job tried on the site's own data before it is approved. What is found is shown to a person, and goes nowhere else.

Nothing that answers the server imports this, so no reply and no automatic approval can depend on it.
"""

import time
from pathlib import Path

from silotune.data.advice import unknown_labels
from silotune.data.cells import listed
from silotune.data.inspect.lengths import Ruler
from silotune.data.readers.limits import UNLIMITED
from silotune.data.readers.table import locate, located, read_table
from silotune.data.records import Records, to_records, unsound_settings
from silotune.errors import InputError
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.outbound_log import OutboundLog
from silotune.privacy.policy import admit, isolates_rows
from silotune.schema.base import one_line
from silotune.schema.columns import Columns
from silotune.schema.review import Rehearsal
from silotune.schema.site import Dataset, Site
from silotune.schema.spec import JobSpec
from silotune.tasks import HeadTask, task_of
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone
from silotune.training.hardware import choose_device
from silotune.training.learner import Learner
from silotune.training.streaming import check_streaming
from silotune.training.trial import try_public_rows

_BUSY_FOR = 1800
_UNREADABLE = "The data cannot be read for this job."


def rehearse(spec: JobSpec, site: Site, folder: Path) -> Rehearsal:
    """Takes a job that the policy admits. Without a budget there is none to waste, and so no concern."""
    dataset, source = admit(spec, site), site.model_source(spec.model, folder)
    columns, charged = located(dataset, folder), mechanism_of(spec).accounted
    try:
        table = read_table(locate(dataset.train, folder), columns, UNLIMITED)
        found = to_records(table, columns, spec.task, spec.labels, strict=False)
    except InputError as error:
        return Rehearsal(
            findings={"Rows": _UNREADABLE}, concerns=[_UNREADABLE] * charged, details=[one_line(str(error))]
        )
    records, units = found.records, len({record.unit for record in found.records})
    rows, unit = len(records) + len(found.faults), site.populations[dataset.population].unit
    findings = {
        "Rows": f"{len(records):,} of {rows:,} are usable.",
        "Size": f"There are {units:,} {unit}s with a usable row, and {dataset.size:,} are declared.",
    }
    said, concerns, details = _labels(spec, columns, found)
    findings |= {"Labels": said} if said else {}
    concerns = _too_few(dataset, len(records), rows, units) + concerns
    concerns += unsound_settings(table, columns)
    if not spec.statistics:
        ruler = Ruler(spec.training.max_length, source, spec.cuts_texts)
        findings["Cut"] = ruler.said(records) or "Every text is read whole."
        findings["Device"], fits = _device(spec, site, folder, source)
        concerns += [] if fits else [findings["Device"]]
    return Rehearsal(
        rows=rows,
        usable_rows=len(records),
        units=units,
        findings={heading: one_line(text) for heading, text in findings.items()},
        concerns=list(map(one_line, concerns)) if charged else [],
        details=list(map(one_line, [*found.problems[:1], *details])),
    )


def _too_few(dataset: Dataset, usable: int, rows: int, units: int) -> list[str]:
    if 2 * usable < rows or not usable:
        return [f"Only {usable:,} of the {rows:,} rows are usable, and the budget is charged in full all the same."]
    if 2 * units < dataset.size:
        return [f"The noise would be set for {dataset.size:,} units, and there are {units:,}. Lower `size` first."]
    return []


def _labels(spec: JobSpec, columns: Columns, found: Records) -> tuple[str, list[str], list[str]]:
    """What there is to say of them, the concerns, and the details that quote cells."""
    task = task_of(spec)
    if not isinstance(task, HeadTask):
        return "", [], []
    counts, details, said = task.counts(found.records, columns), task.warnings(found.records), []
    if found.unknown:
        said.append(f"{found.unknown.total():,} rows have a value that is none of the job's labels.")
        details.append(unknown_labels(found.unknown, columns.label or "label", columns, spec.labels))
    if found.records and (absent := [label for label, count in counts.items() if not count]):
        said.append(f"No row here has {listed(absent, 8)}.")
    enough = sum(map(bool, counts.values())) >= min(spec.traits.least_labels, len(counts))
    concerns = [] if enough or not found.records else ["Too few of the job's labels occur here to learn from."]
    return " ".join(said) or ("All of the job's labels occur." if counts else ""), concerns, details


def _device(spec: JobSpec, site: Site, folder: Path, source: str) -> tuple[str, bool]:
    try:
        device, log = choose_device(site.compute), OutboundLog.of(site, folder)
        if device.type == "cuda" and _is_training(log):
            return "It was not tried, since a run may need the GPU. The site tries it before the first charge.", True
        architecture = Architecture.of(spec, source)
        check_streaming(spec, architecture, site.compute)
        isolated = isolates_rows(spec, site)
        try_public_rows(Learner(load_backbone(architecture, site.compute), spec, None, isolated, spec.trains_a))
    except InputError as error:
        return f"The job does not run here. {error}", False
    return f"A step on the longest rows fits {'the CPU' if device.type == 'cpu' else 'the GPU'}.", True


def _is_training(log: OutboundLog) -> bool:
    with log.ledger.transaction() as db:
        (last,) = db.execute("SELECT strftime('%s', MAX(at)) FROM events").fetchone()
    return last is not None and time.time() - int(last) < _BUSY_FOR
