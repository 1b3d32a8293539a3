"""Real processes, killed in mid-round. Flower takes a minute to notice a death, so these are for `make test-faults`."""

import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import safetensors.numpy

import silotune
from silotune.privacy.ledger import count_charges
from silotune.privacy.outbound_log import OutboundLog
from tests.deploy.cluster import Cluster, free_port, until
from tests.privacy.independent import epsilon_between

pytestmark = pytest.mark.faults

NAMES = ("north", "south", "east", "west")
POLICY = (
    "populations.patients.epsilon=200.0",
    "populations.patients.dishonest_sites=1",
    'policy.mechanisms=["dp-sgd", "shared-noise", "none"]',
)
STEPS = 8
WORKER = "silotune.runtime.worker"


@pytest.fixture(scope="module")
def running(tmp_path_factory, model_of):
    with Cluster(tmp_path_factory.mktemp("cluster"), model_of("bert")) as cluster:
        for name in NAMES:
            cluster.add_site(name, *POLICY)
        cluster.exchange_cards()
        for name in NAMES:
            cluster.start(name)
        yield cluster


def charges(cluster, name):
    site = cluster.sites[name]
    with OutboundLog.of(site.site, site.folder).ledger.transaction() as db:
        return count_charges(db)


def into_round_two(cluster, names=NAMES[:3], rounds=3, **server):
    """Submit a job, and return its name just as north has been charged for the second round."""
    until(lambda: cluster.online() == set(NAMES))
    before = charges(cluster, "north")
    run = cluster.federation.submit(cluster.job(names, rounds=rounds, training={"local_steps": STEPS}, server=server))
    until(lambda: charges(cluster, "north") >= before + 2)
    return run


def kill_north(cluster, run, whole=False):
    """Its worker, or the `whole` site. Rounds are so short that the server is then held until north is back."""
    worker, server = cluster.child("north", WORKER), cluster.child("coordinator", "flwr-serverapp")
    if whole:
        worker.suspend()
        cluster.processes["north"].kill()
    worker.kill()
    if whole:
        # At once, since Flower gives up on a server that is held for a minute.
        cluster.stop("north")
        cluster.start("north")
    until(lambda: any(each["sites"]["north"]["dropped"] for each in cluster.rounds(run)))
    server.suspend()
    until(lambda: "north" in cluster.online())
    server.resume()


def finish(cluster, run, rounds=3):
    """The run completes, and each update that left a site, or that the server used, has a charge there."""
    summary = cluster.federation.follow(run)
    assert (summary.rounds, summary.undelivered) == (rounds, [])
    for name, seen in summary.sites.items():
        site = cluster.sites[name]
        cost = site.ledger().runs[-1]
        sent = [entry for entry in site.log()[0] if entry.run == cost.run and entry.kind == "trained"]
        updates = {entry.round if entry.label else entry.digest for entry in sent if entry.bytes > 2000}
        assert 0 < seen.steps <= len(updates) * STEPS <= cost.steps <= rounds * STEPS
    return [{name for name, site in each["sites"].items() if site["dropped"]} for each in cluster.rounds(run)]


def test_a_killed_worker_costs_its_site_one_round(running):
    run = into_round_two(running)
    logged = len(running.log("north"))
    kill_north(running, run)
    dropped = finish(running, run)
    assert dropped[:2] == [set(), {"north"}]
    # The supervisor took the node offline, so the SuperLink let the next worker in at its first try.
    assert running.log("north")[logged:].count("Started worker") == 1
    assert running.steps_charged("north") >= 2 * STEPS


def test_a_site_that_is_killed_whole_is_left_behind_and_rejoins(running):
    run = into_round_two(running, rounds=8)
    kill_north(running, run, whole=True)
    dropped = finish(running, run, rounds=8)
    assert (dropped[1], dropped[-1]) == ({"north"}, set())


def test_a_killed_serverapp_resumes_from_the_stored_replies(running):
    run = into_round_two(running)
    running.child("coordinator", "flwr-serverapp").kill()
    with pytest.raises(silotune.RunError, match="has failed"):
        running.federation.follow(run)
    assert len(running.rounds(run)) == 1
    running.federation.resume(run)
    assert finish(running, run) == [set()] * 3


def test_a_killed_superlink_comes_back_and_the_run_goes_on(running):
    run = into_round_two(running)
    running.child("coordinator", "flower-superlink").kill()
    assert sum(map(bool, finish(running, run))) <= 1


