"""A real federation on loopback: the compose file's own services as local processes, and real sites."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from silotune import Federation, Hospital
from silotune.deploy.coordinator import CoordinatorFolder
from silotune.deploy.site_folder import CARD
from silotune.io.files import load_toml
from silotune.schema.deployment import Card
from tests import jobs

BIN = Path(sys.executable).parent
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition did not come about in time"
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, root, model):
        assert NGINX, "A real federation needs its gateway. Install nginx."
        self.root, self.model, self.sites, self.processes = root, model, {}, {}
        self.address = f"127.0.0.1:{free_port()}"
        self.control_port = free_port()
        self.federation = Federation.create(root / "coordinator", self.address, control_port=self.control_port)

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *_):
        sites = [name for name in self.processes if name != "coordinator"]
        for name in sites:
            self.processes[name].terminate()
        for name in [*sites, "coordinator"]:
            self.stop(name)

    def up(self):
        self.spawn("coordinator", "silotune", "federation", "up", "--dir", self.federation.folder, "--json-logs")
        process, folder = self.processes["coordinator"], CoordinatorFolder(self.federation.folder)
        until(lambda: folder.is_up() or process.poll() is not None)
        assert process.poll() is None, self.log("coordinator")

    def add_site(self, name, *overrides, patients=40, admit=True, **options):
        folder = self.root / name
        folder.mkdir()
        jobs.write_notes(folder / f"{name}.csv", patients)
        jobs.write_notes(folder / f"{name}-test.csv", 30)
        given = {
            "models": [self.model],
            "train": folder / f"{name}.csv",
            "test": folder / f"{name}-test.csv",
            "size": patients,
            "unit": "patient",
            "columns": {"text": "{note}", "label": "triage"},
            "invitation": self.federation.invitation,
            "overrides": ["policy.approval=automatic", *overrides],
        }
        self.sites[name] = site = Hospital.create(folder, name, **given | options)
        if admit:
            self.federation.admit(folder / CARD)
        return site

    def exchange_cards(self):
        cards = [load_toml(site.folder / CARD, Card) for site in self.sites.values()]
        for site in self.sites.values():
            with site.file.open("a") as file:
                file.writelines(f'{card.name} = "{card.roster_key}"\n' for card in cards)

    def start(self, name):
        self.spawn(name, "silotune", "site", "start", "--site", self.sites[name].file, "--json-logs")

    def start_plain(self, name):
        folder = self.sites[name].folder
        self.spawn(
            *(name, "flower-supernode", "--superlink", self.address, "--root-certificates", folder / "ca.crt"),
            *("--auth-supernode-private-key", folder / "keys/node.key", "--port", free_port()),
            *("--node-config", f'site="{folder / "site.toml"}"'),
        )

    def spawn(self, name, *command):
        with (self.root / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [str(part) for part in command], stdout=log, stderr=log, env=self.environment(name), cwd=self.root
            )

    def environment(self, name):
        return os.environ | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "FLWR_HOME": str(self.root / f"{name}-flwr"),
            "OMP_NUM_THREADS": "1",
        }

    def stop(self, name):
        process = self.processes.pop(name)
        children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(40)
        for each in (process, *children):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()

    def child(self, name, word):
        """The process under one of ours whose command holds this word."""
        for child in psutil.Process(self.processes[name].pid).children(recursive=True):
            with suppress(psutil.Error):
                if any(word in part for part in child.cmdline()[:4]):
                    return child
        return None

    def online(self):
        return {site.name for site in self.federation.status().sites if site.online}

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def job(self, names=None, **changes):
        changes["server"] = {"timeout": 300.0} | changes.get("server", {})
        return jobs.write_remote_job(self.root, self.model, names or list(self.sites), **changes)

    def rounds(self, run):
        file = self.federation.run_folder(run) / "metrics.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def steps_charged(self, name):
        return sum(run.steps for run in self.sites[name].ledger().runs)
