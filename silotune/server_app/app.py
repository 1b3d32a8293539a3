"""The ServerApp. Its run config is the `[tool.flwr.app.config]` table of pyproject.toml."""

import os
from pathlib import Path
from typing import Protocol, runtime_checkable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from silotune.errors import InputError
from silotune.io.files import load_json, save_json, split_overrides
from silotune.progress import watching
from silotune.protocol.records import Records
from silotune.schema.deployment import RECORDS
from silotune.schema.run import Summary
from silotune.server_app.asking import ask
from silotune.server_app.demo import write_demo
from silotune.server_app.folder import DEMO_DATA, RunFolder
from silotune.server_app.jobs import at_real_sites, load_job
from silotune.server_app.lines import LineWatcher, closing_lines
from silotune.server_app.runner import Run
from silotune.server_app.setup import Setup, prepare

app = ServerApp()


@runtime_checkable
class Host(Protocol):
    """A grid whose nodes live in this process, and whose runtime shows progress itself."""

    def host(self, setup: Setup, folder: RunFolder) -> None:
        """Make a node for each simulated site. Called before the run folder is touched."""


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    job_file, root, out, overrides = (str(config.get(key, "")) for key in ("job", "data-root", "out", "set"))
    resume = config.get("resume", False)
    if not isinstance(resume, bool):
        raise InputError(f"`resume` is {resume!r}. Set it to true or false, without quotes.")
    if config.get("ask"):
        spec = at_real_sites(load_job(job_file, root, split_overrides(overrides))).spec()
        save_json(Path(out), ask(grid, spec, Records(_shared_records(grid))))
        return
    folder = RunFolder.choose(out, Path(job_file).stem or "demo", resume)
    job = load_job(job_file or write_demo(folder.path / DEMO_DATA), root, split_overrides(overrides))
    setup = prepare(at_real_sites(job) if _shared_records(grid) else job)
    setup.load_scorers(for_sites=isinstance(grid, Host))
    if isinstance(grid, Host):
        grid.host(setup, folder)
        _run(grid, setup, folder, resume)
        return
    print(f"Run folder: {folder.path}", flush=True)
    with watching(LineWatcher()):
        summary = _run(grid, setup, folder, resume)
    print("\n".join(closing_lines(summary, folder.adapter)), flush=True)


def _run(grid: Grid, setup: Setup, folder: RunFolder, resume: bool) -> Summary:
    with folder.open(setup, resume) as manifest:
        summary = load_json(folder.summary, Summary) if folder.summary.exists() else None
        records = Records(None if manifest.simulated else _shared_records(grid) or folder.path / "records")
        if summary is None or summary.status != "completed":
            return Run(grid, setup, folder, manifest, records).run()
        return Run(grid, setup, folder, manifest, records).deliver_again(summary) if summary.undelivered else summary


def _shared_records(grid: Grid) -> Path | None:
    """A federation's ServerApp service has this folder, and only real sites."""
    return Path(os.environ[RECORDS]) if RECORDS in os.environ and not isinstance(grid, Host) else None
