"""A site's approval, pause and versions."""

import shutil
from types import SimpleNamespace

import pytest
import safetensors.numpy

import silotune
from silotune.client_app import dataset as local
from silotune.client_app import training_round
from silotune.io.files import load_json
from silotune.schema.run import Summary
from tests import jobs
from tests.client_app.operator import Operator

OTHER = "b" * 32


@pytest.fixture
def operator(tmp_path, model_of):
    return Operator(tmp_path / "north", model_of("bert"), policy={"approval": None})


@pytest.fixture
def hospital(operator):
    return silotune.Hospital(operator.site)


@pytest.fixture
def approved(operator, hospital):
    operator.send("query")
    hospital.approve(digest := hospital.jobs()[0].digest)
    return digest


@pytest.mark.parametrize("kind", ["query", "train", "evaluate", "query.deliver"])
def test_an_unapproved_job_opens_no_data_and_is_listed(operator, hospital, monkeypatch, kind):
    monkeypatch.setattr(local, "read_table", None)
    assert (operator.send(kind).rule, operator.charged()) == ("approval", 0)
    assert [request.state for request in hospital.jobs()] == ["waiting"]


def test_the_plan_is_readable_and_states_the_true_cost(operator, hospital, command):
    operator.send("query", job={"labels": ["routine", "urgent\x1b[2J"]})
    code, output, _ = command("site", "jobs", "--site", operator.site)
    assert (code, "\x1b" in output) == (0, False)
    for words in (
        operator.model,
        "default, of the population ward",
        "dp-sgd",
        "No one outside",
        "epsilon 2, delta 1e-05",
    ):
        assert words in output
    assert command("site", "approve", output[:8], "--site", operator.site)[0] == 2
    assert command("site", "approve", output.split()[0], "--confirm", "--site", operator.site)[0] == 0
    for number in (1, 2):
        operator.send("train", job={"labels": ["routine", "urgent\x1b[2J"]}, round=number)
    assert f"{hospital.ledger().populations['ward'].used:.1%} of the lifetime" in output


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"rounds": 3},
        {"training": {"learning_rate": 0.0031}},
        {"labels": ["urgent", "routine"]},
        {"sites": {"south": {"epsilon": 2.0}}},
        {"sites": {"north": {"epsilon": 1.9}}},
    ],
)
def test_one_changed_value_needs_a_new_approval(operator, approved, change):
    assert operator.send("train", job=change).rule == "approval"
    assert operator.send("train").steps == 2
    assert (operator.send("train", job=change, round=2).rule, operator.charged()) == ("job", 2)


def test_an_approval_is_for_one_run_and_asking_does_not_use_it(operator, hospital, approved):
    assert operator.send("query", run=OTHER).kind == "enrolled"
    assert operator.send("train").steps == 2
    assert operator.send("train", run=OTHER).rule == "approval"
    assert operator.send("train", round=2).steps == 2


def test_rejecting_ends_a_run_for_good(operator, hospital, approved):
    operator.send("train")
    hospital.reject(approved)
    assert operator.send("query", run=OTHER).rule == "rejected"
    hospital.approve(approved)
    assert (operator.send("train", round=2).rule, operator.charged()) == ("rejected", 2)


def test_policy_approves_only_private_jobs_up_to_its_budget(tmp_path, model_of):
    policy = {"approval": None, "approve_up_to": 2.0, "mechanisms": ["dp-sgd", "weight-noise"]}
    operator = Operator(tmp_path, model_of("bert"), policy=policy)
    assert operator.send("query").kind == "enrolled"
    assert operator.send("query", job={"sites": {"north": {"epsilon": 2.1}}}).rule == "approval"
    assert operator.send("query", job={"privacy": {"mechanism": "weight-noise"}}).rule == "approval"


def test_a_pause_withholds_even_work_in_hand(operator, hospital, approved, monkeypatch):
    train = training_round.train
    monkeypatch.setattr(training_round, "train", lambda *given: hospital.pause() or train(*given))
    assert (operator.send("train").rule, operator.tensors) == ("paused", {})
    assert operator.send("query").rule == "paused"
    hospital.pause(False)
    assert (operator.send("train").steps, operator.charged()) == (2, 2)


def test_another_version_is_named(operator):
    answer = operator.send("query", release="9.3.1")
    assert (answer.rule, answer.site) == ("version", "north")
    assert f"9.3.1, and this site {silotune.__version__}" in answer.reason


def test_a_run_has_one_final_adapter(operator, hospital, approved):
    assert [operator.send("query.deliver").kind for _ in range(2)] == ["received"] * 2
    assert operator.send("query.deliver", edit=lambda w: {name: v + 1 for name, v in w.items()}).rule == "adapter"
    assert hospital.adapter("aaaa").name == "a" * 32


def test_the_operator_sees_who_has_yet_to_approve(operator, hospital, tmp_path):
    seen = []

    def officer(request, reply):
        seen.append(load_json(tmp_path / "run/summary.json", Summary).waiting)
        if len(seen) == 2:
            hospital.approve(hospital.jobs()[0].digest)
        return reply

    job = jobs.write_remote_job(tmp_path, operator.model, ["north"])
    jobs.Federation([operator.site], officer).run_job(job, tmp_path / "run")
    assert seen[1] == f"The run is waiting for approval of the job {hospital.jobs()[0].digest[:24]} at north."
    assert (seen[-1], operator.charged()) == (None, 4)


