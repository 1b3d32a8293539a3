"""A site's guarantee in words. Every place that shows one takes it from here."""

from silotune.schema.messages import Account
from silotune.schema.run import Guarantee
from silotune.schema.settings import Mechanism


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


def shown(bound: float) -> str:
    """Short where that is exact. A bound is never rounded down."""
    return f"{bound:g}" if float(f"{bound:g}") >= bound * (1 - 1e-15) else repr(bound)
