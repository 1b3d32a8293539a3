"""The classification head and the gradients of its losses."""

from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from silotune.data.record import UNSUPERVISED, Example
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.spec import Recipe
from silotune.training.backbone import Backbone
from silotune.training.cache import FrozenCache
from silotune.training.hardware import to_device
from silotune.training.head_basis import Centre, HeadBasis
from silotune.training.lora import RowGradients
from silotune.training.packing import MicroBatch
from silotune.training.weights import flatten, initial_weights, view

# The size of the adapters' gradient, where the head's is 1, before the job's noise scales apply.
ADAPTERS = 0.5

_responses: WeakKeyDictionary[Backbone, float] = WeakKeyDictionary()


class Classifier:
    """A linear head, trained in a basis in which all models' features look alike.

    The adapters' gradient grows with the head's weights, and would soon crowd the head out of the clipping norm. So
    under DP-SGD it is multiplied by a factor that holds their shares steady. The factor comes from public text and
    the current weights, and is the same for every unit.

    Under label words the head is a change, and the model's own scores for the words are added to what it gives.
    """

    def __init__(self, backbone: Backbone, recipe: Recipe, centre: Centre | None = None) -> None:
        self._backbone, self._own = backbone, backbone.word_rows
        self._multi_label = backbone.architecture.task == "multi-label"
        self._slots = [slot for slot in backbone.architecture.slots if slot.kind == "head"]
        self._weights = [recipe.training.class_weights.get(label, 1.0) for label in recipe.labels]
        self._positive_weights = to_device(torch.tensor(self._weights), backbone.device)
        public = HeadBasis.public(self._slots, backbone.probe_features)
        self.basis = HeadBasis.centred(self._slots, centre) if centre else public
        balanced = mechanism_of(recipe).clips_units and not backbone.architecture.head_only
        if balanced and backbone not in _responses:
            _responses[backbone] = self._measure_response(public)
        self.response = _responses[backbone] * float(public.spread / self.basis.spread) if balanced else None
        """The typical norm of new adapters' gradient under a head row of norm 1, where they are clipped with it."""

    def enter(self, flat: torch.Tensor) -> torch.Tensor:
        """From an ordinary head to the trainer's coordinates."""
        return self.basis.enter(flat)

    def leave(self, flat: torch.Tensor) -> torch.Tensor:
        return self.basis.leave(flat)

    def weight(self, example: Example) -> float:
        """In (0, 1]. Applied after clipping, which would otherwise cancel it."""
        label = example.record.label
        return 1.0 if label is None else self._weights[label] / max(self._weights)

    def logits(self, flat: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        return self._with_own(self.basis.inputs(features) @ self.basis.matrix(flat).to(features).T, features)

    def _with_own(self, scores: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """From the head's scores to the logits."""
        return self._own.capped(scores + self._own(features)) if self._own else scores

    def head_gradient(
        self, matrix: torch.Tensor, features: torch.Tensor, examples: Sequence[Example]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's gradient by the basis's `matrix`, as the two factors of an outer product."""
        inputs = self.basis.inputs(features)
        logits = self._with_own(inputs @ matrix.T, features)
        errors = self._errors(logits, examples)
        return errors * self._own.slope(logits) if self._own else errors, inputs

    def _errors(self, logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        """The gradient of each row's loss by its logits. Here multi-label class weights apply."""
        records = [example.record for example in examples]
        if not self._multi_label:
            labels = to_device(torch.tensor([[record.label] for record in records]), logits.device)
            return logits.softmax(1).scatter_add_(1, labels, logits.new_full(labels.shape, -1.0))
        flags = to_device(torch.tensor([record.flags for record in records]), logits.device)
        missed = -self._positive_weights.to(logits) * (-logits).sigmoid()
        return missed.where(flags == 1, logits.sigmoid()).where(flags != UNSUPERVISED, 0.0)

    def backward(
        self, flat: torch.Tensor, batch: MicroBatch, shares: list[float], into: RowGradients, cache: FrozenCache | None
    ) -> None:
        """Write the gradient of each row's loss, times its share, into that row of `into`."""
        features, matrix = self._backbone.forward(batch, cache).float(), self.basis.matrix(flat)

        def gradients(rows: slice) -> tuple[torch.Tensor, ...]:
            errors, inputs = self.head_gradient(matrix, features[rows].detach(), batch.examples[rows])
            errors = errors * batch.tensor(shares[rows])[:, None]
            upstream = self.basis.by_features(errors @ matrix)
            return errors, inputs, upstream + errors @ self._own.weight.to(errors) if self._own else upstream

        with self._in_fp32():
            parts = [slice(row, row + 1) for row in range(len(batch))] if batch.isolated else [slice(None)]
            errors, inputs, upstream = (torch.cat(each) for each in zip(*map(gradients, parts), strict=True))
            for slot, columns in zip(self._slots, inputs.split(self._slots[0].shape[1], dim=1), strict=True):
                into.add_products(slot, errors, columns)
        if features.requires_grad:
            features.backward(upstream * self.adapter_factor(flat))

    def adapter_factor(self, flat: torch.Tensor) -> torch.Tensor | float:
        if self.response is None:
            return 1.0
        rows = view(flat, self._slots[0])
        if self._own:
            # What the words' rows have in common cancels in the softmax.
            own = self._own.weight.to(rows)
            rows = rows + (own - own.mean(0)) * self.basis.spread.to(rows)
        typical_row = rows.square().sum(1).mean().sqrt()
        return ADAPTERS / (self.response * typical_row).clamp(min=1e-6)

    def _measure_response(self, basis: HeadBasis) -> float:
        """The typical norm of new adapters' gradient under a head row of norm 1."""
        backbone, generator = self._backbone, torch.Generator().manual_seed(0)
        architecture, squares = backbone.architecture, 0.0
        flat = flatten(architecture, initial_weights(architecture, 0)).to(backbone.device)
        with backbone.adapted(flat), torch.enable_grad():
            for example in backbone.probe:
                batch = backbone.batch([example])
                backbone.context.gradients = into = RowGradients(
                    flat.new_empty(1, len(flat)), batch, defaultdict(lambda: 1.0)
                )
                inputs = self._inputs(batch, basis)
                row = torch.randn(inputs.shape, generator=generator)
                inputs.backward((row / row.norm()).to(backbone.device))
                squares += into.finish(architecture.slots).square().sum().item()
        return (squares / len(backbone.probe)) ** 0.5

    def _inputs(self, batch: MicroBatch, basis: HeadBasis) -> torch.Tensor:
        features = self._backbone.forward(batch).float()
        with self._in_fp32():
            return basis.inputs(features)

    def _in_fp32(self) -> torch.autocast:
        """Also under mixed precision, where taking away the common direction would leave mostly rounding."""
        return torch.autocast(self._backbone.device.type, enabled=False)
