"""Steps with no privacy: the counterpart of `Plan` that neither clips nor adds noise."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

Row = TypeVar("Row")


class PlainPlan:
    """Walks through seeded shuffles of the units, so that a run can be repeated and resumed exactly."""

    noise_deviation = 0.0

    def __init__(
        self, batch_size: int, steps: int, seed: Sequence[int], first_step: int, max_rows: int | None = None
    ) -> None:
        self.steps, self._max_rows = steps, max_rows
        self._batch_size, self._seed, self._step = batch_size, list(seed), first_step

    def prepare(self, like: torch.Tensor) -> None:
        """There is no noise to draw."""

    def zeros(self, like: torch.Tensor) -> torch.Tensor:
        """There is no bound for rounding to break, and a whole model's gradient is dear to copy in float64."""
        return torch.zeros_like(like, dtype=torch.float32)

    def sample(self, units: Sequence[Sequence[Row]]) -> list[Sequence[Row]]:
        batches = max(1, len(units) // self._batch_size)
        epoch, index = divmod(self._step, batches)
        self._step += 1
        order = np.random.default_rng([*self._seed, epoch]).permutation(len(units))
        chooser = np.random.default_rng([*self._seed, epoch, index + 1])
        return [self._cap(units[i], chooser) for i in order[index * self._batch_size : (index + 1) * self._batch_size]]

    def clip_and_sum(self, gradients: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """May overwrite `gradients`, which for a whole model are dear to copy."""
        return gradients[0].mul_(weights) if len(gradients) == 1 else weights @ gradients

    def add_noise(self, total: torch.Tensor) -> torch.Tensor:
        return total.div_(self._batch_size).float()

    def _cap(self, rows: Sequence[Row], chooser: np.random.Generator) -> Sequence[Row]:
        """As under privacy, so that a baseline trains on as many rows."""
        if self._max_rows is None or len(rows) <= self._max_rows:
            return rows
        return [rows[at] for at in chooser.permutation(len(rows))[: self._max_rows]]
