"""Running a site: Flower's SuperNode for the connection, and Silotune's worker for every answer."""

import os
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from silotune.deploy.supervisor import LogFormat, Program, Supervisor
from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.files import full_path
from silotune.privacy.keys import NODE, node_key
from silotune.schema.site import Connection, Site

_STALE = 10.0


def start(site: Site, file: Path, log_format: LogFormat) -> None:
    """Serve until a signal arrives. If either process exits, it is restarted."""
    from silotune.runtime.fleet import connection_fault

    folder, connection = file.parent, connection_of(site, file)
    keys, ca = full_path(site.keys, folder), full_path(connection.ca, folder)
    key, pulse = node_key(keys), _pulse(site, folder)
    with alone(site, folder), tempfile.TemporaryDirectory(prefix="silotune-") as scratch:
        secret, port = Path(scratch, "exec.secret"), str(_free_port())
        write_atomically(secret, secrets.token_hex(32).encode(), secret=True)
        supernode = [
            *("flower-supernode", "--superlink", connection.address, "--root-certificates", str(ca)),
            *("--auth-supernode-private-key", str(keys / NODE), "--isolation", "process"),
            *("--host", "127.0.0.1", "--port", port, "--superexec-auth-secret-file", str(secret)),
        ]
        # -P keeps the site's folder off the module path.
        worker = [sys.executable, "-P", "-m", "silotune.runtime.worker", str(file), f"127.0.0.1:{port}", str(secret)]
        proxy = dict.fromkeys(("HTTPS_PROXY", "https_proxy"), connection.proxy) if connection.proxy else {}
        outward = proxy | dict.fromkeys(("NO_PROXY", "no_proxy"), "") if proxy else {}
        bypassed = ",".join(["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))]).rstrip(",")
        programs = [
            # A SuperNode waits for ever on a task whose worker died before reading it.
            Program("worker", worker, folder, proxy | {"no_proxy": bypassed}, takes_down=["supernode"]),
            Program("supernode", supernode, folder, outward | {"FLWR_HOME": scratch}),
        ]
        supervisor = Supervisor(programs, log_format)

        def healthy() -> None:
            with suppress(OSError):
                pulse.touch()

        def explain(name: str) -> None:
            if name == "supernode" and (fault := connection_fault(connection, ca, key)):
                supervisor.log("supervisor", f"ERROR: {fault}")

        try:
            supervisor.run(healthy, explain)
        finally:
            pulse.unlink(missing_ok=True)


def is_running(site: Site, folder: Path) -> bool:
    """Whether both processes are up, and have stayed up."""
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


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
