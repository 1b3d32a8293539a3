"""Scoring a trained adapter on files that are on this machine."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from silotune.api.model_lock import model_lock
from silotune.data.layouts import with_documents
from silotune.data.readers.table import locate, read_table
from silotune.data.record import Record
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.io.files import apply_overrides, describe, load_json, save_json
from silotune.schema.job import Job
from silotune.schema.run import Evaluation, Summary
from silotune.server_app.adapters import open_adapter
from silotune.server_app.folder import RunFolder, held
from silotune.server_app.jobs import load_job
from silotune.server_app.partitions import check_groups
from silotune.server_app.simulation import simulate
from silotune.split.jobs import load_split_job
from silotune.studies.evaluation import Examiner, held_out
from silotune.training.adapter import load_calibration, load_info, load_weights
from silotune.training.architecture import Architecture

log = logging.getLogger(__name__)

_FILE = "file"


@model_lock()
def evaluate(
    run: str | Path,
    file: str | Path | None = None,
    *,
    job: str | Path | None = None,
    data_root: str | Path | None = None,
    overrides: Sequence[str] = (),
    model: str | None = None,
) -> Evaluation:
    """Score a run folder or an adapter folder, with intervals and fairness. The scores are exact, and not charged.

    The rows are those of `file`, or else the held-out files of `job`, or else those of the run's own job. In the last
    case, unless `overrides` could change the rows, the result is also saved in the run folder and shown in its report.
    `overrides` are `key.path=value`, and `model` says where the base model is, if it has moved.
    """
    if data_root and not job:
        raise InputError("--data-root applies to a job file's relative paths. Name that file with --job.")
    adapter = open_adapter(Path(run))
    info, folder = load_info(adapter), RunFolder(adapter.absolute().parent)
    source = job or _own_job(folder)
    if file is not None:
        given = job_for_a_file(adapter, job, data_root, overrides)
    elif source:
        given = load_job(source, data_root, overrides)
    else:
        raise InputError(f"{adapter} is an adapter without its job. Name a FILE to score it on, or a job with --job.")
    trained = info.recipe
    if (given.task, given.labels, given.range) != (trained.task, trained.labels, trained.range):
        answers = f"the range {trained.range}" if trained.range else f"the labels {trained.labels}"
        raise InputError(f"The adapter is for {trained.task} with {answers}. Give the job the same.")

    scoring = given.evaluation
    if trained.traits.generates and not scoring.wanted():
        scoring = scoring.model_copy(update={"metrics": ["rouge_l"]})
    shape = {"model": model or trained.model, "lora": trained.lora, "training": trained.training, "evaluation": scoring}
    given = given.model_copy(update=shape)
    own = file is None and job is None and all(map(_keeps_the_rows, overrides))
    if file is None:
        simulation = simulate(given)
        if own:
            folder.check_data(simulation.digests, "Restore it, or name a FILE or a --job to score on.")
        sites = held_out(simulation)
    else:
        sites = {_FILE: read_labelled(locate(str(file), Path.cwd()), given)}
    weights, examiner = load_weights(adapter, Architecture.of(given)), Examiner(given)
    calibration = load_calibration(adapter)
    evaluation = examiner.evaluation(
        {name: examiner.measure(weights, rows, calibration) for name, rows in sites.items()}
    )
    if own:
        with held(folder.path):
            save_json(folder.evaluation, evaluation)
            folder.write_report(load_json(folder.summary, Summary))
    elif file is None and job is None:
        log.warning("With these overrides the rows may not be the run's held-out ones, so the scores are not saved.")
    return evaluation


def _keeps_the_rows(override: str) -> bool:
    path = override.partition("=")[0].strip().split(".")
    return path[0] in ("evaluation", "compute", "scorer_paths") or path[-1] == "group"


def _own_job(folder: RunFolder) -> Path | None:
    return folder.job if folder.manifest.is_file() and not folder.is_split() else None


def job_for_a_file(
    adapter: Path, file: str | Path | None, data_root: str | Path | None, overrides: Sequence[str]
) -> Job:
    """The file is read like the first site's, or with no job as the adapter's inputs were. That site's choice of
    rows does not apply, and every site's labels do."""
    info, folder = load_info(adapter), RunFolder(adapter.absolute().parent)
    document: dict[str, Any] = info.recipe.model_dump(exclude={"calibration"})
    columns = info.columns
    if source := file or _own_job(folder):
        job = load_job(source, data_root)
        document |= job.model_dump(include={"evaluation", "scorer_paths", "compute"}, exclude_none=True)
        labels = {key: name for site in job.sites.values() for key, name in (site.over(job.data).labels or {}).items()}
        wider = {"filter": job.data.filter, "exclude": job.data.exclude} | ({"labels": labels} if labels else {})
        columns = job.first_columns.model_copy(update=wider)
    elif folder.manifest.is_file():
        # A split run. The adapter knows only how to read inputs, and the run's job where the answers are.
        columns = load_split_job(folder.job).data.columns
    document |= {"data": columns.model_dump(exclude_unset=True), "sites": {_FILE: {}}}
    try:
        return Job.model_validate(apply_overrides(document, overrides))
    except ValidationError as error:
        raise InputError(describe(error)) from None


def read_labelled(source: str, job: Job) -> list[Record]:
    columns = job.first_columns
    table = read_table(source, columns)
    columns = with_documents(columns, table.notes)
    if labels := {label: name for label, name in (columns.labels or {}).items() if table.holds(name)}:
        columns = columns.model_copy(update={"labels": labels})
    records = to_records(table, columns, job.task, job.labels, strict=True).records
    check_groups(source, columns, records)
    return records
