"""The head of an entity task, which reads every token."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from silotune.data.record import UNTAGGED, Example
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.spec import Recipe
from silotune.training.backbone import Backbone
from silotune.training.cache import FrozenCache
from silotune.training.classifier import Classifier, Share
from silotune.training.head_basis import Centre
from silotune.training.lora import RowGradients
from silotune.training.packing import MicroBatch

ENTITY_WEIGHT = 2.0
"""Where units are clipped, the weight of a token inside an entity. Otherwise the many outside take all the norm."""


class Tagger(Classifier):
    """A text's loss is the sum over its words, divided by the root of their number."""

    def __init__(self, backbone: Backbone, recipe: Recipe, centre: Centre | None = None) -> None:
        super().__init__(backbone, recipe, centre)
        if mechanism_of(recipe).clips_units:
            self._label_weights = self._label_weights * ENTITY_WEIGHT

    def outputs(self, flat: torch.Tensor, texts: Iterable[tuple[Example, torch.Tensor]]) -> list[np.ndarray]:
        """For each text, the logits of the tokens that are judged."""
        return [self.logits(flat, features[_judged(example)].float()).numpy() for example, features in texts]

    def text_gradient(
        self, matrix: torch.Tensor, features: torch.Tensor, example: Example
    ) -> tuple[torch.Tensor, torch.Tensor]:
        errors, inputs = self.head_gradient(matrix, features, example.windows)
        return errors * _token_share(example), inputs

    def window_shares(
        self, flat: torch.Tensor, example: Example, share: float, features: Callable[[], torch.Tensor]
    ) -> Sequence[Share]:
        return [share * _token_share(example)] * len(example.windows)

    def backward(
        self, flat: torch.Tensor, batch: MicroBatch, shares: list[Share], into: RowGradients, cache: FrozenCache | None
    ) -> None:
        features, matrix = self._backbone.forward(batch, cache).float(), self.basis.matrix(flat)
        upstream = torch.zeros_like(features)
        rows = zip(*(self._backbone.rows(batch, each) for each in (features.detach(), upstream)), strict=True)
        with self._in_fp32():
            for row, (own, own_upstream) in enumerate(rows):
                errors, inputs = self.head_gradient(matrix, own, batch.examples[row : row + 1])
                errors = errors * shares[row]
                own_upstream.copy_(self.basis.by_features(errors @ matrix))
                for slot, columns in zip(self._slots, inputs.split(self._slots[0].shape[1], dim=1), strict=True):
                    into.add_products(slot, errors, columns, owner=min(row, len(into.matrix) - 1))
        if features.requires_grad:
            features.backward(upstream * self.adapter_factor(flat))


def _judged(example: Example) -> torch.Tensor:
    return torch.tensor([tag != UNTAGGED for window in example.windows for tag in window.tags])


def _token_share(example: Example) -> float:
    return max(1, sum(len(window.tags) - window.tags.count(UNTAGGED) for window in example.windows)) ** -0.5
