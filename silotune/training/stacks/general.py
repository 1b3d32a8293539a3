"""Families whose own layers can run packed rows, because they let the caller supply their attention function."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface

from silotune.training.packing import MicroBatch
from silotune.training.stacks.attention import attend

_SUPPLIED = "silotune"


@dataclass(frozen=True)
class Family:
    """Where a family's base model keeps its modules. Only attention may mix positions in its layers."""

    embeddings: str = "embed_tokens"
    layers: str = "layers"
    norm: str = "norm"
    positions: str | None = None
    """The table of position embeddings, in a family that has no rotary ones."""
    head: str | None = None
    """In an encoder, the module between the base model and the final linear layer."""


FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3"), Family()),
    "gpt2": Family("wte", "h", "ln_f", positions="wpe"),
    "modernbert": Family("embeddings", norm="final_norm", head="head"),
}


class GeneralStack:
    def __init__(self, model: Any, reads_tokens: bool) -> None:
        self._base, self._config = model.base_model, model.config
        self._family = family = FAMILIES[model.config.model_type]
        self._layers, self._norm = getattr(self._base, family.layers), getattr(self._base, family.norm)
        self._head = getattr(model, family.head) if family.head else None
        self._mean_pooling = bool(family.head) and not reads_tokens and model.config.classifier_pooling == "mean"
        self._rotary: Any = None if family.positions else self._base.rotary_emb
        self._angles_differ = self._rotary and "layer_type" in inspect.signature(self._rotary.forward).parameters
        self.depth = len(self._layers)

    @staticmethod
    def suits(config: Any) -> bool:
        """The loss applies no soft cap, and one short row cannot be relied on to show that a cap is missing."""
        caps = (getattr(config, name, None) for name in ("final_logit_softcapping", "attn_logit_softcapping"))
        return config.model_type in FAMILIES and not any(caps)

    def embed(self, batch: MicroBatch) -> torch.Tensor:
        hidden, positions = getattr(self._base, self._family.embeddings)(batch.ids), self._family.positions
        return hidden + getattr(self._base, positions)(batch.positions) if positions else hidden

    def block(self, index: int, hidden: torch.Tensor, batch: MicroBatch, pool: bool) -> torch.Tensor:
        if pool and not self._mean_pooling:
            return self._read(index, hidden, batch)
        hidden = self._run(index, hidden, batch, partial(_within_rows, batch))
        return batch.mean(self._norm(hidden)).to(hidden.dtype) if pool else hidden

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden if self._mean_pooling else self._norm(hidden)
        return self._head(hidden) if self._head else hidden

    def _read(self, index: int, hidden: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        """All tokens go as far as attention. The layer then starts again, with only those that the classifier reads."""
        read, attended = partial(batch.read, causal=self._head is None), []

        def stop(*arguments: Any, **options: Any) -> torch.Tensor:
            attended.append(read(_within_rows(batch, *arguments, **options)))
            raise _Attended

        with suppress(_Attended):
            self._run(index, hidden, batch, stop)
        return self._run(index, read(hidden), batch, lambda *_, **__: attended[0])

    def _run(
        self, index: int, hidden: torch.Tensor, batch: MicroBatch, attention: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        options: dict[str, Any] = {"attention_mask": None, "supplied_attention": attention}
        if self._rotary:
            options["position_embeddings"] = [each[:, : len(hidden)] for each in self._angles(index, hidden, batch)]
        # Only for this call, since the same model also runs stock passes. Checkpointing repeats the whole call.
        stock, self._config._attn_implementation = self._config._attn_implementation, _SUPPLIED
        try:
            return self._layers[index](hidden[None], **options).squeeze(0)
        finally:
            self._config._attn_implementation = stock

    def _angles(self, index: int, hidden: torch.Tensor, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        kind = [self._config.layer_types[index]] if self._angles_differ else []
        if (key := f"angles {kind}") not in batch.memo:
            batch.memo[key] = self._rotary(hidden, batch.positions[None], *kind)
        return batch.memo[key]


class _Attended(Exception):
    """Leaves a layer once its attention is known."""


def _within_rows(
    batch: MicroBatch, module: Any, *heads: torch.Tensor, scaling: float, sliding_window: int | None = None, **_: Any
) -> torch.Tensor:
    # Otherwise a row's strides, which may choose its kernel, would depend on the size of the pass.
    query, key, value = (each.squeeze(0).transpose(0, 1).contiguous() for each in heads)
    return attend(query, key, value, batch, scaling, causal=module.is_causal, window=sliding_window)


def _call_supplied(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    supplied_attention: Callable[..., torch.Tensor],
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size], as transformers expects."""
    return supplied_attention(module, query, key, value, **options).unflatten(1, (query.shape[1], -1))[None], None


AttentionInterface.register(_SUPPLIED, _call_supplied)
