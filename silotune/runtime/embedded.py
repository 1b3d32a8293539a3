"""Both apps in one process, on one shared backbone, with no daemon and no Ray."""

import json
from collections.abc import Sequence
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID

from silotune.client_app.app import app as client_app
from silotune.client_app.dataset import keeping_data
from silotune.errors import InputError
from silotune.runtime.grid import RUN_ID, LocalGrid, identity
from silotune.server_app.app import app as server_app
from silotune.server_app.folder import RunFolder
from silotune.server_app.setup import Setup
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone


class _HostingGrid(LocalGrid):
    def host(self, setup: Setup, folder: RunFolder) -> None:
        if not setup.simulation.sites:
            raise InputError("No site has a `train` file, so there is nothing to simulate. Give each site its files.")
        # Loaded here, a bad model is an error for the user. At a site it would be an unexplained failure.
        load_backbone(Architecture.of(setup.job), setup.job.compute)
        self.site_files = [folder.site_file(name) for name in setup.simulation.sites]


def run_embedded(job: Path | None, data_root: Path | None, overrides: Sequence[str], out: Path, resume: bool) -> None:
    """Run a job, or with no job the demo."""
    config: dict[str, bool | float | int | str] = {
        "job": str(job or ""),
        "data-root": str(data_root or ""),
        "set": json.dumps(list(overrides)),
        "out": str(out),
        "resume": resume,
    }
    with identity(), keeping_data():
        server_app(_HostingGrid(client_app), Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), config))
