"""Models as they are published: pickled, gated, with parts for images, or with a tokenizer that does not quite fit."""

import json
import os
import re
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.utils import chat_template_utils

import silotune
from silotune.data.record import Record, Turn
from silotune.errors import InputError, RefusalError
from silotune.schema.columns import Columns
from silotune.schema.run import AdapterInfo
from silotune.schema.settings import Compute
from silotune.split.layers import Layers, fingerprint
from silotune.training import hub
from silotune.training.adapter import TENSORS, check_peft_config, load_weights, save_adapter
from silotune.training.identity import backbone_digest
from silotune.training.inference import class_logits, generate
from tests import jobs, tiny
from tests.eval.scorer_models import save_detoxify
from tests.exports.matrix import edit, surplus_tokens, template
from tests.training import rig


def pickled(source, folder, shards=1, **options):
    shutil.copytree(source, folder)
    tensors = load_file(Path(source, "model.safetensors"))
    (folder / "model.safetensors").unlink()
    files = {name: f"pytorch_model{f'-{at % shards}' * (shards > 1)}.bin" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: value for name, value in tensors.items() if files[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return str(folder)


@pytest.fixture(scope="module")
def used(tmp_path_factory, model_of):
    root, causal = tmp_path_factory.mktemp("hub"), model_of("llama")
    pickled(model_of("bert"), root / "pickled")
    for name in ("causal", "kernel-named", "adapter"):
        shutil.copytree(causal, root / name)
    tiny.save_model(root / "newer", "llama", rms_norm_eps=0.1, intermediate_size=16)
    edit(root / "kernel-named/config.json", attn_implementation="kernels-community/flash-attn2")
    (root / "adapter/adapter_config.json").write_text('{"base_model_name_or_path": "lab/causal"}')
    for name, encoder in (
        ("alone", "lab/causal-not-cached"),
        ("with-encoder", "lab/other"),
        ("with-cache", "lab/pickled"),
    ):
        (root / name).mkdir()
        save_detoxify(root / name / "a.ckpt", model_of("bert"), named=encoder)
    shutil.copytree(
        model_of("bert"), root / "with-encoder", dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*")
    )
    kept = {key: value for key, value in os.environ.items() if not re.search("^HF_|HUB_KERNELS|_proxy", key, re.I)}
    settings = {"HF_HOME": str(root / "home"), "HF_HUB_DISABLE_XET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-m", "tests.training.hub_user", root], env=kept | settings, check=True)
    return json.loads((root / "results.json").read_text())


@pytest.mark.parametrize(
    ("step", "repository"),
    [("pickled", "pickled"), ("quantised", "causal"), ("kernel-named", "kernel-named"), ("adapter", "adapter")],
)
def test_loading_contacts_nothing_but_the_models_own_repository(used, step, repository):
    own = rf"(GET|HEAD) (/api/models)?/lab/{repository}/(resolve|revision|tree)/(main|[0-9a-f]{{40}})(/.*)?"
    assert used[step]["requests"]
    assert [request for request in used[step]["requests"] if not re.fullmatch(own, request)] == []
    assert used["elsewhere"] == []


def test_no_layer_is_replaced_by_a_kernel_even_where_the_environment_allows_it(used):
    assert used["quantised"]["value"][0] is used["kernel-named"]["value"][0] is False


def test_a_pickled_model_from_the_hub_trains_and_has_the_digest_of_its_weights(used, model_of):
    assert used["pickled"]["value"] == [1, backbone_digest(model_of("bert"))]


def test_a_repository_that_changes_meanwhile_is_neither_loaded_nor_digested(used, model_of):
    assert used["moving"]["value"] == [True, backbone_digest(model_of("llama"))]


def test_the_errors_say_how_to_get_at_a_model(used):
    assert re.search("it is gated. Accept its terms.*HF_TOKEN.*hf auth login", used["gated"]["value"])
    assert re.search("no such folder or public model.*HF_TOKEN", used["absent"]["value"])
    assert "holds an adapter" in used["adapter"]["value"]
    assert used["logged-in"]["value"] == used["kernel-named"]["value"]


def test_a_local_detoxify_checkpoint_contacts_nothing(used):
    alone, beside, cached = (used[f"detoxify-{name}"] for name in ("alone", "with-encoder", "with-cache"))
    assert alone["requests"] == beside["requests"] == cached["requests"] == []
    assert "hf download lab/causal-not-cached config.json" in alone["value"]
    assert beside["value"] == cached["value"]
    assert 0 < beside["value"][0] < 1


@pytest.mark.parametrize("options", [{"_use_new_zipfile_serialization": False}, {"shards": 2}])
def test_a_pickled_folder_gives_the_same_scores_and_digest(model_of, tmp_path, options):
    source = pickled(model_of("bert"), tmp_path / "model", **options)
    # The clinical BERTs have a bare list of words for a tokenizer.
    words = tiny.tokenizer("bert").get_vocab()
    Path(source, "vocab.txt").write_text("".join(f"{word}\n" for word in sorted(words, key=words.get)))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        Path(source, name).unlink()
    learners = rig.learner(source), rig.learner(model_of("bert"))
    ours, theirs = (class_logits(each, rig.weights(each), rig.units(each)[0]) for each in learners)
    assert ours == pytest.approx(theirs, abs=1e-6)
    assert backbone_digest(source) == backbone_digest(model_of("bert"))
    with pytest.raises(RefusalError, match="cannot be read a layer at a time"):
        rig.learner(source, compute={"stream": True}, lora={"layers": 1})


def test_split_learning_takes_a_pickled_model(model_of, tmp_path):
    source = pickled(model_of("gpt2"), tmp_path / "model")
    ours, theirs = (Layers(each, [0], Compute(device="cpu"), ends=True) for each in (source, model_of("gpt2")))
    assert torch.equal(ours.embeddings, theirs.embeddings)
    assert fingerprint(source) != fingerprint(pickled(model_of("llama"), tmp_path / "other"))


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("use", [rig.learner, backbone_digest])
def test_a_pickle_that_holds_code_is_not_run(model_of, tmp_path, use):
    source = pickled(model_of("bert"), tmp_path / "model")
    torch.save({"weight": Touching(tmp_path / "ran")}, Path(source, "pytorch_model.bin"))
    with pytest.raises(InputError, match="holds code beside the tensors"):
        use(source)
    assert not (tmp_path / "ran").exists()


def test_the_digest_is_of_the_file_that_the_configuration_names(model_of, tmp_path):
    digests = set()
    for value in (1.0, 2.0):
        folder = shutil.copytree(model_of("gpt2"), tmp_path / str(value))
        tensors = {name: each * 0 + value for name, each in load_file(folder / "model.safetensors").items()}
        save_file(tensors, folder / "other.safetensors")
        edit(folder / "config.json", transformers_weights="other.safetensors")
        assert rig.learner(str(folder)).backbone.model.get_input_embeddings().weight.mean() == value
        digests.add(backbone_digest(str(folder)))
    assert len(digests) == 2


def test_a_checkpoint_that_needs_kernels_is_refused(model_of, tmp_path):
    folder = shutil.copytree(model_of("llama"), tmp_path / "model")
    edit(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="stored quantised"):
        rig.learner(str(folder))


@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("task", ["generation", "classification"])
def test_a_model_that_takes_images_trains_just_what_its_language_model_would(model_of, mode, task):
    whole, text = (rig.learner(model_of(name), task, training={"mode": mode}) for name in ("gemma3", "gemma3_text"))
    ours, theirs = (
        [(slot.name.replace("language_model.", ""), slot.shape, slot.layer) for slot in each.architecture.slots]
        for each in (whole, text)
    )
    assert ours == theirs


def test_an_adapter_that_also_covers_the_vision_tower_still_opens(model_of, tmp_path):
    learner = rig.learner(model_of("gemma3"), "generation")
    architecture, weights = learner.architecture, rig.weights(learner)
    save_adapter(tmp_path, AdapterInfo(recipe=learner.recipe, columns=Columns()), weights)
    tower = next(name for name, _ in architecture.skeleton.named_modules() if name.endswith(".fc1"))
    tensors = {name: value.clone() for name, value in load_file(tmp_path / TENSORS).items()}
    save_file(tensors | {f"base_model.model.{tower}.lora_A.weight": torch.ones(4, 16)}, tmp_path / TENSORS)
    endings = sorted({name.split(".")[-1] for name in architecture.adapted})
    edit(tmp_path / "adapter_config.json", target_modules=[*endings, "fc1", "fc2", "out_proj"])
    check_peft_config(tmp_path, architecture)
    assert load_weights(tmp_path, architecture).keys() == weights.keys()


@pytest.mark.parametrize("clock", ["strftime_now('%d %b %Y')", "strftime_now('%d %b' ~ ' %Y')"])
def test_a_template_sees_the_same_date_on_every_day(model_of, tmp_path, monkeypatch, clock):
    folder = shutil.copytree(model_of("gemma2"), tmp_path / "model")
    template(tiny.DATED.replace("strftime_now('%d %b %Y')", clock))(folder)
    monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: datetime(2031, 1, 2)}))
    learner = rig.learner(str(folder), "generation")
    (prompt,) = learner.architecture.encoder(learner.recipe.training).prompts(
        [Record(0, "", turns=(Turn("user", "a"),))]
    )
    assert "today is 26 Jul 2024<" in learner.architecture.tokenizer.decode(prompt.ids)


