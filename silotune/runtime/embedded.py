"""The server and the sites in one process, on one shared backbone, with no daemon and no Ray."""

from silotune.client_app.app import app as client_app
from silotune.client_app.dataset import keeping_data
from silotune.errors import InputError
from silotune.progress import watcher
from silotune.protocol.records import Records
from silotune.runtime.grid import LocalGrid, identity
from silotune.schema.job import Job
from silotune.schema.run import Summary
from silotune.schema.stats import Stats
from silotune.server_app.folder import RunFolder
from silotune.server_app.runner import run_job
from silotune.server_app.setup import prepare
from silotune.server_app.stats import collect, counting_spec
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone


def run_embedded(job: Job, folder: RunFolder, resume: bool) -> Summary:
    setup = prepare(job)
    setup.load_scorers(for_sites=True)
    if not setup.simulation.sites:
        raise InputError("No site has a `train` file, so there is nothing to simulate. Give each site its files.")
    # Loaded here, a bad model is an error for the user. At a site it would be an unexplained failure.
    load_backbone(Architecture.of(job), job.compute)
    grid = LocalGrid(client_app, [folder.site_file(name) for name in setup.simulation.sites])
    with identity(), keeping_data():
        return run_job(grid, setup, folder, resume)


def count_embedded(job: Job, folder: RunFolder) -> Stats:
    """`folder` is for the simulated sites' files."""
    setup = prepare(job)
    if not setup.simulation.sites:
        raise InputError("No site has a `train` file. Give each its files, or use `silotune federation stats`.")
    grid = LocalGrid(client_app, [folder.site_file(name) for name in setup.simulation.sites])
    with identity(), keeping_data(), folder.open(setup, resume=False):
        return collect(grid, counting_spec(setup.spec), Records(), watcher().waiting)
