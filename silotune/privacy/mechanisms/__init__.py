"""The privacy mechanisms, one to a module. Other code asks a mechanism what it needs, and never compares its name."""

from silotune.privacy.mechanisms import dp_sgd, none, powerdp, shared_noise, weight_noise
from silotune.privacy.mechanisms.base import Mechanism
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
