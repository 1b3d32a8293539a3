"""What a site says of itself. The same with real processes is in test_outages.py."""

import os
import ssl
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

import silotune
from silotune.deploy import coordinator, monitor, node
from silotune.deploy.coordinator import CoordinatorFolder
from silotune.deploy.monitor import OFFLINE_AFTER, RESTART_AFTER, Liveness, Monitor
from silotune.deploy.supervisor import Program, Supervisor
from silotune.runtime import control
from silotune.schema.deployment import WorkerReport
from silotune.schema.site import Site
from tests.deploy.cluster import NGINX, free_port, until
from tests.deploy.proxy import FaultyProxy

SITE = Site.model_validate({"name": "north", "policy": {"models": []}, "populations": {}, "datasets": {}})
BEAT, FAILURE = WorkerReport(node=7, ready=True), WorkerReport(node=7, ready=True, cause="It is down.")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    monotonic = __call__

    def sleep(self, seconds):
        self.now += 10 * seconds


def test_only_a_recent_heartbeat_of_a_ready_worker_counts_as_online():
    liveness = Liveness(clock := Clock())
    seen = [liveness.state().state]
    for seconds, report in [
        (5, WorkerReport(node=7)),
        (5, BEAT),
        (OFFLINE_AFTER - 1, FAILURE),
        (1, FAILURE),
        (9, BEAT),
    ]:
        clock.now += seconds
        liveness.heard(report)
        seen.append(liveness.state().state)
        assert (liveness.state().detail == "It is down.") == (seen[-1] == "offline")
    assert seen == ["connecting", "connecting", "online", "online", "offline", "online"]
    clock.now += OFFLINE_AFTER
    assert (liveness.state().state, "stopped responding" in liveness.state().detail) == ("offline", True)


@pytest.mark.parametrize(("report", "restarts"), [(None, 2), (FAILURE, 2), (BEAT, 0), (WorkerReport(node=7), 0)])
def test_a_worker_is_restarted_unless_its_heartbeats_are_acknowledged(report, restarts):
    liveness, due = Liveness(clock := Clock()), 0
    while clock.now < 2.5 * RESTART_AFTER:
        clock.now += 10
        if report:
            liveness.heard(report)
        due += liveness.overdue()
    assert due == restarts


def test_a_worker_that_ends_is_offline_at_once_and_signed_off_once():
    liveness = Liveness(Clock())
    liveness.heard(BEAT)
    assert (liveness.ended(), liveness.ended(), liveness.state().state) == (7, None, "offline")


def test_health_follows_the_reports_and_believes_no_stale_or_damaged_file(tmp_path):
    file, logged = tmp_path / "ledger.health.json", []
    assert node.health(SITE, tmp_path) == node.Health("stopped", "The site is not running.", None)
    with closing(Monitor(file)) as watch, watch.watching(logged.append, pytest.fail):
        until(lambda: node.health(SITE, tmp_path).state == "connecting")
        os.write(watch.pipe, b"rubbish\n" + BEAT.model_dump_json().encode() + b"\n")
        until(lambda: node.is_running(SITE, tmp_path))
        online = file.read_bytes()
    assert (node.health(SITE, tmp_path).state, logged) == ("stopped", ["The site is connected to the coordinator."])
    for content, age in [(online, 60), (online, -60), (online[:20], 0), (online.replace(b"1", b"2"), 0)]:
        file.write_bytes(content)
        os.utime(file, (0, time.time() - age))
        assert node.health(SITE, tmp_path).state == "stopped"


def test_a_state_that_cannot_be_written_lets_the_earlier_one_go_stale(tmp_path, monkeypatch):
    file, tries = tmp_path / "ledger.health.json", []

    def full(*_):
        tries.append(1)
        raise OSError

    with closing(Monitor(file)) as watch, watch.watching(lambda line: None, pytest.fail):
        until(file.exists)
        with monkeypatch.context() as patch:
            patch.setattr(monitor, "save_json", full)
            watch.ended()
            until(lambda: tries)
            os.utime(file, (0, 0))
            seen = len(tries)
            until(lambda: len(tries) > seen)
            assert node.health(SITE, tmp_path).state == "stopped"
        until(lambda: node.health(SITE, tmp_path).state == "offline")


def test_the_supervisor_restarts_a_living_program_on_request(tmp_path):
    runs, ended = tmp_path / "runs", []
    runs.touch()
    stay = "import time; open('runs', 'a').write('x'); time.sleep(600)"
    wait = "import os, time\nwhile os.path.getsize('runs') < 2: time.sleep(0.1)"
    programs = [Program("stays", [sys.executable, "-c", stay], tmp_path)]
    supervisor = Supervisor([*programs, Program("last", [sys.executable, "-c", wait], tmp_path, once=True)])
    threading.Thread(target=lambda: until(runs.read_text) and supervisor.restart("stays")).start()
    supervisor.run(ended.append)
    assert (runs.read_text(), ended) == ("xx", ["stays", "last"])


@pytest.fixture
def folder(tmp_path):
    return CoordinatorFolder.create(tmp_path / "fed", f"127.0.0.1:{free_port()}", None, free_port())


@pytest.mark.parametrize(("starts_until", "waits"), [(0, 25), (200, 200), (10**6, 605)])
def test_a_command_waits_for_as_long_as_the_services_are_starting(folder, monkeypatch, starts_until, waits):
    monkeypatch.setattr(control, "time", clock := Clock())
    link = control.Control(folder.settings.control_port, folder.ca, lambda: clock.now < starts_until)
    with pytest.raises(silotune.RunError, match="No SuperLink answers"):
        link.nodes()
    assert clock.now == waits


def test_nobody_waits_for_a_superlink_that_keeps_ending(folder, monkeypatch):
    seen, stop = [], folder.path / "stop"
    wait = "import os, time\nwhile not os.path.exists('stop'): time.sleep(0.1)"
    programs = [
        Program("superlink", ["false"], folder.path),
        Program("last", [sys.executable, "-c", wait], folder.path, once=True),
    ]
    monkeypatch.setattr(coordinator, "programs_of", lambda file: programs)

    def watch():
        try:
            seen.extend([until(folder.is_up, 60), until(lambda: not folder.is_up(), 60)])
        finally:
            stop.touch()

    threading.Thread(target=watch).start()
    folder.up("text")
    assert seen == [True, True]


def test_up_names_nginx_before_it_starts_anything(folder, monkeypatch, command):
    monkeypatch.setattr("silotune.deploy.supervisor._path", lambda: str(Path(sys.executable).parent))
    code, output, error = command("federation", "up", "--dir", folder.path)
    assert (code, output, "needs nginx, which is not installed" in error, folder.is_up()) == (2, "", True, False)


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_the_gateway_spares_a_stock_supernode_a_500_on_its_heartbeat(folder):
    def status(call):
        trusted, url = ssl.create_default_context(cafile=folder.ca), f"https://{folder.settings.address}/v1/fleet"
        with suppress(httpx.ConnectError):
            return httpx.post(f"{url}/{call}", verify=trusted, trust_env=False).status_code

    with FaultyProxy(folder.path / "superlink", None, folder.settings.control_port) as superlink:
        superlink.before = lambda call: 500
        gateway = subprocess.Popen([NGINX, "-p", ".", "-c", "nginx.conf", "-e", "stderr"], cwd=folder.path / "gateway")
        try:
            assert (until(lambda: status("send-node-heartbeat")), status("pull-messages")) == (503, 500)
        finally:
            gateway.terminate()
            gateway.wait()
