"""LoRA's A for private generation, fitted to the frozen model on built-in public text. No site's data reaches it.

A random A mostly sees the one direction that all tokens share, and a few layers take most of the clipping norm. A step
that is safe for those then teaches the rest nothing. A fitted A reads the main directions of its layer's input, all
equally loudly, and every layer gets the same share of a token's gradient.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from silotune.schema.spec import Recipe
from silotune.training.architecture import Architecture, Slot, Weights
from silotune.training.cache import FrozenCache
from silotune.training.learner import Learner
from silotune.training.lora import RowGradients
from silotune.training.weights import flatten, has_adapters

TOKEN_GRADIENT = 2.0
"""The root mean square of one public token's gradient for all the Bs. The mean over an answer is then near the default
clipping norm, and one step size suits models of any scale."""

_CACHE_MB = 64
# Public text may hardly reach a direction or a layer that real text does. Raising it to full size would be unstable.
_LEAST_VARIANCE, _LEAST_POWER = 1e-4, 1e-2


def needs_fitting(recipe: Recipe, architecture: Architecture, weights: Weights) -> bool:
    """While every B is zero, replacing A changes nothing that the model does."""
    by_rule = recipe.stages is not None and recipe.traits.generates and not recipe.has_own_optimizer("adapters")
    return by_rule and not has_adapters(architecture, weights)


def fitted_a(learner: Learner, weights: Weights) -> Weights:
    """Every A. Sites find the same ones to within rounding, so the first round's sum can already use them."""
    architecture, seen = learner.architecture, _on_public_text(learner, weights)
    fitted, powers = {}, {}
    for a, b in zip(architecture.slots[::2], architecture.slots[1::2], strict=True):
        if not seen[a.name]:
            fitted[a.name], powers[a.name] = torch.zeros(a.shape), 0.0
            continue
        # A text's first token is unlike all others, and in many models it is hundreds of times as large.
        inputs = torch.cat([each[1:] for each in seen[a.name]]).float()
        fitted[a.name] = _whitening(inputs, torch.tensor(weights[a.name]))
        loudness = (torch.cat(seen[a.name]).float() @ fitted[a.name].T).square().sum(1)
        powers[a.name] = float((loudness * torch.cat(seen[b.name])).mean())
    floor = max(_LEAST_POWER * float(np.median([*powers.values()])), 1e-30)
    share = TOKEN_GRADIENT / architecture.scaling / len(fitted) ** 0.5
    return {name: (a * share / max(powers[name], floor) ** 0.5).numpy() for name, a in fitted.items()}


def _whitening(inputs: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
    """The inputs' principal directions, each scaled to a mean square of 1.

    Rounding can flip those directions or swap them. Turning them to face the A that was `drawn` undoes that.
    """
    _, sizes, directions = torch.linalg.svd(inputs, full_matrices=False)
    variances, directions = sizes[: len(drawn)].square() / len(inputs), directions[: len(drawn)]
    left, _, right = torch.linalg.svd(drawn @ directions.T, full_matrices=False)
    floor = max(_LEAST_VARIANCE * float(variances[:1].sum()), 1e-30)
    return left @ right @ (directions / variances.clamp(min=floor).sqrt()[:, None])


class _Recording(RowGradients):
    """Keeps, for each token, the input of every A and the squared norm of the gradient at every B's output."""

    def __init__(self) -> None:
        self.seen: defaultdict[str, list[torch.Tensor]] = defaultdict(list)

    def add_products(
        self, slot: Slot, left: torch.Tensor, right: torch.Tensor, factor: float = 1.0, owner: int | None = None
    ) -> None:
        self.seen[slot.name].append((right if slot.kind == "a" else right.float().square().sum(1)).detach().cpu())


def _on_public_text(learner: Learner, weights: Weights) -> defaultdict[str, list[torch.Tensor]]:
    backbone, into, cache = learner.backbone, _Recording(), FrozenCache(_CACHE_MB)
    rows = [replace(row, targets=tuple(range(2, len(row.ids)))) for row in backbone.probe]
    if backbone.streamed:
        backbone.frozen.fill(rows, False, cache)
    flat = flatten(learner.architecture, weights).to(backbone.device)
    with backbone.adapted(flat), torch.enable_grad():
        backbone.context.gradients = into
        for row in rows:
            # A row's loss is a mean over its tokens, and this share makes it their sum.
            learner.objective.backward(flat, backbone.batch([row]), [float(len(row.targets))], into, cache)
    return into.seen
