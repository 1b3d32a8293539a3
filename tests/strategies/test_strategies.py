"""FedPower, FFA-LoRA and FedSVD in whole runs."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import silotune
from silotune import InputError, load_job
from silotune.client_app import handler
from silotune.privacy import plan
from silotune.protocol import wire
from silotune.protocol.tensors import checked_weights
from silotune.schema.messages import Reply
from silotune.server_app.checkpoint import Checkpoint
from silotune.strategies import DomainDPFedAvg, FedPower, FedSVD, PowerDP, SiteFedAvg
from silotune.strategies.adapters import layers
from silotune.training.architecture import Architecture
from silotune.training.weights import initial_weights
from tests import jobs
from tests.strategies.factors import A, B, best_error, dense

EXAMPLE = Path(__file__).parents[2] / "examples/fedpower_server_app.py"
NEW = ("fedpower", "ffa-lora", "fedsvd")
POWERDP = ["strategy=fedpower", "privacy.mechanism=powerdp"]


@pytest.fixture
def play(tmp_path, model_of):
    """Run a job on three hospitals, and give the starting weights, the sites' last updates and the final weights."""
    model = model_of("bert")

    def run(tamper=lambda request, reply: reply, **changes):
        run.grid = jobs.Federation([jobs.write_hospital(tmp_path / n, n, model) for n in jobs.SITES], tamper)
        job = jobs.write_remote_job(tmp_path, model, jobs.SITES, **changes)
        run.grid.run_job(job, tmp_path / "run")
        # The last three replies are to the delivery of the adapter.
        updates = [tensors for reply in run.grid.replies[-6:-3] if (tensors := wire.unpack(reply.content, Reply)[1])]
        final = Checkpoint.load(tmp_path / "run/checkpoints/latest.safetensors").weights
        return initial_weights(Architecture.of(load_job(job)), 0), updates, final

    return run


@pytest.mark.parametrize("missing", [False, True])
def test_fedpower_keeps_the_best_part_of_the_mean_of_the_products_that_came(play, missing):
    def lose(request, reply):
        return (
            None if missing and (request.metadata.message_type, request.metadata.dst_node_id) == ("train", 4) else reply
        )

    start, updates, final = play(lose, strategy="fedpower", rounds=1, training={"learning_rate": 0.2})
    assert len(updates) == 3 - missing
    for layer in layers(start):
        mean = np.mean([dense(start, layer, change) for change in updates], 0)
        assert 0 < np.linalg.norm(dense(final, layer) - mean) <= 1.01 * best_error(mean, 2)


def test_under_ffa_lora_a_neither_changes_nor_travels(play):
    start, updates, final = play(strategy="ffa-lora", training={"weight_decay": 0.1})
    assert all(np.array_equal(final[x + A], start[x + A]) and final[x + B].any() for x in layers(start))
    sent = [name for message in play.grid.requests[3:] for name in wire.to_weights(message.content["arrays"])]
    assert not [name for name in [*sent, *updates[0]] if name.endswith(A)]


def test_a_site_that_draws_another_a_refuses(play, monkeypatch):
    def at_another_numpy(request, *given, **options):
        spec = request.spec.model_copy(update={"seed": request.spec.seed + 1})
        return checked_weights(request.model_copy(update={"spec": spec}), *given, **options)

    monkeypatch.setattr(handler, "checked_weights", at_another_numpy)
    with pytest.raises(silotune.RunError, match="seed gives another A"):
        play(strategy="ffa-lora")


def test_a_frozen_a_takes_none_of_the_clipping_norm(play, monkeypatch, tmp_path):
    seen, clip = [], plan.clipped_sum
    monkeypatch.setattr(plan, "clipped_sum", lambda rows, *rest: seen.append(rows.abs().sum(0)) or clip(rows, *rest))
    play(strategy="fedsvd")
    total, slots = sum(seen), Architecture.of(load_job(tmp_path / "job.toml")).slots
    assert {(slot.kind, bool(total[slot.span].any())) for slot in slots} == {("a", False), ("b", True), ("head", True)}


def test_fedsvd_turns_a_within_the_rows_that_it_began_with(play):
    start, updates, final = play(strategy="fedsvd", rounds=3)
    before = wire.to_weights(play.grid.requests[-4].content["arrays"])
    for layer in layers(start):
        a, b = final[layer + A], final[layer + B]
        mean = before[layer + B] + np.mean([change[layer + B] for change in updates], 0)
        assert np.allclose(b @ a, mean @ before[layer + A], atol=1e-6)
        assert np.allclose(a @ a.T, np.eye(2), atol=1e-5)
        assert abs(b[:, 0] @ b[:, 1]) < 1e-4 * b[:, 1] @ b[:, 1]
        assert np.allclose(start[layer + A] @ a.T @ a, start[layer + A], atol=1e-5)


@pytest.mark.parametrize("strategy", NEW)
def test_each_learns_to_generate_without_privacy(tmp_path, model_of, strategy):
    changes = {"strategy": strategy, "privacy": {"mechanism": "none"}, "training": {"learning_rate": 0.03}}
    site = silotune.run(jobs.write_generation_job(tmp_path, model_of("gpt2"), **changes), out=tmp_path / "run")
    north = site.summary.sites["north"]
    assert north.metrics.loss < north.initial_metrics.loss - 0.3


