"""PowerDP in whole runs: the policy, both ledgers, resuming, and what users are told."""

import json
import math
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from flwr.app import ConfigRecord

import silotune
from silotune import InputError, load_job
from silotune.client_app import training_round
from silotune.privacy.ledger import Ledger
from silotune.privacy.statement import shared_lines
from silotune.protocol import wire
from silotune.runtime.grid import identity
from silotune.schema.messages import Event, Reply
from silotune.server_app.checkpoint import Checkpoint
from silotune.strategies import PowerDP, powerdp
from tests import jobs
from tests.privacy.independent import epsilon_between

TRUSTING = {"mechanisms": ["dp-sgd", "powerdp"]}


def keys(**powerdp):
    return {"strategy": "fedpower", "privacy": {"mechanism": "powerdp", "powerdp": powerdp}}


class Hospitals:
    def __init__(self, folder, model, policy=TRUSTING, east=None):
        self.folder, self.model, self.run = folder, model, folder / "run"
        files = [
            jobs.write_hospital(folder / name, name, model, policy=policy, **(east or {}) if name == "east" else {})
            for name in jobs.SITES
        ]
        self.grid = jobs.Federation(files)

    def train(self, changes, **config):
        self.grid.run_job(jobs.write_remote_job(self.folder, self.model, jobs.SITES, **changes), self.run, **config)
        return json.loads((self.run / "summary.json").read_text())

    def charged(self, name):
        return sum(event.steps for event in Ledger(self.folder / name / "ledger.sqlite").events("ward"))

    def updates(self):
        return [tensors for reply in self.grid.replies if (tensors := wire.unpack(reply.content, Reply)[1])]


@pytest.fixture
def hospitals(tmp_path, model_of):
    return Hospitals(tmp_path, model_of("bert"))


def fail_once(monkeypatch, owner, name, at_call):
    real, calls = getattr(owner, name), []

    def failing(*arguments, **options):
        calls.append(arguments)
        if len(calls) == at_call:
            raise OSError("the power went")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)
    return calls


def test_a_site_must_permit_it_by_name(tmp_path, model_of):
    strict = Hospitals(tmp_path, model_of("bert"), policy={})
    with pytest.raises(InputError, match="'powerdp' is not permitted"):
        strict.train(keys())
    assert not strict.updates()


@pytest.mark.parametrize(
    ("settings", "rate"), [({}, 1.0), ({"level": "unit", "sample_rate": 0.3, "iterations": 3}, 0.3)]
)
def test_a_round_is_one_event_in_both_ledgers_and_the_bound_holds(hospitals, settings, rate):
    summary = hospitals.train(keys(**settings) | {"rounds": 3})
    (event,) = summary["server_noise"]["events"]
    assert (event["sample_rate"], event["steps"], hospitals.charged("north")) == (rate, 3, 3)
    assert 1.9 < epsilon_between([Event(**event)])[0] <= summary["sites"]["north"]["privacy"]["epsilon"] == 2.0
    releases = 2 * settings.get("iterations", 1)
    deviation = event["noise_multiplier"] * math.sqrt(releases) * 2 / 3
    assert summary["server_noise"]["deviations"] == pytest.approx([deviation] * releases)


def test_the_noise_reaches_the_weights(hospitals):
    summary = hospitals.train(keys(clip_norm=100.0) | {"rounds": 1})
    head = Checkpoint.load(hospitals.run / "checkpoints/latest.safetensors").weights["classifier.weight"]
    assert head.std() == pytest.approx(summary["server_noise"]["deviations"][0], rel=0.5)


def test_the_server_adds_the_most_noise_that_any_site_needs(tmp_path, model_of):
    hospitals = Hospitals(tmp_path, model_of("bert"), east={"populations": {"ward": {"epsilon": 2.0}}})
    summary = hospitals.train(keys(level="unit", sample_rate=0.01))
    asked = {name: site["privacy"]["events"][0]["noise_multiplier"] for name, site in summary["sites"].items()}
    assert summary["server_noise"]["events"][0]["noise_multiplier"] == asked["east"] > 1.05 * asked["north"]