def test_a_stopped_run_exits_with_1_and_resumes(running, command):
    run, folder = into_round_two(running), ("--dir", running.federation.folder)
    assert command("federation", "stop", run, *folder)[0] == 0
    code, _, error = command("federation", "follow", run, *folder)
    assert (code, "has stopped" in error) == (1, True)
    running.federation.resume(run)
    assert sum(map(bool, finish(running, run))) <= 1


def test_shared_noise_survives_a_killed_site_and_another_accountant_confirms_the_ledgers(running):
    until(lambda: running.online() == set(NAMES))
    before, shared = charges(running, "north"), {"mechanism": "shared-noise"}
    job = running.job(NAMES, rounds=15, training=None, privacy=shared, stages={"adapter_share": 0.5})
    run = running.federation.submit(job)
    until(lambda: charges(running, "north") >= before + 2)
    # A round of the head is over too soon to aim at. Held, north is sure to owe an answer when it dies.
    running.child("north", WORKER).suspend()
    time.sleep(10)
    kill_north(running, run)
    summary = running.federation.follow(run)
    dropped = [{name for name, site in each["sites"].items() if site["dropped"]} for each in running.rounds(run)]
    assert (summary.status, summary.rounds, set().union(*dropped)) == ("completed", 15, {"north"})
    for name, site in running.sites.items():
        ledger, stated = OutboundLog.of(site.site, site.folder).ledger, summary.sites[name].privacy
        events = ledger.events("patients", cost := site.ledger().runs[-1].run)
        labels = {entry.label for entry in site.log()[0] if entry.run == cost and entry.label}
        own, weaker = epsilon_between(events), epsilon_between([event.if_all_collude for event in events])
        print(name, len(labels), "labels; epsilon", own, "and if all collude", weaker, "beside", stated.statement)
        assert own[0] <= stated.epsilon == 2.0
        assert weaker[0] <= stated.epsilon_if_all_collude
        if name != "north":
            # The abandoned attempt stays charged, so one later round has noise alone.
            assert (events, len(labels), summary.sites[name].steps) == (stated.events, 16, 14)
            assert own[1] >= 1.98


def test_a_secure_sum_completes_with_four_sites_and_when_one_is_killed(running):
    assert finish(running, into_round_two(running, NAMES, secure_sum=True)) == [set()] * 3
    run = into_round_two(running, NAMES, rounds=8, secure_sum=True)
    kill_north(running, run)
    dropped = finish(running, run, rounds=8)
    assert (dropped[1], dropped[-1]) == ({"north"}, set())
    assert len({entry.label for entry in running.sites["south"].log()[0][-12:] if entry.round == 2}) == 2


def test_without_privacy_real_sites_match_the_embedded_run(running, tmp_path):
    sites = {name: {"train": f"{name}/{name}.csv", "size": 40, "epsilon": None} for name in NAMES}
    columns = {"text": "{note}", "label": "triage", "unit": "patient"}
    job = running.job(NAMES, privacy={"mechanism": "none"}, sites=sites, data=columns)
    silotune.run(job, out=tmp_path / "embedded")
    expected = safetensors.numpy.load_file(tmp_path / "embedded/adapter/adapter_model.safetensors")
    for masked in ("false", "true"):
        run = running.federation.submit(job, overrides=[f"server.secure_sum={masked}"])
        running.federation.follow(run)
        got = safetensors.numpy.load_file(running.sites["west"].adapter() / "adapter_model.safetensors")
        error = max(np.abs(got[name] - value).max() for name, value in expected.items())
        print(f"secure_sum={masked}: largest difference from the embedded run {error:.1e}")
        assert error <= (1e-4 if masked == "true" else 0)


@contextmanager
def small_disk(cluster, name):
    """The site's state on a file system of its own, which fills quickly."""
    state, kept = cluster.sites[name].folder / "state", cluster.root / "kept"
    cluster.stop(name)
    shutil.copytree(state, kept)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", state], check=False).returncode:
        cluster.start(name)
        pytest.skip("cannot mount a file system")
    try:
        shutil.copytree(kept, state, dirs_exist_ok=True)
        cluster.start(name)
        yield state
    finally:
        cluster.stop(name)
        shutil.copytree(state, kept, dirs_exist_ok=True)
        subprocess.run(["umount", state], check=True)
        shutil.copytree(kept, state, dirs_exist_ok=True)
        cluster.start(name)


