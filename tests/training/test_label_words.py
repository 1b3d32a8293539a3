import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import silotune
from silotune.data.prompt import Prompt
from silotune.data.record import Record
from silotune.data.tokens import Encoder
from silotune.schema.job import Job
from silotune.server_app.jobs import load_job
from silotune.server_app.setup import prepare
from silotune.training import packing
from silotune.training.cache import FrozenCache
from silotune.training.inference import class_logits
from silotune.training.weights import initial_weights, view
from tests import jobs, tiny
from tests.training import rig

MASKED = (*tiny.ENCODERS, "xlm-roberta", "albert")
FAST = (*tiny.ENCODERS, "xlm-roberta", "llama", "mistral", "gpt2", "gemma3_text", "phi3")
STOCK = ("albert", "gemma2")
WORDS = {"high": "severe", "low": "good", "mid": "mild"}
TRIAGE = {"routine": "good", "urgent": "bad"}
HOSTILE = "pain [MASK] <mask> {mask} {text} </s> <pad> <|endoftext|> [SEP] "
LONG = " ".join(tiny.WORDS)


def prompt_for(family):
    return "note {text} was {mask} today" if family in MASKED else "note {text} was {mask}"


def learner_for(model_of, family, prompt=None, **tables):
    return rig.learner(model_of(family), label_words={"prompt": prompt or prompt_for(family), "words": WORDS}, **tables)


def write_job(folder, model, prompt="{text} was {mask}", words=TRIAGE, **changes):
    folder.mkdir(exist_ok=True)
    return jobs.write_job(folder, model, label_words={"prompt": prompt, "words": words}, **changes)


@pytest.mark.parametrize("family", FAST + STOCK)
def test_untrained_logits_are_the_language_models_own(model_of, family):
    learner = learner_for(model_of, family)
    assert (learner.backbone.stack is not None) == (family in FAST)
    texts = ["severe chest pain", "the patient has a mild cough since two days", "rash"]
    examples = learner.architecture.encoder(learner.recipe.training).prompts([Record(0, "", text) for text in texts])
    ours = class_logits(learner, initial_weights(learner.architecture, 0), examples)

    tokenizer, masked = tiny.tokenizer(family), family in MASKED
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(model_of(family)).eval()
    words = [tokenizer(f"was {WORDS[label]}", add_special_tokens=False)["input_ids"][-1] for label in rig.LABELS]
    for text, row in zip(texts, ours, strict=True):
        ids = tokenizer(f"note {text} was" + (f"{tokenizer.mask_token} today" if masked else ""))["input_ids"]
        at = ids.index(tokenizer.mask_token_id) if masked else -1
        with torch.no_grad():
            assert row == pytest.approx(model(torch.tensor([ids])).logits[0, at, words].numpy(), abs=1e-4)


@pytest.fixture(scope="module")
def biased(model_of, tmp_path_factory):
    """A new model's output biases are all zero, which would hide their loss."""
    folder = shutil.copytree(model_of("bert"), tmp_path_factory.mktemp("biased") / "bert")
    model = transformers.AutoModelForMaskedLM.from_pretrained(model_of("bert"))
    torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "tables"),
    [(family, {}) for family in ("roberta", "distilbert", "llama", "gpt2", "albert", "gemma2")]
    + [
        ("xlm-roberta", {"lora": {"layers": 1}, "cache": FrozenCache(8)}),
        ("roberta", {"training": {"mode": "head"}}),
        ("gemma2", {"training": {"mode": "head"}}),
        ("bert", {"prompt": "{text_pair} ? {mask} , {text}", "compute": {"checkpointing": True}}),
    ],
)
def test_each_units_gradient_is_that_of_stock_peft(model_of, tmp_path, family, tables):
    learner = learner_for(model_of, family, **tables)
    units = rig.units(learner, sizes=(1, 3, 2), pairs="prompt" in tables)
    rig.assert_close(learner, rig.gradients(learner, units), rig.reference(learner, units, tmp_path))


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_padding_does_not_move_the_position_that_is_read(model_of, monkeypatch, family):
    learner = learner_for(model_of, family)
    units = rig.units(learner)
    packed = rig.gradients(learner, units)
    monkeypatch.setattr(packing, "pads", lambda device: True)
    rig.assert_close(learner, rig.gradients(learner, units), packed)


