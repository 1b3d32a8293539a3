"""Choosing a job's noise, from public values alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from scipy.optimize import brentq

from silotune.errors import RefusalError
from silotune.privacy import exact
from silotune.privacy.accounting import ORDERS, Filter, Lifetime, lifetime_filter
from silotune.privacy.schedule import Kind, Schedule
from silotune.schema.messages import Event

MIN_NOISE, MAX_NOISE = 0.05, 1e4
_LEAST_EPSILON = 0.005
# A nearly spent lifetime could admit any job under enough noise, and would lose its remainder to a useless model.
_MAX_EXTRA_NOISE = 2.0
_AFFORDABLE_AT_FLOOR = 0.25
_TOLERANCE = 2e-4


@dataclass(frozen=True)
class Demand:
    """Some releases that a job wants, and their share of its budget. At most one demand is subsampled."""

    kind: Kind
    sample_rate: float
    steps: int
    share: float

    def event(self, noise: float) -> Event:
        return Event(sample_rate=self.sample_rate, noise_multiplier=noise, steps=self.steps)


@lru_cache(maxsize=4096)
def calibrate(
    epsilon: float, delta: float, demands: tuple[Demand, ...], noise_floor: float = 1.0, renyi: bool = False
) -> Schedule:
    """The least noise at which all the demands meet the job's budget.

    The accounting is exact unless feedback may lower the noise of subsampled releases, which takes a Rényi filter.
    """
    if epsilon < _LEAST_EPSILON:
        raise _unreachable(epsilon, delta)
    sampled = [demand for demand in demands if demand.sample_rate < 1]
    if renyi or (sampled and (noise_floor < 1 or delta < exact.LEAST_DELTA)):
        schedule = _filtered(epsilon, delta, demands, noise_floor)
    else:
        total = exact.total_precision(epsilon, delta)
        planned = {each.kind: _whole(each, each.share * total) for each in demands if each.sample_rate == 1}
        for demand in sampled:
            planned[demand.kind] = _filling(epsilon, delta, demand, list(planned.values()))
        schedule = Schedule(epsilon, delta, None, {each.kind: planned[each.kind] for each in demands})
    for kind, event in schedule.planned.items():
        if event.noise_multiplier >= MAX_NOISE and kind == "scores":
            raise RefusalError("epsilon", "The budget for scores is too small to use. Raise `evaluation.budget_share`.")
        if event.noise_multiplier >= MAX_NOISE:
            raise _unreachable(epsilon, delta)
    return schedule


def within_lifetime(
    schedule: Schedule,
    lifetime: Lifetime,
    spent: Sequence[Event],
    noise_floor: float = 1.0,
    as_charged: Callable[[Kind, Event], Event] = lambda _, event: event,
) -> Schedule:
    """The same schedule, with all its noise raised by the least factor at which the lifetime admits it too."""

    def fits(factor: float, before: Sequence[Event]) -> bool:
        planned = {kind: event.times(factor) for kind, event in schedule.planned.items()}
        options = ([as_charged(*pair) for pair in each.items()] for each in _options(planned, noise_floor))
        return all(lifetime.used([*before, *events]) <= 1 - 1e-9 for events in options)

    most = MAX_NOISE / max(event.noise_multiplier for event in schedule.planned.values())
    if_unspent = _least(lambda factor: fits(factor, ()), 1.0, most)
    if if_unspent >= most:
        raise _unreachable(min(schedule.epsilon, lifetime.filter.epsilon), schedule.delta)
    if not fits(_MAX_EXTRA_NOISE * if_unspent, spent):
        raise RefusalError(
            "lifetime",
            f"{lifetime.used(spent):.0%} of the lifetime budget is used, and the rest is too little for a job at "
            f"epsilon {schedule.epsilon:g}. Ask for a smaller epsilon, or leave this site out.",
        )
    factor = _least(lambda factor: fits(factor, spent), if_unspent, _MAX_EXTRA_NOISE * if_unspent)
    return replace(schedule, planned={kind: event.times(factor) for kind, event in schedule.planned.items()})


def _whole(demand: Demand, precision: float) -> Event:
    return demand.event(min(MAX_NOISE, max(MIN_NOISE, math.sqrt(demand.steps / max(precision, 1e-300)))))


def _filling(epsilon: float, delta: float, demand: Demand, others: list[Event]) -> Event:
    """The subsampled releases get all that the others leave."""

    @lru_cache
    def excess(log_noise: float) -> float:
        found = exact.epsilon_of([*others, demand.event(math.exp(log_noise))], delta)
        return math.log(max(found, 1e-12) / (epsilon * (1 - exact.MARGIN)))

    # The search starts from the central limit, since a distribution is slow to compute where the noise is small.
    room = demand.share * exact.total_precision(epsilon, delta)
    low = high = -0.5 * math.log(math.log1p(room / demand.steps / demand.sample_rate**2))
    while excess(high) > 0:
        if (high := high + 0.2) > math.log(MAX_NOISE):
            return demand.event(MAX_NOISE)
        low = high - 0.2
    while excess(low) <= 0:
        if (low := low - 0.2) < math.log(MIN_NOISE):
            return demand.event(math.exp(low + 0.2))
    found = brentq(excess, low, high, xtol=_TOLERANCE)
    while excess(found) > 0:
        found += _TOLERANCE
    return demand.event(math.exp(found))


def _filtered(epsilon: float, delta: float, demands: Sequence[Demand], floor: float) -> Schedule:
    """The order at which the subsampled releases need the least noise. Every order is sound."""
    sampled = min(demands, key=lambda demand: demand.sample_rate)

    def event(demand: Demand, limit: Filter) -> Event:
        def fits(noise: float) -> bool:
            options = _options({demand.kind: demand.event(noise)}, floor)
            # The margin keeps the last step admissible when the same cost is summed round by round.
            return all(limit.cost(each.values()) <= demand.share * limit.capacity * (1 - 1e-9) for each in options)

        return demand.event(_least(fits, MIN_NOISE, MAX_NOISE))

    best, least = lifetime_filter(epsilon, delta), math.inf
    for order in ORDERS:
        noise = event(sampled, candidate := Filter(epsilon, delta, order)).noise_multiplier
        if noise < least:
            best, least = candidate, noise
        elif noise > 1.5 * least:
            # Noise falls and then rises with the order.
            break
    return Schedule(epsilon, delta, best.order, {demand.kind: event(demand, best) for demand in demands})


def _options(planned: Mapping[Kind, Event], floor: float) -> list[Mapping[Kind, Event]]:
    """What a Rényi filter must admit: the plan, and a set part of its subsampled steps at feedback's floor.

    A plain Gaussian at `floor` times the noise affords `floor**2` times the steps. Under subsampling the cost can
    instead rise a thousandfold.
    """
    lowered = {
        kind: event.times(floor).model_copy(
            update={"steps": max(1, math.floor(event.steps * floor**2 * _AFFORDABLE_AT_FLOOR))}
        )
        for kind, event in planned.items()
        if event.sample_rate < 1 and floor < 1
    }
    return [planned, {**planned, **lowered}] if lowered else [planned]


def _least(fits: Callable[[float], bool], low: float, high: float) -> float:
    """The least value that fits, or `high` if none below it does."""
    if fits(low):
        return low
    while high > low * (1 + _TOLERANCE):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def _unreachable(epsilon: float, delta: float) -> RefusalError:
    reason = f"Epsilon {epsilon:g} cannot be met at delta {delta:g} with any useful amount of noise."
    return RefusalError("epsilon", f"{reason} Raise the epsilon.")
