"""Reading through noise on the hidden states, with the public language model as the prior."""

import math

import torch
from torch.nn.functional import linear
from transformers import DynamicCache

from silotune.split.attacks.knowledge import Knowledge

_BEAMS = 4
# Inserted tokens and filling follow no context, so word frequency keeps a share of the prior.
_UNPREDICTABLE = 0.2


@torch.no_grad()
def likeliest_texts(knowledge: Knowledge, hidden: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    """A beam search for the tokens behind [texts, positions, width], each text from its `first` token on."""
    layers, (count, length, _) = knowledge.layers, hidden.shape
    # In even coordinates the noise has variance 1, so this is the Gaussian log-likelihood, less a constant.
    fits = knowledge.even(hidden) @ knowledge.table.T - knowledge.half_squares
    usual = knowledge.prior.softmax(0) * _UNPREDICTABLE
    ids, cache = first.repeat_interleave(_BEAMS)[:, None], DynamicCache()
    scores = torch.tensor([0.0] + [-math.inf] * (_BEAMS - 1)).repeat(count, 1)
    for at in range(1, length):
        states = layers.run(range(knowledge.depth), layers.embed(ids[:, -1:], at - 1), cache=cache, offset=at - 1)
        logits = linear(layers.finish(states[:, 0]), layers.output_weights[: knowledge.size]).float().cpu()
        prior = usual.add(logits.softmax(1), alpha=1 - _UNPREDICTABLE).log_().view(count, _BEAMS, -1)
        scores, best = (prior + scores[..., None] + fits[:, at, None]).flatten(1).topk(_BEAMS)
        parents = (best // knowledge.size + _BEAMS * torch.arange(count)[:, None]).flatten()
        ids = torch.column_stack([ids[parents], best.flatten() % knowledge.size])
        cache.reorder_cache(parents)
    return ids[::_BEAMS]
