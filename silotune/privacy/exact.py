"""The exact privacy loss of Gaussian releases that are fixed in advance, by Google's `dp-accounting`.

Releases over all units are plain Gaussians. Their precisions, the squares of one over the noise multiplier, add up to
that of a single Gaussian, even when each is chosen after seeing the earlier ones, so long as the total is fixed (arXiv
2210.17520). Subsampled releases are composed as privacy loss distributions, which are rounded so
that they can only overstate the loss.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

from silotune.privacy.accounting import ORDERS, Filter
from silotune.schema.messages import Event

# The library takes a second to import, which merely reading a ledger should not wait for.
if TYPE_CHECKING:
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

LEAST_DELTA = 1e-10
"""Below this, the rounding in a composition of distributions is no longer negligible."""
MARGIN = 2e-3
"""A calibration leaves this share of epsilon unused, so that an accountant with a coarser grid confirms it too."""


def precision(events: Iterable[Event]) -> float:
    return math.fsum(event.steps / event.noise_multiplier**2 for event in events)


def total_precision(epsilon: float, delta: float) -> float:
    """That of the one Gaussian release which spends this budget."""
    from dp_accounting import get_sigma_gaussian

    return get_sigma_gaussian(epsilon * (1 - MARGIN), delta) ** -2


def epsilon_of(events: Iterable[Event], delta: float) -> float:
    """An upper bound on the epsilon of these releases together, for adding or removing one unit."""
    from dp_accounting import get_epsilon_gaussian

    events = list(events)
    whole, sampled = _split(events)
    if not sampled:
        return get_epsilon_gaussian(whole**-0.5, delta) + 1e-9
    # The library overflows for an epsilon just above 700.
    if delta >= LEAST_DELTA and math.isfinite(found := _distribution(whole, sampled).get_epsilon_for_delta(delta)):
        return found
    return min(limit.cost(events) - limit.capacity for limit in (Filter(0.0, delta, order) for order in ORDERS))


def delta_of(events: Iterable[Event]) -> Callable[[float], float]:
    """For each epsilon, an upper bound on delta."""
    return _distribution(*_split(list(events))).get_delta_for_epsilon


def _split(events: list[Event]) -> tuple[float, tuple[Event, ...]]:
    sampled = tuple(event for event in events if event.sample_rate < 1)
    return precision(event for event in events if event.sample_rate == 1), sampled


@lru_cache(maxsize=64)
def _distribution(whole: float, sampled: tuple[Event, ...]) -> "PrivacyLossDistribution":
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    # The grid must be fine beside the loss of one step, and need be no finer.
    steps = sum(event.steps for event in sampled) or 1
    spread = math.sqrt(whole + math.fsum(map(rough_precision, sampled)))
    widest = max([whole, *(event.noise_multiplier**-2 for event in sampled)])
    interval = max(min(0.05 * spread / math.sqrt(steps), 0.01 * spread), widest / 2e4)
    parts = [from_gaussian_mechanism(whole**-0.5, value_discretization_interval=interval)] if whole else []
    for event in sampled:
        step = from_gaussian_mechanism(
            event.noise_multiplier, value_discretization_interval=interval, sampling_prob=event.sample_rate
        )
        parts.append(step.self_compose(event.steps))
    total, *others = parts
    for other in others:
        total = total.compose(other)
    return total


def rough_precision(event: Event) -> float:
    """About what some releases count for beside others. No bound rests on it."""
    whole = event.noise_multiplier**-2
    return event.steps * min(event.sample_rate * whole, event.sample_rate**2 * math.expm1(min(whole, 50)))
