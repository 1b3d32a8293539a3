"""A job as a Flower app, for `flwr run`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from silotune.errors import InputError
from silotune.io.extras import missing_extra
from silotune.io.files import full_path
from silotune.runtime.app_folder import write_app
from silotune.server_app.jobs import load_job
from silotune.server_app.setup import prepare


@dataclass(frozen=True)
class AppResult:
    """The Flower app folder that `app` wrote, and the folder that its run will write."""

    folder: Path
    run: Path
    """The run folder that `flwr run` will write."""
    simulated: bool
    warnings: list[str]


def app(
    job: str | Path, out: str | Path, *, data_root: str | Path | None = None, overrides: Sequence[str] = ()
) -> AppResult:
    """Write a Flower app folder that names the job file and the installed package, and holds no code and no data.

    The job is checked as `run` would check it, since `flwr run` exits with 0 even when a job is refused.
    """
    job, out = full_path(job), full_path(out)
    if out.exists() and (not out.is_dir() or (out / "pyproject.toml").exists()):
        raise InputError(f"{out} is a file, or holds a pyproject.toml already. Choose another --out, or remove it.")
    simulated = bool(prepare(load_job(job, data_root, overrides)).simulation.sites)
    # A SuperLink keeps the working folder of the first run that started it, so every path is absolute.
    config = {
        "job": str(job),
        "data-root": str(full_path(data_root)) if data_root else "",
        "out": str(out / "run"),
        "set": json.dumps(list(overrides)) if overrides else "",
    }
    try:
        write_app(out, config)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
    missing = missing_extra("ray", "simulation", "Flower's simulation engine") if simulated else None
    return AppResult(out, out / "run", simulated, [missing] if missing else [])
