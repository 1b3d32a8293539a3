"""The head that reads one vector for a text, and the gradients of its losses."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn.functional import pad

from silotune.data.record import Example
from silotune.data.windows import sharpness
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.spec import Recipe
from silotune.tasks import head_task
from silotune.tasks.base import Outputs
from silotune.training.backbone import Backbone
from silotune.training.cache import FrozenCache
from silotune.training.hardware import to_device
from silotune.training.head_basis import Centre, HeadBasis
from silotune.training.lora import RowGradients
from silotune.training.packing import MicroBatch
from silotune.training.weights import flatten, initial_weights, view

# The size of the adapters' gradient, where the head's is 1, before the job's noise scales apply.
ADAPTERS = 0.5

Share = float | torch.Tensor
"""A row's share of its unit's loss. For a window of a longer text, the gradient by its logits instead."""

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
        self._task, self._sharpness = head_task(recipe), sharpness(recipe.range)
        self._slots = [slot for slot in backbone.architecture.slots if slot.kind == "head"]
        self._weights = [recipe.training.class_weights.get(label, 1.0) for label in recipe.labels]
        self._label_weights = to_device(torch.tensor(self._weights), backbone.device)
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
        return self._logits(self.basis.inputs(features) @ self.basis.matrix(flat).to(features).T, features)

    def text_logits(self, flat: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """[1, outputs], from the features of a text's windows."""
        return self._pooled(self.logits(flat, features))[0]

    def outputs(self, flat: torch.Tensor, texts: Iterable[tuple[Example, torch.Tensor]]) -> Outputs:
        """From each text with the features of its windows."""
        features = [each for _, each in texts]
        if not features:
            return np.zeros((0, self._slots[0].shape[0]), np.float32)
        logits = self.logits(flat, torch.cat(features)).split(list(map(len, features)))
        return torch.cat([self._pooled(each)[0] for each in logits]).numpy()

    def _logits(self, scores: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """From the scores in the basis."""
        return self._own.capped(scores + self._own(features)) if self._own else scores * self._slots[0].gain

    def _pooled(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """From [windows, outputs] to [1, outputs], with each window's part in each output."""
        if len(logits) == 1:
            return logits, 1.0
        sharp = self._sharpness * self._against_the_usual(logits)
        return (sharp.logsumexp(0, keepdim=True) - math.log(len(logits))) / self._sharpness, sharp.softmax(0)

    def _against_the_usual(self, logits: torch.Tensor) -> torch.Tensor:
        """What the classes' logits have in common says nothing, and must not choose between the windows.

        Of two classes the first is the usual one. So one window can speak for the second, and none against it.
        """
        if not self._task.traits.exclusive:
            return logits
        return logits - (logits[:, :1] if logits.shape[1] == 2 else logits.mean(1, keepdim=True))

    def _before_the_usual(self, errors: torch.Tensor) -> torch.Tensor:
        """From a gradient by the result of `_against_the_usual` to that by its input."""
        if self._task.traits.exclusive and errors.shape[1] == 2:
            return torch.cat([-errors[:, 1:], errors[:, 1:]], dim=1)
        return self._against_the_usual(errors)

    def head_gradient(
        self, matrix: torch.Tensor, features: torch.Tensor, examples: Sequence[Example]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's gradient by the basis's `matrix`, as the two factors of an outer product."""
        inputs = self.basis.inputs(features)
        # Only the head's stage, which works in float64, puts several isolated rows into one product.
        scores = _aligned_product(inputs, matrix) if inputs.dtype == torch.float64 else inputs @ matrix.T
        logits = self._logits(scores, features)
        errors = self._task.errors(logits, examples, self._label_weights)
        return errors * self._own.slope(logits) if self._own else errors, inputs

    def text_gradient(
        self, matrix: torch.Tensor, features: torch.Tensor, example: Example
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The same for one text, as a sum of such products over all the positions of its windows."""
        if not example.more:
            return self.head_gradient(matrix, features, [example])
        inputs = self.basis.inputs(features)
        logits, parts = self._pooled(self._logits(inputs @ matrix.T, features))
        return self._before_the_usual(self._task.errors(logits, [example], self._label_weights) * parts), inputs

    def window_shares(
        self, flat: torch.Tensor, example: Example, share: float, features: Callable[[], torch.Tensor]
    ) -> Sequence[Share]:
        """A long text is read twice: first whole, with no gradients, and then a few windows at a time. So memory does
        not grow with the text."""
        if not example.more:
            return [share]
        with self._in_fp32():
            return (self.text_gradient(self.basis.matrix(flat), features(), example)[0] * share).split(1)

    def backward(
        self, flat: torch.Tensor, batch: MicroBatch, shares: list[Share], into: RowGradients, cache: FrozenCache | None
    ) -> None:
        """Write the gradient of each row's loss, times its share, into that row of `into`."""
        features, matrix = self._backbone.forward(batch, cache).float(), self.basis.matrix(flat)

        def gradients(rows: slice) -> tuple[torch.Tensor, ...]:
            errors, inputs = self.head_gradient(matrix, features[rows].detach(), batch.examples[rows])
            errors = errors * batch.tensor([1.0 if torch.is_tensor(each) else each for each in shares[rows]])[:, None]
            for row, given in enumerate(shares[rows]):
                if isinstance(given, torch.Tensor):
                    errors[row] = given[0]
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


def _aligned_product(inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """With a bias the rows have an odd width, and some kernels then round each by where it starts in memory."""
    wider, more = -matrix.shape[1] % 8, -len(matrix) % 8
    return (pad(inputs, (0, wider)) @ pad(matrix, (0, wider, 0, more)).T)[:, : len(matrix)].contiguous()
