"""GPT-2."""

from typing import Any

import torch

from silotune.training.packing import MicroBatch
from silotune.training.stacks.attention import attend


class Gpt2Stack:
    def __init__(self, model: Any) -> None:
        self._base = model.base_model
        self.depth = len(self._base.h)

    def embed(self, batch: MicroBatch) -> torch.Tensor:
        return self._base.wte(batch.ids) + self._base.wpe(batch.positions)

    def block(self, index: int, hidden: torch.Tensor, batch: MicroBatch, pool: bool) -> torch.Tensor:
        layer = self._base.h[index]
        attention = layer.attn
        query, key, value = attention.c_attn(layer.ln_1(hidden)).unflatten(1, (3, -1, attention.head_dim)).unbind(1)
        attended = attend(query, key, value, batch, attention.scaling, causal=True)
        if pool:
            hidden, attended = batch.read(hidden, causal=True), batch.read(attended, causal=True)
        hidden = hidden + attention.c_proj(attended)
        return hidden + layer.mlp(layer.ln_2(hidden))

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._base.ln_f(hidden)
