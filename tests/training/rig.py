"""Small learners on tiny models, and the one-example-at-a-time reference that they must equal."""

import random

import numpy as np
import peft
import torch
import transformers

from silotune.data.record import Record, Span, Turn
from silotune.schema.columns import Columns
from silotune.schema.run import AdapterInfo
from silotune.schema.settings import Compute
from silotune.schema.spec import Recipe
from silotune.training.adapter import save_adapter
from silotune.training.architecture import RANGE_GAIN, WORD_CHANGES, Architecture
from silotune.training.backbone import Backbone
from silotune.training.learner import Learner, group_units
from silotune.training.weights import flatten, initial_weights, unflatten
from tests import tiny

LABELS = ["low", "mid", "high"]
RANGE = [10.0, 50.0]


def learner(model, task="classification", cache=None, compute=None, isolated=False, **tables):
    labels = [] if task in ("generation", "regression") else LABELS
    tables |= {"range": RANGE} if task == "regression" else {}
    tables["lora"] = {"rank": 4} | tables.get("lora", {})
    tables.setdefault("privacy", {"mechanism": "none"})
    recipe = Recipe.model_validate({"model": model, "task": task, "labels": labels, **tables})
    compute = Compute(**{"device": "cpu", "precision": "fp32", "micro_batch_tokens": 96} | (compute or {}))
    return Learner(Backbone(Architecture.of(recipe), compute), recipe, cache, isolated)


def weights(learner, seed=0):
    """Nothing is zero, so that every gradient is exercised."""
    generator = np.random.default_rng(seed)
    start = initial_weights(learner.architecture, seed)
    return {name: (value + 0.05 * generator.standard_normal(value.shape)).astype("f") for name, value in start.items()}


def flat(learner, seed=0):
    return learner.objective.enter(flatten(learner.architecture, weights(learner, seed)).to(learner.backbone.device))


def units(learner, sizes=(1, 3, 1, 1, 7, 1, 2), seed=0, pairs=False):
    chance = random.Random(seed)

    def words():
        return " ".join(chance.choices(tiny.WORDS, k=chance.choice([2, 2, 5, 9, 22])))

    records = []
    for unit, size in enumerate(sizes):
        for _ in range(size):
            fields = {
                "classification": {"label": chance.randrange(3)},
                "multi-label": {"flags": (chance.randrange(2), -1, chance.randrange(2))},
                "generation": {"turns": (Turn("user", words()), Turn("assistant", words()))},
                "regression": {"value": 10.0 + 7 * (len(records) % 6)},
                "entities": {"spans": (Span(0, 5 + len(records) % 3 * 6, len(records) % 3),)},
            }[learner.recipe.task]
            records.append(Record(len(records), f"{seed}-{unit}", words(), words() if pairs else None, **fields))
    return group_units(learner.architecture.encoder(learner.recipe.training).encode(records))


def gradients(learner, units):
    """Each unit's gradient from one pass over them all, in the order of `units`."""
    rows = torch.cat([matrix.clone() for matrix, _ in learner.unit_gradients(flat(learner), units)]).cpu()
    if learner.isolated:
        return rows
    order = sorted(range(len(units)), key=lambda i: max(len(e.ids) for e in units[i]), reverse=True)
    return rows[np.argsort(order)]


def stock_model(learner, folder, **options):
    """The same weights, saved as an adapter and loaded by PEFT."""
    save_adapter(folder, AdapterInfo(recipe=learner.recipe, columns=Columns()), weights(learner))
    if learner.architecture.form == "fill-mask":
        base = transformers.AutoModelForMaskedLM.from_pretrained(learner.recipe.model, **options)
    elif learner.architecture.form == "generation":
        base = transformers.AutoModelForCausalLM.from_pretrained(learner.recipe.model, **options)
    else:
        pad = learner.architecture.config.pad_token_id
        kind = "Token" if learner.recipe.task == "entities" else "Sequence"
        base = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
            learner.recipe.model, num_labels=len(learner.recipe.outputs), pad_token_id=pad, **options
        )
    model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    return model, {slot.name: _parameter(model, slot) for slot in learner.architecture.slots}


def _parameter(model, slot):
    def plain(name):
        return name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", "")

    saved = slot.name.replace(WORD_CHANGES, "lora_A.weight")
    (found,) = (p for name, p in model.named_parameters() if plain(name) == saved and p.requires_grad)
    return found


def stock_loss(model, example, prompt=None):
    ids, record = torch.tensor([example.ids]), example.record
    types = {"token_type_ids": torch.tensor([example.type_ids])} if example.type_ids else {}
    if example.targets:
        labels = torch.full_like(ids, -100)
        labels[0, list(example.targets)] = ids[0, list(example.targets)]
        return torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], labels[0, 1:])
    logits = model(input_ids=ids, **types).logits[0]
    windows = [logits, *(model(input_ids=torch.tensor([each.ids])).logits[0] for each in example.more)]
    if example.tags:
        tags = torch.tensor([tag for each in example.windows for tag in each.tags])
        loss = torch.nn.functional.cross_entropy(torch.cat(windows), tags, ignore_index=-1, reduction="sum")
        return loss / (tags >= 0).sum().sqrt()
    if example.more:
        stacked, sharpness = torch.stack(windows), 0.2 if record.value else 4.0
        stacked = stacked if record.label is None else stacked - stacked.mean(1, keepdim=True)
        logits = (sharpness * stacked).exp().mean(0).log() / sharpness
    if record.value:
        return ((logits[0] - record.value) / 20) ** 2 / 2 / RANGE_GAIN
    if prompt:
        logits = logits[-1 if prompt.mask is None else example.ids.index(prompt.mask), prompt.words]
    if record.flags:
        flags = torch.tensor(record.flags).float()
        return torch.nn.functional.binary_cross_entropy_with_logits(
            logits[flags >= 0], flags[flags >= 0], reduction="sum"
        )
    return torch.nn.functional.cross_entropy(logits, torch.tensor(record.label))


def reference(learner, units, folder, **options):
    """Plain autograd through stock PEFT, one example at a time."""
    model, parameters = stock_model(learner, folder, **options)
    rows = []
    for unit in units:
        loss = sum(stock_loss(model, example, learner.architecture.prompt) for example in unit) / len(unit)
        found = torch.autograd.grad(loss, list(parameters.values()))
        rows.append(in_trainer_coordinates(learner, dict(zip(parameters, found, strict=True))))
    return torch.stack(rows)


def in_trainer_coordinates(learner, gradient):
    """`leave` is symmetric, so by the chain rule it also carries a gradient the other way."""
    stock = flatten(learner.architecture, {name: value.numpy() for name, value in gradient.items()})
    return learner.objective.leave(stock.to(learner.backbone.device)).cpu()


def assert_close(learner, ours, theirs, tolerance=2e-4):
    """Tensor by tensor, so that a large head cannot hide a wrong adapter."""
    for our_row, their_row in zip(ours, theirs, strict=True):
        floor = 1e-3 * their_row.norm().item()
        mine, expected = (unflatten(learner.architecture, row) for row in (our_row, their_row))
        for name, value in expected.items():
            assert np.linalg.norm(mine[name] - value) <= tolerance * max(np.linalg.norm(value), floor), name
