"""Training on simulated sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from silotune.api.model_lock import model_lock
from silotune.client_app.embedded import embedded_sites
from silotune.io.memory import needing_memory
from silotune.progress import Watcher, watching
from silotune.runtime.embedded import run_embedded
from silotune.schema.run import Summary
from silotune.server_app.folder import RunFolder

_LESS_MEMORY = "Free some, or lower `compute.micro_batch_tokens` or set `compute.stream`. A run that began can resume."


@dataclass(frozen=True)
class RunResult:
    """The folder, adapter, report and summary of a finished run."""

    folder: Path
    adapter: Path
    report: Path
    summary: Summary


def run(
    job: str | Path,
    *,
    data_root: str | Path | None = None,
    overrides: Sequence[str] = (),
    out: str | Path | None = None,
    resume: bool = False,
    watcher: Watcher | None = None,
) -> RunResult:
    """Train a job file. `overrides` are `key.path=value`; `out` defaults to a new folder under ./runs.

    Raises `InputError` before anything is spent, or `RunError` when the run cannot go on.
    """
    return _run(Path(job), data_root, overrides, out, resume, watcher)


def demo(
    *,
    overrides: Sequence[str] = (),
    out: str | Path | None = None,
    resume: bool = False,
    watcher: Watcher | None = None,
) -> RunResult:
    """Train on three synthetic clinics, whose files and job are written into the run folder."""
    return _run(None, None, overrides, out, resume, watcher)


@model_lock()
def _run(
    job: Path | None,
    data_root: str | Path | None,
    overrides: Sequence[str],
    out: str | Path | None,
    resume: bool,
    watcher: Watcher | None,
) -> RunResult:
    folder = RunFolder.choose(out, job.stem if job else "demo", resume)
    with watching(watcher), embedded_sites(), needing_memory(_LESS_MEMORY):
        summary = run_embedded(folder.load_job(job, data_root, overrides, resume), folder, resume)
    return RunResult(folder.path, folder.adapter, folder.report, summary)
