"""Choosing a job's filter and noise, from public values alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from silotune.privacy.accounting import ORDERS, Filter, lifetime_filter, step_cost
from silotune.schema.errors import RefusalError
from silotune.schema.messages import Event

MIN_NOISE, MAX_NOISE = 0.05, 1e4

# A nearly spent lifetime could admit any job under enough noise, and would lose its remainder to a useless model.
_MAX_EXTRA_NOISE = 2.0

_AFFORDABLE_AT_FLOOR = 0.25


@dataclass(frozen=True)
class Terms:
    """Fixed before a job's first charge, and kept when it is resumed."""

    filter: Filter
    sample_rate: float
    noise_multiplier: float
    steps: int

    @property
    def event(self) -> Event:
        return Event(sample_rate=self.sample_rate, noise_multiplier=self.noise_multiplier, steps=self.steps)


def calibrate(
    epsilon: float,
    delta: float,
    sample_rate: float,
    steps: int,
    noise_floor: float,
    lifetime: Filter,
    spent: Sequence[Event],
) -> Terms:
    """The least noise at which all the steps pass both the job's filter and what is left of the lifetime's."""
    job, for_job = _job_filter(epsilon, delta, sample_rate, steps, noise_floor)
    if_unspent = max(for_job, _noise_for(lifetime, lifetime.capacity, sample_rate, steps, noise_floor))
    if math.isinf(if_unspent):
        raise RefusalError(
            "epsilon",
            f"Epsilon {min(epsilon, lifetime.epsilon):g} cannot be met at delta {delta:g} over {steps} steps, "
            "whatever the noise. Raise the epsilon.",
        )
    room = lifetime.capacity - lifetime.cost(spent)
    noise = max(for_job, _noise_for(lifetime, room, sample_rate, steps, noise_floor))
    if noise > _MAX_EXTRA_NOISE * if_unspent:
        raise RefusalError(
            "lifetime",
            f"{lifetime.used(spent):.0%} of the lifetime budget is used, and the rest is too little for a job at "
            f"epsilon {epsilon:g}. Ask for a smaller epsilon, or leave this site out.",
        )
    return Terms(job, sample_rate, noise, steps)


@lru_cache(maxsize=1024)
def _job_filter(epsilon: float, delta: float, sample_rate: float, steps: int, floor: float) -> tuple[Filter, float]:
    best, least = lifetime_filter(epsilon, delta), math.inf
    for order in ORDERS:
        candidate = Filter(epsilon, delta, order)
        noise = _noise_for(candidate, candidate.capacity, sample_rate, steps, floor)
        if noise < least:
            best, least = candidate, noise
        elif noise > 1.5 * least:
            # Noise falls and then rises with the order. Every order is sound, so stopping early is safe.
            break
    return best, least


def _noise_for(limit: Filter, room: float, sample_rate: float, steps: int, floor: float) -> float:
    """The least noise at which `steps` fit in `room`, and feedback down to `floor` stays affordable.

    A plain Gaussian at `floor` times the noise affords `floor**2` times the steps. Under subsampling the cost can
    instead rise a thousandfold, so the plan must leave a set part of those steps within reach.
    """
    planned = _least_noise(sample_rate, steps, limit.order, room)
    if floor == 1:
        return planned
    at_floor = max(1, math.floor(steps * floor**2 * _AFFORDABLE_AT_FLOOR))
    return max(planned, _least_noise(sample_rate, at_floor, limit.order, room) / floor)


@lru_cache(maxsize=4096)
def _least_noise(sample_rate: float, steps: int, order: int, capacity: float) -> float:
    def fits(noise: float) -> bool:
        # The margin keeps the last step admissible when the same cost is summed round by round.
        return steps * step_cost(sample_rate, noise, order) <= capacity * (1 - 1e-9)

    low, high = MIN_NOISE, MAX_NOISE
    if capacity <= 0 or not fits(high):
        return math.inf
    while high > low * 1.0002:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high
