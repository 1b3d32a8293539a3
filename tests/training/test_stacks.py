"""The general stack and DeBERTa's, on rows longer than any window, and in the forms that published models take."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import silotune
from silotune.privacy.plan import Plan
from silotune.privacy.stream import SecureStream
from silotune.training import backbone as backbone_module
from silotune.training import packing
from silotune.training.cache import FrozenCache
from silotune.training.trainer import batch_total
from tests import jobs, tiny
from tests.training import rig

FAMILIES = ("modernbert", "deberta-v2", "gemma3_text", "phi3")
CASES = [(family, task) for family in FAMILIES for task in ("classification", "label words")]
CASES += [("gemma3_text", "generation"), ("phi3", "generation")]
CLIP = 1e-3


def uneven_model(folder, family, **changes):
    """A new model's norms are all alike and its biases zero, which would hide one that is skipped or applied twice."""
    file, generator = tiny.save_model(folder, family, **changes) / "model.safetensors", torch.Generator().manual_seed(0)
    tensors = {
        name: value + 0.2 * (value.ndim == 1) * torch.randn(value.shape, generator=generator)
        for name, value in load_file(file).items()
    }
    save_file(tensors, file, {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: uneven_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def learner_for(models, family, task, **options):
    if task != "label words":
        return rig.learner(models[family], task, **options)
    prompt = "{text} was {mask}" + " today" * (family in tiny.ENCODERS)
    words = {"high": "severe", "low": "good", "mid": "mild"}
    return rig.learner(models[family], label_words={"prompt": prompt, "words": words}, **options)


def assert_equals_stock(learner, folder, monkeypatch):
    units = rig.units(learner, sizes=(1, 3, 1, 2))
    assert max(len(example.ids) for unit in units for example in unit) > 20
    expected = rig.reference(learner, units, folder)
    for learner.isolated, padded in ((True, False), (False, False), (False, True)):
        for module in (packing, backbone_module):
            monkeypatch.setattr(module, "pads", lambda device, padded=padded: padded)
        rig.assert_close(learner, rig.gradients(learner, units), expected, 1e-3)


@pytest.mark.parametrize(("family", "task"), CASES)
@pytest.mark.parametrize("frugal", [False, True])
def test_gradients_equal_those_of_stock_peft(models, tmp_path, monkeypatch, device, family, task, frugal):
    """A frugal job has checkpointing, and takes its lowest layer from the cache."""
    compute = {"device": device, "checkpointing": frugal, "micro_batch_tokens": 128 if device == "cpu" else 512}
    options = {"lora": {"layers": 2}, "cache": FrozenCache(10)} if frugal else {}
    learner = learner_for(models, family, task, compute=compute, **options)
    assert learner.backbone.stack is not None
    assert_equals_stock(learner, tmp_path, monkeypatch)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]}
LINEAR_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


@pytest.mark.parametrize(
    ("family", "task", "changes", "fast"),
    [
        ("modernbert", "classification", {"classifier_pooling": "cls"}, True),
        ("deberta-v2", "classification", {"position_buckets": 8, "max_relative_positions": 12}, True),
        ("deberta-v2", "classification", {"position_buckets": -1, "position_biased_input": True}, True),
        ("deberta-v2", "classification", {"conv_kernel_size": 3}, False),
        ("deberta-v2", "classification", {"share_att_key": False}, False),
        ("deberta-v2", "classification", {"pos_att_type": ["c2p"]}, False),
        ("gemma3_text", "generation", {"rope_parameters": LINEAR_ROPE}, True),
        ("gemma3_text", "classification", {"use_bidirectional_attention": True}, True),
        ("gemma3_text", "generation", {"final_logit_softcapping": 3.0}, False),
        ("phi3", "generation", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128}, True),
        ("qwen2", "generation", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, True),
        ("gpt2", "classification", {"scale_attn_by_inverse_layer_idx": True}, True),
    ],
)
def test_an_option_is_honoured_or_takes_the_slow_path(tmp_path, monkeypatch, family, task, changes, fast):
    learner = rig.learner(uneven_model(tmp_path / "model", family, **changes), task)
    assert (learner.backbone.stack is not None) == fast
    assert_equals_stock(learner, tmp_path, monkeypatch)


@pytest.mark.parametrize(("family", "task"), [case for case in CASES if case[1] != "label words"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_units_that_share_passes_stay_isolated_under_crafted_weights(models, device, family, task, precision):
    compute = {"device": device, "precision": precision, "micro_batch_tokens": 192 if device == "cpu" else 1024}
    learner = rig.learner(models[family], task, compute=compute, isolated=True)
    assert learner.backbone.shapes.sizes
    units = rig.units(learner, sizes=[1, 2] * 6)
    plan = Plan(10, 1.0, 2.0, CLIP, max_rows=50, steps=1, stream=SecureStream(bytes(32)))
    # The largest weights saturate attention or overflow, which leaves some gradients zero. The others reach them all.
    for factor in (1000, 2):
        crafted = factor * rig.flat(learner)
        whole = batch_total(learner, crafted, units, plan)
        assert (whole - sum(batch_total(learner, crafted, [unit], plan) for unit in units)).norm() < 1e-12 * CLIP
    assert all(whole[slot.span].any() for slot in learner.architecture.slots)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_needs_no_other_layer_and_no_embeddings(models, family):
    backbone = rig.learner(models[family]).backbone
    stack, base = backbone.stack, backbone.model.base_model
    hidden = stack.embed(backbone.batch(backbone.probe))
    expected = stack.block(1, hidden, backbone.batch(backbone.probe), False)
    layers = base.encoder.layer if family == "deberta-v2" else base.layers
    for module in (base.get_input_embeddings(), layers[0], layers[2]):
        module.to("meta")
    assert torch.equal(stack.block(1, hidden, backbone.batch(backbone.probe), False), expected)


def test_a_layer_that_fails_leaves_the_stock_pass_as_it_was(models):
    backbone = rig.learner(models["phi3"]).backbone
    expected = backbone.stock(backbone.probe[0]).logits
    with pytest.raises(RuntimeError):
        backbone.stack.block(0, torch.zeros(3, 5), backbone.batch(backbone.probe), False)
    assert torch.equal(backbone.stock(backbone.probe[0]).logits, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_full_fine_tuning_gives_the_slow_paths_gradient(models, family):
    learner = rig.learner(models[family], training={"mode": "full"}, compute={"checkpointing": True})
    units, flat = rig.units(learner, sizes=(1, 2)), rig.flat(learner)
    ((ours, _),) = learner.unit_gradients(flat, units)
    learner.backbone.stack = None
    ((expected, _),) = learner.unit_gradients(flat, units)
    rig.assert_close(learner, ours, expected, 1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_private_run_gives_an_adapter_that_stock_peft_loads(models, tmp_path, family):
    job = jobs.write_job(tmp_path, models[family], ["north"], rounds=1, training={"learning_rate": 0.03})
    run, text = silotune.run(job, out=tmp_path / "run"), " ".join(tiny.WORDS[:40])
    stored = load_file(run.adapter / "adapter_model.safetensors")
    assert all(value.any() for name, value in stored.items() if ".lora_" in name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.adapter)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(models[family], num_labels=2)
    logits = peft.PeftModel.from_pretrained(base, run.adapter).eval()(torch.tensor([tokenizer.encode(text)])).logits
    (ours,) = silotune.predict(run.folder, [text])
    assert list(ours.probabilities.values()) == pytest.approx(logits[0].softmax(0).tolist(), abs=2e-4)
