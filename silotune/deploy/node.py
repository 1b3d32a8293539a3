"""Running a site: its worker, kept alive and watched."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from silotune.deploy.monitor import Monitor
from silotune.deploy.supervisor import LogFormat, Program, Supervisor
from silotune.errors import InputError
from silotune.io.files import full_path, load_json
from silotune.privacy.keys import node_key
from silotune.schema.deployment import SiteState, State
from silotune.schema.site import Connection, Site

_WORKER, _STALE = "worker", 15.0


@dataclass(frozen=True)
class Health:
    state: State
    detail: str
    """One sentence for a non-specialist, with the cause if it is known."""
    checked: datetime | None
    """When `site start` last looked, in UTC."""


def start(site: Site, file: Path, log_format: LogFormat, beside: Sequence[Program] = ()) -> None:
    """Serve until a signal arrives. The programs `beside` the worker are kept running too, and share its log."""
    from silotune.runtime.fleet import take_offline

    folder, connection = file.parent, connection_of(site, file)
    keys, ca = full_path(site.keys, folder), full_path(connection.ca, folder)
    key = node_key(keys)
    with alone(site, folder), tempfile.TemporaryDirectory(prefix="silotune-") as scratch:
        monitor = Monitor(_state_file(site, folder))
        command = [
            # -P keeps the site's folder off the module path.
            *(sys.executable, "-P", "-m", "silotune.runtime.worker", "--site", str(file), "--keys", str(keys)),
            *("--address", connection.address, "--ca", str(ca), "--report-to", str(monitor.pipe)),
            *(["--always-proxied"] if connection.proxy else []),
        ]
        proxy = dict.fromkeys(("HTTPS_PROXY", "https_proxy"), connection.proxy) if connection.proxy else {}
        worker = Program(_WORKER, command, folder, proxy | {"FLWR_HOME": scratch}, descriptors=[monitor.pipe])
        supervisor = Supervisor([worker, *beside], log_format)

        def ended(name: str) -> None:
            # Only an id that our own worker left is used, so a second copy of the site cannot displace the first.
            if name == _WORKER and (node := monitor.ended()) is not None:
                take_offline(connection, ca, key, node)

        with closing(monitor):
            try:
                with monitor.watching(partial(supervisor.log, "supervisor"), partial(supervisor.restart, _WORKER)):
                    supervisor.run(ended)
            finally:
                ended(_WORKER)


def health(site: Site, folder: Path) -> Health:
    """What `site start` last found. This reads one small file, and makes no connection."""
    file = _state_file(site, folder)
    try:
        checked, found = datetime.fromtimestamp(file.stat().st_mtime, UTC), load_json(file, SiteState)
    except FileNotFoundError:
        return Health("stopped", "The site is not running.", None)
    except (OSError, InputError):
        return Health("stopped", f"The site does not seem to be running, since {file} cannot be read.", None)
    if abs((datetime.now(UTC) - checked).total_seconds()) > _STALE:
        return Health("stopped", "The site has stopped reporting, so it was cut short or its disk is full.", checked)
    return Health(found.state, found.detail, checked)


def is_running(site: Site, folder: Path) -> bool:
    """Whether the site could be sent a job now."""
    return health(site, folder).state == "online"


def connection_of(site: Site, file: Path) -> Connection:
    if site.connection is None:
        raise InputError(f"{file} has no [connection]. Add the `address` and `ca` from the operator's invitation.")
    return site.connection


@contextmanager
def alone(site: Site, folder: Path) -> Iterator[None]:
    full_path(site.ledger, folder).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with FileLock(full_path(site.ledger, folder).with_suffix(".lock"), timeout=0):
            yield
    except Timeout:
        raise InputError(f"The site '{site.name}' is running already. Stop it first.") from None


def _state_file(site: Site, folder: Path) -> Path:
    return full_path(site.ledger, folder).with_suffix(".health.json")
