"""Attention as plain matrix products, a row at a time.

On a CPU in bf16 this is several times faster than PyTorch's fused kernel, for rows of a few hundred tokens. A row is
padded to a width that follows from its length, so that the library compiles few kernels.
"""

from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from silotune.training.packing import MicroBatch

LONGEST = 512
"""The scores of longer rows would take too much memory."""

_STEP = 16


class _Layout:
    """Lays [tokens, heads, size] out as one padded [heads, width, size] block for each row, and back."""

    def __init__(self, batch: MicroBatch, heads: int) -> None:
        self._tokens, self._heads = batch.tokens, heads
        self.widths = [length + -length % _STEP for length in batch.lengths]
        rows = zip(accumulate(self.widths, initial=0), batch.lengths, self.widths, strict=False)
        places = [np.add.outer(start * heads + np.arange(n), width * np.arange(heads)) for start, n, width in rows]
        self._places = batch.tensor(np.concatenate(places).ravel())

    @staticmethod
    def of(batch: MicroBatch, heads: int) -> "_Layout":
        if (key := f"layout {heads}") not in batch.memo:
            batch.memo[key] = _Layout(batch, heads)
        return batch.memo[key]

    def padded(self, values: torch.Tensor) -> torch.Tensor:
        size = values.shape[-1]
        used = values.reshape(-1, size)[: len(self._places)]
        return values.new_zeros(self._heads * sum(self.widths), size).index_copy_(0, self._places, used)

    def packed(self, padded: torch.Tensor) -> torch.Tensor:
        values = padded.new_empty(self._tokens * self._heads, padded.shape[1])
        torch.index_select(padded, 0, self._places, out=values[: len(self._places)])
        values[len(self._places) :] = 0.0
        return values.unflatten(0, (self._tokens, self._heads))

    def blocks(self, padded: torch.Tensor, groups: int) -> list[torch.Tensor]:
        """Query heads that share a key head lie one after another, as if they were further positions."""
        parts = padded.split([self._heads * width for width in self.widths])
        return [part.view(groups, -1, padded.shape[1]) for part in parts]


class PlainAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        batch: MicroBatch,
        scale: float,
        causal: bool,
        window: int | None,
    ) -> torch.Tensor:
        groups = key.shape[1]
        asking, offering = _Layout.of(batch, query.shape[1]), _Layout.of(batch, groups)
        query, key, value = asking.padded(query * scale), offering.padded(key), offering.padded(value)
        mixed, weights = torch.empty_like(query), []
        blocks = (
            *(asking.blocks(x, groups) for x in (query, mixed)),
            *(offering.blocks(x, groups) for x in (key, value)),
        )
        for length, q, out, k, v in zip(batch.lengths, *blocks, strict=True):
            scores, width = torch.bmm(q, k.mT), k.shape[1]
            if causal or window:
                scores.view(-1, width, width).add_(_bias(width, causal, window, scores.dtype))
            if length < width and not causal:
                # A finite value, so that a padding token whose window holds no real one still has weights.
                scores[:, :, length:] = torch.finfo(scores.dtype).min
            weights.append(scores.softmax(2))
            torch.bmm(weights[-1], v, out=out)
        ctx.layouts, ctx.scale, ctx.groups = (asking, offering), scale, groups
        ctx.save_for_backward(query, key, value, *weights)
        return asking.packed(mixed)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (asking, offering), (query, key, value, *weights) = ctx.layouts, ctx.saved_tensors
        by_query, by_key, by_value = (torch.empty_like(each) for each in (query, key, value))
        blocks = (
            *(asking.blocks(x, ctx.groups) for x in (query, by_query, asking.padded(upstream))),
            *(offering.blocks(x, ctx.groups) for x in (key, by_key, value, by_value)),
        )
        for weight, q, by_q, above, k, by_k, v, by_v in zip(weights, *blocks, strict=True):
            torch.bmm(weight.mT, above, out=by_v)
            by_score = torch.ops.aten._softmax_backward_data(torch.bmm(above, v.mT), weight, 2, weight.dtype)
            torch.bmm(by_score, k, out=by_q)
            torch.bmm(by_score.mT, q, out=by_k)
        return asking.packed(by_query).mul_(ctx.scale), offering.packed(by_key), offering.packed(by_value), *[None] * 4


@lru_cache(maxsize=2 * LONGEST // _STEP)
def _bias(width: int, causal: bool, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    reach = window or width
    seen = torch.ones(width, width, dtype=torch.bool).triu_(1 - reach).tril_(0 if causal else reach - 1)
    return torch.zeros(width, width, dtype=dtype).masked_fill_(~seen, -torch.inf)
