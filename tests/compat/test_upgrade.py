"""The manual's upgrade steps, at a real site and coordinator that begin on the release's code with a run under way."""

import subprocess

import pytest

from silotune import Federation, Hospital
from tests import jobs
from tests.deploy.cluster import BIN, NGINX, Cluster, free_port, until
from tests.docs.pages import commands

pytestmark = [pytest.mark.docs, pytest.mark.skipif(NGINX is None, reason="no nginx")]

ROUNDS = 8


class Upgrading(Cluster):
    """Everything is made and run by commands, from the code that is installed at the time."""

    def __init__(self, root, code):
        self.root, self.code, self.processes = root, code, {}

    def environment(self, name):
        return super().environment(name) | ({"PYTHONPATH": str(self.code)} if self.code else {})

    def call(self, where, *words):
        done = subprocess.run(
            [BIN / "silotune", *map(str, words)],
            cwd=self.root / where,
            env=self.environment("user"),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, (words, done.stderr)
        return done.stdout

    def serve(self, name):
        words = ("site", "start", "--site") if name == "north" else ("federation", "up", "--dir")
        self.spawn(name, "silotune", *words, self.root / name)

    def __enter__(self):
        return self


def test_a_run_that_began_under_the_release_finishes_after_the_upgrade(tmp_path, released_code, model_of):
    model, run = model_of("bert"), tmp_path / "coordinator/serverapp/runs/job"
    jobs.write_notes(tmp_path / "notes.csv")
    job = jobs.write_remote_job(tmp_path, model, ["north"], rounds=ROUNDS)
    with Upgrading(tmp_path, released_code) as cluster:
        call = cluster.call
        assert call(".", "--version").strip() == "0.1.0"
        call(
            ".",
            "federation",
            "init",
            "coordinator",
            "--address",
            f"127.0.0.1:{free_port()}",
            "--control-port",
            free_port(),
        )
        cluster.serve("coordinator")
        data = ("--train", "notes.csv", "--unit", "patient", "--size", 40, "--text", "{note}", "--label", "triage")
        call(
            ".",
            "site",
            "init",
            "north",
            "--name",
            "north",
            "--model",
            model,
            "--invitation",
            "coordinator/invitation.toml",
            *data,
        )
        until(
            lambda: (
                "Uvicorn running" in cluster.log("coordinator")
                or (tmp_path / "coordinator/superlink/state.db").exists()
            )
        )
        call("coordinator", "federation", "admit", "../north/card.toml")
        cluster.serve("north")
        call("coordinator", "federation", "submit", job, "--detach")
        until(
            lambda: (run / "summary.json").exists() and "waiting for approval" in (run / "summary.json").read_text(),
            900,
        )
        call("north", "site", "approve", call("north", "site", "jobs").split()[0])
        until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text(), 900)
        # The server is held still, so that the run cannot finish before it is stopped.
        (server := cluster.child("coordinator", "flwr-serverapp")).suspend()

        stop, backup, renew, compose, check, start, resume = (
            [w.replace("NAME", "job") for w in each] for each in commands("upgrading.md")
        )
        call("coordinator", *stop)
        server.resume()
        for name in ("north", "coordinator"):
            cluster.stop(name)
        assert 0 < len((run / "metrics.jsonl").read_text().splitlines()) < ROUNDS
        call("north", *backup)
        cluster.code = None
        call("coordinator", *renew)
        cluster.serve("coordinator")
        call("north", *compose)
        Federation(tmp_path / "coordinator").status()
        call("north", *check)
        assert start == ["site", "start"]
        cluster.serve("north")
        assert "Adapter: " in call("coordinator", *resume)
    site = Hospital(tmp_path / "north")
    (cost,), (request,) = site.ledger().runs, site.jobs()
    assert (cost.steps, request.state, request.runs, site.adapter().name) == (2 * ROUNDS, "used", [cost.run], cost.run)
