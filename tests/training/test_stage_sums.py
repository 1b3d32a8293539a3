"""The sums of training in stages, on neighbouring data sets and against the ordinary gradients."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from silotune.privacy.plan import Plan
from silotune.schema.spec import JobSpec
from silotune.training import stage_sums
from silotune.training.cache import FrozenCache
from silotune.training.classifier import Classifier
from silotune.training.features import Features
from silotune.training.head_basis import Centre, HeadBasis
from silotune.training.learner import Learner
from silotune.training.projection import left_basis
from silotune.training.stage_sums import COUNTING, stage_total
from silotune.training.weights import flatten, unflatten
from tests.training import rig

CLIP = 0.01
STAGES = ["centre", "head", "adapters"]


def staged(model, task="classification", isolated=False, centre=None, projects=False, **training):
    tables = {"privacy": {}, "stages": {}, "training": {"local_steps": 1, "learning_rate": 0.01} | training}
    plain = rig.learner(model, task, **tables)
    rest = {"budgets": {"north": 1.0}, "site_rounds": 10, "noise_floor": 1.0, "projects": projects}
    spec = JobSpec(**dict(plain.recipe), **rest)
    centre = centre or Centre.of(plain.backbone.probe_features)
    return Learner(plain.backbone, spec, FrozenCache(10), isolated, centre=centre)


def total(learner, stage, units, clip=CLIP, weights=None):
    weights = weights or rig.weights(learner)
    return stage_total(learner, learner.recipe, stage, weights, units, Plan(10, 1.0, 1.0, clip, 8, 1))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("task", ["classification", "multi-label", "entities", "regression"])
@pytest.mark.parametrize("keep", ["start", "all"])
def test_a_patient_with_many_rows_moves_the_sum_by_one_clipping_norm(model_of, stage, task, keep):
    learner = staged(model_of("bert"), task, keep == "all", projects=True, keep=keep, max_length=8)
    units, (patient,) = rig.units(learner), rig.units(learner, sizes=[1], seed=1)
    moved = total(learner, stage, [*units, patient * 8]) - total(learner, stage, units)
    assert 0.99 * CLIP < moved.norm() <= 1.001 * CLIP


@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_a_patient_moves_the_calibrations_sum_by_no_more_than_its_clipping_norm(model_of, task):
    learner = staged(model_of("bert"), task, isolated=True)
    units, (patient,) = rig.units(learner), rig.units(learner, sizes=[8], seed=1)
    for clip, least in ((1.0, 0.1), (CLIP, 0.99 * CLIP)):
        moved = total(learner, "calibration", [*units, patient], clip) - total(learner, "calibration", units, clip)
        assert least < moved.norm() <= clip


def test_the_head_takes_rows_one_at_a_time_where_their_place_in_a_block_matters(model_of, monkeypatch, caplog):
    learner, inputs, seen = staged(model_of("bert"), isolated=True), HeadBasis.inputs, []

    def by_place(basis, features):
        seen.append(len(features))
        return inputs(basis, features) * (1 + 1e-15 * torch.arange(len(features), dtype=features.dtype)[:, None])

    monkeypatch.setattr(HeadBasis, "inputs", by_place)
    monkeypatch.setattr(stage_sums, "_isolating", {})
    total(learner, "head", rig.units(learner))
    assert set(seen[-16:]) == {1}
    assert "one at a time" in caplog.text


@pytest.mark.parametrize(
    ("family", "task", "keep"),
    [
        ("bert", "classification", "start"),
        ("bert", "multi-label", "start"),
        ("gpt2", "classification", "start"),
        ("bert", "classification", "all"),
        ("bert", "entities", "start"),
    ],
)
def test_the_heads_sum_is_the_heads_part_of_the_ordinary_gradients(model_of, family, task, keep):
    learner = staged(model_of(family), task, class_weights={"low": 3.0}, keep=keep, max_length=12)
    units = rig.units(learner)
    head = total(learner, "head", units, 1e6)
    torch.testing.assert_close(head, total(learner, "adapters", units, 1e6)[-len(head) :], rtol=1e-3, atol=1e-4)


def test_the_centres_sum_gives_the_mean_of_the_features(model_of):
    learner = staged(model_of("bert"))
    units, origin = rig.units(learner, sizes=[1] * 200), Centre.of(learner.backbone.probe_features)
    found = total(learner, "centre", units, 1.0)
    mean = torch.cat(Features(learner, rig.weights(learner)).of([row for (row,) in units])).mean(0)
    estimate = origin.mean + origin.spread * COUNTING * found[:-1] / found[-1]
    assert (estimate - mean).norm() < 0.3 * (origin.mean - mean).norm()


@pytest.mark.parametrize("stage", ["centre", "head"])
def test_under_isolation_neither_crafted_tensors_nor_errors_tie_units_together(model_of, monkeypatch, stage):
    honest = staged(model_of("bert"))
    public = Centre.of(honest.backbone.probe_features)
    learner = staged(model_of("bert"), isolated=True, centre=replace(public, spread=public.spread * 1e-7))
    learner.cache = None
    weights = {name: 1000 * value for name, value in rig.weights(learner).items()}
    units, (unknown, failing) = rig.units(learner, sizes=[1, 2] * 12), rig.units(learner, sizes=[2, 2], seed=1)
    unknown[1] = replace(unknown[1], ids=(10**6, *unknown[1].ids))
    shares = Learner.shares
    monkeypatch.setattr(Learner, "shares", lambda self, some: 1 / 0 if failing in some else shares(self, some))
    whole = total(learner, stage, [unknown, *units, failing], weights=weights)
    assert whole.norm() > CLIP
    assert (whole - sum(total(learner, stage, [unit], weights=weights) for unit in units)).norm() < 1e-9 * CLIP


def test_powerdp_projects_the_whole_weights_gradient_from_both_sides(model_of):
    """The ordinary gradient of A is `B^T G`, and B is P times a small matrix."""
    projected, ordinary = (staged(model_of("bert"), projects=projects) for projects in (True, False))
    units, weights, architecture = rig.units(ordinary), rig.weights(ordinary), ordinary.architecture
    found, plain = (unflatten(architecture, total(each, "adapters", units, 1e6)) for each in (projected, ordinary))
    for name in (name for name in weights if "lora_B" in name):
        a, basis = name.replace("lora_B", "lora_A"), left_basis(weights[name])
        np.testing.assert_allclose(basis.T @ basis, np.eye(4), atol=1e-9)
        np.testing.assert_allclose(found[name], plain[name], rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(weights[name].T @ basis @ found[a], plain[a], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_centred_basis_changes_no_logit(model_of, family):
    learner = staged(model_of(family))
    features, architecture = learner.backbone.probe_features, learner.architecture
    dominant = replace(
        Centre.of(features), direction=torch.nn.functional.normalize(torch.randn(32).double(), dim=0) * 0.9
    )
    flat = flatten(architecture, rig.weights(learner))
    classifier = Classifier(learner.backbone, learner.recipe, dominant)
    ordinary = HeadBasis(classifier.basis.slots, torch.zeros(32), [], torch.ones(()), 1.0)
    torch.testing.assert_close(classifier.leave(classifier.enter(flat)), flat, rtol=1e-3, atol=1e-5)
    expected = ordinary.inputs(features) @ ordinary.matrix(flat).T
    torch.testing.assert_close(classifier.logits(classifier.enter(flat), features), expected, rtol=1e-3, atol=1e-4)
