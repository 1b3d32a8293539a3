"""The releases that one job may make at a site."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from silotune.privacy import exact
from silotune.privacy.accounting import Filter
from silotune.schema.messages import Event

Kind = Literal["centre", "head", "adapters", "calibration", "statistics", "local", "scores"]
"""A release is of a stage, a local step or an evaluation."""
Charges = Sequence[tuple[Kind, Event]]

_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Schedule:
    """Whatever it admits is (epsilon, delta)-differentially private as a whole.

    It is fixed before a job's first charge, and kept when the job is resumed. With no `order`, the planned releases
    meet the budget by exact accounting, and it admits no more than those. With one, a Rényi filter decides.
    """

    epsilon: float
    delta: float
    order: int | None
    planned: Mapping[Kind, Event]

    def steps_left(self, charged: Charges, kind: Kind, wanted: Event) -> int:
        """How many more releases like `wanted` it admits. A repeated release counts like any other."""
        if kind not in self.planned:
            return 0
        plan = self.planned[kind]
        if wanted.sample_rate != plan.sample_rate:
            raise ValueError("A release is charged at the sample rate that was planned for it.")
        # The centre and the head draw on one total, so that a repeated centre costs the head a round.
        pooled = ("centre", "head") if kind in ("centre", "head") else (kind,)
        planned = [event for each, event in self.planned.items() if each in pooled]
        taken = [event for each, event in charged if each in pooled]
        left = [_count(planned) - _count(taken)]
        if self.order is None and plan.sample_rate < 1 and wanted.noise_multiplier < plan.noise_multiplier:
            raise ValueError("Exact accounting does not cover a subsampled release with less noise than planned.")
        if self.order is None or len(pooled) > 1:
            room = exact.precision(planned) * _ROUNDING - exact.precision(taken)
            left.append(math.floor(room * wanted.noise_multiplier**2))
        if self.order is not None:
            spent = [*(event for _, event in charged), *self.reserved(charged, kind)]
            limit = Filter(self.epsilon, self.delta, self.order)
            left.append(limit.steps_left(spent, wanted.sample_rate, wanted.noise_multiplier))
        return max(0, min(left))

    def reserved(self, charged: Charges, kind: Kind) -> list[Event]:
        """Training leaves room for the evaluations that are still to come."""
        scores = self.planned.get("scores")
        left = scores.steps - _count([event for each, event in charged if each == "scores"]) if scores else 0
        return [scores.model_copy(update={"steps": left})] if scores and left > 0 and kind != "scores" else []

    def used(self, events: Sequence[Event]) -> float:
        """Progress, as a share. It is no epsilon."""
        if self.order is not None:
            return Filter(self.epsilon, self.delta, self.order).used(events)
        spent, whole = (math.fsum(map(exact.rough_precision, each)) for each in (events, self.planned.values()))
        return min(1.0, spent / whole)

    def at_most(self, noise_floor: float) -> dict[Kind, Event]:
        """Releases that are no more private than any which it admits, however feedback lowers the noise."""
        return {
            kind: event.times(noise_floor) if self.order and kind in ("adapters", "local") else event
            for kind, event in self.planned.items()
        }


def _count(events: Sequence[Event]) -> int:
    return sum(event.steps for event in events)