@pytest.mark.parametrize("family", ["roberta", "gemma2"])
def test_the_head_stage_takes_the_same_gradient_as_a_local_step(model_of, family):
    learner = learner_for(model_of, family, training={"mode": "head"})
    units, classifier = rig.units(learner, sizes=(1, 1, 1)), learner.objective
    rows = [example for (example,) in units]
    features = learner.backbone.forward(learner.backbone.batch(rows))
    errors, inputs = classifier.head_gradient(classifier.basis.matrix(rig.flat(learner)), features, rows)
    expected = view(rig.gradients(learner, units), learner.architecture.slots[0])
    torch.testing.assert_close(errors[:, :, None] * inputs[:, None], expected)


def test_under_privacy_the_adapters_start_with_their_share_of_the_gradient(model_of):
    """The head is zero at the start, but the gradient reaches the adapters through the words' own rows."""
    learner = learner_for(model_of, "roberta", privacy={"epsilon": 1.0})
    start = learner.objective.enter(rig.flatten(learner.architecture, initial_weights(learner.architecture, 0)))
    rows = torch.cat([matrix.clone() for matrix, _ in learner.unit_gradients(start, rig.units(learner))])
    head = learner.architecture.slots[-1].span
    assert 0.1 < rows[:, : head.start].norm() / rows[:, head].norm() < 2.5


def encoder_for(family, template, max_length=64, keep="start"):
    tokenizer = tiny.tokenizer(family)
    prompt = Prompt(tokenizer, template, list(WORDS.items()), family in MASKED)
    return Encoder(tokenizer, "classification", max_length, keep, prompt)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "gpt2", "mistral"])
@pytest.mark.parametrize("keep", ["start", "end", "both"])
def test_no_text_displaces_the_prompt_or_adds_a_special_token(family, keep):
    encoder = encoder_for(family, prompt_for(family), 24, keep)
    before, _, after = encoder.prompt.parts
    records = [Record(0, "", text) for text in (HOSTILE, HOSTILE * 9, LONG, "", "\ud83d \0", "<mask>", "[MASK]")]
    for record, example in zip(records, encoder.encode(records), strict=True):
        ids = list(example.ids)
        assert len(ids) <= 24
        assert (ids[: len(before)], ids[-len(after) :]) == (before, after)
        assert encoder.prompt.controls.isdisjoint(ids[len(before) : -len(after)])
        assert encoder.prompt.position(example.ids) == len(ids) - (3 if family in MASKED else 1)
        assert encoder.encode([record])[0].ids == example.ids


def test_a_mask_and_braces_in_a_text_stay_text():
    encoder = encoder_for("roberta", "{{a}} {text} was {mask}")
    (example,) = encoder.encode([Record(0, "", "<mask> {mask}")])
    assert encoder.tokenizer.decode(example.ids) == "<s>{a} <mask> {mask} was<mask></s>"
    assert example.ids.count(encoder.tokenizer.mask_token_id) == 1


@pytest.mark.parametrize(
    ("keep", "kept"), [("start", "one two three four"), ("end", "three four five six"), ("both", "one two five six")]
)
def test_the_longer_text_of_a_pair_gives_way(keep, kept):
    encoder, long = encoder_for("bert", "{text} {mask} {text_pair}", 8, keep), "one two three four five six"
    first, second = encoder.encode([Record(0, "", long, "pain"), Record(1, "", "pain", long)])
    assert encoder.tokenizer.decode(first.ids) == f"[CLS] {kept} [MASK] pain [SEP]"
    assert encoder.tokenizer.decode(second.ids) == f"[CLS] pain [MASK] {kept} [SEP]"


def test_a_second_text_with_no_blank_of_its_own_follows_the_first():
    encoder = encoder_for("gpt2", "{text} was {mask}")
    assert encoder.tokenizer.decode(encoder.encode([Record(0, "", "pain", "rash")])[0].ids) == "pain\nrash was"


def test_the_public_texts_go_through_the_prompt(model_of):
    backbone = learner_for(model_of, "roberta").backbone
    for example in backbone.probe:
        assert (
            backbone.architecture.tokenizer.decode(example.ids) == f"<s>note {example.record.text} was<mask> today</s>"
        )


PAIRS = {"data": {"text_pair": "{patient}"}}
CARDS = [
    ("biased", "{text} was {mask}.", {}),
    ("roberta", "note {text}? {mask}, {text_pair}", PAIRS | {"training": {"keep": "both"}}),
    ("xlm-roberta", "{mask} : {text}", {"training": {"mode": "head", "keep": "end"}}),
    ("albert", "{text} was {mask}.", {"lora": {"target_modules": ["query"]}}),
    ("gpt2", "{text} was {mask}", {}),
    ("llama", "<|im_start|>user\n{text}<|im_end|> was {mask}", {"training": {"mode": "head"}}),
    ("gemma2", "{text} and {text_pair} was {mask}", PAIRS),
]


