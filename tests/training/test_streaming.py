"""Streamed layers give the resident model's results, and what they leave on disk is private."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from silotune.errors import InputError, RefusalError
from silotune.schema.settings import Compute
from silotune.training import frozen
from silotune.training.assembly import check_checkpoint
from silotune.training.backbone import Backbone
from silotune.training.cache import DiskCache
from silotune.training.inference import class_logits, generate, token_losses
from silotune.training.stored import StoredTensors
from silotune.training.streaming import check_streaming
from silotune.training.trial import try_public_rows
from tests.training import rig

TOP, HEAD = {"lora": {"layers": 1}}, {"training": {"mode": "head"}}
WORDS = {"label_words": {"prompt": "{text} is {mask}", "words": {"low": "mild", "mid": "sore", "high": "severe"}}}
STREAM = {"stream": True}

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def on_disk(folder, size=2**22):
    cache = DiskCache(8)
    cache.reserve("site", size, folder)
    return cache


def rows_of(units):
    return [example for unit in units for example in unit]


def open_files(folder, process="self"):
    links = Path(f"/proc/{process}/fd").iterdir()
    return [link for link in links if link.is_symlink() and link.readlink().is_relative_to(folder)]


@pytest.fixture
def reads(monkeypatch):
    """How often each of the checkpoint's tensors has been read."""
    counts, read = Counter(), StoredTensors.read
    monkeypatch.setattr(StoredTensors, "read", lambda self, name: counts.update([name]) or read(self, name))
    return counts


@pytest.mark.parametrize(
    ("family", "task", "tables"),
    [
        ("bert", "classification", TOP),
        ("bert", "classification", HEAD),
        ("bert", "classification", TOP | WORDS),
        ("roberta", "multi-label", TOP),
        ("distilbert", "classification", HEAD),
        ("deberta-v2", "classification", TOP),
        ("llama", "classification", HEAD),
        ("llama", "generation", {"lora": {"layers": 2}}),
        ("mistral", "classification", TOP),
        ("gpt2", "generation", TOP),
    ],
)
def test_gradients_and_scores_are_the_resident_models(model_of, tmp_path, device, family, task, tables):
    resident = rig.learner(model_of(family), task, compute={"device": device}, **tables)
    streamed = rig.learner(model_of(family), task, compute={"device": device} | STREAM, **tables)
    units, weights = rig.units(resident), rig.weights(resident)
    measure = token_losses if task == "generation" else class_logits
    cache = on_disk(tmp_path)
    for streamed.cache in (None, cache, cache):
        rig.assert_close(resident, rig.gradients(streamed, units), rig.gradients(resident, units))
        ours, theirs = (measure(each, weights, rows_of(units)) for each in (streamed, resident))
        torch.testing.assert_close(list(ours), list(theirs), atol=1e-4, rtol=1e-3)


def test_generated_text_is_the_resident_models(model_of):
    learners = [rig.learner(model_of("llama"), "generation", compute=each, **TOP) for each in ({}, STREAM)]
    prompts = rows_of(rig.units(learners[0]))
    resident, streamed = (generate(each, rig.weights(each), prompts, [2], 5) for each in learners)
    assert streamed == resident


