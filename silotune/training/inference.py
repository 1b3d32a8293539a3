"""Using trained weights: class scores, losses and generated text. Results come in the order of the examples."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import DynamicLayer, GenerationConfig

from silotune.data.record import Example, Record
from silotune.data.tokens import Encoder
from silotune.tasks.base import Outputs
from silotune.training.architecture import Weights
from silotune.training.classifier import Classifier
from silotune.training.features import Features
from silotune.training.language import LanguageModel
from silotune.training.learner import Learner
from silotune.training.packing import MicroBatch, spans
from silotune.training.weights import flatten

_GENERATED_ROWS, _STRIDE = 256, 8


def class_logits(learner: Learner, weights: Weights, examples: Sequence[Example]) -> Outputs:
    objective = learner.objective
    assert isinstance(objective, Classifier)
    flat = objective.enter(flatten(learner.architecture, weights))
    return objective.outputs(flat, Features(learner, weights).each(examples))


def token_losses(learner: Learner, weights: Weights, examples: Sequence[Example]) -> list[np.ndarray]:
    objective = learner.objective
    assert isinstance(objective, LanguageModel)

    def losses(flat: torch.Tensor, batch: MicroBatch) -> Sequence[torch.Tensor]:
        return objective.token_losses(batch, learner.cache).cpu().split([len(e.targets) for e in batch.examples])

    return [row.numpy() for row in _by_row(learner, weights, examples, losses)]


def token_guesses(
    learner: Learner, weights: Weights, examples: Sequence[Example]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each target token, its loss and whether it is the likeliest."""
    objective = learner.objective
    assert isinstance(objective, LanguageModel)

    def guesses(flat: torch.Tensor, batch: MicroBatch) -> Sequence[torch.Tensor]:
        parts = [
            torch.column_stack([cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets])
            for logits, targets in objective.predictions(batch, None)
        ]
        return torch.cat(parts).cpu().split([len(example.targets) for example in batch.examples])

    return [(row[:, 0].numpy(), row[:, 1].bool().numpy()) for row in _by_row(learner, weights, examples, guesses)]


def prompts_for(learner: Learner, encoder: Encoder, records: Sequence[Record], max_new_tokens: int) -> list[Example]:
    """Cut so that the answer fits the model too."""
    room = learner.architecture.longest_input - encoder.max_length
    return encoder.prompts(records, reserve=max(0, max_new_tokens - room))


@torch.no_grad()
def generate(
    learner: Learner, weights: Weights, prompts: Sequence[Example], stop_ids: Sequence[int], max_new_tokens: int
) -> list[tuple[str, bool]]:
    """Greedy answers, each with whether it ended by itself."""
    backbone, tokenizer = learner.backbone, learner.architecture.tokenizer
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids))
    answers = [("", False)] * len(prompts)

    def room(index: int) -> int:
        return max(1, min(max_new_tokens, learner.architecture.longest_input - len(prompts[index].ids)))

    # The prompts' last positions are a strided view, for which PyTorch would copy the output matrix once for each row.
    packing = backbone.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0].contiguous())
    with packing, backbone.adapted(flatten(learner.architecture, weights)):
        # Every layer's keys and values stay in memory, also where its weights do not.
        tokens = (4 if backbone.streamed else 8 if backbone.device.type == "cuda" else 16) * backbone.max_tokens
        # A prompt that leaves its answer less room must not shorten those of the others in its batch.
        for most, alike in groupby(order, key=room):
            indices = list(alike)
            for span in spans([len(prompts[i].ids) for i in indices], tokens, _GENERATED_ROWS, padded=True):
                rows = [prompts[index].ids for index in indices[span]]
                found = _greedy(backbone.model, rows, tokenizer.pad_token_id, stop_ids, most, backbone.device)
                for index, new in zip(indices[span], found, strict=True):
                    end = next((at for at, token in enumerate(new) if token in stop_ids), None)
                    answers[index] = tokenizer.decode(new[:end], skip_special_tokens=True).strip(), end is not None
    return answers


def _greedy(
    model: Any, rows: Sequence[tuple[int, ...]], pad: int, stop_ids: Sequence[int], most: int, device: torch.device
) -> list[list[int]]:
    """The longest row comes first. Rows leave the batch as they end, or one that rambles would keep all at work."""
    ids = torch.tensor([(pad,) * (len(rows[0]) - len(row)) + row for row in rows], device=device)
    mask = torch.tensor([[0] * (len(rows[0]) - len(row)) + [1] * len(row) for row in rows], device=device)
    found: list[list[int]] = [[] for _ in rows]
    going, carried = found, dict[str, Any]()
    while going and (left := most - len(going[0])):
        settings = GenerationConfig(
            max_new_tokens=min(left, _STRIDE),
            do_sample=False,
            eos_token_id=list(stop_ids),
            pad_token_id=pad,
            return_dict_in_generate=True,
        )
        output = model.generate(input_ids=ids, attention_mask=mask, generation_config=settings, **carried)
        # The cache has the second name in older releases of transformers.
        carried = {name: held for name, held in output.items() if name in ("cache", "past_key_values")}
        new, cache = output.sequences[:, ids.shape[1] :], next(iter(carried.values()), None)
        for answer, tokens in zip(going, new.tolist(), strict=True):
            answer += tokens
        kept = [at for at, answer in enumerate(going) if {*stop_ids}.isdisjoint(answer)]
        # A cache with other state than keys and values may not part with rows.
        if kept and not all(isinstance(layer, DynamicLayer) for layer in getattr(cache, "layers", [None])):
            kept = list(range(len(going)))
        ids, mask = output.sequences[kept], torch.cat([mask, torch.ones_like(new)], dim=1)[kept]
        if cache is not None and 0 < len(kept) < len(going):
            cache.batch_select_indices(torch.tensor(kept, dtype=torch.long, device=device))
        going = [going[at] for at in kept]
    return found


@torch.no_grad()
def _by_row(
    learner: Learner,
    weights: Weights,
    examples: Sequence[Example],
    compute: Callable[[torch.Tensor, MicroBatch], Sequence[torch.Tensor] | torch.Tensor],
) -> list[torch.Tensor]:
    backbone = learner.backbone
    flat = learner.objective.enter(flatten(learner.architecture, weights).to(backbone.device))
    ordered = sorted(examples, key=lambda example: -len(example.ids))
    results: dict[Example, torch.Tensor] = {}
    with backbone.adapted(flat):
        for span, batch in backbone.frozen.ahead(backbone.batches(ordered, learner.isolated), learner.cache):
            results.update(zip(ordered[span], compute(flat, batch), strict=True))
    return [results[example] for example in examples]
