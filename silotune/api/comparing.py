"""Training and tabulating the alternatives to a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from silotune.api.model_lock import model_lock
from silotune.io.files import full_path
from silotune.progress import Watcher, watching
from silotune.schema.study import Comparison
from silotune.server_app.jobs import load_job
from silotune.studies.compare import REPORT, run_comparison


@dataclass(frozen=True)
class CompareResult:
    """The scores of a comparison's arms, and where its files are."""

    folder: Path
    report: Path
    comparison: Comparison


@model_lock()
def compare(
    job: str | Path,
    *,
    data_root: str | Path | None = None,
    overrides: Sequence[str] = (),
    out: str | Path | None = None,
    watcher: Watcher | None = None,
) -> CompareResult:
    """Run the arms of the job's `[compare]` table on simulated sites, passing over those that `out` has finished.

    `out` defaults to ./runs/JOB-compare.
    """
    folder = full_path(out or Path("runs", f"{Path(job).stem}-compare"))
    with watching(watcher):
        comparison = run_comparison(lambda more: load_job(job, data_root, [*overrides, *more]), folder)
    return CompareResult(folder, folder / REPORT, comparison)
