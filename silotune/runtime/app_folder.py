"""A Flower app folder that holds no code: its components name the installed package."""

from collections.abc import Mapping
from pathlib import Path

import tomli_w

import silotune
from silotune.io.atomic import write_atomically

DEFAULTS: dict[str, str | bool] = {"job": "", "data-root": "", "out": "", "set": "", "resume": False, "ask": False}
SERVER_APP, COORDINATOR_APP = "silotune.server_app.app:app", "silotune.runtime.coordinator_app:app"


def write_app(folder: Path, config: Mapping[str, str | bool], server: str = SERVER_APP) -> Path:
    """`config` becomes the app's run config, which every node can read."""
    app = {
        "publisher": "silotune",
        # Flower's default bundle takes every JSON and Markdown file under the folder, patient files included.
        "fab-include": ["/pyproject.toml"],
        "components": {"serverapp": server, "clientapp": "silotune.client_app.app:app"},
        "config": DEFAULTS | dict(config),
    }
    document = {"project": {"name": "silotune-job", "version": silotune.__version__}, "tool": {"flwr": {"app": app}}}
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "pyproject.toml", tomli_w.dumps(document).encode())
    return folder