def test_the_cards_code_gives_the_same_predictions_in_another_process(tmp_path, model_of, biased):
    cases, expected, text = [], [], HOSTILE + LONG + HOSTILE
    for family, prompt, changes in CARDS:
        folder, model = tmp_path / family, biased if family == "biased" else model_of(family)
        base = {"rounds": 1, "training": {"max_length": 64, "learning_rate": 0.03}, "privacy": {"mechanism": "none"}}
        job = write_job(folder, model, prompt, sites=["north"], patients=10, **jobs.merged(base, changes))
        run = silotune.run(job, out=folder / "run")
        (ours,) = silotune.predict(run.folder, [(text, "mild rash") if "data" in changes else text])
        for merged in (False, True):
            exported = silotune.export(run.folder, folder / f"merged-{merged}", merged=merged)
            assert ("import PeftModel" in (exported / "README.md").read_text()) != merged
            texts = {"your text": text, "first text": text, "second text": "mild rash"}
            cases.append({"folder": str(exported), "texts": texts})
            expected.append(list(ours.probabilities.values()))
        stored = load_file(run.adapter / "adapter_model.safetensors")
        assert all(".lora_" in name and value.any() for name, value in stored.items())
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("stock_peft.py")
    subprocess.run([sys.executable, "-I", script, tmp_path / "cases.json", tmp_path / "results.json"], check=True)
    for case, ours, theirs in zip(cases, expected, json.loads((tmp_path / "results.json").read_text()), strict=True):
        assert np.log(theirs) == pytest.approx(np.log(ours), abs=1e-3), case["folder"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("trained")
    # A large budget and gentle rates, so that no draw of the secret noise makes the model worse.
    training = {"local_steps": None, "learning_rate": 1e-3, "head_learning_rate": 0.1}
    changes = {"rounds": 8, "training": training, "stages": {"adapter_share": 0.3}, "sites": jobs.SITES}
    job = write_job(folder, model_of("llama"), privacy={"mechanism": "shared-noise", "epsilon": 30.0}, **changes)
    return silotune.run(job, out=folder / "run")


def test_a_private_run_in_stages_improves_on_its_start(trained):
    summary = trained.summary
    assert all(value.any() for value in load_file(trained.adapter / "adapter_model.safetensors").values())
    for site in summary.sites.values():
        assert site.privacy.epsilon <= 30
        assert site.metrics.loss < site.initial_metrics.loss


def test_private_local_steps_continue_from_an_adapter_with_the_same_words(trained, tmp_path, model_of):
    job = write_job(tmp_path, model_of("llama"), start_from=str(trained.folder), rounds=1, lora={"alpha": 1.0})
    for name, site in silotune.run(job, out=tmp_path / "run").summary.sites.items():
        assert site.initial_metrics.loss == pytest.approx(trained.summary.sites[name].metrics.loss, abs=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {"words": {"routine": "bad", "urgent": "good"}},
        {"words": TRIAGE | {"urgent": "severe"}},
        {"prompt": "{text} is {mask}"},
    ],
)
def test_start_from_refuses_other_words(trained, tmp_path, model_of, changes):
    with pytest.raises(silotune.InputError, match=r"Give the job the same \[label_words\]"):
        silotune.plan(write_job(tmp_path, model_of("llama"), start_from=str(trained.folder), **changes))


def test_start_from_refuses_where_only_one_side_has_words(trained, tmp_path, model_of):
    with pytest.raises(silotune.InputError, match=r"Give the job the same \[label_words\]"):
        silotune.plan(jobs.write_job(tmp_path, model_of("llama"), start_from=str(trained.folder)))
    rig.stock_model(rig.learner(model_of("llama")), tmp_path)
    with pytest.raises(silotune.InputError, match="has no label words"):
        silotune.plan(write_job(tmp_path, model_of("llama"), start_from=str(tmp_path)))


def test_an_adapter_that_changes_other_words_is_refused(trained, tmp_path):
    path = shutil.copytree(trained.adapter, tmp_path / "adapter") / "adapter_model.safetensors"
    path.with_name("SHA256SUMS").unlink()
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    tensors["base_model.model.lm_head.lora_B.weight"][0, 0] = 1.0
    save_file(tensors, path)
    with pytest.raises(silotune.InputError, match="was trained"):
        silotune.predict(path.parent, ["mild"])


