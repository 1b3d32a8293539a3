"""Rényi accounting, and the filter that decides whether another step may run.

A Rényi filter (Feldman and Zrnic, 2021) fixes one order before the first release, and stops before the sum of the
releases' Rényi costs at that order would pass a capacity. That holds even when each release's noise is chosen after
seeing the earlier ones, as it is over a lifetime of jobs. It proves the budget, not the running total, so nothing here
turns a partial sum into an epsilon. Releases that are fixed in advance are accounted in `exact.py`.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from silotune.schema.messages import Event

# At whole orders the cost of the subsampled Gaussian is a finite sum, with no series to cut off.
ORDERS = (*range(2, 33), 36, 40, 44, 48, 56, 64, 80, 96, 128, 192, 256, 384, 512)

# That sum is of up to 513 logarithms. This is added to each step, so that their rounding can only overcharge.
_ROUNDING = 1e-12


@lru_cache(maxsize=65536)
def step_cost(sample_rate: float, noise_multiplier: float, order: int) -> float:
    """Rényi divergence of one Poisson-subsampled Gaussian release, for adding or removing one unit."""
    # Opacus brings PyTorch, which merely reading a ledger should not wait for.
    from opacus.accountants.analysis.rdp import compute_rdp

    cost = compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=float(order))
    return float(cost) + _ROUNDING


@dataclass(frozen=True)
class Filter:
    """Whatever this filter admits is (epsilon, delta)-differentially private as a whole."""

    epsilon: float
    delta: float
    order: int

    @property
    def capacity(self) -> float:
        """The Rényi cost that converts to exactly this epsilon (Balle et al., 2020, theorem 21)."""
        order = self.order
        return self.epsilon - math.log1p(-1 / order) + (math.log(self.delta) + math.log(order)) / (order - 1)

    def cost(self, events: Iterable[Event]) -> float:
        return math.fsum(e.steps * step_cost(e.sample_rate, e.noise_multiplier, self.order) for e in events)

    def used(self, events: Iterable[Event]) -> float:
        """The share of the capacity that these events take."""
        return self.cost(events) / self.capacity

    def steps_left(self, events: Iterable[Event], sample_rate: float, noise_multiplier: float) -> int:
        room = self.capacity - self.cost(events)
        return max(0, math.floor(min(room / step_cost(sample_rate, noise_multiplier, self.order), sys.maxsize)))


@dataclass(frozen=True)
class Lifetime:
    """A population's budgets. Both filters see every event."""

    filter: Filter
    if_all_collude: Filter | None = None
    """It counts only the site's own share of any shared noise."""

    def used(self, events: Sequence[Event]) -> float:
        """The share of whichever budget is fuller."""
        return max(self.shares(events))

    def shares(self, events: Sequence[Event]) -> list[float]:
        """Of each budget."""
        return [limit.used(counted) for limit, counted in self._views(events)]

    def steps_left(self, events: Sequence[Event], wanted: Event) -> int:
        return min(
            limit.steps_left(spent, step.sample_rate, step.noise_multiplier)
            for limit, (*spent, step) in self._views([*events, wanted])
        )

    def _views(self, events: Sequence[Event]) -> Iterator[tuple[Filter, Sequence[Event]]]:
        yield self.filter, events
        if self.if_all_collude:
            yield self.if_all_collude, [event.if_all_collude for event in events]


def lifetime_filter(epsilon: float, delta: float) -> Filter:
    """The filter for jobs that are not yet known: the order that admits the most plain Gaussian releases."""
    return max((Filter(epsilon, delta, order) for order in ORDERS), key=lambda f: f.capacity / f.order)


def merged(events: Iterable[Event]) -> list[Event]:
    """The same events, with each run of equal ones as a single entry."""
    result: list[Event] = []
    for event in events:
        last = result[-1] if result else None
        if last and last.model_copy(update={"steps": event.steps}) == event:
            result[-1] = last.model_copy(update={"steps": last.steps + event.steps})
        else:
            result.append(event)
    return result