def test_tokens_that_the_model_lacks_are_read_as_text(model_of, tmp_path):
    folder = shutil.copytree(model_of("mistral"), tmp_path / "model")
    surplus_tokens(folder)
    ours, original = hub.load_tokenizer(str(folder)), hub.load_tokenizer(model_of("mistral"))
    texts = ["a [PAD] b <image>", "c"]
    assert ours(texts, padding=True) == original(texts, padding=True)
    assert backbone_digest(str(folder)) != backbone_digest(model_of("mistral"))


@pytest.mark.parametrize("fault", ["end token", "words"])
def test_a_tokenizer_that_cannot_be_fitted_is_refused_before_training(model_of, tmp_path, fault):
    folder = shutil.copytree(model_of("mistral"), tmp_path / "model")
    if fault == "words":
        edit(folder / "config.json", vocab_size=300)
    else:
        transformers.AutoTokenizer.from_pretrained(folder, eos_token="<end>").save_pretrained(folder)
    with pytest.raises(InputError, match="the model has embeddings for"):
        silotune.plan(jobs.write_generation_job(tmp_path, str(folder)))


def test_a_long_prompt_does_not_shorten_the_other_answers_in_its_batch(model_of):
    learner = rig.learner(model_of("gpt2"), "generation")
    records = [Record(0, "", turns=(Turn("user", text),)) for text in ("mild", "rash " * 251)]
    prompts, weights = learner.architecture.encoder(learner.recipe.training).prompts(records), rig.weights(learner)
    assert len(prompts[1].ids) + 12 > tiny.POSITIONS
    assert generate(learner, weights, prompts, [0], 12) == [
        generate(learner, weights, [p], [0], 12)[0] for p in prompts
    ]
