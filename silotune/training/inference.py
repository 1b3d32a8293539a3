"""Using trained weights: class scores, losses and generated text. Results come in the order of the examples."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig

from silotune.data.record import Example, Record
from silotune.data.tokens import Encoder
from silotune.training.architecture import Weights
from silotune.training.classifier import Classifier
from silotune.training.language import LanguageModel
from silotune.training.learner import Learner
from silotune.training.packing import MicroBatch, spans
from silotune.training.weights import flatten

_GENERATED_ROWS = 256


def class_logits(learner: Learner, weights: Weights, examples: Sequence[Example]) -> np.ndarray:
    objective = learner.objective
    assert isinstance(objective, Classifier)
    rows = _by_row(learner, weights, examples, lambda flat, batch: objective.logits(flat, batch, learner.cache).cpu())
    return torch.stack(rows).numpy() if rows else np.zeros((0, len(learner.recipe.labels)), np.float32)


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
    with backbone.adapted(flatten(learner.architecture, weights)):
        for span in spans([len(prompts[i].ids) for i in order], 8 * backbone.max_tokens, _GENERATED_ROWS, padded=True):
            rows = [prompts[index].ids for index in order[span]]
            width = len(rows[0])
            ids = torch.tensor([(tokenizer.pad_token_id,) * (width - len(row)) + row for row in rows])
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
            settings = GenerationConfig(
                max_new_tokens=max(1, min(max_new_tokens, learner.architecture.longest_input - width)),
                do_sample=False,
                repetition_penalty=1.0,
                eos_token_id=list(stop_ids),
                pad_token_id=tokenizer.pad_token_id,
            )
            output = backbone.model.generate(
                input_ids=ids.to(backbone.device), attention_mask=mask.to(backbone.device), generation_config=settings
            )
            for index, tokens in zip(order[span], output[:, width:].tolist(), strict=True):
                end = next((at for at, token in enumerate(tokens) if token in stop_ids), None)
                answers[index] = tokenizer.decode(tokens[:end], skip_special_tokens=True).strip(), end is not None
    return answers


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
        for span in backbone.spans(ordered):
            results.update(zip(ordered[span], compute(flat, backbone.batch(ordered[span])), strict=True))
    return [results[example] for example in examples]
