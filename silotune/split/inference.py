"""Scores and answers for new text, through the server and under the same defence as training."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.functional import linear
from transformers import DynamicCache

from silotune.data.partition import spread_over_units
from silotune.data.record import Example, Record
from silotune.eval.evaluator import Evaluator
from silotune.eval.scorers import Scorer
from silotune.split import trunk_pb2 as pb
from silotune.split.client import Client
from silotune.split.step import micro_batches
from silotune.tasks import head_task
from silotune.tasks.measures import CLASSES, Measures
from silotune.training.architecture import Weights


def class_logits(client: Client, examples: Sequence[Example]) -> np.ndarray:
    found: dict[Example, torch.Tensor] = {}
    for batch in micro_batches(examples, client.job.training.micro_batch_size):
        found.update(zip(batch, _logits(client, batch).cpu(), strict=True))
    return torch.stack([found[example] for example in examples]).numpy()


def generate(client: Client, records: Sequence[Record], max_new_tokens: int) -> list[tuple[str, bool]]:
    """Greedy answers, each with whether it ended by itself."""
    encoder = client.architecture.encoder(client.job.recipe.training)
    room = int(client.layers.positions / (1 + client.defence.insertion)) - encoder.max_length
    prompts, found = encoder.prompts(records, reserve=max(0, max_new_tokens - room)), {}
    for batch in micro_batches(prompts, client.job.training.micro_batch_size):
        for prompt, tokens in zip(batch, greedy_tokens(client, batch, encoder.stop_ids, max_new_tokens), strict=True):
            ended = tokens[-1] in encoder.stop_ids
            found[prompt] = encoder.tokenizer.decode(tokens[:-1] if ended else tokens, skip_special_tokens=True), ended
    return [(str(found[prompt][0]).strip(), found[prompt][1]) for prompt in prompts]


class SplitEvaluator(Evaluator):
    """The project's measures, of a model whose trunk is elsewhere."""

    def __init__(self, client: Client, scorers: Mapping[str, Scorer]) -> None:
        self._client, self._scorers, self._scoring = client, scorers, client.job.evaluation

    def measure_protected(self, examples: Sequence[Example]) -> Measures:
        client, job, records = self._client, self._client.job, [example.record for example in examples]
        if not job.traits.generates:
            return head_task(job.recipe).measure(examples, class_logits(client, examples), {})
        found: dict[Example, list[float]] = {}
        for batch in micro_batches(examples, job.training.micro_batch_size):
            rows = client.losses(_logits(client, batch), batch).split([len(example.targets) for example in batch])
            found |= {example: [float(row.sum()), len(row)] for example, row in zip(batch, rows, strict=True)}
        tallies = {"loss": np.array([found[example] for example in examples])}
        if self._scorers:
            tallies |= self._answer_tallies({}, records, spread_over_units(records, self._scoring.answers))
        return Measures(records, tallies)

    def _answers(self, weights: Weights, records: Sequence[Record]) -> list[str]:
        return [text for text, _ in generate(self._client, records, self._scoring.max_new_tokens)]


def matthews(measures: Measures) -> float | None:
    """Matthews correlation, which is 0 for always guessing one class. None unless each row has one class."""
    if CLASSES not in measures.tallies:
        return None
    right, wrongly_said, missed = measures.tallies[CLASSES].sum(0).T
    said, actual, rows = right + wrongly_said, right + missed, len(measures.records)
    spread = ((rows**2 - said @ said) * (rows**2 - actual @ actual)) ** 0.5
    return float((rows * right.sum() - said @ actual) / spread) if spread else 0.0


@torch.no_grad()
def _logits(client: Client, batch: Sequence[Example]) -> torch.Tensor:
    sent = client.send(client.guard.lay_out([example.ids for example in batch]))
    hidden = client.corrected(client.decode(sent.mixture, client.exchange(sent.messages)), sent.clean)
    return client.logits(client.back(hidden), sent.layout, batch)


@torch.no_grad()
def greedy_tokens(client: Client, prompts: Sequence[Example], stop_ids: Sequence[int], most: int) -> list[list[int]]:
    """All rows advance a position at a time, whether they are still reading, writing or done, so the traffic shows
    only the shortest prompt and the longest total. A row keeps one mixture, and each position is sent once."""
    guard, rows = client.guard, len(prompts)
    layout = guard.lay_out([prompt.ids for prompt in prompts])
    length = min(client.layers.positions, layout.ids.shape[1] + 2 * most)
    ids = torch.cat([layout.ids, guard.cover(rows, length - layout.ids.shape[1])], dim=1)
    supports, mixture = guard.supports(ids), guard.mixture(rows)
    own, others, back = DynamicCache(), DynamicCache(), DynamicCache()
    newest = {row: places[-1] for row, places in enumerate(layout.places)}
    answers: list[list[int]] = [[] for _ in prompts]
    start, stop = 0, min(newest.values()) + 1
    while newest:
        clean = client.front(ids[:, start:stop], own, start)
        front = partial(client.front, cache=others, offset=start)
        messages = guard.messages(guard.noised(clean, start), supports[..., start:stop], mixture, front)
        decoded = client.decode(mixture, client.exchange(client.for_wire(messages), pb.GENERATE, offset=start))
        features = client.back(client.corrected(decoded, clean, start), back, start)[:, -1]
        ready = [row for row, place in newest.items() if place == stop - 1]
        tokens = linear(features[ready], client.layers.output_weights).argmax(1).tolist()
        for row, token in zip(ready, tokens, strict=True):
            answers[row].append(token)
            newest[row] = stop + int(guard.inserts(1))
            if token in stop_ids or len(answers[row]) == most or newest[row] >= length:
                del newest[row]
            else:
                ids[row, newest[row]] = token
        start, stop = stop, stop + 1
    return answers
