"""The Gaussian mechanism. One frozen object samples, clips, adds noise and names the event to charge."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch

from silotune.privacy.clipping import clipped_sum, clipped_sum_of_products
from silotune.privacy.stream import SecureStream
from silotune.schema.messages import Event

Row = TypeVar("Row")

VARIANCE = 1
"""Of the noise in `Plan.on_grid`. Sites with different budgets scale their sums instead, so their shares are equal."""
GRID = 1024
"""Points of a release's grid in one deviation of its noise."""


class StepPlan(Protocol):
    """How each step of training turns the units' gradients into the one that is used, with privacy or without."""

    @property
    def steps(self) -> int: ...
    @property
    def noise_deviation(self) -> float: ...
    def prepare(self, like: torch.Tensor) -> None: ...
    def zeros(self, like: torch.Tensor) -> torch.Tensor: ...
    def sample(self, units: Sequence[Sequence[Row]]) -> list[Sequence[Row]]: ...
    def clip_and_sum(self, gradients: torch.Tensor, weights: torch.Tensor) -> torch.Tensor: ...
    def add_noise(self, total: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class Plan:
    """Each step is one Poisson-subsampled Gaussian release, for adding or removing one unit.

    A step is `sample`, then `clip_and_sum` over each sampled unit's gradient exactly once, then `add_noise`.
    No field may depend on the data.
    """

    size: int
    """The number of units that the site declares. The true count is never used."""
    sample_rate: float
    noise_multiplier: float
    clip_norm: float
    max_rows: int
    steps: int
    stream: SecureStream = field(default_factory=SecureStream, repr=False, compare=False)
    honest_sites: int = 1
    """How many sites, this one included, are counted on to add equal shares of the noise's variance."""
    dishonest_sites: int | None = None
    """The assumption behind a count above 1."""

    @property
    def event(self) -> Event:
        alone = Event(sample_rate=self.sample_rate, noise_multiplier=self.noise_multiplier, steps=self.steps)
        return alone.shared(self.honest_sites, self.dishonest_sites)

    @property
    def expected_batch(self) -> float:
        return self.sample_rate * self.size

    @property
    def noise_deviation(self) -> float:
        """Of each coordinate of a release."""
        return self.noise_multiplier * self.clip_norm / self.expected_batch

    def prepare(self, like: torch.Tensor) -> None:
        """Optional: start on the next release's noise while the gradients are computed."""
        self.stream.prefetch(like.numel(), like.device)

    def zeros(self, like: torch.Tensor) -> torch.Tensor:
        """An empty sum. It is in float64, so that a unit does not change how the rest is rounded."""
        return torch.zeros_like(like, dtype=torch.float64)

    def sample(self, units: Sequence[Sequence[Row]]) -> list[Sequence[Row]]:
        """Take each unit independently, and of a large unit a secret choice of its rows."""
        taken = (self.stream.uniform(len(units)) <= self.sample_rate).nonzero().flatten().tolist()
        return [self._cap(units[index]) for index in taken]

    def clip_and_sum(self, gradients: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The sum of some units' gradients, each clipped and then multiplied by its weight, at most 1."""
        return clipped_sum(gradients, self.clip_norm, weights)

    def clip_and_sum_products(self, left: torch.Tensor, right: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """As `clip_and_sum`, for gradients that are sums of outer products, and are never formed."""
        return clipped_sum_of_products(left, right, self.clip_norm, weights)

    def add_noise(self, total: torch.Tensor) -> torch.Tensor:
        """The noisy mean, in fp32. An empty batch has a total of zero and gets the same noise."""
        assert self.honest_sites == 1, "A share of the noise leaves a site only in a secure sum."
        return self.on_grid(total).float().mul_(self.noise_deviation / GRID)

    def on_grid(self, total: torch.Tensor) -> torch.Tensor:
        """The total with noise of deviation 1, in whole points of the grid.

        The total is first scaled so that one unit moves it by at most `sqrt(honest_sites) / noise_multiplier`. The
        honest sites' noise adds up to a deviation of `sqrt(honest_sites)`, so their sum has the planned multiplier.

        The last bits of a floating-point sum depend on what was added: in fp32 they show whether the total was zero.
        So the sum is taken in float64, and rounded to a public grid that is far coarser than its rounding errors.
        """
        noisy = self.stream.normal(total.numel(), total.device)
        noisy.add_(total, alpha=self.honest_sites**0.5 / (self.noise_multiplier * self.clip_norm))
        return noisy.mul_(GRID).round_()

    def _cap(self, rows: Sequence[Row]) -> Sequence[Row]:
        if len(rows) <= self.max_rows:
            return rows
        return [rows[index] for index in self.stream.uniform(len(rows)).argsort()[: self.max_rows].tolist()]


def noise_alone(length: int) -> torch.Tensor:
    """A share of the noise with no data in it, which costs nothing."""
    return Plan(1, 1.0, 1.0, 1.0, 1, 1).on_grid(torch.zeros(length, dtype=torch.float64))
