"""Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

import torch
from torch.nn.functional import rms_norm

from silotune.training.packing import MicroBatch
from silotune.training.stacks.attention import attend


class LlamaStack:
    def __init__(self, model: Any) -> None:
        self._base = model.base_model
        self._window = model.config.sliding_window if model.config.model_type == "mistral" else None
        self.depth = len(self._base.layers)

    def embed(self, batch: MicroBatch) -> torch.Tensor:
        return self._base.embed_tokens(batch.ids)

    def block(self, index: int, hidden: torch.Tensor, batch: MicroBatch, pool: bool) -> torch.Tensor:
        layer = self._base.layers[index]
        attention = layer.self_attn
        normed = _norm(layer.input_layernorm, hidden)
        query, key, value = (
            project(normed).unflatten(1, (-1, attention.head_dim))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
        cos, sin = self._angles(hidden, batch)
        query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        window = getattr(attention, "sliding_window", self._window)
        attended = attend(query, key, value, batch, attention.scaling, causal=True, window=window)
        if pool:
            hidden, attended = batch.read(hidden, causal=True), batch.read(attended, causal=True)
        hidden = hidden + attention.o_proj(attended)
        return hidden + layer.mlp(_norm(layer.post_attention_layernorm, hidden))

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        return _norm(self._base.norm, hidden)

    def _angles(self, hidden: torch.Tensor, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        if "angles" not in batch.memo:
            cos, sin = (angle[0, :, None] for angle in self._base.rotary_emb(hidden, batch.positions[None]))
            # With the sign in the sine, rotating the halves is a plain roll.
            first, second = sin.chunk(2, dim=-1)
            batch.memo["angles"] = cos, torch.cat([-first, second], dim=-1)
        return batch.memo["angles"]


def _rotate(heads: torch.Tensor, cos: torch.Tensor, signed_sin: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, dims=-1), signed_sin)


def _norm(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    return rms_norm(hidden, hidden.shape[-1:], module.weight, module.variance_epsilon)
