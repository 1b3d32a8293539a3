"""The loss on generated text. Logits exist only for the answer's tokens, and only a few at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from silotune.data.record import Example
from silotune.training.backbone import Backbone
from silotune.training.cache import FrozenCache
from silotune.training.lora import RowGradients
from silotune.training.packing import MicroBatch

_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**28}


class LanguageModel:
    """A row's loss is the mean over its own target tokens."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def enter(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.clone()

    def leave(self, flat: torch.Tensor) -> torch.Tensor:
        return flat

    def weight(self, example: Example) -> float:
        return 1.0

    def window_shares(
        self, flat: torch.Tensor, example: Example, share: float, features: Callable[[], torch.Tensor]
    ) -> Sequence[Any]:
        return [share]

    def token_losses(self, batch: MicroBatch, cache: FrozenCache | None) -> torch.Tensor:
        """The loss of every target token, row after row."""
        parts = self.predictions(batch, cache)
        return torch.cat([cross_entropy(logits, targets, reduction="none") for logits, targets in parts])

    def predictions(self, batch: MicroBatch, cache: FrozenCache | None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The logits for the target tokens, and those tokens, a few at a time."""
        before, targets = _targets(batch)
        backbone = self._backbone
        if backbone.stack is None:
            if "logits_to_keep" in backbone.stock_arguments:
                logits = backbone.stock(batch.examples[0], logits_to_keep=before).logits[0]
            else:
                logits = backbone.stock(batch.examples[0]).logits[0, before]
            yield logits.float(), targets
            return
        hidden = backbone.forward(batch, cache)[before]
        head = backbone.model.get_output_embeddings()
        for chunk in self._chunks(batch):
            yield head(hidden[chunk]).float(), targets[chunk]

    def backward(
        self, flat: torch.Tensor, batch: MicroBatch, shares: list[Any], into: RowGradients, cache: FrozenCache | None
    ) -> None:
        """Write the gradient of each row's loss, times its share, into that row of `into`."""
        counts = [len(example.targets) for example in batch.examples]
        weights = batch.tensor(np.repeat(np.divide(shares, counts), counts), torch.float32)
        if self._backbone.stack is None or self._backbone.own:
            self.token_losses(batch, cache).backward(weights)
            return
        before, targets = _targets(batch)
        hidden = self._backbone.forward(batch, cache)[before]
        head = self._backbone.model.get_output_embeddings()
        with torch.no_grad():
            upstream = torch.empty_like(hidden)
            for chunk in self._chunks(batch):
                # The gradient of cross-entropy is the expected output embedding less the target's.
                expected = head(hidden[chunk]).softmax(dim=1) @ head.weight
                upstream[chunk] = (expected - head.weight[targets[chunk]]) * weights[chunk, None]
        hidden.backward(upstream)

    def _chunks(self, batch: MicroBatch) -> Iterator[slice]:
        """Of the batch's target tokens. Isolated rows share none."""
        backbone, counts = self._backbone, [len(example.targets) for example in batch.examples]
        most = max(1, _LOGITS_AT_ONCE[backbone.device.type] // backbone.model.config.get_text_config().vocab_size)
        for first, end in pairwise(accumulate(counts if batch.isolated else [sum(counts)], initial=0)):
            size = math.ceil((end - first) / math.ceil((end - first) / most))
            yield from (slice(start, min(start + size, end)) for start in range(first, end, size))


def _targets(batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
    """The position before each target token, which predicts it, and the token."""
    rows = zip(batch.starts, batch.examples, strict=True)
    positions = batch.tensor(np.concatenate([np.add(example.targets, start) for start, example in rows]))
    return positions - 1, batch.ids[positions]
