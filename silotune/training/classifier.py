"""The classification head and its losses."""

from collections import defaultdict
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from silotune.data.record import UNSUPERVISED, Example
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.spec import Recipe
from silotune.training.backbone import Backbone
from silotune.training.cache import FrozenCache
from silotune.training.hardware import to_device
from silotune.training.lora import RowGradients
from silotune.training.packing import MicroBatch
from silotune.training.weights import flatten, initial_weights, view

# Sizes of the common direction and of the bias input, where the features' spread is 1.
_COMMON = 0.3
_BIAS = 0.3
# The size of the adapters' gradient, where the head's is 1, before the job's noise scales apply.
_ADAPTERS = 0.5

_responses: WeakKeyDictionary[Backbone, float] = WeakKeyDictionary()


class Classifier:
    """A linear head, trained in coordinates in which all models' features look alike.

    A model's features share one large direction, which says nothing about the label and would use up the clipping
    norm. The trainer shrinks it and scales the rest to unit spread, both measured on public text. The map is linear,
    so it folds into the weights: what is sent and saved is an ordinary head.

    The adapters' gradient grows with the head's weights, and would soon crowd the head out of the clipping norm. So
    under DP-SGD it is multiplied by a factor that holds their shares steady. The factor comes from public text and
    the current weights, and is the same for every unit.
    """

    def __init__(self, backbone: Backbone, recipe: Recipe) -> None:
        self._backbone = backbone
        self._multi_label = backbone.architecture.task == "multi-label"
        self._slots = [slot for slot in backbone.architecture.slots if slot.kind == "head"]
        self._weights = [recipe.training.class_weights.get(label, 1.0) for label in recipe.labels]
        self._positive_weights = to_device(torch.tensor(self._weights), backbone.device)
        features = backbone.probe_features
        mean = features.mean(0)
        self._spread = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
        self._common = mean / mean.norm().clamp(min=1e-12)
        self._shrink = (_COMMON * self._spread / mean.norm()).clamp(max=1.0)
        balanced = mechanism_of(recipe).clips_units and not backbone.architecture.head_only
        if balanced and backbone not in _responses:
            _responses[backbone] = self._measure_response()
        self._response = _responses[backbone] if balanced else None

    def enter(self, flat: torch.Tensor) -> torch.Tensor:
        """From an ordinary head to the trainer's coordinates."""
        return self._convert(flat, 1 / self._shrink, self._spread, 1 / _BIAS)

    def leave(self, flat: torch.Tensor) -> torch.Tensor:
        return self._convert(flat, self._shrink, 1 / self._spread, _BIAS)

    def weight(self, example: Example) -> float:
        """In (0, 1]. Applied after clipping, which would otherwise cancel it."""
        label = example.record.label
        return 1.0 if label is None else self._weights[label] / max(self._weights)

    def logits(self, flat: torch.Tensor, batch: MicroBatch, cache: FrozenCache | None) -> torch.Tensor:
        return self._inputs(batch, cache) @ self._matrix(flat).T

    def losses(self, logits: torch.Tensor, batch: MicroBatch, weighted: bool = False) -> torch.Tensor:
        """One loss for each row, from that row alone."""
        records = [example.record for example in batch.examples]
        if not self._multi_label:
            return cross_entropy(logits, batch.tensor([record.label for record in records]), reduction="none")
        flags = batch.tensor([record.flags for record in records], torch.float32)
        weights = self._positive_weights if weighted else None
        each = binary_cross_entropy_with_logits(logits, flags.clamp(min=0), pos_weight=weights, reduction="none")
        return each.where(flags != UNSUPERVISED, 0.0).sum(1)

    def backward(
        self, flat: torch.Tensor, batch: MicroBatch, shares: list[float], into: RowGradients, cache: FrozenCache | None
    ) -> None:
        """Write the gradient of each row's loss, times its share, into that row of `into`."""
        inputs, matrix = self._inputs(batch, cache), self._matrix(flat)
        with self._in_fp32():
            logits = (inputs.detach() @ matrix.T).requires_grad_()
            (errors,) = torch.autograd.grad(self.losses(logits, batch, weighted=True), logits, batch.tensor(shares))
            for slot, columns in zip(self._slots, inputs.detach().split(self._slots[0].shape[1], dim=1), strict=True):
                into.add_products(slot, errors, columns)
            upstream = errors @ matrix * self.adapter_factor(flat)
        if inputs.requires_grad:
            inputs.backward(upstream)

    def adapter_factor(self, flat: torch.Tensor) -> torch.Tensor | float:
        if self._response is None:
            return 1.0
        typical_row = view(flat, self._slots[0]).square().sum(1).mean().sqrt()
        return _ADAPTERS / (self._response * typical_row).clamp(min=1e-6)

    def _measure_response(self) -> float:
        """The typical norm of new adapters' gradient under a head row of norm 1."""
        backbone, generator = self._backbone, torch.Generator().manual_seed(0)
        architecture, squares = backbone.architecture, 0.0
        flat = flatten(architecture, initial_weights(architecture, 0)).to(backbone.device)
        with backbone.adapted(flat), torch.enable_grad():
            for example in backbone.probe:
                batch = backbone.batch([example])
                backbone.context.gradients = into = RowGradients(
                    flat.new_empty(1, len(flat)), batch.runs, defaultdict(lambda: 1.0)
                )
                inputs = self._inputs(batch, None)
                row = torch.randn(inputs.shape, generator=generator)
                inputs.backward((row / row.norm()).to(backbone.device))
                squares += into.finish(architecture.slots).square().sum().item()
        return (squares / len(backbone.probe)) ** 0.5

    def _inputs(self, batch: MicroBatch, cache: FrozenCache | None) -> torch.Tensor:
        features = self._backbone.forward(batch, cache).float()
        with self._in_fp32():
            inputs = self._stretch(features, self._shrink) / self._spread
        return pad(inputs, (0, len(self._slots) - 1), value=_BIAS)

    def _in_fp32(self) -> torch.autocast:
        """Also under mixed precision, where taking away the common direction would leave mostly rounding."""
        return torch.autocast(self._backbone.device.type, enabled=False)

    def _matrix(self, flat: torch.Tensor) -> torch.Tensor:
        return torch.column_stack([view(flat, slot) for slot in self._slots])

    def _stretch(self, rows: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return rows + (factor - 1) * torch.outer(rows @ self._common, self._common)

    def _convert(self, flat: torch.Tensor, along: torch.Tensor, overall: torch.Tensor, bias: float) -> torch.Tensor:
        flat = flat.clone()
        weight = view(flat, self._slots[0])
        weight.copy_(self._stretch(weight, along) * overall)
        for slot in self._slots[1:]:
            view(flat, slot).mul_(bias)
        return flat
