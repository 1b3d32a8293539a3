"""How files are read, before anything is trained."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from silotune.api.model_lock import model_lock
from silotune.data import advice
from silotune.data.inspect.guess import Guess, NoGuessError, guess
from silotune.data.inspect.labels import in_order, label_counts, merge_spellings
from silotune.data.inspect.lengths import Ruler
from silotune.data.inspect.opening import open_table, settings_of
from silotune.data.inspect.profile import profiles
from silotune.data.inspect.survey import Survey, only_read
from silotune.data.layouts import with_documents, with_layout
from silotune.data.readers.limits import UNLIMITED
from silotune.data.readers.table import Table, locate, located, read_table
from silotune.errors import InputError
from silotune.io.files import full_path, load_toml, read_toml
from silotune.io.memory import needing_memory
from silotune.schema.columns import Columns
from silotune.schema.findings import FileCheck, JobCheck
from silotune.schema.job import Job
from silotune.schema.settings import Privacy, Training
from silotune.schema.site import Site
from silotune.schema.tasks import TaskName, traits_of
from silotune.server_app.jobs import load_job

_MAX_LENGTH = Training().max_length
_MAX_ROWS_PER_UNIT = Privacy().max_rows_per_unit
_LESS_MEMORY = "A data file takes several times its size. Free some, or export fewer rows or columns."


@model_lock()
@needing_memory(_LESS_MEMORY)
def check(
    file: str | Path,
    *,
    test: str | Path | None = None,
    columns: Mapping[str, Any] | None = None,
    task: TaskName | None = None,
    model: str | None = None,
    max_length: int = _MAX_LENGTH,
) -> FileCheck:
    """Report on a data file, and on what it shares with a held-out file.

    `columns` holds keys of `[data]`; those that the task still needs are guessed, but never `unit`. With `model`, its
    tokenizer counts the tokens. Raises `InputError` only for a file that cannot be read at all: see `errors`.
    """
    if max_length < 1:
        raise InputError(f"`max_length` is {max_length}. Give a positive number of tokens.")
    table, given = open_table(locate(str(file), Path.cwd()), settings_of(columns))
    try:
        # What is found stays with the file, so here a label may be guessed though it could be a name.
        guessed = guess(table, [replace(each, like_names=False) for each in profiles(table)], given, task)
    except NoGuessError as error:
        if task or test or columns:
            raise
        return only_read(table, str(error))
    held = None if test is None else open_table(locate(str(test), Path.cwd()), settings_of(columns))[0]
    labels = _labels_found(guessed, [table, held] if held else [table])
    return Survey(guessed, labels, Ruler(max_length, model, _cuts(guessed.task)), _MAX_ROWS_PER_UNIT).of(table, held)


@model_lock()
@needing_memory(_LESS_MEMORY)
def check_job(path: str | Path, *, data_root: str | Path | None = None, overrides: Sequence[str] = ()) -> JobCheck:
    """Report on every data file that a job file, of either kind, or a site file names, as it says to read them."""
    path = full_path(path)
    document = read_toml(path)
    if {"policy", "datasets", "populations"} & document.keys():
        if data_root:
            raise InputError("A site file's paths always start at its own folder. Leave out --data-root.")
        return JobCheck(files=dict(_of_site(load_toml(path, Site, overrides), path.parent)))
    if isinstance(data := document.get("data"), dict) and "train" in data and not {"sites", "split"} & document.keys():
        return JobCheck(files={"data": _of_split_learning(path, data_root, overrides)})
    files = dict(_of_job(load_job(path, data_root, overrides)))
    if not files:
        raise InputError(f"{path} names no data files. Each hospital can check its own, given its site file.")
    return JobCheck(files=files)


def _of_job(job: Job) -> Iterator[tuple[str, FileCheck]]:
    ruler = Ruler(job.training.max_length, job.model, job.cuts_texts)

    def surveyed(columns: Columns, train: str, test: str | None, private: bool = True) -> FileCheck:
        table = read_table(train, columns)
        columns = with_documents(with_layout(columns, job.task, table.columns), table.notes)
        known = Guess(job.task, columns, {})
        survey = Survey(known, job.labels, ruler, job.privacy.max_rows_per_unit, private, job.range)
        # A job that tunes on a share of its training units promises not to open its held-out files.
        return survey.of(table, read_table(test, columns) if test and not job.holdout else None)

    if job.split:
        yield "split", surveyed(job.data.over(Columns()), job.split.train, job.split.test)
    for name, site in job.sites.items():
        if site.train:
            yield f"sites.{name}", surveyed(site.over(job.data), site.train, site.test)
    if public := job.validation:
        yield "validation", surveyed(public.columns(job.data), public.file, None, private=False)


def _of_split_learning(path: Path, data_root: str | Path | None, overrides: Sequence[str]) -> FileCheck:
    from silotune.split.jobs import load_split_job  # This imports PyTorch, which the other checks do without.

    job = load_split_job(path, data_root, overrides)
    data, ruler = job.data, Ruler(job.training.max_length, job.model)
    tables = [read_table(file, data.columns) for file in (data.train, None if data.holdout else data.test) if file]
    known = Guess(job.task, with_layout(data.columns, job.task, tables[0].columns), {})
    # Split learning uses every row, and has no guarantee for a unit to shape.
    return Survey(known, job.labels, ruler, sys.maxsize, private=False).of(*tables)


def _of_site(site: Site, folder: Path) -> Iterator[tuple[str, FileCheck]]:
    model = site.model_source(site.policy.models[0], folder) if site.policy.models else None
    for name, dataset in site.datasets.items():
        columns = located(dataset, folder)
        task = columns.mapped_task()
        if task is None:
            raise InputError(
                f"[datasets.{name}] names the columns of no task. Set `text` with `label`, `labels`, `codes` or "
                "`spans`, `prompt` with `response`, `messages`, or `text` alone."
            )
        tables = [read_table(locate(f, folder), columns, UNLIMITED) for f in (dataset.train, dataset.test) if f]
        known, ruler = Guess(task, columns, {}), Ruler(min(_MAX_LENGTH, site.policy.max_length), model, _cuts(task))
        found = Survey(known, _labels_found(known, tables), ruler, _MAX_ROWS_PER_UNIT).of(*tables)
        warnings = found.warnings + advice.unpinned(tables)
        count = found.units.count if found.units else found.records
        if not dataset.size / 2 <= count <= dataset.size * 2:
            warnings += [f"`size` is {dataset.size:,}, far from the {count:,} units. Declare a round figure near that."]
        yield f"datasets.{name}", found.model_copy(update={"warnings": warnings})


def _cuts(task: TaskName) -> bool:
    return not traits_of(task).per_token


def _labels_found(guessed: Guess, tables: Sequence[Table]) -> list[str]:
    if traits_of(guessed.task).independent and guessed.columns.labels:
        return list(guessed.columns.labels)
    return in_order(merge_spellings(sum((label_counts(table, guessed) for table in tables), Counter())))
