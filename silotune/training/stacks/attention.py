"""Attention within each row of a micro-batch, and never across rows."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from silotune.training.packing import MicroBatch, Run
from silotune.training.stacks.plain_attention import LONGEST, PlainAttention


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    batch: MicroBatch,
    scale: float,
    *,
    causal: bool,
    window: int | None = None,
) -> torch.Tensor:
    """From [tokens, heads, size] to [tokens, heads * size]. `query` may instead hold one position for each row.

    A token sees those that are less than `window` positions away. That needs a query for every token.
    """
    pooled = len(query) != len(key)
    plain = (
        query.is_cpu and query.dtype == key.dtype == value.dtype == torch.bfloat16 and query.shape[2] == value.shape[2]
    )
    if plain and not pooled and batch.widths == batch.lengths and max(batch.lengths) <= LONGEST:
        return PlainAttention.apply(query, key, value, batch, scale, causal, window).flatten(1)
    if pooled:
        queries = list(query[: len(batch)].unsqueeze(1).split([run.rows for run in batch.runs]))
    else:
        queries = batch.blocks(query)
    outputs = []
    for run, q, k, v in zip(batch.runs, queries, batch.blocks(key), batch.blocks(value), strict=True):
        mask = _mask(run, causal, window, query.device)
        output = scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=mask,
            is_causal=causal and mask is None,
            scale=scale,
            enable_gqa=q.shape[2] != k.shape[2],
        )
        outputs.append(output.transpose(1, 2).flatten(2).flatten(0, 1))
    return batch.in_slots(torch.cat(outputs)) if pooled else batch.joined(outputs)


def _mask(run: Run, causal: bool, window: int | None, device: torch.device) -> torch.Tensor | None:
    # Padding is on the right, where causal attention never looks.
    real = None if causal or run.real is None else run.real[:, None, None, :]
    if window is None or run.width <= window:
        return real
    near = torch.ones(run.width, run.width, dtype=torch.bool, device=device).triu_(1 - window)
    near.tril_(0 if causal else window - 1)
    # A padding token sees itself, so that no query is left with nothing.
    return near if real is None else near & real | torch.eye(run.width, dtype=torch.bool, device=device)
