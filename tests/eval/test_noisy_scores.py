"""Scores as a private release: sensitivity and noise, measured."""

import numpy as np
import pytest
import torch

from silotune.eval import noisy
from silotune.eval.evaluator import Evaluator
from silotune.eval.scorers import load_scorers
from silotune.eval.scores import score
from silotune.privacy.plan import Plan
from silotune.privacy.stream import SecureStream
from silotune.tasks import task_of
from silotune.tasks.classification import single_label
from tests.training import rig

TASKS = [("bert", task) for task in ("classification", "multi-label", "entities", "regression")] + [
    ("llama", "generation")
]


def setting(model, task, noise=1.0, isolated=True):
    scoring = {"metrics": ["rouge_l", "label_accuracy"], "max_new_tokens": 3, "answers": 1}
    learner = rig.learner(model, task, evaluation=scoring if task == "generation" else {})
    learner.isolated = isolated
    labels = ["low", "high"] if task == "multi-label" else learner.recipe.labels
    evaluator = Evaluator(learner, load_scorers(learner.recipe.evaluation, True, {}, torch.device("cpu")))
    plan = Plan(1, 1.0, noise, noisy.unit_norm(learner.recipe, True, labels), 50, 1, SecureStream(bytes(32)))
    return evaluator, rig.weights(learner), plan, labels


def total(evaluator, weights, units, plan):
    released = task_of(evaluator.learner.recipe).bounded(evaluator.measure(weights, []).tallies)
    size = sum(np.prod(rows.shape[1:]) for rows in released.values())
    return noisy.clipped_total(evaluator, weights, units, plan, size)


@pytest.mark.parametrize(("family", "task"), TASKS)
@pytest.mark.parametrize("isolated", [True, False])
def test_one_more_unit_moves_the_sums_by_no_more_than_is_charged(model_of, family, task, isolated):
    evaluator, weights, plan, _ = setting(model_of(family), task, isolated=isolated)
    units, (extra,) = rig.units(evaluator.learner), rig.units(evaluator.learner, sizes=[20], seed=1)
    moved = (total(evaluator, weights, [extra, *units], plan) - total(evaluator, weights, units, plan)).norm()
    assert 0.9 <= moved <= plan.clip_norm


def test_a_scorer_that_breaks_its_bounds_or_raises_cannot_break_the_guarantee(model_of):
    evaluator, weights, plan, _ = setting(model_of("llama"), "generation")
    (unit,) = rig.units(evaluator.learner, sizes=[2])
    wild = Evaluator(
        evaluator.learner, dict.fromkeys(("rouge_l", "label_accuracy"), lambda answers, _: [1e9] * len(answers))
    )
    assert 2 < total(wild, weights, [unit], plan).norm() <= plan.clip_norm
    broken = Evaluator(evaluator.learner, {"rouge_l": lambda answers, _: [1 / 0 for _ in answers]})
    assert total(broken, weights, [unit], plan).norm() == 0


@pytest.mark.parametrize(("family", "task"), TASKS[:2])
def test_with_little_noise_they_are_the_exact_scores(model_of, family, task):
    evaluator, weights, plan, labels = setting(model_of(family), task, noise=1e-4)
    units = rig.units(evaluator.learner, sizes=[1] * 30)
    ours = noisy.noisy_scores(evaluator, weights, units, plan, labels)
    exact = score(evaluator.measure(weights, [row for unit in units for row in unit]), "north")
    counted = {
        key: value for key, value in exact.measured().items() if key not in ("auroc", "auprc", "calibration_error")
    }
    assert ours.measured() == pytest.approx(counted, abs=2e-3)
    assert (ours.labels or {}).keys() == (exact.labels or {}).keys()
    assert (ours.intervals, ours.groups) == ({}, None)


def test_with_many_classes_accuracy_is_unbiased_and_its_noise_is_stated(model_of, monkeypatch):
    evaluator, weights, plan, _ = setting(model_of("bert"), "classification", noise=10.0)
    labels = [f"class {number}" for number in range(30)]
    monkeypatch.setattr(evaluator.learner, "recipe", evaluator.learner.recipe.model_copy(update={"labels": labels}))
    monkeypatch.setattr(evaluator, "measure", lambda *_: single_label([], np.zeros((0, 30)), labels))
    sums = torch.tensor([20.0, 40 / 3, 40 / 3] * 30 + [200.0, 1000.0], dtype=torch.float64)
    monkeypatch.setattr(noisy, "clipped_total", lambda *given: sums)
    released = [noisy.noisy_scores(evaluator, weights, [], plan, labels) for _ in range(400)]
    assert np.mean([each.accuracy for each in released]) == pytest.approx(0.6, abs=0.02)
    assert np.std([each.accuracy for each in released]) == pytest.approx(released[0].noise, rel=0.15)


def test_the_noise_has_the_charged_deviation_and_hides_the_count(model_of, monkeypatch):
    evaluator, weights, plan, labels = setting(model_of("llama"), "generation", noise=3.0)
    sums = torch.tensor([200.0, 1000.0] * 3, dtype=torch.float64)
    monkeypatch.setattr(noisy, "clipped_total", lambda *given: sums)
    released = [noisy.noisy_scores(evaluator, weights, [], plan, labels) for _ in range(400)]
    deviation = 3.0 * 6**0.5
    assert np.std([each.rouge_l for each in released]) == pytest.approx(deviation / 1000 * 1.04**0.5, rel=0.12)
    assert np.std([deviation / each.noise for each in released]) == pytest.approx(deviation, rel=0.12)
