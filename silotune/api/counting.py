"""Private statistics of the sites' data, before training."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from silotune.api.model_lock import model_lock
from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.files import full_path, save_json
from silotune.report.stats import stats_report
from silotune.runtime.embedded import count_embedded
from silotune.schema.stats import Stats
from silotune.server_app.folder import RunFolder
from silotune.server_app.jobs import load_job
from silotune.server_app.stats import EPSILON, stats_job


@dataclass(frozen=True)
class StatsResult:
    """The sites' noisy counts, and where their files are."""

    folder: Path
    report: Path
    stats: Stats


@model_lock()
def stats(
    job: str | Path,
    *,
    epsilon: float | None = None,
    data_root: str | Path | None = None,
    overrides: Sequence[str] = (),
    out: str | Path | None = None,
) -> StatsResult:
    """Count the labels, usable rows and lengths at a job's simulated sites, with noise, as real sites would."""
    counted = stats_job(load_job(job, data_root, overrides), EPSILON if epsilon is None else epsilon)
    folder = stats_folder(out, Path(job).stem)
    with TemporaryDirectory() as scratch:
        return saved(count_embedded(counted, RunFolder(Path(scratch))), folder)


def stats_folder(out: str | Path | None, name: str) -> Path:
    """It is made before anything is spent, so that the result has a place."""
    numbered = (Path("runs", f"{name}-stats" + f"-{number}" * (number > 1)) for number in count(1))
    folder = full_path(out or next(path for path in numbered if not (path / "stats.json").exists()))
    if (folder / "stats.json").exists():
        raise InputError(f"{folder} holds other statistics. Choose another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    return folder


def saved(found: Stats, folder: Path) -> StatsResult:
    save_json(folder / "stats.json", found)
    write_atomically(folder / "stats.html", stats_report(found).encode())
    return StatsResult(folder, folder / "stats.html", found)
