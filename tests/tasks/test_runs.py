"""Each task from a job to its predictions, its export and its audit."""

import json
import re
from pathlib import Path

import pytest
import torch

import silotune
from silotune.errors import InputError
from tests import jobs
from tests.tasks import files

HEADLINES = {"entities": ("f1", 0.9), "regression": ("pearson", 0.6), "codes": ("auroc", 0.8), "whole": ("auroc", 0.85)}
SHARED = {"rounds": 12, "privacy": {"mechanism": "shared-noise"}, "stages": {"adapter_share": 0.25}}


@pytest.fixture(scope="module", params=list(files.KINDS))
def trained(request, tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp(request.param)
    job = files.write_job(folder, model_of("bert"), request.param, server={"evaluate_every": 0}, **SHARED)
    return request.param, folder, silotune.run(job, out=folder / "run")


def cards_result(folder, text):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code, results = re.sub(r'"(adapter|model)"', repr(str(folder)), code).replace("your text", text), []
    with torch.no_grad():
        exec(code, {"print": results.append})
    return results[0]


def test_it_learns_under_shared_noise_and_evaluate_agrees(trained):
    kind, folder, result = trained
    metric, least = HEADLINES[kind]
    evaluation = silotune.evaluate(folder / "run")
    assert result.summary.fairness[metric].mean > least
    assert evaluation.fairness[metric].mean == pytest.approx(result.summary.fairness[metric].mean, abs=0.02)
    assert (result.summary.calibration is not None) == (kind in ("codes", "whole"))
    assert not result.summary.cut


def test_the_cards_code_gives_predicts_answer_from_the_adapter_and_from_the_export(trained):
    kind, folder, result = trained
    text = "the woman has cough today and the patient has severe blood " * (5 if kind in ("whole", "entities") else 1)
    (ours,) = silotune.predict(folder / "run", [text])
    for each in (result.adapter, silotune.export(folder / "run", folder / "merged", merged=True)):
        theirs = cards_result(each, text)
        if kind == "entities":
            found = [(each.start, each.end, each.label) for each in ours.entities]
            assert (4, 9, "Person") in found
            assert [(each["start"], each["end"], each["entity_group"]) for each in theirs] == found
        else:
            assert theirs[0].tolist() == pytest.approx(list(ours.probabilities.values()) or [ours.value], abs=1e-3)


def test_the_membership_audit_runs(trained):
    _, folder, _ = trained
    audit = silotune.audit(folder / "run", overrides=['audit.parts=["membership"]', "audit.shadows=2"]).audit
    assert 0.3 < audit.membership["shadow"].auc < 0.7


def test_predict_keeps_ids_and_redacts(trained, command):
    kind, folder, _ = trained
    code, out, _ = command(
        "predict", folder / "run", folder / "north-test.jsonl", "--keep", "patient", "--out", "a.csv"
    )
    header, first, *_ = Path("a.csv").read_text("utf-8-sig").splitlines()
    assert (code, header.split(",")[:2], first.split(",")[:2]) == (0, ["row", "patient"], ["1", "north-test-0"])
    assert "no column 'mrn' to keep" in command("predict", folder / "run", folder / "north.jsonl", "--keep", "mrn")[2]
    code, out, errors = command("predict", folder / "run", "--text", "the woman has rash", "--redact")
    if kind == "entities":
        assert json.loads(out) == {"row": 1, "text": "the [Person] has [Finding]"}
        assert "misses some" in errors
    else:
        assert (code, out) == (2, "")


@pytest.mark.parametrize("kind", ["entities", "regression"])
def test_real_sites_train_it_in_local_steps_and_release_noisy_scores(tmp_path, model_of, kind):
    model, given = model_of("bert"), files.KINDS[kind]
    changes = {
        "policy": {"evaluation": "noisy"},
        "populations": {"ward": {"epsilon": 900.0}},
        "datasets": {"default": {"train": "a.jsonl", "test": "b.jsonl", "size": 100} | given["data"]},
    }
    sites = [jobs.write_hospital(tmp_path / name, name, model, **changes) for name in jobs.SITES[:2]]
    for site in sites:
        files.write_notes(site.with_name("a.jsonl"), 100)
        files.write_notes(site.with_name("b.jsonl"), 100)
    keys = {key: value for key, value in given.items() if key != "data"} | {"server": {"secure_sum": False}}
    # So few steps on secretly sampled batches would scatter the score widely.
    keys["training"] = {"batch_share": 1.0}
    budgets = {name: {"epsilon": 400.0} for name in jobs.SITES[:2]}
    job = jobs.write_remote_job(tmp_path, model, jobs.SITES[:2], **keys | {"sites": budgets, "rounds": 4})
    jobs.Federation(sites).run_job(job, tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    metric, (received,) = HEADLINES[kind][0], (tmp_path / "north" / "adapters").iterdir()
    overrides = [f"data.{key}={value}" for key, value in given["data"].items() if value]
    exact = silotune.evaluate(received, tmp_path / "north" / "b.jsonl", overrides=overrides).sites["file"].metrics
    assert summary["sites"]["north"]["metrics"]["noise"] < 0.05
    # A correlation divides by variances, which a little noise can swamp.
    steady, within = ("mae", 4) if kind == "regression" else (metric, 0.25)
    assert summary["sites"]["north"]["metrics"][steady] == pytest.approx(getattr(exact, steady), abs=within)
    assert getattr(exact, metric) > 0.4


@pytest.mark.parametrize("kind", ["entities", "regression"])
def test_compare_sets_it_beside_a_model_that_reads_nothing(tmp_path, model_of, kind):
    job = files.write_job(tmp_path, model_of("bert"), kind, 60, jobs.SITES[:1], rounds=3)
    overrides = ['compare.arms=["base", "non-private"]']
    comparison = silotune.compare(job, overrides=overrides, out=tmp_path / "out").comparison
    base, plain = (arm.figures["north"][comparison.metric].value for arm in comparison.arms.values())
    assert plain > base if kind == "entities" else plain < base


def test_cut_text_is_reported_everywhere_and_a_guess_says_so(tmp_path, model_of, caplog):
    job = files.write_job(tmp_path, model_of("bert"), "whole", 60, rounds=3, training={"keep": "start"})
    said = "100.0% of the texts are cut at 16 tokens"
    assert any(said in warning for warning in silotune.plan(job).warnings)
    result = silotune.run(job, out=tmp_path / "run")
    assert said in result.report.read_text()
    assert "no better than always giving the commonest answer" in result.report.read_text()
    assert said not in (result.adapter / "README.md").read_text()
    silotune.predict(tmp_path / "run", ["the", "the note " * 20])
    assert "part of these rows was not read: 2." in caplog.text


def test_start_from_adds_labels_and_the_card_names_the_earlier_runs(tmp_path, model_of):
    def run(name, labels, **changes):
        job = files.write_job(
            tmp_path, model_of("bert"), "codes", 40, jobs.SITES[:1], labels=labels, rounds=1, **changes
        )
        return silotune.run(job, out=tmp_path / name)

    still = {"learning_rate": 1e-9, "head_learning_rate": 1e-9}
    run("first", ["R21", "R05"], privacy={"epsilon": 7.0})
    run("second", ["R05", "R21"], start_from="first", privacy={"epsilon": 5.0}, training=still)
    card = (run("third", list(files.CODES), start_from="second", training=still).adapter / "README.md").read_text()
    before, after = (silotune.predict(tmp_path / name, ["rash today"])[0].probabilities for name in ("first", "third"))
    assert after == pytest.approx(before | {"R50.9": 0.5}, rel=1e-3)
    assert before["R21"] != pytest.approx(before["R05"], rel=0.05)
    for name, epsilon in (("first", 7), ("second", 5)):
        assert re.search(f"{json.loads((tmp_path / name / 'run.json').read_text())['run']}.*epsilon {epsilon}", card)
    with pytest.raises(InputError, match="has the labels 'R21', which the job lacks"):
        run("fourth", ["R05"], start_from="first")


def test_split_learning_refuses_the_new_tasks_by_name(tmp_path, command):
    (tmp_path / "job.toml").write_text('model = "m"\ntask = "entities"\nlabels = ["a"]\n[data]\ntrain = "a.conll"\n')
    assert "split learning cannot train entities" in command("split", "train", "job.toml")[2]
