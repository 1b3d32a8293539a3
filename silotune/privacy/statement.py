"""A site's guarantee in words. Every place that shows one takes it from here."""

import math
from collections.abc import Sequence

from silotune.privacy.powerdp import ServerPlan
from silotune.schema.messages import Account, Event
from silotune.schema.run import Guarantee, ServerNoise, SharedRecords
from silotune.schema.settings import Privacy

_LISTED = 6


def guarantee(privacy: Privacy, unit: str, dial: float | None, account: Account | None) -> Guarantee:
    mechanism = privacy.mechanism
    if mechanism == "none":
        return Guarantee(mechanism=mechanism, unit=unit, statement="no privacy")
    if mechanism == "weight-noise" or account is None:
        statement = f"no formal guarantee (weight noise at dial {dial:g})"
        return Guarantee(mechanism=mechanism, unit=unit, statement=statement)
    covered = f"for each {unit}"
    if mechanism == "powerdp":
        if privacy.powerdp.level == "site":
            unit, covered = "whole site", "for the whole site"
        covered += ", if the server is trusted"
    return Guarantee(
        mechanism=mechanism,
        unit=unit,
        budget=account.epsilon,
        epsilon=account.epsilon,
        delta=account.delta,
        order=account.order,
        budget_used=account.budget_used,
        events=account.events,
        statement=f"epsilon {shown(account.epsilon)}, delta {shown(account.delta)}, {covered}",
    )


def trust(privacy: Privacy) -> str | None:
    if privacy.mechanism == "powerdp":
        return (
            "The server must be trusted, and so must whoever runs it or can read its memory or its stored messages. It "
            "saw every site's update without noise, and no site can check that it then added any."
        )
    if not privacy.accounted:
        return None
    return "Each site added its own noise, so the server need not be trusted with it. The caveats say what remains."


def at_several_sites(privacy: Privacy, epsilons: Sequence[float]) -> tuple[float, float] | None:
    """The epsilon and delta of someone who is one unit at each of the sites that have these budgets."""
    if not privacy.accounted:
        return None
    epsilon, delta = math.fsum(epsilons), len(epsilons) * privacy.delta
    if privacy.mechanism == "powerdp":
        # One noise hides all the sites, so this is a group and not a composition.
        delta = privacy.delta * math.fsum(math.exp(min(at * max(epsilons), 100)) for at in range(len(epsilons)))
        delta = float(f"{delta * 1.01:.3g}")
    return (epsilon, delta) if delta < 1 else None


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
