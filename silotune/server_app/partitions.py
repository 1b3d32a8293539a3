"""Reading a job's files, and dealing their records to simulated sites.

Whoever runs a simulation holds the data, so here every unusable row is an error, with its text.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from silotune.data.cells import fold, loose
from silotune.data.layouts import with_documents, with_layout
from silotune.data.partition import hold_out, partition, take_units
from silotune.data.readers.table import read_table
from silotune.data.record import Record
from silotune.data.records import to_records
from silotune.data.template import parse_template
from silotune.errors import InputError, nearest
from silotune.schema.columns import Columns
from silotune.schema.job import Job
from silotune.schema.metrics import MAX_GROUPS
from silotune.tasks import HeadTask, task_of


@dataclass(frozen=True)
class Partition:
    """One site's records, and where they come from."""

    columns: Columns
    train_file: str
    test_file: str | None
    train: list[Record]
    test: list[Record]


@dataclass
class Files:
    digests: dict[str, str] = field(default_factory=dict)
    headers: dict[str, tuple[str, ...]] = field(default_factory=dict)


def read_partitions(job: Job) -> tuple[dict[str, Partition], dict[str, str]]:
    """Every site's part, and the digest of each file that was read."""
    files = Files()
    partitions = _split(job, files) if job.split else {name: _own_files(job, name, files) for name in job.sites}
    partitions = {name: _narrow(job, name, part) for name, part in partitions.items()}
    if job.traits.independent:
        _check_labels(job, partitions)
    for name, part in partitions.items():
        check_groups(f"Site '{name}'", part.columns, part.test)
    return {name: _spelt_out(job, s, files.headers[s.train_file]) for name, s in partitions.items()}, files.digests


def check_groups(whose: str, columns: Columns, records: list[Record]) -> None:
    """Groups' names go into reports, so they must be neither patients' ids nor their notes."""
    templates = (columns.text, columns.text_pair, columns.prompt, columns.response)
    filled = [parse_template(template, "text").columns for template in templates if template]
    private = [columns.unit, columns.messages, *(names[0] for names in filled if len(names) == 1)]
    if columns.group and loose(columns.group) in {loose(name) for name in private if name}:
        raise InputError(f"{whose} is grouped by '{columns.group}', which holds its texts or units. Use another.")
    if (count := len({record.group for record in records})) > MAX_GROUPS:
        raise InputError(
            f"{whose} has {count:,} groups, above the limit of {MAX_GROUPS}. Set `group` to a coarser column."
        )


def _read(job: Job, source: str | None, columns: Columns, files: Files) -> tuple[list[Record], list[str], Columns]:
    """The records, for each its value in the column that the job splits by, and the settings that read them."""
    if source is None:
        return [], [], columns
    table = read_table(source, columns)
    columns = with_documents(columns, table.notes)
    files.digests[source], files.headers[source] = table.digest(), table.columns
    records = to_records(table, columns, job.task, job.labels, strict=True).records
    if not (job.split and job.split.method == "column" and job.split.column):
        return records, [], columns
    as_text = Columns(text=f"{{{job.split.column}}}", map=columns.map)
    values = to_records(table, as_text, "classification", [], strict=False, labelled=False).records
    by_row = {record.row: record.text for record in values}
    return records, [by_row.get(record.row, "") for record in records], columns


def _own_files(job: Job, name: str, files: Files) -> Partition:
    site = job.sites[name]
    if site.train is None:
        raise InputError(f"[sites.{name}] has no `train` file. A simulation needs one for each site.")
    columns, test_file = site.over(job.data), None if job.holdout else site.test
    train, _, columns = _read(job, site.train, columns, files)
    return Partition(columns, site.train, test_file, train, _read(job, test_file, columns, files)[0])


def _split(job: Job, files: Files) -> dict[str, Partition]:
    split = job.split
    assert split is not None
    columns, test_file = job.data.over(Columns()), None if job.holdout else split.test
    train, train_values, columns = _read(job, split.train, columns, files)
    test, test_values, _ = _read(job, test_file, columns, files)
    dealt = partition(train, test, split, job.data_seed, train_values=train_values, test_values=test_values)
    for name in job.sites.keys() - dealt.keys():
        fix = f"Did you mean '{guess}'?" if (guess := nearest(name, dealt)) else f"It makes {list(dealt)[:10]}."
        raise InputError(f"[sites.{name}] is not one of the sites that [split] makes. {fix}")
    train_rows, test_rows = ({record.row: record for record in records} for records in (train, test))
    return {
        name: Partition(columns, split.train, test_file, [train_rows[r] for r in rows], [test_rows[r] for r in held])
        for name, (rows, held) in dealt.items()
    }


def _narrow(job: Job, name: str, part: Partition) -> Partition:
    site, train, test = job.site(name), part.train, part.test
    if job.holdout:
        train, test = hold_out(train, job.holdout, job.data_seed)
    train = take_units(train, site.max_train_units, job.data_seed) if site.max_train_units else train
    test = take_units(test, site.max_test_units, job.data_seed) if site.max_test_units else test
    if not train:
        raise InputError(f"Site '{name}' has no rows to train on. Check its file, the filters and `holdout`.")
    test_file = part.train_file if job.holdout else part.test_file
    return replace(part, train=train, test=test, test_file=test_file if test else None)


def _check_labels(job: Job, partitions: dict[str, Partition]) -> None:
    held = {name: {*task_of(job).supervised(part.columns)} for name, part in partitions.items()}
    for label in job.labels:
        if not any(label in labels for labels in held.values()):
            raise InputError(f"No site supervises the label '{label}'. Add it to a site's `labels`, or remove it.")


def _spelt_out(job: Job, part: Partition, header: tuple[str, ...]) -> Partition:
    """A site reads only the columns that its file names, so the reader's defaults are written down for it."""
    columns, present = with_layout(part.columns, job.task, header), {fold(name) for name in header}
    given: dict[str, Any] = {"text": "{text}"}
    if isinstance(task := task_of(job), HeadTask):
        given |= {} if any(getattr(columns, key) for key in job.traits.targets) else task.default_targets()
    elif columns.messages or (not (columns.text or columns.prompt or columns.response) and "messages" in present):
        given = {"messages": "messages"}
    elif columns.prompt or columns.response or (not columns.text and {"prompt", "response"} <= present):
        given = {"prompt": "{prompt}", "response": "{response}"}
    unused = {"label", "labels", "codes", "spans"} if job.traits.generates else None
    return replace(part, columns=Columns(**given | columns.model_dump(exclude=unused, exclude_unset=True)))