def test_a_checkpoint_in_several_files_and_another_precision_is_streamed(model_of, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_of("qwen3"), dtype=torch.bfloat16)
    shutil.copytree(model_of("qwen3"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(tmp_path / "model", max_shard_size="20KB")
    resident, streamed = (rig.learner(str(tmp_path / "model"), compute=each, **TOP) for each in ({}, STREAM))
    units = rig.units(resident)
    rig.assert_close(resident, rig.gradients(streamed, units), rig.gradients(resident, units))


def test_a_checkpoint_that_lacks_a_streamed_weight_is_refused(model_of, tmp_path):
    file = shutil.copytree(model_of("llama"), tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors["model.layers.0.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    with pytest.raises(InputError, match="lacks 1 weights"):
        rig.learner(str(file.parent), compute=STREAM, **TOP)


def test_the_check_of_a_checkpoint_reads_no_matrix(model_of, reads):
    check_checkpoint(rig.learner(model_of("llama")).architecture, Compute(stream=True))
    assert all("norm" in name for name in reads)


def test_at_most_one_lower_layer_is_in_memory(model_of, monkeypatch):
    learner = rig.learner(model_of("llama"), compute=STREAM, **HEAD)
    layers, read, most = learner.backbone.model.model.layers, StoredTensors.read, []

    def counting(self, name):
        held = [any(p.ndim > 1 and p.untyped_storage().nbytes() > 4 for p in each.parameters()) for each in layers]
        most.append(sum(held))
        return read(self, name)

    monkeypatch.setattr(StoredTensors, "read", counting)
    rig.gradients(learner, rig.units(learner))
    assert max(most) == 1


@on_linux
def test_the_checkpoint_is_not_mapped(model_of, tmp_path):
    folder = shutil.copytree(model_of("llama"), tmp_path / "model")
    learner = rig.learner(str(folder), compute=STREAM, **TOP)
    rig.gradients(learner, rig.units(learner))
    assert str(folder) not in Path("/proc/self/maps").read_text()


def test_the_layers_are_read_a_few_times_on_loading_and_then_once_for_all_rows(model_of, tmp_path, reads):
    private = {"privacy": {"mechanism": "dp-sgd", "epsilon": 3.0}, "compute": STREAM | {"micro_batch_tokens": 256}}
    learner = rig.learner(model_of("llama"), cache=on_disk(tmp_path), isolated=True, **private, **TOP)
    try_public_rows(learner)
    name = "model.layers.0.mlp.up_proj.weight"
    assert reads[name] <= 6
    reads.clear()
    units = rig.units(learner, [2] * 40)
    for _ in range(2):
        rig.gradients(learner, units)
    assert reads[name] == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_an_isolated_units_bits_are_the_same_in_any_company(model_of, tmp_path, monkeypatch, family, precision):
    """Under weights that magnify rounding, and whether the unit is computed ahead, read back or left out for room."""
    compute = STREAM | {"precision": precision, "micro_batch_tokens": 256}
    learner = rig.learner(model_of(family), compute=compute, isolated=True, **TOP)
    units, flat = rig.units(learner, [1, 3, 1, 2] * 6), 30 * rig.flat(learner)

    def gradients(chosen):
        return torch.cat([matrix.clone() for matrix, _ in learner.unit_gradients(flat, chosen)])

    alone = torch.cat([gradients([unit]) for unit in units])
    assert alone.isfinite().all()
    monkeypatch.setattr(frozen, "_BYTES_AT_ONCE", 2**15)
    for learner.cache in (None, on_disk(tmp_path), on_disk(tmp_path, 2**14)):
        assert torch.equal(gradients(units[3:]), alone[3:])
        assert torch.equal(gradients(units[::-1]), alone.flip(0))


@pytest.mark.parametrize("fault", ["error", "nan"])
@pytest.mark.parametrize("tables", [TOP, HEAD])
def test_a_row_that_fails_in_the_streamed_layers_changes_no_other(model_of, tmp_path, monkeypatch, fault, tables):
    learner = rig.learner(model_of("llama"), compute=STREAM | {"micro_batch_tokens": 256}, isolated=True, **tables)
    rows, weights = rows_of(rig.units(learner)), rig.weights(learner)
    sound, stack = class_logits(learner, weights, rows), learner.backbone.stack
    embed = stack.embed

    def spoilt(batch):
        hidden = embed(batch)
        if rows[0] in batch.examples:
            if fault == "error":
                raise RuntimeError
            hidden[batch.starts[batch.examples.index(rows[0])]] = torch.nan
        return hidden

    monkeypatch.setattr(stack, "embed", spoilt)
    learner.cache = on_disk(tmp_path)
    learner.backbone.frozen.fill(rows, True, learner.cache)
    logits = torch.from_numpy(class_logits(learner, weights, rows))
    assert logits[0].isnan().all()
    assert torch.equal(logits[1:], torch.from_numpy(sound[1:]))


@pytest.mark.parametrize(
    ("family", "compute", "tables", "words"),
    [
        ("llama", {}, {}, "adapters on every layer.*`lora.layers`"),
        ("llama", {}, {"training": {"mode": "full"}}, "full fine-tuning"),
        ("llama", {"quantize": "4bit"}, TOP, "Remove `compute.quantize`"),
        ("mixtral", {}, TOP, "mixtral model is not on the fast path"),
    ],
)
def test_what_cannot_be_streamed_is_refused_unread(model_of, reads, family, compute, tables, words):
    with pytest.raises(RefusalError, match=words):
        rig.learner(model_of(family), compute=STREAM | compute, **tables)
    assert not reads


def test_neftune_is_refused(model_of):
    learner = rig.learner(model_of("llama"), "generation", defences={"neftune": 5.0}, **TOP)
    with pytest.raises(RefusalError, match=r"Remove `defences\.neftune`"):
        check_streaming(learner.recipe, learner.architecture, Compute(stream=True))


def test_a_model_that_differs_from_stock_is_refused(model_of, monkeypatch):
    monkeypatch.setattr(Backbone, "_agrees_with_stock", lambda _: False)
    with pytest.raises(RefusalError, match="not on the fast path"):
        rig.learner(model_of("llama"), compute=STREAM, **TOP)


def test_the_key_is_not_written_unless_it_is_set():
    assert "stream" not in json.loads(Compute().model_dump_json())


@pytest.fixture
def row(model_of):
    return rig.units(rig.learner(model_of("bert")))[0][0]


@on_linux
def test_the_file_is_nameless_private_encrypted_and_of_a_fixed_size(tmp_path, row):
    cache, value = on_disk(tmp_path, 4096), torch.ones(8, 32)
    (file,) = open_files(tmp_path)
    before = file.stat()
    cache.put(row, value)
    after = file.stat()
    assert torch.equal(cache.get(row), value)
    assert (stat.S_IMODE(after.st_mode), after.st_nlink, list(tmp_path.iterdir())) == (0o600, 0, [])
    assert (after.st_size, after.st_blocks) == (4096, before.st_blocks)
    assert value[0, :2].numpy().tobytes() not in file.read_bytes()
    del cache
    assert not open_files(tmp_path)


@on_linux
def test_a_damaged_row_is_not_used(tmp_path, row):
    cache = on_disk(tmp_path, 4096)
    cache.put(row, torch.ones(8, 32))
    open_files(tmp_path)[0].write_bytes(bytes(4096))
    assert cache.get(row) is None


@on_linux
def test_nothing_is_left_after_a_kill(tmp_path):
    script = """
import sys, pathlib, torch
from silotune.data.record import Example, Record
from silotune.training.cache import DiskCache
cache = DiskCache(8)
cache.reserve("site", 2**20, pathlib.Path(sys.argv[1]))
cache.put(Example(Record(0, "0"), (1, 2)), torch.ones(2, 32))
print(flush=True)
sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert len(open_files(tmp_path, child.pid)) == 1
        os.kill(child.pid, signal.SIGKILL)
    assert (child.returncode, list(tmp_path.iterdir())) == (-signal.SIGKILL, [])
