"""The defences against memorization, and full fine-tuning."""

import numpy as np
import pytest
import torch
import transformers

import silotune
from silotune import InputError, load_job
from silotune.data.goldfish import with_fewer_targets
from silotune.data.record import Example, Record
from silotune.privacy.plain import PlainPlan
from silotune.privacy.plan import Plan
from silotune.tasks.classification import Classification
from silotune.training.cache import FrozenCache
from silotune.training.inference import token_losses
from silotune.training.merging import save_merged
from silotune.training.neftune import noisy_embeddings
from silotune.training.trainer import batch_total, train
from silotune.training.weights import flatten
from tests import jobs
from tests.training import rig

ALL = {"goldfish": 4, "gradient_clip": 1.0, "weight_noise": 1e-4, "neftune": 5.0}
ONE_STEP = {"optimizer": "sgd", "learning_rate": 1.0, "schedule": "constant"}


def text(ids):
    return Example(Record(0, ""), tuple(ids), targets=tuple(range(1, len(ids))))


def test_goldfish_drops_the_same_tokens_of_a_passage_wherever_it_occurs():
    generator = np.random.default_rng(0)
    passage, dropped = generator.integers(50_000, size=2000).tolist(), set()
    for offset in (1, 7, 300):
        before, after = generator.integers(50_000, size=offset).tolist(), [5] * offset
        kept = with_fewer_targets(text(before + passage + after), 4, 13).targets
        dropped.add(tuple(at for at in range(12, 2000) if at + offset not in kept))
    (same,) = dropped
    assert len(same) / 1988 == pytest.approx(1 / 4, abs=0.03)


def test_goldfish_is_the_same_at_every_site_whatever_the_seed_and_reaches_the_gradient(model_of):
    learners = [rig.learner(model_of("gpt2"), "generation", defences={"goldfish": 2}, seed=seed) for seed in (0, 1)]
    plain = rig.learner(model_of("gpt2"), "generation")
    example = text(range(10, 70))
    north, south = (rig.gradients(learner, [[example]]) for learner in learners)
    assert torch.equal(north, south)
    assert torch.equal(north, rig.gradients(plain, [[with_fewer_targets(example, 2, 13)]]))
    assert not torch.allclose(north, rig.gradients(plain, [[example]]), atol=1e-4)
    # Sites on other machines and later releases must agree too.
    assert with_fewer_targets(text(range(10, 30)), 2, 13).targets == (1, 2, 3, 5, 6, 10, 13, 14, 15, 16, 17, 19)


@pytest.mark.parametrize("isolated", [False, True])
def test_a_row_of_which_goldfish_leaves_nothing_counts_as_zero(model_of, isolated, caplog):
    learner = rig.learner(model_of("gpt2"), "generation", defences={"goldfish": 2})
    learner.isolated = isolated
    lost = next(e for at in range(9, 99) if not with_fewer_targets(e := text([8, at]), 2, 13).targets)
    assert not batch_total(learner, rig.flat(learner), [[lost]], Plan(1, 1.0, 1.0, 1.0, 1, 1)).any()
    assert not caplog.text


def change(learner, units):
    update = train(learner, rig.weights(learner), units, PlainPlan(len(units), 1, (0,), 0), 1, rig.LABELS)
    return flatten(learner.architecture, update)


def test_gradient_clipping_shortens_the_step_and_keeps_its_direction(model_of):
    plain, loose, tight = (
        rig.learner(model_of("llama"), "generation", training=ONE_STEP, defences={"gradient_clip": norm})
        for norm in (None, 1e6, 0.01)
    )
    free = change(plain, units := rig.units(plain))
    assert torch.equal(change(loose, units), free)
    assert torch.allclose(change(tight, units), 0.01 * free / free.norm(), atol=1e-7)


def test_weight_noise_has_the_deviation_that_was_asked_for_and_is_fresh(model_of):
    plain, noisy = (rig.learner(model_of("llama"), "generation", defences={"weight_noise": x}) for x in (None, 0.2))
    units = rig.units(plain)
    first, second = (change(noisy, units) - change(plain, units) for _ in range(2))
    assert first.std().item() == pytest.approx(0.2, rel=0.06)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.08


