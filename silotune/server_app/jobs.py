"""Reading a job file into a job that means the same from any folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli_w

from silotune.data.readers.table import locate
from silotune.errors import InputError
from silotune.io.files import full_path, load_toml
from silotune.schema.job import Job


def load_job(path: str | Path, data_root: str | Path | None = None, overrides: Iterable[str] = ()) -> Job:
    """Read and check a job file.

    Relative paths start at `data_root`, or at the job file's folder. `overrides` are `key.path=value`.
    """
    path = full_path(path)
    root = full_path(data_root).resolve() if data_root else path.parent.resolve()
    if data_root and not root.is_dir():
        raise InputError(f"The data root {root} is not a folder. Check the path.")
    document = as_document(load_toml(path, Job, overrides))
    tables = [*document.get("sites", {}).values(), *(document.get(key, {}) for key in ("split", "validation", "data"))]
    for table in (*tables, *(table["join"] for table in tables if "join" in table)):
        for key in table.keys() & {"train", "test", "file"}:
            table[key] = locate(table[key], root)
    document["scorer_paths"] = {name: locate(place, root) for name, place in document["scorer_paths"].items()}
    # A model or an adapter belongs with the job rather than with the data, so both places are tried.
    for key in document.keys() & {"model", "start_from"}:
        places = [Path(locate(document[key], start)) for start in (root, path.parent)]
        fallback = str(places[0]) if key == "start_from" else document[key]
        document[key] = next((str(place.resolve()) for place in places if place.is_dir()), fallback)
    return Job.model_validate(document)


def at_real_sites(job: Job) -> Job:
    """The job without the files of its simulated sites, for which the real ones have their own."""
    for key in ("holdout", "canaries", "pooled"):
        if getattr(job, key):
            raise InputError(f"`{key}` is for simulations. Remove it, or unset it with --set {key}=.")
    if not job.sites:
        raise InputError("[split] makes up sites, and real ones need names. Add a [sites.NAME] table for each.")
    document = as_document(job)
    document.pop("split", None)
    for site in document["sites"].values():
        for key in ("train", "test", "join"):
            site.pop(key, None)
    document.get("data", {}).pop("join", None)
    return Job.model_validate(document)


def job_toml(job: Job) -> str:
    return tomli_w.dumps(as_document(job))


def as_document(job: Job) -> dict[str, Any]:
    """With every default spelt out, so that it outlives a change of defaults. Column keys are the exception, since
    setting one overrides `[data]`."""
    columns = job.model_dump(include={"data", "sites", "validation"}, exclude_none=True, exclude_unset=True)
    return job.model_dump(exclude={"data", "sites", "validation"}, exclude_none=True) | columns
