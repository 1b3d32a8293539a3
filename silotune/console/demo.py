"""A real coordinator and three real sites on loopback, with a console at each for the person who tries them."""

import secrets
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from silotune.api.federation import Federation
from silotune.api.federation_demo import JOB, prepare_demo
from silotune.api.hospital import Hospital
from silotune.console.accounts import Accounts
from silotune.console.store import Store
from silotune.deploy.compose import DEMO_SITES
from silotune.deploy.coordinator import CoordinatorFolder
from silotune.deploy.site_folder import CARD
from silotune.deploy.supervisor import Program, Supervisor, is_installed
from silotune.errors import InputError, SilotuneError
from silotune.io.files import full_path
from silotune.schema.deployment import Coordinator, split_address
from silotune.server_app.lines import LineWatcher, closing_lines

_ACCOUNT = "officer"
_TO_DECIDE = "server.timeout=86400"


class _LoggingToFiles(Supervisor):
    """The services' many lines would bury the demo's few."""

    def __init__(self, programs: Sequence[Program], folder: Path) -> None:
        super().__init__(programs)
        self._folder = folder

    def log(self, source: str, line: str) -> None:
        with suppress(OSError), (self._folder / f"{source}.log").open("a", encoding="utf-8") as file:
            print(line.rstrip(), file=file)


def run_demo(out: Path | None, overrides: Sequence[str]) -> None:
    """Until SIGINT or SIGTERM, after which nothing is left running."""
    if not is_installed("nginx"):
        raise InputError(
            "The federation's gateway is nginx, which is not installed. Install it, for instance with "
            "`sudo apt-get install nginx-light`, or without root with `conda install -c conda-forge nginx`."
        )
    names = (Path("runs", "demo-federation" + f"-{number}" * (number > 1)) for number in count(1))
    folder = full_path(out or next(name for name in names if not name.exists()))
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Choose another --out.")
    gateway, control, *consoles = (f"127.0.0.1:{port}" for port in _free_ports(2 + len(DEMO_SITES)))
    coordinator = Coordinator(address=gateway, listen=gateway, control_port=split_address(control)[1])
    print("Starting a coordinator and three synthetic clinics. Every patient and note is made up.", flush=True)
    prepare_demo(folder, coordinator, dict(zip(DEMO_SITES, consoles, strict=True)), overrides)
    sites, password = [Hospital(folder / name) for name in DEMO_SITES], secrets.token_hex(8)
    for site in sites:
        Accounts(Store(site.site, site.folder)).add(_ACCOUNT, "decide", password)
    silotune = [sys.executable, "-P", "-m", "silotune"]
    programs = [
        Program("coordinator", [*silotune, "federation", "up"], folder / "coordinator"),
        *(Program(site.site.name, [*silotune, "site", "start"], site.folder) for site in sites),
    ]
    (folder / "logs").mkdir()
    print(f"Their files and logs are in {folder}. Ctrl-C stops them all.", flush=True)
    ending = threading.Event()
    threading.Thread(target=_operate, args=(folder, sites, password, overrides, ending), daemon=True).start()
    _LoggingToFiles(programs, folder / "logs").run()
    ending.set()
    print("Stopped. Nothing is left running.", flush=True)


def _operate(
    folder: Path, sites: Sequence[Hospital], password: str, overrides: Sequence[str], ending: threading.Event
) -> None:
    """What the federation's operator would do."""
    federation = Federation(folder / "coordinator")
    try:
        while not (CoordinatorFolder(federation.folder).is_up() or ending.wait(0.5)):
            pass
        for site in sites:
            federation.admit(site.folder / CARD)
        name = federation.submit(folder / JOB, overrides=[_TO_DECIDE, *overrides])
        print("\nYou are each clinic's privacy officer. Open its console, and decide on the request that appears:\n")
        for site in sites:
            assert site.site.console is not None
            while not (_is_listening(site.site.console.listen) or ending.wait(0.5)):
                pass
            print(f"    {site.site.name:10}{site.site.console.url}")
        print(f"\nSign in as {_ACCOUNT}, with the password {password}\n", flush=True)
        summary = federation.follow(name, LineWatcher())
        said = "\n".join(closing_lines(summary, federation.run_folder(name) / "adapter"))
    except SilotuneError as error:
        said = str(error)
    if not ending.is_set():
        print(f"{said}\nThe consoles stay open, to look at the budget and the model. Ctrl-C stops them.", flush=True)


def _free_ports(wanted: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(wanted)]


def _is_listening(address: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(split_address(address)) == 0
