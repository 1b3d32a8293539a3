"""Every family with every task, and base models with odd habits. The adapters are random, so no weight is idle."""

import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import silotune
from silotune.api.predicting import typed_inputs
from silotune.data.inputs import input_columns
from silotune.data.record import Example
from silotune.schema.run import AdapterInfo
from silotune.schema.settings import Compute
from silotune.server_app.card import model_card
from silotune.server_app.generation_code import NEW_TOKENS as DEFAULT_NEW_TOKENS
from silotune.training.adapter import save_adapter
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone
from silotune.training.inference import token_losses
from silotune.training.learner import Learner
from silotune.training.weights import initial_weights
from tests import jobs, tiny
from tests.exports.stock import NEW_TOKENS, SCORED

ENCODERS = (*tiny.ENCODERS, "xlm-roberta", "albert")
CAUSAL = (*tiny.CAUSAL, "mixtral", "gemma2", "gemma3")
PAIRS = {"data": {"text_pair": "{patient}"}}
GENERATION = {"task": "generation", "labels": None, "data": {"label": None}}
CHAT = GENERATION | {"data": {"text": None, "label": None, "prompt": "{note}", "response": "{triage}"}}
WORDS = {"prompt": "{text} was {mask}", "words": {"routine": "good", "urgent": "bad"}}
TASKS = {
    "classification": {"labels": ["routine", "urgent", "other"]},
    "multi-label": {"task": "multi-label", "labels": ["urgent", "fever"], "data": {"label": None}},
    "regression": {"task": "regression", "labels": None, "range": [-20, 20], "data": {"label": "fever"}},
    "entities": {"task": "entities", "labels": ["Finding", "Person"], "data": {"label": None, "spans": "spans"}},
    "pairs": PAIRS | {"training": {"keep": "end", "pooling": "native"}},
    "both-ends": PAIRS | {"training": {"keep": "both"}},
    "whole": {"training": {"keep": "all"}},
    "whole-pairs": PAIRS | {"training": {"keep": "all"}},
    "label-words": {"label_words": WORDS},
    "chat": CHAT,
    "chat-end": CHAT | {"training": {"keep": "end"}},
    "plain-text": GENERATION | {"training": {"keep": "both"}},
}
# transformers has no token classifier for these.
_NO_TAGGER = ("gemma3_text", "gemma3")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def config(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def template(text, *markers):
    def change(folder):
        words = transformers.AutoTokenizer.from_pretrained(folder, chat_template=text)
        words.add_tokens(list(markers))
        words.save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model.resize_token_embeddings(len(words), mean_resizing=False)
        # Resizing can copy old rows, and rounding would then choose between two tokens with equal scores.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[len(words) - len(markers) :].normal_(0, 0.1, generator=torch.Generator().manual_seed(1))
        model.save_pretrained(folder)

    return change


def classifier(folder):
    options = {"num_labels": 5, "problem_type": "single_label_classification"}
    transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options).save_pretrained(folder)


def surplus_tokens(folder):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.add_special_tokens({"pad_token": "[PAD]", "extra_special_tokens": ["<image>"]})
    words.save_pretrained(folder)


def named_tokens(folder):
    """As in Gemma 3's text models, which have no embedding for the token that stands for an image."""
    names = {"boi_token": "<|end_header_id|>", "image_token": "<image>"}
    transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names).save_pretrained(folder)


def own_decoding(folder):
    settings = {"do_sample": True, "temperature": 3.0, "repetition_penalty": 5.0, "no_repeat_ngram_size": 1}
    edit(folder / "generation_config.json", **settings, num_beams=2, suppress_tokens=list(range(10, 500)))


def swallowing(folder):
    """As in Phi-3, whose markers take the space that follows them."""
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit(folder / "tokenizer.json", added_tokens=[token | {"lstrip": True, "rstrip": True} for token in tokens])


def rotary(**settings):
    return config(rope_parameters={"rope_type": "default", "rope_theta": 1e6} | settings)


def layered(**settings):
    wide, narrow = {"rope_type": "default", "rope_theta": 50.0}, {"rope_type": "default", "rope_theta": 3.0}
    return {"rope_parameters": {"full_attention": wide | settings, "sliding_attention": narrow}}


@dataclass(frozen=True)
class Case:
    family: str
    task: str
    habit: object = None
    """What is done to the base model's folder."""
    shape: dict = field(default_factory=dict)


