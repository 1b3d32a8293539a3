"""Calibrations and thresholds: from a histogram with and without noise, and in a run."""

import json

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import silotune
from silotune.data.record import Record
from silotune.errors import InputError
from silotune.eval.calibrating import fit, fit_exactly
from silotune.eval.scores import score
from silotune.schema.spec import Recipe
from silotune.server_app.earlier import earlier_runs
from silotune.tasks.classification import single_label
from silotune.tasks.multi_label import multi_label
from silotune.training.calibration import calibrated, statistic
from tests import jobs
from tests.tasks.test_runs import cards_result

NO_YES = ["no", "yes"]


def recipe(labels=NO_YES, task="classification", **target):
    return Recipe.model_validate({"model": "m", "task": task, "labels": labels, "calibration": target})


def rare_outcome(rows, seed=0):
    """2% are positive, and the logits are far too sure that none is."""
    generator = np.random.default_rng(seed)
    truth = generator.random(rows) < 0.02
    scores = 2 * (generator.standard_normal(rows) + 3.5 * truth) - 11
    records = [Record(row, str(row), label=int(each)) for row, each in enumerate(truth)]
    return np.column_stack([-scores / 2, scores / 2]), records


@pytest.mark.parametrize("noise", [0.0, 6.0])
@pytest.mark.parametrize("target", [{"sensitivity": 0.9}, {"ppv": 0.8}])
def test_a_rare_outcome_gets_true_risks_and_its_threshold_on_fresh_rows(noise, target):
    (logits, records), (fresh, held_out), job = rare_outcome(15_000), rare_outcome(40_000, 1), recipe(**target)
    assert score(single_label(held_out, fresh, NO_YES), "a", intervals=False).mean_risk < 0.002
    total = statistic(job, logits, records)
    fitted = fit(job, total + noise * np.random.default_rng(0).standard_normal(total.shape), 15_000, noise, "release")
    found = score(single_label(held_out, calibrated(fresh, fitted), NO_YES, fitted.thresholds), "a", intervals=False)
    ((metric, wanted),) = target.items()
    assert found.mean_risk == pytest.approx(found.prevalence, rel=0.2)
    assert getattr(found, metric) == pytest.approx(wanted, abs=0.08)
    assert fitted.auroc == pytest.approx(found.auroc, abs=0.03)


def test_noise_alone_or_one_answer_alone_calibrates_nothing():
    noise = np.random.default_rng(0).standard_normal((50, 1, 2, 32))
    assert all(fit(recipe(), 9 * each, 100, 9.0, "release") is None for each in noise)
    logits, records = rare_outcome(200)
    assert fit_exactly(recipe(), logits, [Record(r.row, r.unit, label=0) for r in records], "own") is None


def test_many_classes_get_the_true_temperature():
    generator = np.random.default_rng(0)
    logits = 2 * generator.standard_normal((4000, 6))
    records = [Record(row, str(row), label=generator.choice(6, p=p)) for row, p in enumerate(softmax(logits, 1))]
    assert fit_exactly(recipe(list("abcdef")), 3 * logits, records, "own").scale == pytest.approx([1 / 3] * 6, rel=0.08)


def test_each_of_several_labels_gets_its_own_shift():
    generator = np.random.default_rng(0)
    logits = 2 * generator.standard_normal((6000, 3))
    flags = generator.random(logits.shape) < expit(logits + np.array([0, -2, 1]))
    records = [Record(row, str(row), codes=tuple(np.flatnonzero(each))) for row, each in enumerate(flags)]
    fitted = fit_exactly(recipe(list("abc"), "multi-label"), logits, records, "own")
    assert (fitted.scale, fitted.shift) == (pytest.approx([1] * 3, abs=0.1), pytest.approx([0, -2, 1], abs=0.15))


def test_clinical_metrics_equal_scikit_learns():
    generator = np.random.default_rng(0)
    truth = (generator.random(500) < 0.3).astype(int)
    risks = expit((generator.standard_normal(500) + 2 * truth - 1).round(1))
    records = [Record(row, str(row), label=each) for row, each in enumerate(truth)]
    found = score(single_label(records, np.log(np.column_stack([1 - risks, risks])), NO_YES, {"yes": 0.41}), "a")
    said, bands = risks >= 0.41, np.digitize(risks, np.arange(1, 10) / 10 - 1e-9)
    expected = {
        "sensitivity": metrics.recall_score(truth, said),
        "specificity": metrics.recall_score(truth, said, pos_label=0),
        "ppv": metrics.precision_score(truth, said),
        "npv": metrics.precision_score(truth, said, pos_label=0),
        "auprc": metrics.average_precision_score(truth, risks),
        "calibration_error": sum(abs((risks - truth)[bands == band].sum()) for band in range(10)) / 500,
    }
    assert {key: getattr(found, key) for key in expected} == pytest.approx(expected)
    assert all(found.intervals[key][0] < value < found.intervals[key][1] for key, value in expected.items())
    assert found.confusion.counts == metrics.confusion_matrix(truth, said).tolist()
    assert found.confusion.intervals[1][1][0] < found.confusion.counts[1][1] < found.confusion.intervals[1][1][1]
    assert metrics.auc(*zip(*found.curves.roc, strict=True)) == pytest.approx(found.auroc, abs=0.01)


