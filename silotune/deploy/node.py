"""Running a site: its worker, kept alive and watched."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from silotune.deploy.supervisor import LogFormat, Program, Supervisor
from silotune.errors import InputError
from silotune.io.files import full_path
from silotune.privacy.keys import node_key
from silotune.schema.site import Connection, Site

_STALE = 10.0


def start(site: Site, file: Path, log_format: LogFormat) -> None:
    """Serve until a signal arrives. If the worker exits, it is restarted."""
    from silotune.runtime.fleet import connection_fault, take_offline

    folder, connection = file.parent, connection_of(site, file)
    keys, ca = full_path(site.keys, folder), full_path(connection.ca, folder)
    key, pulse = node_key(keys), _pulse(site, folder)
    with alone(site, folder), tempfile.TemporaryDirectory(prefix="silotune-") as scratch:
        node_file = Path(scratch, "node")
        command = [
            # -P keeps the site's folder off the module path.
            *(sys.executable, "-P", "-m", "silotune.runtime.worker", "--site", str(file), "--keys", str(keys)),
            *("--address", connection.address, "--ca", str(ca), "--node-file", str(node_file)),
            *(["--always-proxied"] if connection.proxy else []),
        ]
        proxy = dict.fromkeys(("HTTPS_PROXY", "https_proxy"), connection.proxy) if connection.proxy else {}
        supervisor = Supervisor([Program("worker", command, folder, proxy | {"FLWR_HOME": scratch})], log_format)

        def healthy() -> None:
            with suppress(OSError):
                pulse.touch()

        def sign_off() -> None:
            # Only an id that our own worker left is used, so a second copy of the site cannot displace the first.
            if node_file.exists():
                take_offline(connection, ca, key, int(node_file.read_text()))
                node_file.unlink()

        def ended(_: str) -> None:
            sign_off()
            if fault := connection_fault(connection, ca, key):
                supervisor.log("supervisor", f"ERROR: {fault}")

        try:
            supervisor.run(healthy, ended)
        finally:
            pulse.unlink(missing_ok=True)
            sign_off()


def is_running(site: Site, folder: Path) -> bool:
    """Whether the worker is up, and has stayed up."""
    try:
        return time.time() - _pulse(site, folder).stat().st_mtime < _STALE
    except OSError:
        return False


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


def _pulse(site: Site, folder: Path) -> Path:
    return full_path(site.ledger, folder).with_suffix(".pulse")
