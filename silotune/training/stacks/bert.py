"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch.nn.functional import gelu, layer_norm, linear

from silotune.training.packing import MicroBatch
from silotune.training.stacks.attention import attend

MEAN_GAIN = 64.0
"""How far the mean of the tokens outweighs the first token, which the last layer's residual path adds to it."""


@dataclass(frozen=True)
class Names:
    """Where a family keeps its modules."""

    layers: str
    dense: str
    transform: tuple[str | Callable[[torch.Tensor], torch.Tensor], ...]
    """The steps between the last layer and the output layer of the masked language model."""
    squash: Callable[[torch.Tensor], torch.Tensor] = torch.tanh
    positions_follow_padding: bool = False
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    mix: str = "attention.output.dense"
    first_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    activation: str = "intermediate.intermediate_act_fn"
    down: str = "output.dense"
    second_norm: str = "output.LayerNorm"


_ROBERTA = Names(
    "roberta.encoder.layer",
    "classifier.dense",
    ("lm_head.dense", gelu, "lm_head.layer_norm"),
    positions_follow_padding=True,
)
ENCODERS = {
    "bert": Names("bert.encoder.layer", "bert.pooler.dense", ("cls.predictions.transform",)),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": Names(
        "distilbert.transformer.layer",
        "pre_classifier",
        ("vocab_transform", "activation", "vocab_layer_norm"),
        torch.relu,
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        mix="attention.out_lin",
        first_norm="sa_layer_norm",
        up="ffn.lin1",
        activation="ffn.activation",
        down="ffn.lin2",
        second_norm="output_layer_norm",
    ),
}


class BertStack:
    def __init__(self, model: Any, mean_pooling: bool, fills_masks: bool, per_token: bool) -> None:
        self._names = names = ENCODERS[model.config.model_type]
        self._layers = attrgetter(names.layers)(model)
        self._dense = None if fills_masks or per_token else attrgetter(names.dense)(model)
        steps = names.transform if fills_masks else ()
        self._transform = [attrgetter(step)(model) if isinstance(step, str) else step for step in steps]
        self._embeddings = model.base_model.embeddings
        self._heads = model.config.num_attention_heads
        self._pad = model.config.pad_token_id
        self._mean_pooling = mean_pooling
        self.depth = len(self._layers)

    def embed(self, batch: MicroBatch) -> torch.Tensor:
        inputs = {"input_ids": batch.ids[None], "position_ids": self._positions(batch)[None]}
        if hasattr(self._embeddings, "token_type_embeddings"):
            inputs["token_type_ids"] = batch.type_ids[None]
        return self._embeddings(**inputs)[0]

    def _positions(self, batch: MicroBatch) -> torch.Tensor:
        """RoBERTa counts from its padding id, and skips that token also where a text spells it out."""
        if not self._names.positions_follow_padding:
            return batch.positions
        counted = (batch.ids != self._pad).long()
        total, starts = counted.cumsum(0), torch.arange(len(counted), device=counted.device) - batch.positions
        return (total - (total - counted)[starts]) * counted + self._pad

    def block(self, index: int, hidden: torch.Tensor, batch: MicroBatch, pool: bool) -> torch.Tensor:
        names = self._names

        def part(name: str) -> Any:
            return attrgetter(name)(self._layers[index])

        kept = batch.read(hidden, causal=False) if pool else hidden
        if pool and self._mean_pooling:
            # What the last layer computes once `pooling.py` has made it a pooling layer, without its matrix products.
            pooled = kept + MEAN_GAIN * batch.mean(hidden)
            for norm in (names.first_norm, names.second_norm):
                pooled = layer_norm(pooled, pooled.shape[1:], eps=part(norm).eps)
            return pooled
        query = part(names.query)(kept).unflatten(1, (self._heads, -1))
        key = part(names.key)(hidden).unflatten(1, (self._heads, -1))
        value = part(names.value)(hidden).unflatten(1, (self._heads, -1))
        mixed = part(names.mix)(attend(query, key, value, batch, query.shape[2] ** -0.5, causal=False))
        kept = part(names.first_norm)(mixed + kept)
        return part(names.second_norm)(part(names.down)(part(names.activation)(part(names.up)(kept))) + kept)

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._dense is None:
            for step in self._transform:
                hidden = step(hidden)
            return hidden
        return self._names.squash(linear(hidden.float(), self._dense.weight.float(), self._dense.bias.float()))