@pytest.mark.parametrize("strategy", NEW)
def test_budgets_by_domain_and_feedback_work_and_the_plan_knows_the_traffic(tmp_path, model_of, strategy):
    feedback = {"threshold": 2.0, "source": "sites", "floor": 0.9}
    domains = {"domains": {"strict": {"epsilon": 1.0}}, "site": {"north": {"domain": "strict"}}}
    job = jobs.write_job(tmp_path, model_of("bert"), strategy=strategy, feedback=feedback, rounds=2, **domains)
    summary = silotune.run(job, out=tmp_path / "run").summary
    assert [site.privacy.epsilon for site in summary.sites.values()] == [1.0, 4.0]
    assert "need not be trusted" in summary.trust
    north = summary.sites["north"]
    first, second = north.privacy.events
    assert second.noise_multiplier == pytest.approx(0.9 * first.noise_multiplier)
    # Each tensor has a header of 128 bytes.
    headers = 128 * 2 * len(Architecture.of(load_job(job)).slots)
    assert (
        0
        <= (north.bytes_down + north.bytes_up) / 2 - silotune.plan(job).sites["north"].bytes_per_round
        <= headers * 1.5
    )


@pytest.mark.parametrize("strategy", [*NEW, "powerdp"])
def test_each_runs_in_a_server_app_of_ones_own(tmp_path, model_of, strategy):
    model, at_server = model_of("bert"), strategy == "powerdp"
    policy = {"mechanisms": ["powerdp" if at_server else "dp-sgd"]}
    grid = jobs.Federation([jobs.write_hospital(tmp_path / n, n, model, policy=policy) for n in jobs.SITES[:2]])
    changes = {"strategy": "fedpower", "privacy": {"mechanism": "powerdp"}} if at_server else {}
    job = jobs.write_remote_job(tmp_path, model, jobs.SITES[:2], **changes)
    grid.run_job(job, tmp_path / "out.npz", runpy.run_path(EXAMPLE)["app"], strategy=strategy)
    final, start = dict(np.load(tmp_path / "out.npz")), initial_weights(Architecture.of(load_job(job)), 0)
    for layer in layers(start):
        a = final[layer + A]
        assert final[layer + B].any()
        assert (
            np.array_equal(a, start[layer + A])
            if strategy == "ffa-lora"
            else np.allclose(a @ a.T, np.eye(2), atol=1e-5)
        )
    assert (tmp_path / "out.sqlite").exists() == at_server


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["strategy=fedpower", "server.optimizer=adam"], "new basis in every round"),
        (["strategy=fedsvd", "server.optimizer=adam"], "new basis in every round"),
        (["strategy=ffa-lora", "training.mode=head"], "trains none"),
        (["strategy=fedsvd", "privacy.scales.a=2"], "do not train A"),
        (["privacy.mechanism=powerdp"], "adds none either"),
        (["privacy.mechanism=powerdp", "strategy=fedsvd"], "adds none either"),
        (["strategy=fedpower", "privacy.powerdp.clip_norm=2"], "does nothing under dp-sgd"),
        ([*POWERDP, "feedback.threshold=0.5", "feedback.source=sites"], "they add none"),
        ([*POWERDP, "privacy.scales.b=2"], "clips the product"),
        ([*POWERDP, "privacy.clip_norm=2"], "is DP-SGD's"),
        ([*POWERDP, "sites.north.release=noisy"], "beside DP-SGD only"),
        ([*POWERDP, "server.fraction=0.5"], "only means more noise"),
        ([*POWERDP, "privacy.powerdp.sample_rate=0.5"], "does not hide a whole site"),
        ([*POWERDP, "privacy.powerdp.factor_norm=1"], "clips the factors"),
        ([*POWERDP, "privacy.powerdp.noise=input", "privacy.powerdp.iterations=2"], "no iterations"),
        ([*POWERDP, "sites.north.epsilon=1"], "one noise for all"),
        ([*POWERDP, "privacy.powerdp.clip_norm=nan"], "clip_norm"),
        ([*POWERDP, "privacy.powerdp.level=unit", "privacy.powerdp.sample_rate=true"], "sample_rate"),
    ],
)
def test_a_combination_that_is_unsound_or_meaningless_is_refused(tmp_path, overrides, reason):
    job = jobs.write_remote_job(tmp_path, "m", jobs.SITES)
    with pytest.raises(InputError, match=reason):
        load_job(job, overrides=overrides).spec()


def test_a_class_refuses_a_job_that_it_would_get_wrong(tmp_path):
    job = jobs.write_remote_job(tmp_path, "m", jobs.SITES)
    for kind in (SiteFedAvg, DomainDPFedAvg, FedPower, FedSVD):
        with pytest.raises(InputError, match="Use PowerDP"):
            kind(load_job(job, overrides=POWERDP).spec())
    with pytest.raises(InputError, match="or use FedPower"):
        PowerDP(load_job(job).spec(), tmp_path / "ledger.sqlite")
    with pytest.raises(InputError, match="new basis"):
        FedPower(load_job(job, overrides=["server.optimizer=adam"]).spec())
