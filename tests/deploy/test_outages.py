"""A real site behind a proxy that fails, in front of the real gateway. These take minutes."""

import time
from contextlib import contextmanager

import pytest

from silotune.deploy.node import health
from tests.deploy.cluster import Cluster, until
from tests.deploy.proxy import HANG, LOSE, RESET, FaultyProxy

pytestmark = pytest.mark.faults

WORKER, HEARTBEAT = "silotune.runtime.worker", "send-node-heartbeat"


@pytest.fixture(scope="module")
def running(tmp_path_factory, model_of):
    with (
        Cluster(tmp_path_factory.mktemp("cluster"), model_of("bert")) as cluster,
        FaultyProxy(cluster.federation.folder / "gateway", cluster.address) as cluster.proxy,
    ):
        cluster.add_site("north", "populations.patients.epsilon=200.0", f"connection.address={cluster.proxy.address}")
        cluster.start("north")
        yield cluster


@pytest.fixture
def proxy(running):
    until(lambda: is_online(running))
    running.proxy.failed.clear()
    yield running.proxy
    running.proxy.mend()


def said(cluster):
    return health(cluster.sites["north"].site, cluster.sites["north"].folder)


def is_online(cluster):
    return said(cluster).state == "online" and listed(cluster)


def listed(cluster):
    time.sleep(0.5)
    return "north" in cluster.online()


def trains(cluster):
    before = cluster.steps_charged("north")
    summary = cluster.federation.follow(cluster.federation.submit(cluster.job(["north"])))
    return (summary.rounds, summary.undelivered, cluster.steps_charged("north") - before) == (2, [], 4)


@contextmanager
def comes_back(cluster, restarted=False):
    worker = cluster.child("north", WORKER).pid
    yield
    cluster.proxy.mend()
    until(lambda: is_online(cluster), timeout=400)
    assert trains(cluster)
    assert (cluster.child("north", WORKER).pid != worker) == restarted


def test_500s_on_heartbeats_show_as_offline_and_the_site_comes_back(running, proxy, command):
    with comes_back(running):
        proxy.before = lambda call: 500 if call == HEARTBEAT else None
        until(lambda: not listed(running))
        assert (said(running).state, "status 500" in said(running).detail) == ("offline", True)
        assert command("site", "status", "--site", running.sites["north"].file)[0] == 1


def test_the_site_comes_back_after_resets_and_broken_handshakes(running, proxy):
    with comes_back(running):
        proxy.before = lambda call: RESET
        until(lambda: proxy.failed[HEARTBEAT] >= 2 and proxy.failed["pull-messages"] >= 2)
        proxy.breaks_handshakes = True
        until(lambda: proxy.failed["handshake"] >= 6)


def test_the_site_comes_back_after_two_minutes_of_silence_and_refusal(running, proxy):
    with comes_back(running):
        proxy.before = lambda call: HANG
        time.sleep(60)
        proxy.refuse()
        time.sleep(60)
        found, was_listed = said(running), listed(running)
        proxy.listen()
        assert (found.state, "cannot reach" in found.detail, was_listed) == ("offline", True, False)


def test_the_server_does_not_wait_for_a_message_that_was_lost_on_the_way(running, proxy):
    proxy.after = lambda call, answer: (
        LOSE if call == "pull-messages" and b"train" in answer and not proxy.failed else None
    )
    run = running.federation.submit(running.job(["north"], server={"timeout": 3600.0}))
    (ended,) = until(
        lambda: listed(running) and [each for each in running.federation.status().runs[-1:] if each.state == "failed"]
    )
    assert (ended.name, proxy.failed) == (run, {"pull-messages": 1})
    running.federation.resume(run)
    assert running.federation.follow(run).rounds == 2


def test_a_frozen_worker_shows_as_offline_and_is_replaced(running, proxy):
    with comes_back(running, restarted=True):
        running.child("north", WORKER).suspend()
        until(lambda: said(running).state == "offline")
        assert "stopped responding" in said(running).detail


def test_a_revoked_site_says_so_and_a_stopped_one_too(running, proxy):
    running.federation.revoke("north")
    until(lambda: "revoked" in said(running).detail)
    assert said(running).state == "offline"
    running.stop("north")
    assert (said(running).state, said(running).checked) == ("stopped", None)
