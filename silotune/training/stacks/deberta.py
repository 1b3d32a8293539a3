"""DeBERTa-v3, whose attention also scores each query and each key against the distance between the two."""

from functools import cached_property
from typing import Any

import torch

from silotune.training.packing import MicroBatch


class DebertaStack:
    def __init__(self, model: Any, fills_masks: bool, per_token: bool) -> None:
        self._model, self._fills_masks, self._per_token = model, fills_masks, per_token
        self._encoder = model.base_model.encoder
        self.depth = len(self._encoder.layer)

    @staticmethod
    def suits(config: Any) -> bool:
        """Version 3 has the model type of version 2, but not its convolution across tokens."""
        return (
            config.model_type == "deberta-v2"
            and config.relative_attention
            and getattr(config, "share_att_key", False)
            and sorted(config.pos_att_type or ()) == ["c2p", "p2c"]
            and not getattr(config, "conv_kernel_size", 0)
        )

    def embed(self, batch: MicroBatch) -> torch.Tensor:
        return self._model.base_model.embeddings(batch.ids[None], batch.type_ids[None], batch.positions[None])[0]

    def block(self, index: int, hidden: torch.Tensor, batch: MicroBatch, pool: bool) -> torch.Tensor:
        layer = self._encoder.layer[index]
        attended = self._attend(layer.attention.self, hidden, batch)
        if pool:
            hidden, attended = batch.read(hidden, causal=False), batch.read(attended, causal=False)
        hidden = layer.attention.output(attended, hidden)
        return layer.output(layer.intermediate(hidden), hidden)

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._fills_masks:
            return self._model.cls.predictions.transform(hidden)
        return hidden if self._per_token else self._model.pooler(hidden[:, None])

    def _attend(self, attention: Any, hidden: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        def heads(values: torch.Tensor) -> torch.Tensor:
            return values.unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)

        if "buckets" not in batch.memo:
            batch.memo["buckets"] = batch.tensor(self._buckets)
        table, buckets, zero = self._encoder.get_rel_embedding(), batch.memo["buckets"], len(self._buckets) // 2
        projections = (attention.query_proj, attention.key_proj, attention.value_proj)
        blocks = (map(heads, batch.blocks(project(hidden))) for project in projections)
        outputs, first = [], 0
        for run, query, key, value in zip(batch.runs, *blocks, strict=True):
            rows, first = range(first, first + run.rows), first + run.rows
            # Distances that share a bucket are kept apart. A GPU would add up their gradients in no fixed order.
            distances = table[buckets[zero - run.width : zero + run.width + 1]]
            scores = query @ key.mT
            scores = scores + _by_position(query @ heads(_each(attention.key_proj, distances[1:].flip(0), rows)).mT)
            scores = scores + _by_position(key @ heads(_each(attention.query_proj, distances[:-1], rows)).mT).mT
            scores = scores * (3 * query.shape[3]) ** -0.5
            if run.real is not None:
                scores = scores.where(run.real[:, None, None, :], -torch.inf)
            outputs.append((scores.softmax(3) @ value).transpose(1, 2).flatten(2).flatten(0, 1))
        return batch.joined(outputs)

    @cached_property
    def _buckets(self) -> torch.Tensor:
        """For each distance from a key forward to a query, its row in the table. Distance zero is in the middle."""
        queries, rows = self._model.config.max_position_embeddings + 1, self._encoder.rel_embeddings.num_embeddings
        forward = self._encoder.get_rel_pos(torch.empty(1, 0), torch.empty(queries, 0)).flatten()
        return (torch.cat([-forward[1:].flip(0), forward]) + rows // 2).clamp(0, rows - 1)


def _each(project: Any, distances: torch.Tensor, rows: range) -> torch.Tensor:
    """[rows or 1, distances, hidden]. All rows get the same values, but an adapter needs each row's own gradient."""
    if not (hasattr(project, "context") and torch.is_grad_enabled()):
        return project(distances)[None]
    projected = []
    for row in rows:
        with project.context.owned_by(row):
            projected.append(project(distances))
    return torch.stack(projected)


def _by_position(scores: torch.Tensor) -> torch.Tensor:
    """From [..., n, 2n], by the offsets from -n to n - 1, to [..., n, n], by the positions at those offsets."""
    width = scores.shape[-2]
    return scores.flatten(-2)[..., width:].unflatten(-1, (width, -1))[..., :width]
