"""The privacy mechanisms, one to a module. Other code asks a mechanism what it needs, and never compares its name."""

from collections.abc import Mapping

from silotune.privacy.mechanisms import dp_sgd, none, powerdp, shared_noise, weight_noise
from silotune.privacy.mechanisms.base import Mechanism
from silotune.schema.run import Guarantee
from silotune.schema.spec import Recipe

_REGISTRY: dict[str, Mechanism] = {
    module.MECHANISM.name: module.MECHANISM for module in (dp_sgd, shared_noise, powerdp, weight_noise, none)
}


def mechanism_named(name: str) -> Mechanism:
    if name not in _REGISTRY:
        raise LookupError(f"There is no mechanism {name!r}. The mechanisms are {', '.join(_REGISTRY)}.")
    return _REGISTRY[name]


def mechanism_of(recipe: Recipe) -> Mechanism:
    return mechanism_named(recipe.privacy.mechanism)


def weakest_meaning(guarantees: Mapping[str, Guarantee]) -> str:
    """What the weakest of the sites' guarantees means. It is empty where there is no bound."""
    name = max(guarantees, key=lambda name: guarantees[name].epsilon or 0, default=None)
    if name is None:
        return ""
    weakest = guarantees[name]
    said = mechanism_named(weakest.mechanism).meaning(weakest, weakest.unit)
    alike = len({each.statement for each in guarantees.values()}) == 1
    if alike or not said:
        return said
    said = f"{said} That is at {name}, which has the largest epsilon."
    by_row = weakest.unit != "row" and any(each.unit == "row" for each in guarantees.values())
    return f"{said} Some sites protect only each row, which may be weaker." if by_row else said