def test_every_round_trains_on_a_fresh_secret_sample_with_no_cache(hospitals, monkeypatch):
    calls = fail_once(monkeypatch, training_round, "train", 0)
    hospitals.train(keys(level="unit", sample_rate=0.5) | {"rounds": 4})
    samples = [frozenset(unit[0].record.unit for unit in units) for _, _, units, *_ in calls]
    assert len(set(samples)) == 12
    assert 0.35 < np.mean([len(sample) for sample in samples]) / 40 < 0.65
    assert all(learner.cache is None for learner, *_ in calls)


def test_an_empty_sample_answers_like_any_other(hospitals):
    summary = hospitals.train(keys(level="unit", sample_rate=1e-9))
    assert [site["steps"] for site in summary["sites"].values()] == [4, 4, 4]
    assert not any(value.any() for update in hospitals.updates() for value in update.values())


@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_no_update_gets_its_site_dropped_and_named(hospitals, monkeypatch, value):
    monkeypatch.setattr(
        training_round, "train", lambda _, weights, *rest: {n: np.full_like(v, value) for n, v in weights.items()}
    )
    hospitals.train(keys() | {"rounds": 1})
    sites = json.loads((hospitals.run / "metrics.jsonl").read_text())["sites"]
    assert [site["dropped"] for site in sites.values()] == [None] * 3
    weights = Checkpoint.load(hospitals.run / "checkpoints/latest.safetensors").weights
    assert max(np.abs(each).max() for each in weights.values()) < 100


def test_a_release_that_missed_its_checkpoint_is_replayed_for_nothing(hospitals, monkeypatch):
    saves = fail_once(monkeypatch, Checkpoint, "save", 2)
    with pytest.raises(OSError, match="power"):
        hospitals.train(keys())
    summary = hospitals.train(keys(), resume=True)
    lost, replayed = saves[1][0], saves[2][0]
    assert all(np.array_equal(replayed.weights[name], value) for name, value in lost.weights.items())
    assert replayed.progress.history[1].sites == lost.progress.history[1].sites
    assert (len(hospitals.updates()), hospitals.charged("east"), summary["server_noise"]["events"][0]["steps"]) == (
        6,
        2,
        2,
    )


def test_a_round_that_was_not_released_is_trained_and_charged_again(hospitals, monkeypatch):
    job = keys(level="unit", sample_rate=0.5) | {"rounds": 3}
    fail_once(monkeypatch, powerdp, "private_step", 1)
    with pytest.raises(OSError, match="power"):
        hospitals.train(job)
    summary = hospitals.train(job, resume=True)
    first, again = hospitals.updates()[0], hospitals.updates()[3]
    assert not np.array_equal(first["classifier.weight"], again["classifier.weight"])
    assert (summary["rounds"], summary["stopped_early"]) == (2, "every site has spent its budget")
    assert hospitals.charged("north") == summary["server_noise"]["events"][0]["steps"] == 3


def test_the_server_stops_at_its_own_budget_even_if_the_sites_forget_theirs(hospitals):
    hospitals.train(keys())
    for name in ("checkpoints/latest.safetensors", "checkpoints/previous.safetensors", "summary.json"):
        (hospitals.run / name).unlink()
    for name in jobs.SITES:
        for file in ("ledger.sqlite", "ledger.outbound.jsonl"):
            (hospitals.folder / name / file).unlink()
        Ledger.create(hospitals.folder / name / "ledger.sqlite")
        (hospitals.run / f"records/{name}.json").unlink()
    with closing(sqlite3.connect(hospitals.run / "server-ledger.sqlite")) as db, db:
        db.execute("DELETE FROM replies")
    summary = hospitals.train(keys(), resume=True)
    assert summary["server_noise"]["events"][0]["steps"] == 2
    assert not Checkpoint.load(hospitals.run / "checkpoints/latest.safetensors").weights["classifier.weight"].any()


