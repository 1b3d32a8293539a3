"""Per-unit gradients equal those of stock PEFT, taken one example at a time."""

import pytest
import torch
import transformers
from opacus import GradSampleModule

from silotune.data.record import Example, Record
from silotune.training import backbone as backbone_module
from silotune.training import packing
from silotune.training.cache import FrozenCache
from tests import tiny
from tests.training import rig

CASES = [(family, "classification") for family in tiny.FAMILIES + tiny.OTHERS]
CASES += [(family, "generation") for family in (*tiny.CAUSAL, "mixtral", "gemma2")]
CASES += [("bert", "multi-label"), ("llama", "multi-label"), ("roberta", "regression"), ("gpt2", "regression")]
CASES += [(family, "entities") for family in (*tiny.ENCODERS, "llama", "gpt2", "albert")]


@pytest.mark.parametrize(("family", "task"), CASES)
def test_gradients_equal_the_reference(model_of, tmp_path, device, family, task):
    compute = {"device": device, "micro_batch_tokens": 128 if device == "cpu" else 512}
    learner = rig.learner(model_of(family), task, compute=compute)
    units = rig.units(learner)
    expected = rig.reference(learner, units, tmp_path)
    assert (learner.backbone.stack is not None) == (family in tiny.FAMILIES)
    for learner.isolated in (False, True):
        rig.assert_close(learner, rig.gradients(learner, units), expected, 1e-3)


@pytest.mark.parametrize(
    ("family", "task", "tables"),
    [
        ("bert", "classification", {}),
        ("llama", "multi-label", {"lora": {"layers": 1}}),
        ("distilbert", "regression", {"training": {"mode": "head"}}),
        ("roberta", "entities", {"lora": {"layers": 1}}),
        ("bert", "entities", {"training": {"mode": "head"}}),
        ("albert", "classification", {}),
    ],
)
def test_gradients_of_texts_in_several_windows(model_of, tmp_path, device, family, task, tables):
    tables = tables | {"training": {"keep": "all", "max_length": 12} | tables.get("training", {})}
    learner = rig.learner(model_of(family), task, FrozenCache(10), {"device": device}, **tables)
    units = rig.units(learner)
    assert max(len(example.more) for unit in units for example in unit) >= 2
    expected = rig.reference(learner, units, tmp_path)
    for learner.isolated in (False, True):
        rig.assert_close(learner, rig.gradients(learner, units), expected, 1e-3)


def test_memory_does_not_grow_with_a_note_that_is_read_whole(model_of):
    learner = rig.learner(model_of("bert"), training={"keep": "all", "max_length": 32})
    encoder, held = learner.architecture.encoder(learner.recipe.training), {"now": 0, "most": 0}

    class Saved:
        def __init__(self, tensor):
            self.tensor, held["now"] = tensor.detach(), held["now"] + tensor.nbytes
            held["most"] = max(held.values())

        def __del__(self):
            held["now"] -= self.tensor.nbytes

    def most_saved(words):
        unit, held["most"] = encoder.encode([Record(0, "a", "mild cough " * words, label=1)]), 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            assert len(rig.gradients(learner, [unit])) == 1
        return held["most"]

    assert 0 < most_saved(1000) <= 1.1 * most_saved(100)


@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_native_pooling_and_text_pairs(model_of, tmp_path, device, family):
    learner = rig.learner(model_of(family), training={"pooling": "native"}, compute={"device": device})
    units = rig.units(learner, pairs=True)
    rig.assert_close(learner, rig.gradients(learner, units), rig.reference(learner, units, tmp_path), 1e-3)


@pytest.mark.parametrize(
    ("family", "task"), [("roberta", "classification"), ("llama", "generation"), ("mixtral", "generation")]
)
def test_checkpointing_changes_no_gradient(model_of, tmp_path, device, family, task):
    learner = rig.learner(model_of(family), task, compute={"device": device, "checkpointing": True})
    units = rig.units(learner)
    rig.assert_close(learner, rig.gradients(learner, units), rig.reference(learner, units, tmp_path), 1e-3)


def test_checkpointing_keeps_fewer_activations(model_of):
    def saved_bytes(checkpointing):
        learner, sizes = rig.learner(model_of("llama"), "generation", compute={"checkpointing": checkpointing}), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            rig.gradients(learner, rig.units(learner))
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 4


@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("mistral", "generation")])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("tokens", [1, 60, 4096])
def test_padding_micro_batches_and_batch_mates_change_no_gradient(model_of, monkeypatch, family, task, padded, tokens):
    alone = rig.learner(model_of(family), task)
    units = rig.units(alone)
    expected = torch.cat([rig.gradients(alone, [unit]) for unit in units])
    for module in (packing, backbone_module):
        monkeypatch.setattr(module, "pads", lambda device: padded)
    together = rig.learner(model_of(family), task, compute={"micro_batch_tokens": tokens})
    rig.assert_close(alone, rig.gradients(together, units), expected, 1e-3)


