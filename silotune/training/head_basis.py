"""The coordinates in which a head is trained.

A model's features share one large offset, which says nothing about the label and would use up the clipping norm. A
basis takes it away, and scales the rest to about unit spread. The map is affine, so it folds into the weights: what is
sent and saved is an ordinary linear head.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import normalize, pad

from silotune.training.architecture import Slot
from silotune.training.weights import view

# Sizes of the common direction and of the bias input, where the features' spread is 1.
_PUBLIC_CONSTANT, _CENTRED_CONSTANT = 0.3, 0.1
# Causal models vary mostly along one direction. One with more than this share of the variance is shrunk to the second.
_DOMINANT, _SHRUNK = 0.3, 0.01


@dataclass(frozen=True)
class Centre:
    """Where some features lie. It is sent as one matrix, with these three as its rows."""

    mean: torch.Tensor
    direction: torch.Tensor
    """Along which they vary most. Its squared length is its share of their variance."""
    spread: torch.Tensor

    @staticmethod
    def of(features: torch.Tensor) -> "Centre":
        features = features.double().cpu()
        mean = features.mean(0)
        _, values, directions = torch.linalg.svd(features - mean, full_matrices=False)
        length = values.norm().clamp(min=1e-6)
        return Centre(mean, directions[0] * values[0] / length, length / len(features) ** 0.5)

    @staticmethod
    def from_array(array: np.ndarray) -> "Centre":
        mean, direction, spread = torch.from_numpy(array.astype(np.float64))
        return Centre(mean, direction, spread[0].clamp(min=1e-9))

    def to_array(self) -> np.ndarray:
        return torch.stack([self.mean, self.direction, self.spread.expand(len(self.mean))]).float().numpy()


@dataclass(frozen=True)
class HeadBasis:
    slots: Sequence[Slot]
    """The head's weight, and its bias if it has one."""
    offset: torch.Tensor
    shrunk: Sequence[tuple[torch.Tensor, torch.Tensor]]
    """Orthonormal directions, each with the factor by which it is scaled."""
    spread: torch.Tensor
    constant: float
    """The input that the bias multiplies."""

    @staticmethod
    def public(slots: Sequence[Slot], features: torch.Tensor) -> "HeadBasis":
        """From the features of public text, whose mean is only roughly that of a site's."""
        mean = features.mean(0)
        spread = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
        common = mean / mean.norm().clamp(min=1e-12), (_PUBLIC_CONSTANT * spread / mean.norm()).clamp(max=1.0)
        return HeadBasis(slots, torch.zeros_like(mean), [common], spread, _PUBLIC_CONSTANT)

    @staticmethod
    def centred(slots: Sequence[Slot], centre: Centre) -> "HeadBasis":
        mean, direction, spread, shrunk = centre.mean, centre.direction, centre.spread, []
        share = direction.square().sum().clamp(max=1.0)
        if share > _DOMINANT:
            spread = spread * (1 - share + _SHRUNK).sqrt()
        if len(slots) == 1:
            # With no bias there is no offset. The mean's direction is nearly constant, and shrunk it stands in for one.
            common = normalize(mean, dim=0)
            shrunk.append((common, (_CENTRED_CONSTANT * spread / mean.norm()).clamp(max=1.0)))
            mean, direction = torch.zeros_like(mean), direction - (direction @ common) * common
        if share > _DOMINANT:
            shrunk.append((normalize(direction, dim=0), (_SHRUNK / share).sqrt()))
        return HeadBasis(slots, mean, shrunk, spread, _CENTRED_CONSTANT)

    def inputs(self, features: torch.Tensor) -> torch.Tensor:
        """What `matrix` multiplies, in the features' own type."""
        inputs = self._stretched(features - self.offset.to(features), 1) / self.spread.to(features)
        return pad(inputs, (0, len(self.slots) - 1), value=self.constant)

    def by_features(self, gradient: torch.Tensor) -> torch.Tensor:
        """From a gradient by the `inputs` to that by the features."""
        return self._stretched(gradient[:, : len(self.offset)], 1) / self.spread.to(gradient)

    def matrix(self, flat: torch.Tensor) -> torch.Tensor:
        return torch.column_stack([view(flat, slot) for slot in self.slots])

    def enter(self, flat: torch.Tensor) -> torch.Tensor:
        """A flat vector of trainable weights, with its ordinary head put into these coordinates."""
        flat = flat.clone()
        weight, *biases = (view(flat, slot) for slot in self.slots)
        for bias in biases:
            bias.add_(weight @ self.offset.to(flat)).mul_(1 / self.constant)
        weight.copy_(self._stretched(weight, -1) * self.spread.to(flat))
        for slot in self.slots:
            flat[slot.span] /= slot.gain
        return flat

    def leave(self, flat: torch.Tensor) -> torch.Tensor:
        """The inverse of `enter`. Both are linear, so they also convert a change."""
        flat = flat.clone()
        weight, *biases = (view(flat, slot) for slot in self.slots)
        weight.copy_(self._stretched(weight, 1) * (1 / self.spread.to(flat)))
        for bias in biases:
            bias.mul_(self.constant).sub_(weight @ self.offset.to(flat))
        for slot in self.slots:
            flat[slot.span] *= slot.gain
        return flat

    def _stretched(self, rows: torch.Tensor, power: int) -> torch.Tensor:
        for direction, factor in self.shrunk:
            direction, factor = direction.to(rows), factor.to(rows)
            # As a product with one output, this would be rounded differently from one row to the next.
            along = (rows * direction).sum(1, keepdim=True)
            rows = rows + ((factor if power > 0 else 1 / factor) - 1) * (along * direction)
        return rows
