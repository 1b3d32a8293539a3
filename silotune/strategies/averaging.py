"""From the sites' updates to the next weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from silotune.protocol.update import Update
from silotune.schema.settings import Server
from silotune.training.architecture import Weights

_BETAS = (0.9, 0.99)
_EPSILON = 1e-8


def mean_update(updates: Sequence[Update], head: Collection[str]) -> Weights:
    """The mean, weighted by declared size. A head row is averaged only over the sites that have its label."""
    sizes = np.array([update.size for update in updates], dtype=np.float64)
    by_row = sizes[:, None] * np.array([update.supervised for update in updates], dtype=bool)
    by_row /= np.maximum(by_row.sum(0), 1.0)
    mean = {}
    for name, first in updates[0].change.items():
        shares = by_row.reshape(len(updates), -1, *[1] * (first.ndim - 1)) if name in head else sizes / sizes.sum()
        total = np.zeros(first.shape, dtype=np.float64)
        for share, update in zip(shares, updates, strict=True):
            total += share * update.change[name]
        mean[name] = total.astype(np.float32)
    return mean


@dataclass
class ServerOptimizer:
    """Adds the mean update, or takes an Adam step along it (FedAdam; Reddi et al., 2021)."""

    settings: Server
    steps: int = 0
    moments: Weights = field(default_factory=dict)

    def apply(self, weights: Weights, update: Weights) -> Weights:
        self.steps += 1
        if self.settings.optimizer == "adam":
            update = {name: self._adam(name, change) for name, change in update.items()}
        rate = self.settings.learning_rate or (0.01 if self.settings.optimizer == "adam" else 1.0)
        return weights | {name: (weights[name] + rate * change).astype(np.float32) for name, change in update.items()}

    def _adam(self, name: str, change: np.ndarray) -> np.ndarray:
        corrected = []
        for power, beta in enumerate(_BETAS, start=1):
            key = f"{power}/{name}"
            self.moments[key] = beta * self.moments.get(key, np.float32(0)) + (1 - beta) * change**power
            corrected.append(self.moments[key] / (1 - beta**self.steps))
        return corrected[0] / (np.sqrt(corrected[1]) + _EPSILON)