def test_a_label_with_no_positives_has_no_macro_f1_and_leaves_the_mean():
    records = [Record(row, str(row), flags=(row % 2, 0)) for row in range(40)]
    found = score(multi_label(records, np.full((40, 2), -1.0), ["a", "b"]), "a")
    assert (found.labels["b"].macro_f1, found.labels["b"].accuracy) == (None, 1.0)
    assert found.macro_f1 == found.labels["a"].macro_f1 == pytest.approx(1 / 3)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_validation_file_calibrates_the_adapter_and_its_card_and_is_scored_without_flattery(
    tmp_path, model_of, family
):
    changes = {"validation": "public.csv", "calibration": {"sensitivity": 0.8}, "privacy": {"mechanism": "none"}}
    result = silotune.run(jobs.write_job(tmp_path, model_of(family), **changes), out=tmp_path / "run")
    calibration = result.summary.calibration
    assert (calibration.source, bool(calibration.scale)) == ("validation", family == "gpt2")
    (ours,) = silotune.predict(result.adapter, ["mild chest today"])
    assert cards_result(result.adapter, "mild chest today")[0].tolist() == pytest.approx(
        list(ours.probabilities.values()), abs=1e-4
    )
    in_sample = silotune.evaluate(tmp_path / "run", tmp_path / "public.csv").sites["file"].metrics
    assert 0.8 <= in_sample.sensitivity < 0.95
    assert result.summary.validation.loss != pytest.approx(in_sample.loss, rel=1e-3)
    at_the_site = silotune.evaluate(tmp_path / "run").sites["north"].metrics
    assert result.summary.sites["north"].metrics.mean_risk == pytest.approx(at_the_site.mean_risk, abs=1e-3)
    assert all(title in result.report.read_text() for title in ("Reliability", "Confusion matrix at north", "PPV"))


def test_a_site_recalibrates_for_itself_and_a_threshold_can_be_overridden(tmp_path, model_of, command):
    silotune.run(jobs.write_job(tmp_path, model_of("gpt2"), rounds=1), out=tmp_path / "run")
    jobs.write_notes(tmp_path / "own.csv", 200)
    flags = ["own.csv", "--set", "data.label=triage", "--sensitivity", "0.7"]
    code, out, _ = command("calibrate", tmp_path / "run" / "adapter", *flags, "--out", "mine")
    assert (code, "For a sensitivity of 0.7" in out) == (0, True)
    found = silotune.evaluate("mine", "own.csv", overrides=["data.label=triage"]).sites["file"].metrics
    assert (found.sensitivity, found.mean_risk) == pytest.approx((0.7, found.prevalence), abs=0.03)
    assert "No guarantee covers the people in that file" in (tmp_path / "mine" / "README.md").read_text()
    (ours,) = silotune.predict("mine", ["mild today"])
    assert cards_result(tmp_path / "mine", "mild today")[0, 1] == pytest.approx(ours.probabilities["urgent"], abs=1e-4)
    said = [json.loads(command("predict", "mine", "--text", "mild", "--threshold", p)[1])["labels"] for p in (0, 1)]
    assert said == [["urgent"], ["routine"]]
    assert "NO GUARANTEE" in earlier_runs(tmp_path / "mine")[0].spent["(afterwards)"]


def test_the_servers_optimizer_leaves_the_calibration_whole(tmp_path, model_of):
    changes = {"stages": {"adapter_share": 0.0}, "rounds": 10, "training": None, "privacy": {"epsilon": 500.0}}
    job = jobs.write_job(tmp_path, model_of("bert"), jobs.SITES[:1], 200, server={"learning_rate": 0.02}, **changes)
    silotune.run(job, out=tmp_path / "run")
    # So small a rate leaves every raw probability near a half.
    assert silotune.evaluate(tmp_path / "run", tmp_path / "north.csv").sites["file"].metrics.calibration_error < 0.1


def test_a_threshold_with_nothing_to_choose_it_on_is_refused(tmp_path, model_of):
    with pytest.raises(InputError, match="nothing to choose a threshold on"):
        silotune.plan(jobs.write_job(tmp_path, model_of("bert"), calibration={"ppv": 0.5}))