def test_a_refusal_is_reported_without_waiting_for_a_late_site(operator, tmp_path, model_of):
    grid = jobs.Federation([operator.site])
    grid.get_nodes = lambda: [SimpleNamespace(node_id=min(grid.get_node_ids()), name="north", last_activated_at="")]
    job = jobs.write_remote_job(tmp_path, model_of("gpt2"), ["north", "south"], server={"timeout": 60})
    with pytest.raises(silotune.InputError, match="Site 'north' will not take the job"):
        grid.run_job(job, tmp_path / "run")


def test_a_late_site_does_not_keep_the_request_from_the_others(operator, hospital, tmp_path):
    late = jobs.write_hospital(tmp_path / "south", "south", operator.model)

    class SouthComesOnceNorthHasApproved(jobs.Federation):
        def get_nodes(self):
            listed = hospital.jobs(brief=True)
            if listed and listed[0].state == "waiting":
                hospital.approve(listed[0].digest)
            nodes = zip(self.get_node_ids(), ["north", "south"][: 1 + bool(listed)], strict=False)
            return [SimpleNamespace(node_id=node, name=name, last_activated_at="") for node, name in nodes]

    job = jobs.write_remote_job(tmp_path, operator.model, ["north", "south"], server={"timeout": 60})
    SouthComesOnceNorthHasApproved([operator.site, late]).run_job(job, tmp_path / "run")
    assert (load_json(tmp_path / "run/summary.json", Summary).status, operator.charged()) == ("completed", 4)


def test_sites_with_different_backbones_are_named_before_any_charge(tmp_path, model_of):
    model, other = model_of("bert"), shutil.copytree(model_of("bert"), tmp_path / "other")
    tensors = safetensors.numpy.load_file(other / "model.safetensors")
    next(iter(tensors.values())).flat[0] += 1e-3
    safetensors.numpy.save_file(tensors, other / "model.safetensors", {"format": "pt"})
    copies = {"north": model, "south": str(shutil.copytree(model, tmp_path / "same")), "east": str(other)}
    files = [jobs.write_hospital(tmp_path / n, n, model, model_folders={model: at}) for n, at in copies.items()]
    with pytest.raises(silotune.InputError, match=r"different base models.* at north, south; \w+ at east"):
        jobs.Federation(files).run_job(jobs.write_remote_job(tmp_path, model, copies), tmp_path / "run")
    assert Operator(tmp_path / "north", model).send("train", backbone="0" * 64).rule == "backbone"
    assert not any(silotune.Hospital(file).ledger().runs for file in files)


def test_a_run_resumes_without_a_site_and_delivers_to_it_later(tmp_path, model_of):
    files = [jobs.write_hospital(tmp_path / name, name, model_of("bert")) for name in jobs.SITES]
    job, out = jobs.write_remote_job(tmp_path, model_of("bert"), jobs.SITES), tmp_path / "run"
    east = silotune.Hospital(files[2])
    with pytest.raises(silotune.RunError, match="Round 2"):
        jobs.Federation(files, lambda ask, reply: None if ask.metadata.group_id == "2" else reply).run_job(job, out)
    east.pause()
    jobs.Federation(files).run_job(job, out, resume=True)
    assert load_json(out / "summary.json", Summary).undelivered == ["east"]
    east.pause(False)
    jobs.Federation(files).run_job(job, out, resume=True)
    assert (load_json(out / "summary.json", Summary).undelivered, east.adapter().is_dir()) == ([], True)


def test_a_paused_site_tells_nothing_of_its_policy_or_ledger(operator, hospital, approved):
    operator.send("train")
    hospital.pause()
    for request in ({"job": {"lora": {"rank": 65}}}, {"witnessed": 99}, {"release": "9.3.1"}):
        assert (operator.send("query", **request).rule, operator.reply.charges) == ("paused", 0)


def test_a_budget_can_be_lowered_until_its_first_charge(operator, hospital):
    operator.send("query")
    operator.site.write_text(operator.site.read_text().replace("epsilon = 8.0", "epsilon = 4.0"))
    hospital.approve(hospital.jobs()[0].digest)
    assert operator.send("train").steps == 2
    operator.site.write_text(operator.site.read_text().replace("epsilon = 4.0", "epsilon = 8.0"))
    assert operator.send("train", round=2).rule == "population"


def test_a_run_with_no_budget_still_ends_with_its_rounds(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy={"mechanisms": ["weight-noise"]})
    job = {"privacy": {"mechanism": "weight-noise"}}
    answers = [operator.send("train", job=job, noise_factor=factor) for factor in (1.0, 0.9, 0.8)]
    assert ([answer.steps for answer in answers[:2]], answers[2].rule, operator.tensors) == ([2, 2], "max_steps", {})


def test_an_approval_covers_only_the_exact_scores_of_its_plan(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy={"approval": None, "evaluation": "releasable"})
    operator.send("query")
    hospital = silotune.Hospital(operator.site)
    assert "2 times" in hospital.jobs()[0].plan["Leaves"]
    hospital.approve(hospital.jobs()[0].digest)
    asked = [operator.send("evaluate", edit=lambda w, by=by: {k: v + by for k, v in w.items()}) for by in (0, 1, 0, 2)]
    assert [answer.kind for answer in asked] == ["evaluated"] * 3 + ["refused"]