def test_neftune_scales_its_noise_by_each_rows_own_length(model_of, device):
    backbone = rig.learner(model_of("llama"), "generation", compute={"device": device}).backbone
    batch = backbone.batch([text(range(10, 74)), text(range(10, 26))])
    with noisy_embeddings(backbone.model, batch, 5.0):
        noisy = backbone.stack.embed(batch)
    noise = noisy - backbone.stack.embed(batch)
    for start, length in zip(batch.starts, batch.lengths, strict=True):
        assert 0.95 < noise[start : start + length].abs().max() / (5 / (32 * length) ** 0.5) <= 1.001


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_neftune_is_fresh_at_each_step_and_never_reaches_the_cache_or_an_evaluation(model_of, family):
    tables = {"lora": {"layers": 1, "target_modules": ["c_attn" if family == "gpt2" else "q_proj"]}}
    noisy = rig.learner(model_of(family), "generation", FrozenCache(8), defences={"neftune": 5.0}, **tables)
    plain, units = rig.learner(model_of(family), "generation", **tables), [[text(range(10, 30))]]
    assert not torch.allclose(rig.gradients(noisy, units), rig.gradients(noisy, units), atol=1e-4)
    ours, theirs = (token_losses(each, rig.weights(plain), units[0])[0] for each in (noisy, plain))
    assert np.allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("gpt2", "generation"),
        ("llama", "generation"),
        ("gemma2", "generation"),
        ("bert", "classification"),
        ("roberta", "multi-label"),
    ],
)
def test_the_full_gradient_is_that_of_the_stock_model_and_the_backbone_is_left_as_it_was(
    model_of, tmp_path, family, task
):
    learner = rig.learner(model_of(family), task, training={"mode": "full"})
    units, loaded = rig.units(learner), {name: p.clone() for name, p in learner.backbone.model.named_parameters()}
    ((ours, _),) = learner.unit_gradients(rig.flat(learner), units)
    assert all(torch.equal(p, loaded[name]) and p.grad is None for name, p in learner.backbone.model.named_parameters())

    save_merged(tmp_path, learner.recipe, rig.weights(learner))
    auto = (
        transformers.AutoModelForCausalLM if task == "generation" else transformers.AutoModelForSequenceClassification
    )
    model = auto.from_pretrained(tmp_path).eval()
    sum(rig.stock_loss(model, example) / len(unit) for unit in units for example in unit).backward()
    theirs = {slot.name: model.get_parameter(slot.name).grad for slot in learner.architecture.slots}
    rig.assert_close(learner, ours, [rig.in_trainer_coordinates(learner, theirs)], 2e-3)
    assert task != "generation" or learner.architecture.size == model.num_parameters()


@pytest.mark.parametrize(
    ("family", "task"), [("gpt2", "generation"), ("llama", "generation"), ("bert", "classification")]
)
def test_full_fine_tuning_in_bf16_keeps_its_weights_in_fp32_and_nearly_the_same_gradient(model_of, family, task):
    gradients = []
    for precision in ("fp32", "bf16"):
        learner = rig.learner(model_of(family), task, compute={"precision": precision}, training={"mode": "full"})
        ((gradient, _),) = learner.unit_gradients(rig.flat(learner), rig.units(learner))
        gradients.append(gradient)
    exact, mixed = gradients
    assert {parameter.dtype for parameter in learner.backbone.model.parameters()} == {torch.float32}
    assert 0 < (mixed - exact).norm() < 0.05 * exact.norm()


def test_full_fine_tuning_in_bf16_keeps_the_head_in_fp32(model_of, monkeypatch):
    learner = rig.learner(model_of("bert"), compute={"precision": "bf16"}, training={"mode": "full"})
    types, errors = set(), Classification.errors
    monkeypatch.setattr(
        Classification, "errors", lambda task, logits, *rest: types.add(logits.dtype) or errors(task, logits, *rest)
    )
    list(learner.unit_gradients(rig.flat(learner), rig.units(learner)))
    assert types == {torch.float32}


@pytest.mark.parametrize("pooled", [False, True])
def test_a_fully_tuned_model_predicts_and_exports_and_can_be_trained_on(tmp_path, model_of, pooled):
    changes = {
        "training": {"mode": "full", "learning_rate": 0.005, "local_steps": 10},
        "privacy": {"mechanism": "none"},
    }
    job = jobs.write_generation_job(tmp_path, model_of("gpt2"), pooled=pooled, **changes)
    result = silotune.run(job, out=tmp_path / "run")
    site = next(iter(result.summary.sites.values()))
    assert site.metrics.loss < 0.5 * site.initial_metrics.loss
    assert "no PEFT adapter" in (result.adapter / "README.md").read_text()
    silotune.export(result.folder, tmp_path / "model", merged=True)
    overrides = [f"model={tmp_path / 'model'}", "rounds=1"], [f"start_from={result.folder}", "rounds=1"]
    for at, each in enumerate(overrides):
        again = silotune.run(job, overrides=each, out=tmp_path / f"again-{at}").summary
        assert next(iter(again.sites.values())).initial_metrics.loss == pytest.approx(site.metrics.loss, abs=1e-4)
    assert silotune.predict(result.folder, ["severe blood chest"], max_new_tokens=2)[0].text in jobs.SIGNS


@pytest.mark.parametrize(
    "changes",
    [
        *({"strategy": name} for name in ("domain-dp-fedavg", "fedavg", "fedpower", "ffa-lora", "fedsvd")),
        {"strategy": "fedpower", "privacy": {"mechanism": "powerdp"}},
        {"training": {"mode": "full"}, "privacy": {"mechanism": "none"}},
    ],
)
def test_all_the_defences_work_together_under_every_strategy(tmp_path, model_of, changes, caplog):
    job = jobs.write_generation_job(tmp_path, model_of("llama"), defences=ALL, rounds=1, **changes)
    site = silotune.run(job, out=tmp_path / "run").summary.sites["north"]
    assert site.metrics.loss != site.initial_metrics.loss
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["training.mode=full"], "cannot clip each unit"),
        (["training.mode=full", "privacy.mechanism=none", "strategy=fedsvd"], "trains none"),
        (["defences.goldfish=4"], "no loss on tokens"),
        (["defences.neftune=5", "training.mode=head"], "fixed features"),
        (["defences.weight_noise=-1"], "weight_noise"),
        (["canaries.count=5"], "writes no text"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, overrides, reason):
    with pytest.raises(InputError, match=reason):
        load_job(jobs.write_remote_job(tmp_path, "m", jobs.SITES), overrides=overrides)