@pytest.mark.parametrize(
    ("family", "task", "tables"),
    [
        ("bert", "classification", {"lora": {"layers": 1}}),
        ("qwen3", "generation", {"lora": {"layers": 2, "target_modules": ["q_proj", "down_proj"]}}),
        ("roberta", "classification", {"training": {"mode": "head"}}),
        ("albert", "classification", {"training": {"mode": "head"}}),
    ],
)
def test_frozen_layers_are_computed_once(model_of, tmp_path, device, monkeypatch, family, task, tables):
    learner = rig.learner(model_of(family), task, FrozenCache(10), {"device": device}, **tables)
    units = rig.units(learner)
    expected = rig.reference(learner, units, tmp_path)
    rig.gradients(learner, units[:3])
    rig.assert_close(learner, rig.gradients(learner, units), expected, 1e-3)
    monkeypatch.setattr(learner.backbone.model.get_input_embeddings(), "forward", None)
    rig.assert_close(learner, rig.gradients(learner, units), expected, 1e-3)


def test_a_full_cache_changes_nothing(model_of):
    cached, plain = (rig.learner(model_of("bert"), cache=cache, lora={"layers": 1}) for cache in (FrozenCache(0), None))
    units = rig.units(plain)
    rig.assert_close(plain, rig.gradients(cached, units), rig.gradients(plain, units))


@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("llama", "generation")])
def test_a_bf16_backbone_gives_fp32_gradients(model_of, tmp_path, device, family, task):
    learner = rig.learner(model_of(family), task, compute={"device": device, "precision": "bf16"})
    units = rig.units(learner)
    ours = rig.gradients(learner, units)
    assert learner.backbone.stack is not None
    assert learner.backbone.model.dtype == torch.bfloat16
    assert ours.dtype == torch.float32
    assert torch.cosine_similarity(ours, rig.reference(learner, units, tmp_path)).min() > 0.99


@pytest.mark.parametrize(("family", "task"), [("llama", "generation"), ("roberta", "classification")])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_qlora_gradients_equal_the_reference_on_the_same_rounded_weights(
    model_of, tmp_path, monkeypatch, device, family, task, checkpointing
):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    compute = {"device": device, "quantize": "4bit", "checkpointing": checkpointing}
    learner = rig.learner(model_of(family), task, compute=compute)
    units = rig.units(learner)
    rounded = {}
    for name in learner.architecture.adapted:
        weight = learner.backbone.model.get_submodule(name).weight
        assert weight.dtype == torch.uint8
        rounded[name] = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state).cpu()
    load = rig.stock_model

    def rounded_model(*arguments):
        model, parameters = load(*arguments)
        for name, weight in rounded.items():
            model.base_model.model.get_submodule(name).base_layer.weight.data = weight
        return model, parameters

    monkeypatch.setattr(rig, "stock_model", rounded_model)
    rig.assert_close(learner, rig.gradients(learner, units), rig.reference(learner, units, tmp_path), 1e-3)


def test_gradients_equal_those_of_opacus(model_of, tmp_path):
    learner = rig.learner(model_of("llama"))
    units = rig.units(learner, sizes=[1] * 6)
    model, parameters = rig.stock_model(learner, tmp_path)
    wrapped = GradSampleModule(model.train(), loss_reduction="sum")
    padded = learner.architecture.tokenizer.pad({"input_ids": [list(u[0].ids) for u in units]}, return_tensors="pt")
    labels = torch.tensor([unit[0].record.label for unit in units])
    torch.nn.functional.cross_entropy(wrapped(**padded).logits, labels, reduction="sum").backward()
    rows = [{name: parameter.grad_sample[row] for name, parameter in parameters.items()} for row in range(6)]
    expected = torch.stack([rig.in_trainer_coordinates(learner, row) for row in rows])
    rig.assert_close(learner, rig.gradients(learner, units), expected, 1e-3)


def test_a_known_family_with_an_unknown_option_takes_the_slow_path(model_of, tmp_path):
    folder = tiny.save_model(tmp_path / "model", "llama")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.is_causal = False
    config.save_pretrained(folder)
    learner = rig.learner(str(folder))
    units = rig.units(learner)
    assert learner.backbone.stack is None
    rig.assert_close(learner, rig.gradients(learner, units), rig.reference(learner, units, tmp_path), 1e-3)


def test_a_shared_backbone_keeps_nothing(model_of):
    learner = rig.learner(model_of("bert"))
    rig.gradients(learner, rig.units(learner))
    assert (learner.backbone.context.tensors, learner.backbone.context.gradients) == ({}, None)
    assert all(parameter.grad is None for parameter in learner.backbone.model.parameters())


def test_of_two_labels_one_window_speaks_for_the_second_and_the_gradient_follows(model_of):
    learner = rig.learner(model_of("bert"), labels=["no", "yes"], training={"keep": "all"})
    head, generator = learner.objective, torch.Generator().manual_seed(0)
    features, matrix = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in ((5, 32), (2, 33)))
    matrix.requires_grad_()
    logits = head.basis.inputs(features) @ matrix.T
    odds = (4 * (logits[:, 1] - logits[:, 0])).exp().mean().log() / 4
    torch.nn.functional.softplus(odds).backward()
    window = Example(Record(0, "a", label=0), (1,))
    errors, inputs = head.text_gradient(matrix.detach(), features, Example(window.record, (1,), more=(window,) * 4))
    assert torch.allclose(errors.T @ inputs, matrix.grad)
