"""A hospital's site under its strict default policy, facing an operator who sends whatever they like."""

import json
import logging
import signal
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, RecordDict

from silotune import load_job
from silotune.client_app import dataset as local
from silotune.client_app import handler, training_round
from silotune.client_app.app import app
from silotune.protocol import wire
from silotune.runtime.grid import identity
from silotune.schema.messages import Reply
from silotune.training.classifier import Classifier
from tests import jobs
from tests.client_app.operator import Operator

MARKER = "ZEBRA-7731"


@pytest.fixture
def operator(tmp_path, model_of):
    return Operator(tmp_path / "north", model_of("bert"))


@pytest.mark.parametrize(
    ("job", "rule"),
    [
        ({"sites": {"north": {"epsilon": 8.5}}}, "max_epsilon"),
        ({"privacy": {"delta": 1e-3}}, "max_delta"),
        ({"privacy": {"mechanism": "none"}}, "mechanisms"),
        ({"privacy": {"mechanism": "weight-noise"}}, "mechanisms"),
        ({"lora": {"rank": 65}}, "max_rank"),
        ({"rounds": 5001}, "max_steps"),
        ({"training": {"max_length": 5000}}, "max_length"),
        ({"model": "somebody/else"}, "models"),
        ({"dataset": "other"}, "dataset"),
        ({"task": "multi-label", "labels": ["urgent", "fever"]}, "task"),
        ({"task": "generation", "labels": None}, "task"),
        ({"sites": {"north": None, "south": {"epsilon": 1.0}}}, "site"),
        ({"sites": {"north": {"epsilon": 0.001}}}, "epsilon"),
    ],
)
@pytest.mark.parametrize("kind", ["query", "train"])
def test_a_job_beyond_the_policy_is_refused_before_data_or_a_model_is_opened(operator, monkeypatch, kind, job, rule):
    monkeypatch.setattr(local, "read_table", None)
    monkeypatch.setattr(handler, "load_backbone", None)
    answer = operator.send(kind, job=job)
    assert (answer.kind, answer.rule, operator.charged()) == ("refused", rule, 0)


def test_scores_leave_only_if_the_policy_says_so(operator, tmp_path):
    assert not operator.send("query").evaluates
    assert operator.send("evaluate").rule == "evaluation"
    willing = Operator(tmp_path / "willing", operator.model, policy={"evaluation": "releasable"})
    assert 0 < willing.send("evaluate").scores.accuracy < 1


def test_enrolling_spends_nothing(operator):
    answer = operator.send("query")
    assert (answer.size, answer.unit, answer.account.events, operator.charged()) == (50, "patient", [], 0)


@pytest.mark.parametrize(
    "row",
    [
        ["p-new", "mild cough", "a label that the job left out", 0, 0],
        ["p-new", "mild cough", "routine", 0, 0],
        ["p-new", "", "routine", 0, 0],
        ["", "mild cough", "routine", 0, 0],
        ["p-new", "too few cells"],
        ["p-new", "too", "many", "cells", "in", "this", "row"],
        ["p-new", "long " * 5000, "urgent", 0, 0],
    ],
)
def test_one_more_row_changes_nothing_in_any_reply_but_the_noisy_values(operator, tmp_path, row):
    neighbour = Operator(tmp_path / "neighbour", operator.model, [row])
    for kind in ("query", "train", "evaluate"):
        assert neighbour.send(kind) == operator.send(kind)
        shapes = [
            {name: (value.shape, value.dtype) for name, value in o.tensors.items()} for o in (operator, neighbour)
        ]
        assert shapes[0] == shapes[1]
        assert bool(shapes[0]) == (kind == "train")


def test_with_no_usable_row_a_site_still_adds_noise_and_is_charged(operator, caplog):
    with caplog.at_level(logging.WARNING):
        answer = operator.send("train", job={"labels": ["neither", "nor"]})
    assert (answer.kind, answer.steps, operator.charged()) == ("trained", 2, 2)
    assert all(np.all(value != 0) and value.dtype == np.float32 for value in operator.tensors.values())
    assert "60 unusable rows" in caplog.text


def test_a_marker_in_the_data_or_in_an_exception_is_in_no_reply(tmp_path, model_of, monkeypatch, caplog):
    rows = [[MARKER, f"note {MARKER}", "urgent", 0, 0], [MARKER, MARKER, MARKER, 0, 0], [MARKER]]
    operator = Operator(tmp_path / MARKER, model_of("bert"), rows, policy={"evaluation": "releasable"})
    seen = []

    def ask(kind, **options):
        answer = operator.send(kind, **options)
        seen.append(answer.kind)
        assert MARKER.encode() not in operator.raw

    for kind in ("query", "train", "evaluate"):
        ask(kind)
    ask("query", job={"task": "multi-label", "labels": ["urgent", "absent"]}, run="b" * 32)

    def broken(*arguments):
        raise RuntimeError(f"could not handle {MARKER}")

    monkeypatch.setattr(training_round, "train", broken)
    monkeypatch.setattr(handler, "score", broken)
    ask("train", round=2)
    ask("evaluate")
    (operator.folder / "notes.csv").unlink()
    ask("query")
    operator.site.write_text(f"{MARKER} = [")
    ask("query")
    assert seen == ["enrolled", "trained", "evaluated", "refused", *["failed"] * 4]
    assert "RuntimeError at " in caplog.text
    assert MARKER not in caplog.text.replace(str(operator.folder), "")


