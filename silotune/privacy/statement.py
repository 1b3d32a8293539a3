"""A site's guarantee in words. Every place that shows one takes it from here."""

from silotune.schema.messages import Account
from silotune.schema.run import Guarantee, SharedRecords
from silotune.schema.settings import Mechanism

_LISTED = 6


def guarantee(mechanism: Mechanism, unit: str, dial: float | None, account: Account | None) -> Guarantee:
    if mechanism == "none":
        return Guarantee(mechanism=mechanism, unit=unit, statement="no privacy")
    if mechanism == "weight-noise" or account is None:
        statement = f"no formal guarantee (weight noise at dial {dial:g})"
        return Guarantee(mechanism=mechanism, unit=unit, statement=statement)
    return Guarantee(
        mechanism=mechanism,
        unit=unit,
        budget=account.epsilon,
        epsilon=account.epsilon,
        delta=account.delta,
        order=account.order,
        budget_used=account.budget_used,
        events=account.events,
        statement=f"epsilon {shown(account.epsilon)}, delta {shown(account.delta)}, for each {unit}",
    )


def shared_lines(shared: list[SharedRecords]) -> list[str]:
    lines = []
    for group in sorted(shared, key=lambda group: (-(group.epsilon or 0), -group.count))[:_LISTED]:
        line = f"{group.count:,} of the training records {'is' if group.count == 1 else 'are'} at "
        line += f"{', '.join(group.sites[:-1])} and {group.sites[-1]}"
        if group.epsilon and group.delta:
            line += f": with one unit at each, their epsilon is {shown(group.epsilon)} and delta {shown(group.delta)}"
        lines.append(f"{line}.")
    if len(shared) > _LISTED:
        lines.append(f"{len(shared) - _LISTED} more sets of sites share records; summary.json lists them.")
    return lines


def shown(bound: float) -> str:
    """Short where that is exact. A bound is never rounded down."""
    return f"{bound:g}" if float(f"{bound:g}") >= bound * (1 - 1e-15) else repr(bound)
