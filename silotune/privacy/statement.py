"""Figures of a guarantee, as they are shown."""

import math
from collections.abc import Sequence

from silotune.privacy.server_plan import ServerPlan
from silotune.schema.messages import Event
from silotune.schema.run import ServerNoise, SharedRecords

_LISTED = 6


def server_noise(plan: ServerPlan, weights: int, events: Sequence[Event] = ()) -> ServerNoise:
    return ServerNoise(
        settings=plan.settings,
        sites=plan.sites,
        noise_multiplier=plan.noise_multiplier,
        sensitivities=plan.sensitivities,
        deviations=plan.deviations,
        signal_norm=plan.signal_norm,
        noise_norm=plan.deviations[0] * math.sqrt(weights),
        events=list(events),
    )


def shared_lines(shared: list[SharedRecords]) -> list[str]:
    lines = []
    for group in sorted(shared, key=lambda group: (-(group.epsilon or math.inf), -group.count))[:_LISTED]:
        line = f"{group.count:,} of the training records {'is' if group.count == 1 else 'are'} at "
        line += f"{', '.join(group.sites[:-1])} and {group.sites[-1]}"
        if group.epsilon and group.delta:
            line += f": with one unit at each, their epsilon is {shown(group.epsilon)} and delta {shown(group.delta)}"
        else:
            line += ", and no useful guarantee holds for them"
        lines.append(f"{line}.")
    if len(shared) > _LISTED:
        lines.append(f"{len(shared) - _LISTED} more sets of sites share records; summary.json lists them.")
    return lines


def shown(bound: float) -> str:
    """Short where that is exact. A bound is never rounded down."""
    return f"{bound:g}" if float(f"{bound:g}") >= bound * (1 - 1e-15) else repr(bound)
