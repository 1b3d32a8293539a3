"""The mechanism as the trainer really runs it: sensitivity and noise, measured."""

import numpy as np
import pytest
import torch

from silotune.privacy.plain import PlainPlan
from silotune.privacy.plan import GRID, Plan
from silotune.privacy.stream import SecureStream
from silotune.schema.settings import Training
from silotune.training import hardware
from silotune.training.optimizer import Optimizer, rate_factor
from silotune.training.trainer import batch_total, scale_vector, train
from silotune.training.weights import flatten
from tests.training import rig

UNEVEN = {"depth": [1.0, 0.8, 0.5], "a": 1.2, "b": 0.8, "head": 3.0}
ONE_SGD_STEP = {"optimizer": "sgd", "learning_rate": 1.0, "head_learning_rate": 1.0, "schedule": "constant"}
CLIP = 1e-3


def plan(noise=2.0, rate=1.0, steps=1):
    return Plan(10, rate, noise, CLIP, max_rows=50, steps=steps, stream=SecureStream(bytes(32)))


def change(learner, units, mechanism, labels=rig.LABELS):
    """The update that leaves the site, in the coordinates in which it was clipped."""
    update = train(learner, rig.weights(learner), units, mechanism, 1, labels)
    return learner.objective.enter(flatten(learner.architecture, update).to(learner.backbone.device))


@pytest.mark.parametrize(
    ("family", "task"),
    [("bert", "classification"), ("roberta", "multi-label"), ("llama", "generation"), ("mixtral", "generation")],
)
@pytest.mark.parametrize("scales", [{}, UNEVEN])
@pytest.mark.parametrize("rows", [1, 20])
def test_one_more_unit_moves_the_clipped_sum_by_the_norm_and_no_more(model_of, device, family, task, scales, rows):
    learner = rig.learner(model_of(family), task, privacy={"scales": scales}, compute={"device": device})
    units, (extra,) = rig.units(learner), rig.units(learner, sizes=[rows], seed=1)
    assert (len(list(learner.backbone.batches(extra))) > 1) == (rows > 1)
    without, with_ = (batch_total(learner, rig.flat(learner), some, plan()) for some in (units, [extra, *units]))
    assert 0.99 * CLIP < (with_ - without).norm() <= CLIP * (1 + 1e-4)


def test_with_uneven_scales_the_whole_step_keeps_its_sensitivity(model_of):
    learner = rig.learner(
        model_of("bert"),
        privacy={"scales": UNEVEN},
        training=ONE_SGD_STEP | {"learning_rate": 100.0, "head_learning_rate": 100.0},
    )
    units, extra = rig.units(learner), rig.units(learner, sizes=[20], seed=1)
    moved = change(learner, units + extra, plan(1e-9)) - change(learner, units, plan(1e-9))
    in_sum = moved / scale_vector(learner, rig.LABELS) * 10 / 100
    assert in_sum.norm().item() == pytest.approx(CLIP, rel=2e-3)


def test_unclipped_the_scales_cancel(model_of):
    even, uneven = (
        rig.learner(model_of("bert"), privacy={"mechanism": "none", "scales": s}, training=ONE_SGD_STEP)
        for s in ({}, UNEVEN)
    )
    units = rig.units(even)
    ours, expected = (change(each, units, PlainPlan(7, 1, [0], 0)) for each in (uneven, even))
    assert torch.allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("scales", [{}, UNEVEN])