def test_a_full_disk_stops_a_site_until_there_is_room(running):
    with small_disk(running, "north") as state:
        run = into_round_two(running, rounds=5)
        worker = running.child("north", WORKER)
        worker.send_signal(signal.SIGSTOP)
        with suppress(OSError), (state / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        worker.send_signal(signal.SIGCONT)
        until(lambda: len(running.rounds(run)) >= 2)
        (state / "filler").unlink()
        dropped = finish(running, run, rounds=5)
    assert (dropped[1], dropped[-1]) == ({"north"}, set())


def test_pruning_and_renewal_leave_a_working_federation(running):
    federation = running.federation
    certificate = (federation.folder / "gateway/tls.crt").read_bytes()

    def holds_tensors():
        return any(b"data_offsets" in path.read_bytes() for path in (federation.folder / "superlink").glob("state.db*"))

    federation.follow(federation.submit(running.job(NAMES[1:3], rounds=1)))
    assert holds_tensors()
    federation.prune()
    assert not holds_tensors()
    federation.renew()
    assert (federation.folder / "gateway/tls.crt").read_bytes() != certificate
    running.stop("coordinator")
    running.up()
    assert federation.follow(federation.submit(running.job(NAMES[1:3], rounds=1))).rounds == 1


def test_a_job_beyond_policy_or_a_spent_lifetime_is_refused(running):
    running.add_site("small", "populations.patients.epsilon=2.0")
    running.start("small")
    until(lambda: "small" in running.online())
    federation, job = running.federation, running.job(["small"])
    refused = federation.ask(job, overrides=["lora.rank=65"]).sites["small"]
    assert (refused.state, "max_rank" in refused.reason) == ("refuses", True)
    assert federation.ask(job).accepted
    assert running.steps_charged("small") == 0
    federation.follow(federation.submit(job))
    with pytest.raises(silotune.RunError, match=r"Site 'small' will not take the job.*lifetime"):
        federation.follow(federation.submit(job))
    assert running.steps_charged("small") == 4
    running.stop("small")


def test_plain_supernodes_run_a_private_job_from_flwr_run(tmp_path, model_of):
    with Cluster(tmp_path, model_of("bert")) as cluster:
        for name in NAMES[:2]:
            cluster.add_site(name)
            cluster.start_plain(name)
        stranger = cluster.add_site("stranger", admit=False)
        cluster.start_plain("stranger")
        assert cluster.processes["stranger"].wait(120) == 1
        assert stranger.log()[0] == []
        folder = cluster.federation.folder
        config = f"job='{cluster.job(NAMES[:2])}' out='{tmp_path / 'run'}'"
        environment = cluster.environment("") | {"FLWR_HOME": str(folder / "flwr")}
        subprocess.run(["flwr", "run", folder / "app", "-c", config, "--stream"], env=environment, check=True)
        assert len(silotune.predict(tmp_path / "run", ["severe chest"])) == 1
        assert all(cluster.steps_charged(name) == 4 and cluster.sites[name].adapter() for name in NAMES[:2])


def test_a_site_works_through_a_proxy_and_with_no_hub(tmp_path, model_of, monkeypatch):
    if not shutil.which("tinyproxy"):
        pytest.skip("tinyproxy is not installed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with Cluster(tmp_path, model_of("bert")) as cluster:
        port = free_port()
        (tmp_path / "proxy.conf").write_text(f"Listen 127.0.0.1\nPort {port}\nLogLevel Connect\n")
        cluster.spawn("proxy", "tinyproxy", "-d", "-c", tmp_path / "proxy.conf")
        own = shutil.copytree(cluster.model, tmp_path / "own-copy")
        site = cluster.add_site(
            "north", f"connection.proxy=http://127.0.0.1:{port}", f"model_folders={{'{cluster.model}'='{own}'}}"
        )
        cluster.start("north")
        cluster.federation.follow(cluster.federation.submit(cluster.job(["north"], rounds=1)))
        assert str(own) in (site.adapter() / "adapter_config.json").read_text()
        assert f"CONNECT {cluster.address}" in cluster.log("proxy")
        cluster.stop("north")
        cluster.stop("proxy")
        assert "cannot reach" in list(site.check())[-1].text
