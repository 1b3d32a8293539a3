"""Choosing a job's filter and noise, from public values alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from silotune.errors import RefusalError
from silotune.privacy.accounting import ORDERS, Filter, lifetime_filter, step_cost
from silotune.schema.messages import Event

MIN_NOISE, MAX_NOISE = 0.05, 1e4

# A nearly spent lifetime could admit any job under enough noise, and would lose its remainder to a useless model.
_MAX_EXTRA_NOISE = 2.0

_AFFORDABLE_AT_FLOOR = 0.25


@dataclass(frozen=True)
class NoiseCalibration:
    """Fixed before a job's first charge, and kept when it is resumed."""

    filter: Filter
    sample_rate: float
    noise_multiplier: float
    steps: int
    score_noise: float | None = None
    evaluations: int = 0
    """Noisy evaluations that are set aside. Each is one Gaussian release over all held-out units."""

    @property
    def events(self) -> list[Event]:
        """All that the job plans."""
        training = Event(sample_rate=self.sample_rate, noise_multiplier=self.noise_multiplier, steps=self.steps)
        return [training, *self.scoring(self.evaluations)]

    def scoring(self, evaluations: int) -> list[Event]:
        if self.score_noise is None or evaluations <= 0:
            return []
        return [Event(sample_rate=1.0, noise_multiplier=self.score_noise, steps=evaluations)]


def calibrate(
    epsilon: float,
    delta: float,
    sample_rate: float,
    steps: int,
    noise_floor: float,
    lifetime: Filter,
    spent: Sequence[Event],
    evaluations: int = 0,
    score_share: float = 0.0,
) -> NoiseCalibration:
    """The least noise at which all the steps pass both the job's filter and what is left of the lifetime's.

    With `evaluations`, they get `score_share` of each of the two, and training gets the rest.
    """
    share = 1 - score_share if evaluations else 1.0
    job, for_job = _job_filter(epsilon, delta, sample_rate, steps, noise_floor, share)
    if_unspent = max(for_job, _noise_for(lifetime, share * lifetime.capacity, sample_rate, steps, noise_floor))
    if math.isinf(if_unspent):
        raise _unreachable(min(epsilon, lifetime.epsilon), delta, steps)
    room = lifetime.capacity - lifetime.cost(spent)
    noise = max(for_job, _noise_for(lifetime, share * room, sample_rate, steps, noise_floor))
    if noise > _MAX_EXTRA_NOISE * if_unspent:
        raise RefusalError(
            "lifetime",
            f"{lifetime.used(spent):.0%} of the lifetime budget is used, and the rest is too little for a job at "
            f"epsilon {epsilon:g}. Ask for a smaller epsilon, or leave this site out.",
        )
    if not evaluations:
        return NoiseCalibration(job, sample_rate, noise, steps)
    rooms = ((job, job.capacity), (lifetime, room))
    score_noise = max(_least_noise(1.0, evaluations, limit.order, score_share * left) for limit, left in rooms)
    if math.isinf(score_noise):
        raise RefusalError("epsilon", "The budget for scores is too small to use. Raise `evaluation.budget_share`.")
    return NoiseCalibration(job, sample_rate, noise, steps, score_noise, evaluations)


def job_calibration(epsilon: float, delta: float, sample_rate: float, steps: int) -> NoiseCalibration:
    """The least noise that passes the job's filter, for a party that has no lifetime budget."""
    job, noise = _job_filter(epsilon, delta, sample_rate, steps, 1.0, 1.0)
    if math.isinf(noise):
        raise _unreachable(epsilon, delta, steps)
    return NoiseCalibration(job, sample_rate, noise, steps)


def _unreachable(epsilon: float, delta: float, steps: int) -> RefusalError:
    reason = f"Epsilon {epsilon:g} cannot be met at delta {delta:g} over {steps} steps, whatever the noise."
    return RefusalError("epsilon", f"{reason} Raise the epsilon.")


@lru_cache(maxsize=1024)
def _job_filter(
    epsilon: float, delta: float, sample_rate: float, steps: int, floor: float, share: float
) -> tuple[Filter, float]:
    best, least = lifetime_filter(epsilon, delta), math.inf
    for order in ORDERS:
        candidate = Filter(epsilon, delta, order)
        noise = _noise_for(candidate, share * candidate.capacity, sample_rate, steps, floor)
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