def test_in_ones_own_app_no_update_is_released_twice_and_every_round_replays(hospitals):
    job = jobs.write_remote_job(hospitals.folder, hospitals.model, jobs.SITES, **keys(level="unit") | {"rounds": 3})
    spec, ledger, grid = load_job(job).spec(), hospitals.folder / "server.sqlite", hospitals.grid
    with identity():
        first = PowerDP(spec, ledger)
        replies = grid.send_and_receive(first.configure_train(1, first.initial_arrays(), ConfigRecord(), grid))
        once, twice = (wire.to_weights(first.aggregate_train(1, replies)[0]) for _ in range(2))
        assert all(np.array_equal(once[name], twice[name]) for name in once)
        assert first.aggregate_train(2, replies)[0] is None
        for rounds in (2, 3):
            again = PowerDP(spec, ledger, run=first.run)
            again.start(grid, again.initial_arrays(), num_rounds=rounds)
            assert hospitals.charged("east") == again.server_noise().events[0].steps == rounds


def test_a_site_whose_training_fails_is_not_named(hospitals, monkeypatch):
    fail_once(monkeypatch, training_round, "train", 2)
    hospitals.train(keys() | {"rounds": 1})
    assert not any(
        site["dropped"] for site in json.loads((hospitals.run / "metrics.jsonl").read_text())["sites"].values()
    )
    assert [bool(update["classifier.weight"].any()) for update in hospitals.updates()] == [True, False, True]


def test_a_run_does_not_go_on_without_the_servers_ledger(hospitals, monkeypatch):
    fail_once(monkeypatch, Checkpoint, "save", 1)
    with pytest.raises(OSError, match="power"):
        hospitals.train(keys())
    (hospitals.run / "server-ledger.sqlite").unlink()
    with pytest.raises(InputError, match="Restore the file"):
        hospitals.train(keys(), resume=True)


@pytest.mark.parametrize(("level", "covered"), [("site", "for the whole site"), ("unit", "for each patient")])
def test_every_output_says_who_must_be_trusted(tmp_path, model_of, command, level, covered):
    job = jobs.write_job(tmp_path, model_of("bert"), rounds=1, **keys(level=level))
    code, out, _ = command("run", job, "--out", "run")
    assert code == 0
    assert f"{covered}, if the server is trusted" in out
    for text in (
        out,
        *((tmp_path / "run" / n).read_text() for n in ("summary.json", "adapter/README.md", "report.html")),
    ):
        assert "The server must be trusted" in text
        assert "Each site ran DP-SGD" not in text
        assert "Each site added noise" not in text


def test_the_plan_shows_the_noise_beside_the_clipping_norm_and_warns_of_too_few_sites(tmp_path, model_of, command):
    job = jobs.write_job(tmp_path, model_of("bert"), **keys(clip_norm=0.25))
    _, out, _ = command("plan", job)
    assert "beside a clipping norm of 0.25" in out
    assert "2 sites are too few" in out
    assert "more sites do not lessen it" in command("plan", job, "--set", "privacy.powerdp.noise=paper")[1]
    weak = ["privacy.epsilon=1000", "lora.rank=1", "lora.layers=1", 'lora.target_modules=["value"]']
    assert not silotune.plan(job, overrides=weak).warnings
    planned = silotune.plan(job).server_noise
    assert silotune.run(job, out=tmp_path / "run").summary.server_noise.deviations == planned.deviations


def test_someone_at_two_sites_has_a_groups_bound_and_not_a_sum(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"), site={"south": {"train": "north.csv"}}, **keys())
    (shared,) = silotune.plan(job).shared_records
    assert shared.epsilon == 8.0
    assert 1 <= shared.delta / (1e-5 * (1 + math.exp(4))) < 1.02
    worst, other = shared_lines([shared, *silotune.plan(job, overrides=["privacy.epsilon=20"]).shared_records])
    assert ("no useful guarantee" in worst, "epsilon is 8" in other) == (True, True)


def test_it_compares_with_other_arms_and_generates(tmp_path, model_of):
    job = jobs.write_generation_job(tmp_path, model_of("llama"), rounds=1, **keys(noise="output"))
    arms = ['compare.arms=["job", "non-private", "weight-noise"]']
    found = silotune.compare(job, overrides=arms, out=tmp_path / "study").comparison.arms
    assert "server is trusted" in found["job"].guarantees["north"]
    assert found["non-private"].guarantees["north"] == "no privacy"
    assert load_job(tmp_path / "study/arms/non-private/seed-1/run/job.toml").strategy == "fedpower"