def test_the_job_seed_does_not_fix_the_noise(operator, tmp_path):
    twin = Operator(tmp_path / "twin", operator.model)
    operator.send("train"), twin.send("train")
    assert not np.allclose(operator.tensors["classifier.weight"], twin.tensors["classifier.weight"])


def test_a_repeated_request_gets_the_stored_reply_and_any_other_a_new_charge(operator):
    first, tensors = operator.send("train"), operator.tensors
    assert operator.send("train") == first
    assert all(np.array_equal(operator.tensors[name], value) for name, value in tensors.items())
    assert operator.charged() == 2
    operator.send("train", edit=lambda weights: {name: value + 1e-3 for name, value in weights.items()})
    assert operator.charged() == 4
    spent = operator.send("train", round=2)
    assert (spent.steps, spent.retired, operator.tensors, operator.charged()) == (0, True, {}, 4)


def test_a_kill_between_charge_and_reply_refunds_nothing(operator):
    script = (
        "import os, sys; from pathlib import Path; from tests.client_app.test_site import *\n"
        "training_round.train = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)\n"
        "Operator(Path(sys.argv[1]), sys.argv[2]).send('train')"
    )
    killed = subprocess.run([sys.executable, "-c", script, str(operator.folder), operator.model], check=False)
    assert (killed.returncode, operator.charged()) == (-signal.SIGKILL, 2)
    retry = operator.send("train")
    assert (retry.retired, operator.charged()) == (True, 4)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weights: dict(list(weights.items())[1:]),
        lambda weights: weights | {"extra": np.zeros(1, "f")},
        lambda weights: weights | {"classifier.bias": np.zeros(3, "f")},
        lambda weights: weights | {"classifier.bias": np.full(2, np.nan, "f")},
    ],
)
def test_weights_that_do_not_fit_are_refused_at_no_cost(operator, edit):
    assert (operator.send("train", edit=edit).rule, operator.charged()) == ("weights", 0)


def test_a_real_node_never_opens_a_site_file_that_the_server_names(operator):
    answer = operator.send("query", node_config={"partition-id": 0}, simulated_site=str(operator.site))
    assert answer.rule == "site_file"
    assert operator.send("query", simulated_site="/no/such/site.toml").site == "north"


@pytest.mark.parametrize("value", ["NaN", "Infinity", "-1", "true", "0"])
@pytest.mark.parametrize("path", ["noise_factor", "spec.budgets.north", "spec.privacy.clip_norm", "spec.noise_floor"])
def test_a_request_with_a_senseless_number_is_refused(operator, path, value):
    with identity():
        message = operator.message("train")
        table = request = json.loads(message.content["silotune"]["json"])
        *parents, last = path.split(".")
        for key in parents:
            table = table[key]
        table[last] = json.loads(value)
        message.content["silotune"] = ConfigRecord({"json": json.dumps(request)})
        reply = app(message, Context(1, 2, {"site": str(operator.site)}, RecordDict(), {}))
    assert (wire.unpack(reply.content, Reply)[0].answer.rule, operator.charged()) == ("format", 0)


def test_a_site_may_hold_the_model_in_a_folder_of_its_own(tmp_path, model_of):
    model = model_of("bert")
    operator = Operator(tmp_path, model, policy={"models": ["clinic/model"]}, model_folders={"clinic/model": model})
    spec = load_job(jobs.write_remote_job(tmp_path, "clinic/model", ["north"])).spec()
    assert operator.send("train", spec=spec).steps == 2


def test_weight_noise_has_the_deviation_of_its_dial(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy={"mechanisms": ["weight-noise"]})
    still = {"learning_rate": 1e-12, "head_learning_rate": 1e-12}
    privacy = {"mechanism": "weight-noise", "scales": {"a": 3.0, "b": 1.0}}
    answer = operator.send("train", job={"privacy": privacy, "training": still})
    assert answer.account is None
    for kind, scale in (("lora_A", 3.0), ("lora_B", 1.0)):
        values = np.concatenate([value.ravel() for name, value in operator.tensors.items() if kind in name])
        assert values.std() == pytest.approx(0.01 * scale / 2.0, rel=0.12)


@pytest.mark.parametrize("number", [0, 3])
def test_a_round_outside_the_job_is_refused(operator, number):
    assert (operator.send("train", round=number).rule, operator.charged()) == ("round", 0)


@pytest.mark.parametrize(("policy", "isolated"), [({}, True), ({"arithmetic": "batched"}, False)])
def test_by_default_rows_share_passes_only_in_checked_shapes(tmp_path, model_of, monkeypatch, policy, isolated):
    batches, backward = [], Classifier.backward
    monkeypatch.setattr(Classifier, "backward", lambda *given: batches.append(given[2]) or backward(*given))
    Operator(tmp_path, model_of("bert"), policy=policy).send("train", job={"training": {"batch_size": 50}})
    shared = [batch for batch in batches if len(batch) > 1]
    assert shared
    assert {(batch.isolated, batch.shape is not None) for batch in shared} == {(isolated, isolated)}
