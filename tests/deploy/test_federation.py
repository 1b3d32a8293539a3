"""One federation with real processes, shared by these tests. The slow cases are in test_faults.py."""

import http.client
import json
import re
import shutil
import ssl
import subprocess
import time
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import safetensors.numpy
import yaml
from flwr.proto.control_pb2 import ListNodesRequest
from flwr.supernode import node_auth_http_interceptor as signing

import silotune
from silotune.deploy.gateway import FLEET_CALLS
from silotune.deploy.node import health
from silotune.privacy.keys import node_key
from silotune.runtime.fleet import clock_warning, connection_fault
from tests.deploy.cluster import BIN, NGINX, Cluster, until
from tests.deploy.proxy import LOSE, FaultyProxy

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")

MARKING_APP = """
from pathlib import Path
from flwr.clientapp import ClientApp
Path({marker!r}).touch()
app = ClientApp()
"""
SERVER_APP = """
import json
from pathlib import Path
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp
app = ServerApp()
@app.main()
def main(grid, context):
    (node,) = grid.get_node_ids()
    sent = [Message(RecordDict({{"x": ConfigRecord({{"a": 1}})}}), node, kind) for kind in ("train", "query.shell")]
    replies = grid.send_and_receive(sent, timeout=120)
    rules = [json.loads(reply.content["silotune"]["json"])["answer"]["rule"] for reply in replies]
    Path({answers!r}).write_text(" ".join(sorted(rules)))
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory, model_of):
    with Cluster(tmp_path_factory.mktemp("cluster"), model_of("bert")) as cluster:
        cluster.add_site("north", "policy.approval=manual")
        cluster.start("north")
        until(cluster.online)
        yield cluster


def post(cluster, port, path, method="POST"):
    """The path goes on the wire exactly as it is written."""
    context = ssl.create_default_context(cafile=cluster.federation.folder / "ca.crt")
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=30)
    connection.request(method, path, ListNodesRequest().SerializeToString(), {"content-type": "application/protobuf"})
    response = connection.getresponse()
    result = response.status, response.read()
    connection.close()
    return result


def fault(site, ca=None):
    return connection_fault(site.site.connection, ca or site.folder / "ca.crt", node_key(site.folder / "keys"))


def test_a_private_job_waits_for_approval_completes_and_reaches_the_site(running, command, tmp_path):
    folder, site = ("--dir", running.federation.folder), running.sites["north"]
    job = running.job(["north"], sites={"north": {"train": "a file that only a simulation would read.csv"}})
    assert command("federation", "submit", job, "--name", "first", "--detach", *folder)[0] == 0
    (run,) = until(lambda: [run for run in running.federation.status().runs if "approval" in run.detail])
    assert (run.state, running.steps_charged("north")) == ("waiting", 0)
    (request,) = site.jobs()
    assert request.digest[:24] in run.detail
    assert command("site", "approve", request.digest[:24], "--site", site.file)[0] == 0

    code, output, _ = command("federation", "follow", "first", *folder)
    assert (code, "Round 2" in output, "epsilon 2, delta 1e-05, for each patient" in output) == (0, True, True)
    assert command("federation", "fetch", "first", "--out", tmp_path / "run", *folder)[0] == 0
    ours, theirs = (
        safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
        for adapter in (tmp_path / "run" / "adapter", site.adapter())
    )
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    assert len(silotune.predict(site.adapter(), ["severe chest"])) == 1
    assert [entry.kind for entry in site.log()[0]][-4:] == ["enrolled", "trained", "trained", "received"]
    assert running.steps_charged("north") == 4
    assert all(json.loads(line)["source"] for line in running.log("north").splitlines())
    assert command("site", "status", "--site", site.file)[0] == 0


def test_ask_calls_a_wait_a_wait_and_statistics_are_approved_like_a_job(running, command, tmp_path):
    folder, site = ("--dir", running.federation.folder), running.sites["north"]
    job = running.job(["north"], seed=5)
    code, output, errors = command("federation", "ask", job, *folder)
    assert (code, errors, "waits for a decision at north" in output, "may end with no score" in output) == (
        1,
        "",
        True,
        True,
    )
    site.reject(site.jobs()[-1].digest)
    before = running.steps_charged("north")
    with ThreadPoolExecutor() as pool:
        counting = pool.submit(running.federation.stats, job, epsilon=1.0, out=tmp_path / "stats")
        (request,) = until(lambda: [each for each in site.jobs() if each.spec.statistics])
        assert running.steps_charged("north") == before
        site.approve(request.digest)
        usable = counting.result(120).stats.counts["north"].usable
    assert usable.value == pytest.approx(40, abs=3 * (usable.high - usable.value))
    assert running.steps_charged("north") == before + 1


def test_a_bundles_own_client_app_never_runs(running, tmp_path):
    app, marker, answers = tmp_path / "app", tmp_path / "marker", tmp_path / "answers"
    app.mkdir()
    (app / "theirs.py").write_text(MARKING_APP.format(marker=str(marker)))
    (app / "server.py").write_text(SERVER_APP.format(answers=str(answers)))
    (app / "pyproject.toml").write_text(
        '[project]\nname = "theirs"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "someone"\n'
        '[tool.flwr.app.components]\nserverapp = "server:app"\nclientapp = "theirs:app"\n'
    )
    environment = running.environment("") | {"FLWR_HOME": str(running.federation.folder / "flwr")}
    assert tomllib.loads((running.federation.folder / "flwr/config.toml").read_text())["superlink"]["default"]
    subprocess.run([BIN / "flwr", "run", app], env=environment, check=True, capture_output=True)
    assert until(lambda: answers.exists() and answers.read_text()) == "format task"
    assert not marker.exists()
    assert not list(running.root.glob("north*/**/theirs.py"))
    assert "Fleet.GetFab" not in running.log("coordinator")


def test_no_spelling_of_a_control_call_passes_the_gateway(running):
    status, body = post(running, running.control_port, "/v1/control/list-nodes")
    assert (status, b"north" in body) == (200, True)
    gateway = int(running.address.split(":")[1])
    for path in (
        *("/v1/control/list-nodes", "//v1/control/list-nodes", "/V1/CONTROL/list-nodes", "/v1/%63ontrol/list-nodes"),
        *(
            "/v1/fleet/../control/list-nodes",
            "/v1/fleet/%2e%2e/control/list-nodes",
            "/v1/fleet/..%2fcontrol/list-nodes",
        ),
        *("/v1/fleet/get-run/../../control/list-nodes", "/v1/fleet/%252e%252e/control/list-nodes"),
        *("/v1/fleet/..;/control/list-nodes", "/v1/fleet/..\\control\\list-nodes", "/v1/fleet/get-run%0d%0aX:y"),
        *("/v1/runtime/acquire-task", "/v1/fleet/register-node", "/docs", "/openapi.json"),
        f"https://127.0.0.1:{running.control_port}/v1/control/list-nodes",
    ):
        assert post(running, gateway, path)[0] in (400, 404), path
    # These are fleet calls to nginx, so they arrive as those, and lack a node's signature.
    for path in ("/v1/control/list-nodes/../../fleet/get-run", "/v1/fleet/get-run?/../../control/list-nodes"):
        assert post(running, gateway, path)[0] == 401, path
    assert {post(running, gateway, f"/v1/fleet/{call}")[0] for call in FLEET_CALLS} == {401}
    assert post(running, gateway, "/v1/fleet/get-run", "GET")[0] == 403


def test_an_unknown_key_a_revoked_one_and_a_wrong_ca_are_refused(running, tmp_path):
    south = running.add_site("south", admit=False)
    assert "not admitted" in fault(south)
    running.federation.admit(south.folder / "card.toml")
    assert fault(south) is None
    other = silotune.Federation.create(tmp_path / "other", running.address)
    assert "certificate" in fault(south, other.folder / "ca.crt")
    running.federation.revoke("south")
    assert "revoked" in fault(south)
    with pytest.raises(silotune.InputError, match="'south' is not admitted"):
        running.federation.submit(running.job(["north", "south"]))
    south.rekey()
    running.federation.admit(south.folder / "card.toml")
    assert fault(south) is None
    assert running.online() == {"north"}


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_health_checks_pass_and_site_check_finds_nothing(running, command):
    for name, service in yaml.safe_load((running.federation.folder / "compose.yaml").read_text())["services"].items():
        subprocess.run(service["healthcheck"]["test"][1:], cwd=running.federation.folder / name, check=True)
    code, output, _ = command("site", "check", "--site", running.sites["north"].file)
    assert (code, "problem" in output, "knows this site's key" in output) == (0, False, True)


@pytest.fixture
def proxy(running):
    with FaultyProxy(running.federation.folder / "gateway", running.address) as proxy:
        yield proxy


@pytest.mark.parametrize(
    ("lead", "words"),
    [(0, None), (-200, None), (60, r"about (59|6\d) s ahead.* 5 s"), (-400, r"behind.* 305 s")],
)
def test_a_clock_that_the_superlink_rejects_is_named(running, proxy, monkeypatch, lead, words):
    site = running.sites["north"]
    connection = site.site.connection.model_copy(update={"address": proxy.address})
    # The signature's time is wrong by `lead`, and so is the difference from the answer's date.
    monkeypatch.setattr(signing, "now", lambda: datetime.now(UTC) + timedelta(seconds=lead))
    proxy.clock_offset = -lead
    found = connection_fault(connection, site.folder / "ca.crt", node_key(site.folder / "keys"))
    warning = clock_warning(connection, site.folder / "ca.crt")
    assert all(re.search(words, each) if words else each is None for each in (found, warning))


def test_a_run_loses_nothing_when_every_call_fails_twice_before_it_works(running, proxy):
    """First with a 500, and then after it has taken effect."""
    site, tries = running.add_site("west", f"connection.address={proxy.address}"), Counter()

    def before(call):
        tries[call] += 1
        return 500 if tries[call] == 1 else None

    def after(call, answer):
        if call not in again or tries[call, "answered"]:
            return None
        tries[call, "answered"] = 1
        # Long enough for the server to take the reply's announcement, after which the SuperLink refuses a second.
        time.sleep(3 * (call == "push-messages"))
        return LOSE

    proxy.before = before
    again = {"send-node-heartbeat", "pull-object", "confirm-message-received", "push-messages", "push-object"}
    proxy.after = after
    running.start("west")
    until(lambda: health(site.site, site.folder).state == "online")
    summary = running.federation.follow(running.federation.submit(running.job(["west"])))
    assert (summary.rounds, summary.undelivered, running.steps_charged("west")) == (2, [], 4)
    assert proxy.failed == dict.fromkeys(again, 2) | {"activate-node": 1, "pull-messages": 1, "deactivate-node": 1}
    assert running.log("west").count("Started worker") == 1
    proxy.mend()
    running.stop("west")
    assert (health(site.site, site.folder).state, running.online()) == ("stopped", {"north"})
