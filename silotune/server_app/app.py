"""The ServerApp. Its run config is the `[tool.flwr.app.config]` table of pyproject.toml."""

import os
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from silotune.errors import InputError
from silotune.io.files import save_json, split_overrides
from silotune.progress import watching
from silotune.protocol.records import Records
from silotune.schema.deployment import RECORDS, STATS
from silotune.server_app.asking import ask
from silotune.server_app.folder import RunFolder
from silotune.server_app.jobs import at_real_sites, load_job
from silotune.server_app.lines import LineWatcher, closing_lines
from silotune.server_app.runner import run_job
from silotune.server_app.setup import prepare
from silotune.server_app.stats import collect, counting_spec

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    job_file, root, out, given = (str(config.get(key, "")) for key in ("job", "data-root", "out", "set"))
    resume, overrides = config.get("resume", False), split_overrides(given)
    if not isinstance(resume, bool):
        raise InputError(f"`resume` is {resume!r}. Set it to true or false, without quotes.")
    # Only a federation's ServerApp service has this folder, and all of its sites are real.
    records = Path(os.environ[RECORDS]) if RECORDS in os.environ else None
    if question := config.get("ask"):
        spec = at_real_sites(load_job(job_file, root, overrides)).spec()
        counts = question == STATS
        answer = (
            collect(grid, counting_spec(spec), Records(records), print) if counts else ask(grid, spec, Records(records))
        )
        save_json(Path(out), answer)
        return
    folder = RunFolder.choose(out, Path(job_file).stem or "demo", resume)
    setup = prepare(folder.load_job(job_file, root, overrides, resume, real_sites=records is not None))
    setup.load_scorers(for_sites=False)
    print(f"Run folder: {folder.path}", flush=True)
    with watching(LineWatcher()):
        summary = run_job(grid, setup, folder, resume, records)
    print("\n".join(closing_lines(summary, folder.adapter)), flush=True)