_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_LONG = {"short_factor": [1.0, 3.0, 5.0], "long_factor": [2.0, 4.0, 8.0], "partial_rotary_factor": 0.75}
_EXTENDED = {"original_max_position_embeddings": tiny.POSITIONS, "max_position_embeddings": 4 * tiny.POSITIONS}
ODD = {
    "pad-differs": Case("mistral", "classification", config(pad_token_id=0)),
    "pad-is-a-word": Case("gpt2", "classification", config(pad_token_id=1)),
    "pad-negative": Case("llama", "regression", config(pad_token_id=-1)),
    "base-classifies": Case("bert", "classification", classifier),
    "base-classifies-regression": Case("qwen2", "regression", classifier),
    "base-classifies-entities": Case("distilbert", "entities", classifier),
    "reasoning": Case("qwen3", "chat", template(tiny.REASONING, "<think>", "</think>")),
    "dated": Case("gemma2", "chat", template(tiny.DATED)),
    "swallowing-markers": Case("llama", "chat", swallowing),
    "own-decoding": Case("qwen2", "chat", own_decoding),
    "named-tokens": Case("gemma3_text", "chat", named_tokens),
    "surplus-tokens": Case("mistral", "chat", surplus_tokens),
    "surplus-tokens-classification": Case("gpt2", "classification", surplus_tokens),
}
ROTARY = {
    "theta": Case("qwen2", "chat", rotary()),
    "llama3": Case("llama", "chat", rotary(rope_type="llama3", **_LLAMA3)),
    "yarn": Case("qwen3", "chat", rotary(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)),
    "longrope": Case("phi3", "chat", rotary(rope_type="longrope", **_LONG), _EXTENDED),
    "gemma-layers": Case("gemma3_text", "chat", shape=layered(rope_type="linear", factor=8.0)),
    "gemma-images": Case("gemma3", "chat", shape=layered(rope_type="linear", factor=8.0)),
    "modernbert-layers": Case("modernbert", "classification", shape=layered() | {"global_attn_every_n_layers": 2}),
    "neox": Case("gpt_neox", "chat", rotary(partial_rotary_factor=0.5)),
}
PLAIN = {
    f"{family}-{task}": Case(family, task)
    for family in (*ENCODERS, *CAUSAL)
    for task, changes in TASKS.items()
    if (family in CAUSAL or changes.get("task") != "generation") and (task != "entities" or family not in _NO_TAGGER)
}
CASES = PLAIN | ODD | ROTARY


def texts_for(tokenizer, pairs):
    """Short and long, with every added token spelt out, and with the padding token inside and last."""
    spelt = " ".join(token.content for token in tokenizer.added_tokens_decoder.values())
    pad = tokenizer.pad_token or tokenizer.eos_token
    texts = ["mild rash!", " ".join(tiny.WORDS * 2), f" no {pad} pain {spelt} [PAD]<image> Café x-ray 12mg{pad}"]
    return list(zip(texts, ["fever", "no cough since today", texts[1]], strict=True)) if pairs else texts


@cache
def a_summary(folder):
    folder.mkdir()
    job = jobs.write_job(folder, str(tiny.save_model(folder / "base", "bert")), ["north"], 4, rounds=1)
    return silotune.run(job, out=folder / "run").summary


@dataclass(frozen=True)
class Built:
    adapter: object
    merged: object
    items: list
    info: AdapterInfo
    weights: dict

    @cached_property
    def expected(self):
        return self.predicted(self.items)

    def predicted(self, items):
        """What `predict` gives, in the form in which the card prints it."""
        return _predicted(self.adapter, items, self.info, self.weights)


def build(case, folder, summary):
    base = tiny.save_model(folder / "base", case.family, **case.shape)
    if case.habit:
        case.habit(base)
    items = texts_for(transformers.AutoTokenizer.from_pretrained(base), "text_pair" in TASKS[case.task].get("data", {}))
    return adapted(base, case.task, folder, summary, items)


def adapted(base, task, folder, summary, items, spread=0.2, new_tokens=NEW_TOKENS):
    changes = TASKS[task] | {"training": {"max_length": 48} | TASKS[task].get("training", {})}
    job = silotune.load_job(jobs.write_job(folder, str(base), ["north"], 1, **changes))
    architecture, chance = Architecture.of(job), np.random.default_rng(0)
    weights = {
        name: (value + spread * chance.standard_normal(value.shape)).astype("f")
        for name, value in initial_weights(architecture, 0).items()
    }
    info = AdapterInfo(recipe=job.recipe(), columns=input_columns(job.first_columns))
    (adapter := folder / "adapter").mkdir()
    save_adapter(adapter, info, weights)
    # The length of an answer also decides where a long prompt is cut, so the card is written for the one that is used.
    with mock.patch("silotune.server_app.generation_code.NEW_TOKENS", new_tokens or DEFAULT_NEW_TOKENS):
        (adapter / "README.md").write_text(model_card(job, summary))
    return Built(adapter, silotune.export(adapter, folder / "merged", merged=True), items, info, weights)


def _predicted(adapter, items, info, weights):
    found = silotune.predict(adapter, items, max_new_tokens=NEW_TOKENS, device="cpu")
    if info.recipe.traits.per_token:
        return [
            [{"entity_group": e.label, "start": e.start, "end": e.end, "score": e.probability} for e in each.entities]
            for each in found
        ]
    if not info.recipe.traits.generates:
        return [list(each.probabilities.values()) or [each.value] for each in found]
    architecture = Architecture.of(info.recipe)
    learner = Learner(load_backbone(architecture, Compute(device="cpu", precision="fp32")), info.recipe)
    results = []
    for prompt, each in zip(
        architecture.encoder(info.recipe.training).prompts(typed_inputs(items, info)), found, strict=True
    ):
        examples = [Example(prompt.record, (*prompt.ids, token), targets=(len(prompt.ids),)) for token in SCORED]
        results.append(
            [list(prompt.ids), each.text, [-float(loss[0]) for loss in token_losses(learner, weights, examples)]]
        )
    return results


def close_to(value):
    """Equal, with every real number within 1e-4."""
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    if isinstance(value, list):
        return [close_to(each) for each in value]
    return pytest.approx(value, rel=0, abs=1e-4) if isinstance(value, float) else value