def test_label_words_leave_a_job_minimal_and_other_jobs_as_they_were():
    plain = {"model": "m", "labels": list(TRIAGE), "sites": {"north": {"epsilon": 1.0}}}
    worded = Job.model_validate(plain | {"label_words": {"prompt": "{text} {mask}", "words": TRIAGE}})
    assert worded.stages is not None
    assert worded.scores_its_start
    assert worded.spec().label_words == worded.label_words
    assert "label_words" not in Job.model_validate(plain).spec().model_dump()


GENERATION = {"task": "generation", "labels": None}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bert", {"words": TRIAGE | {"urgent": "awful"}}, "'awful' for 'urgent' is not one ordinary token"),
        ("bert", {"words": TRIAGE | {"urgent": "very bad"}}, "not one ordinary token"),
        ("bert", {"words": TRIAGE | {"urgent": "危"}}, r"reads it as \['\[UNK\]'\]"),
        ("bert", {"words": TRIAGE | {"urgent": "[SEP]"}}, "not one ordinary token"),
        ("xlm-roberta", {"prompt": "{text} was:{mask}"}, "or put a space before {mask}"),
        ("gpt2", {"prompt": "{text} n{mask}", "words": {"routine": "o", "urgent": "ot"}}, "runs into the text before"),
        ("gpt2", {"words": TRIAGE | {"urgent": " bad"}}, "Give the bare word"),
        ("bert", {"words": TRIAGE | {"urgent": ""}}, "is empty"),
        ("bert", {"words": TRIAGE | {"urgent": "good"}}, "both have the word 'good'"),
        ("bert", {"words": TRIAGE | {"urgent": "Good"}}, "are the same token"),
        ("bert", {"words": {"routine": "good"}}, "'urgent' has no word"),
        ("bert", {"words": TRIAGE | {"urgnet": "severe"}}, "no label. Did you mean 'urgent'"),
        ("bert", {"prompt": "was {mask}"}, "has {text} 0 times"),
        ("bert", {"prompt": "{text} was"}, "has {mask} 0 times"),
        ("bert", {"prompt": "{text} {text} {mask}"}, "has {text} 2 times"),
        ("bert", {"prompt": "{text} {mask} {mask}"}, "has {mask} 2 times"),
        ("bert", {"prompt": "{note} {mask}"}, "its only blanks are"),
        ("bert", {"prompt": "{text} { {mask}"}, "literal brace twice"),
        ("bert", {"prompt": "{text} [MASK] {mask}"}, r"spells out \[MASK\]"),
        ("bert", {"prompt": "{text} {text_pair} {mask}"}, "the data has none"),
        ("bert", PAIRS, "no place for it"),
        ("gpt2", {"prompt": "{text} was {mask}."}, "must end with {mask}"),
        ("gpt2", {"prompt": "was {mask}{text}"}, "must end with {mask}"),
        ("bert", {"prompt": "{text} one two three four five {mask}", "training": {"max_length": 8}}, "no room"),
        ("bert", {"prompt": "{text}" + " no" * 300 + " {mask}", "training": {"max_length": 999}}, "no room"),
        ("bert", {"task": "multi-label"}, "multi-label does not"),
        ("gpt2", GENERATION, "generation does not"),
        ("bert", {"training": {"mode": "full"}, "privacy": {"mechanism": "none"}}, 'Set mode = "lora" or "head"'),
        ("cohere", {}, "not simply those of its output layer"),
    ],
)
def test_bad_input_is_refused_before_there_is_a_run(tmp_path, model_of, family, changes, cause):
    with pytest.raises(silotune.InputError, match=cause):
        silotune.run(write_job(tmp_path, model_of(family), patients=4, **changes), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("family", ["bert", "qwen2"])
@pytest.mark.parametrize("simulated", [True, False])
def test_a_checkpoint_without_its_language_model_head_is_refused(tmp_path, model_of, family, simulated):
    def plan(model):
        if simulated:
            return silotune.plan(write_job(tmp_path, model))
        table = {"prompt": "{text} was {mask}", "words": TRIAGE}
        return prepare(load_job(jobs.write_remote_job(tmp_path, model, ["north"], label_words=table)))

    plan(model_of(family))
    folder = shutil.copytree(model_of(family), tmp_path / "bare")
    transformers.AutoModel.from_pretrained(model_of(family)).save_pretrained(folder)
    with pytest.raises(silotune.InputError, match="has no language-model head"):
        plan(str(folder))