def test_an_empty_batch_gets_noise_of_the_planned_deviation_in_every_tensor(model_of, device, scales):
    tables = {"privacy": {"scales": scales}, "training": ONE_SGD_STEP, "lora": {"rank": 32}}
    learner = rig.learner(model_of("bert"), compute={"device": device}, **tables)
    noise = change(learner, [], plan(noise=200.0, rate=0.5)) / (200.0 * CLIP / 5)
    by_scale = {}
    for slot in learner.architecture.slots:
        expected = 1.0
        if scales:
            expected = 3.0 if slot.kind == "head" else scales["depth"][slot.layer] * scales[slot.kind]
        by_scale.setdefault((expected, slot.kind), []).append(noise[slot.span])
    assert len(by_scale) == (7 if scales else 3)
    for (expected, _), parts in by_scale.items():
        values = torch.cat(parts)
        assert values.std().item() == pytest.approx(expected, rel=3 / len(values) ** 0.5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_unit_whose_gradient_is_not_finite_counts_as_zero(model_of, device, precision):
    learner = rig.learner(model_of("llama"), compute={"device": device, "precision": precision})
    units, (broken,) = rig.units(learner), rig.units(learner, sizes=[12], seed=1)
    used = {token for unit in [*units, broken] for example in unit for token in example.ids}
    poison = next(token for token in range(10, 300) if token not in used)
    learner.backbone.model.get_input_embeddings().weight[poison] = float("nan")
    broken[5] = type(broken[5])(broken[5].record, (poison, *broken[5].ids))
    without, with_ = (batch_total(learner, rig.flat(learner), some, plan()) for some in (units, [broken, *units]))
    assert (with_ - without).norm() < (1e-3 if precision == "fp32" else 0.1) * CLIP


def test_the_adapters_share_of_the_norm_does_not_grow_with_the_head(model_of):
    plain, private = (rig.learner(model_of("bert"), privacy={"mechanism": name}) for name in ("none", "dp-sgd"))
    units, flat = rig.units(plain), rig.flat(plain)
    head = slice(plain.architecture.slots[-2].span.start, None)
    expected = rig.gradients(plain, units)
    expected[:, : head.start] *= private.objective.adapter_factor(flat)
    rig.assert_close(plain, rig.gradients(private, units), expected, 1e-3)
    before = private.objective.adapter_factor(flat)
    flat[head] *= 30
    assert private.objective.adapter_factor(flat).item() == pytest.approx(before.item() / 30, rel=1e-4)


def test_class_weights_survive_clipping(model_of):
    learner = rig.learner(model_of("bert"), training={"class_weights": {"low": 4.0, "mid": 2.0}})
    for unit in rig.units(learner, sizes=[1] * 8):
        norm = batch_total(learner, rig.flat(learner), [unit], plan()).norm().item()
        assert norm == pytest.approx(CLIP * [1.0, 0.5, 0.25][unit[0].record.label], rel=1e-3)


def test_head_rows_of_labels_that_a_site_lacks_do_not_move(model_of):
    learner = rig.learner(model_of("bert"), "multi-label", training={"weight_decay": 0.1})
    update = train(learner, rig.weights(learner), rig.units(learner), plan(), 1, ["low", "high"])
    for name in ("classifier.weight", "classifier.bias"):
        assert [bool(np.any(row)) for row in update[name]] == [True, False, True]


def test_fedprox_holds_a_site_near_the_start(model_of):
    def distance(mu):
        settings = ONE_SGD_STEP | {"learning_rate": 0.02, "head_learning_rate": 0.02, "proximal_mu": mu}
        learner = rig.learner(model_of("bert"), training=settings)
        return change(learner, rig.units(learner), PlainPlan(7, 8, [0], 0)).norm()

    assert distance(25.0) < 0.5 * distance(0.0)


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_sample(model_of, monkeypatch):
    learner = rig.learner(model_of("llama"), "generation", training=ONE_SGD_STEP, compute={"micro_batch_tokens": 400})
    units = rig.units(learner)
    expected, backward, calls = change(learner, units, plan(rate=0.7)), learner.objective.backward, []

    def small_machine(flat, batch, *rest):
        calls.append(len(batch))
        if len(calls) > 1 and learner.backbone.max_tokens > 100:
            raise torch.OutOfMemoryError
        backward(flat, batch, *rest)

    monkeypatch.setattr(learner.objective, "backward", small_machine)
    # Other passes round differently, which may move a coordinate to the next point of the grid.
    one_point = plan(rate=0.7).noise_deviation / GRID
    assert torch.allclose(change(learner, units, plan(rate=0.7)), expected, atol=1.5 * one_point)
    assert learner.backbone.max_tokens == 100


def test_memory_for_gradients_does_not_grow_with_the_batch(model_of, monkeypatch):
    learner = rig.learner(model_of("bert"), compute={"micro_batch_tokens": 10**6})
    monkeypatch.setitem(hardware._GRADIENT_BYTES, "cpu", 5 * 4 * learner.architecture.size)
    matrices = [m for m, _ in learner.unit_gradients(rig.flat(learner), rig.units(learner, sizes=[1] * 40))]
    assert sum(map(len, matrices)) == 40
    assert len({matrix.untyped_storage().data_ptr() for matrix in matrices}) == 1
    assert matrices[0].untyped_storage().nbytes() == 5 * 4 * learner.architecture.size


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("llama", "generation")])
def test_on_cuda_a_step_never_waits_for_the_gpu(model_of, family, task):
    learner = rig.learner(model_of(family), task, compute={"device": "cuda", "precision": "auto"})
    flat, units, mechanism = rig.flat(learner), rig.units(learner), plan()
    torch.cuda.set_sync_debug_mode("error")
    try:
        released = mechanism.add_noise(batch_total(learner, flat, mechanism.sample(units), mechanism))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.backbone.dtype == torch.bfloat16
    assert released.isfinite().all()


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_without_noise_the_optimizer_equals_that_of_pytorch(name):
    ours, theirs = torch.ones(6), torch.ones(6, requires_grad=True)
    decay = 0.1 if name == "adam" else 0.0
    optimizer = Optimizer(
        Training(optimizer=name, momentum=0.9, weight_decay=decay), torch.full((6,), 0.1), torch.zeros(6)
    )
    reference = (
        torch.optim.AdamW([theirs], 0.1, (0.9, 0.99), 1e-10, decay)
        if name == "adam"
        else torch.optim.SGD([theirs], 0.1, 0.9)
    )
    for gradient in torch.randn(5, 6, generator=torch.Generator().manual_seed(0)):
        optimizer.step(ours, gradient, 1.0)
        theirs.grad = gradient.clone()
        reference.step()
    assert torch.allclose(ours, theirs, atol=1e-5)


def test_schedules():
    def factors(**settings):
        return [round(rate_factor(Training(**settings), step, 4), 2) for step in range(4)]

    assert factors(schedule="constant") == [1, 1, 1, 1]
    assert factors(schedule="linear") == [1, 0.75, 0.5, 0.25]
    assert factors(schedule="cosine") == [1, 0.85, 0.5, 0.15]
    assert factors(schedule="linear", warmup=0.5) == [0.5, 1, 1, 0.5]
