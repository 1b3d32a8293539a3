"""The server against sites that fail, lie or run out of budget."""

import json
from collections import Counter

import numpy as np
import pytest
from flwr.app import Error, Message, RecordDict

from silotune import InputError, RunError, load_job
from silotune.protocol import wire
from silotune.protocol.roster import scheduled
from silotune.protocol.update import Update
from silotune.schema.messages import Reply
from silotune.schema.settings import Server
from silotune.server_app.checkpoint import Checkpoint
from silotune.strategies.averaging import ServerOptimizer, mean_update
from tests import jobs

EAST = 4


@pytest.fixture
def play(tmp_path, model_of):
    """Run a job on three hospitals, and give the grid and the lines of metrics.jsonl."""
    model = model_of("bert")

    def run(tamper=lambda request, reply: reply, east=None, **job):
        files = [jobs.write_hospital(tmp_path / n, n, model, **(east or {}) if n == "east" else {}) for n in jobs.SITES]
        run.grid = jobs.Federation(files, tamper)
        run.grid.run_job(jobs.write_remote_job(tmp_path, model, jobs.SITES, **job), tmp_path / "run")
        return [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]

    return run


def from_east(change):
    def tamper(request, reply):
        if request.metadata.message_type == "train" and request.metadata.dst_node_id == EAST:
            return change(request, reply)
        return reply

    return tamper


def with_tensors(edit):
    def change(request, reply):
        body, tensors = wire.unpack(reply.content, Reply)
        return Message(wire.pack(body, wire.to_record(edit(tensors))), reply_to=request)

    return from_east(change)


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (with_tensors(lambda t: t | {"classifier.bias": np.array([np.nan, 0], "f")}), "not finite"),
        (with_tensors(lambda t: t | {"classifier.bias": np.zeros(5, "f")}), "shape"),
        (with_tensors(lambda t: t | {"classifier.bias": np.zeros(2, "i")}), "type"),
        (with_tensors(lambda t: t | {"classifier.bias": np.full(2, 3e38, "f")}), "moved a weight"),
        (with_tensors(lambda t: dict(list(t.items())[1:])), "missing"),
        (with_tensors(lambda t: t | {"stray": np.zeros(1, "f")}), "does not belong"),
        (from_east(lambda request, reply: None), "did not answer"),
        (from_east(lambda request, reply: Message(Error(2, "boom"), reply_to=request)), "error code 2"),
        (from_east(lambda request, reply: Message(RecordDict(), reply_to=request)), "malformed"),
    ],
)
def test_a_bad_update_is_dropped_and_its_site_named(play, tmp_path, caplog, tamper, reason):
    (result,) = play(tamper, rounds=1)
    assert reason in result["sites"]["east"]["dropped"]
    assert "without site 'east'" in caplog.text
    sent = wire.to_weights(next(m for m in play.grid.requests if m.metadata.message_type == "train").content["arrays"])
    good = [wire.unpack(reply.content, Reply)[1] for reply in play.grid.replies[3:5]]
    for name, value in Checkpoint.load(tmp_path / "run/checkpoints/latest.safetensors").weights.items():
        assert np.allclose(value, sent[name] + (good[0][name] + good[1][name]) / 2, atol=1e-6)


def test_a_zero_update_passes(play):
    (result,) = play(with_tensors(lambda t: {name: 0 * value for name, value in t.items()}), rounds=1)
    assert result["sites"]["east"]["dropped"] is None


def test_a_round_below_its_quorum_fails_the_run(play, tmp_path):
    with pytest.raises(RunError, match=r"2 usable updates and needs 3.*'east'"):
        play(from_east(lambda request, reply: None), server={"quorum": 3})
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["status"], "east" in summary["error"]) == ("failed", True)
    assert not (tmp_path / "run/adapter").exists()


def test_a_reply_after_the_timeout_is_lost(play):
    with pytest.raises(RunError, match="did not answer in time"):
        play(server={"timeout": 1e-4})


def test_one_refusal_stops_the_job_before_any_site_is_charged(play):
    with pytest.raises(InputError, match=r"'east'.*max_epsilon.*permits 1"):
        play(east={"policy": {"max_epsilon": 1.0}})
    assert {message.metadata.message_type for message in play.grid.requests} == {"query"}


def test_strict_sites_are_never_asked_for_scores_and_no_path_is_sent(play, tmp_path):
    jobs.write_notes(tmp_path / "public.csv")
    results = play(validation="public.csv", data={"text": "{note}", "label": "triage"})
    assert results[-1]["validation"]["accuracy"] > 0
    assert {message.metadata.message_type for message in play.grid.requests} == {"query", "train", "query.deliver"}
    assert not any(str(tmp_path) in message.content["silotune"]["json"] for message in play.grid.requests)


def test_fp16_halves_what_the_sites_send(play):
    site = play(server={"wire_dtype": "float16"}, rounds=1)[0]["sites"]["north"]
    assert 0.5 < site["bytes_up"] / site["bytes_down"] < 0.7


def test_sampled_sites_take_turns_and_are_calibrated_for_their_own_rounds(play):
    results = play(server={"fraction": 0.34}, rounds=6)
    assert Counter(name for result in results for name in result["sites"]) == dict.fromkeys(jobs.SITES, 2)
    assert all(0.9 < site["budget_used"] <= 1 for result in results[3:] for site in result["sites"].values())


@pytest.mark.parametrize(("count", "fraction", "rounds"), [(7, 0.4, 9), (10, 0.25, 3), (3, 1.0, 4), (100, 0.1, 25)])
def test_no_site_is_scheduled_more_often_than_it_planned_for(tmp_path, count, fraction, rounds):
    names = [f"s{number}" for number in range(count)]
    spec = load_job(jobs.write_remote_job(tmp_path, "m", names, rounds=rounds, server={"fraction": fraction})).spec()
    turns = Counter(name for number in range(1, rounds + 1) for name in scheduled(spec, names, number))
    assert max(turns.values()) == spec.site_rounds


def test_the_mean_is_weighted_by_size_and_a_head_row_only_by_its_own_sites():
    def update(value, size, supervised):
        return Update({"lora": np.full(2, value, "f"), "head": np.full((3, 2), value, "f")}, size, supervised)

    mean = mean_update([update(4, 100, [True, True, False]), update(8, 300, [False, True, False])], {"head"})
    assert mean["lora"].tolist() == [7, 7]
    assert mean["head"][:, 0].tolist() == [4, 7, 0]


def test_server_adam_equals_that_of_pytorch():
    import torch

    ours, theirs = {"w": np.zeros(4, "f")}, torch.zeros(4, requires_grad=True)
    server = ServerOptimizer(Server(optimizer="adam", learning_rate=0.1))
    reference = torch.optim.Adam([theirs], 0.1, (0.9, 0.99))
    for change in np.random.default_rng(0).standard_normal((5, 4), "f"):
        ours = server.apply(ours, {"w": change})
        theirs.grad = -torch.from_numpy(change)
        reference.step()
    assert np.allclose(ours["w"], theirs.detach(), atol=1e-5)


def test_the_report_names_a_real_site_that_trusts_the_server(play, tmp_path):
    play(east={"policy": {"arithmetic": "batched"}}, rounds=1)
    report = (tmp_path / "run/report.html").read_text()
    assert "Some sites (east) compute several" in report
    assert "runs whatever code the operator sends" in report
