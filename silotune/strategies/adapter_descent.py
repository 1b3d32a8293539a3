"""The adapters' stage: whether it pays, and its steps. The constants were chosen on validation data."""

import math
from collections.abc import Sequence

import numpy as np

from silotune.schema.spec import JobSpec
from silotune.strategies.adapters import adapter, as_weights, layers
from silotune.strategies.lowrank import Product, truncate
from silotune.strategies.noisy_sum import MeanGradient
from silotune.training.architecture import Architecture, Weights
from silotune.training.projection import left_basis
from silotune.training.stage_sums import HEAD_WEIGHT, has_two_classes

# Strength is the signal of a whole stage over its noise, for each root of the number of weights that it trains.
_LEAST_STRENGTH, _FULL_STEP_STRENGTH, _AMPLE_FOR_THE_HEAD = 9.0, 10.0, 200.0
_STEP, _STEP_OF_A, _HEAD_RATE, _HEAD_NOISE, _MOMENTUM, _ROUNDS = 1.1, 0.03, 8.0, 0.06, 0.8, 20
# A mean gradient this long, in clipping norms, means that a large part of the units is now wrong in the same way.
_DERAILED = 0.25
# A gradient that is shorter than this is not stretched to a full step, which would be unstable.
_STABLE_BELOW, _STABLE_FOR_TWO_CLASSES = 0.3, 0.12
_A, _B = ".lora_A.weight", ".lora_B.weight"


def adapter_share(allowed: Sequence[float], architecture: Architecture, whole: float, sampled: float) -> float:
    """`whole` is the ratio that all the budget would give in one release, and `sampled` that of the adapters' rounds
    together at their least share."""
    head, adapters = (_count(architecture, kind) for kind in ("head", "b"))
    if len(allowed) == 1 or sampled < _LEAST_STRENGTH * adapters**0.5:
        return allowed[0]
    return allowed[-1] if whole >= _AMPLE_FOR_THE_HEAD * head**0.5 else allowed[1]


class AdapterDescent:
    """Gradient descent with momentum and a linear decay, in steps of a set size. It keeps all it knows in `state`.

    A step that is too long ruins the features at once, and the next gradient shows it. The weights then go back to
    where they were, and later steps are half as long.
    """

    def __init__(self, spec: JobSpec, architecture: Architecture, response: float, state: Weights) -> None:
        self._spec, self._architecture, self._response, self._state = spec, architecture, response, state

    def step(self, weights: Weights, gradient: MeanGradient, done: int, rounds: int) -> Weights:
        """The next weights. The head, here and in `gradient`, is in its basis."""
        state, tensors = self._state, gradient.tensors()
        first, caution, power, count = state.get("numbers", np.array([gradient.length, 1.0, 0.0, 0.0])).tolist()
        if count and gradient.length > max(_DERAILED, 2 * first):
            for key in [key for key in state if key.startswith("momentum/")]:
                del state[key]
            state["numbers"] = np.array([first, caution / 2, power, count])
            return {name: state[f"sound/{name}"] for name in weights}
        self._turn_momentum(weights)
        state |= {f"sound/{name}": value for name, value in weights.items()}
        size = _count(self._architecture, "b")
        power += (sum(np.square(tensors[layer + _B]).sum() for layer in layers(weights)) / size - power) / (count + 1)
        state["numbers"] = np.array([first, caution, power, count + 1])
        trust = min(1.0, float(gradient.precision[0]))
        for name, value in tensors.items():
            state[f"momentum/{name}"] = _MOMENTUM * state.get(f"momentum/{name}", 0.0) + (1 - _MOMENTUM) * trust * value

        decay = caution * 2 * (rounds - done) / (rounds + 1)
        strength = float(gradient.planned_ratio[0]) * (rounds / size) ** 0.5
        length = _STEP * min(1.0, strength / _FULL_STEP_STRENGTH) * min(1.0, _ROUNDS / rounds) ** 0.5
        floor = _STABLE_FOR_TWO_CLASSES if has_two_classes(self._spec) else _STABLE_BELOW
        rate = decay * length / max(self._response * max(math.sqrt(size * power), floor), 1e-12)
        result = dict(weights)
        for layer in layers(weights):
            result |= self._moved(weights, layer, rate)
        ratios = gradient.tensors(gradient.planned_ratio)
        for name in self._architecture.head_tensors:
            head_rate = np.minimum(_HEAD_RATE, _HEAD_NOISE * ratios[name] / rounds**0.5)
            result[name] = weights[name] - decay * head_rate * state[f"momentum/{name}"] / HEAD_WEIGHT
        return result

    def _moved(self, weights: Weights, layer: str, rate: float) -> Weights:
        old, state = adapter(weights, layer), self._state
        # The response is that of a new A, whose rows have a squared length of a third.
        rate /= math.sqrt(max(3 * np.square(old.right).sum(1).mean(), 1e-12))
        left = old.left - rate * state[f"momentum/{layer}{_B}"]
        if not self._spec.trains_a:
            return as_weights(layer, Product(left, old.right))
        right = -rate * _STEP_OF_A * state[f"momentum/{layer}{_A}"]
        if not self._spec.projects:
            return as_weights(layer, Product(left, old.right + right))
        # What the second projection found along A, the first has already.
        outside = right - right @ np.linalg.pinv(old.right) @ old.right
        total = Product(np.hstack([left, left_basis(weights[layer + _B])]), np.vstack([old.right, outside]))
        return as_weights(layer, truncate(total, old.right))

    def _turn_momentum(self, weights: Weights) -> None:
        """Some strategies turn the factors to a new basis after each round, and the momentum must follow."""
        state = self._state
        for layer in layers(weights):
            if f"momentum/{layer}{_B}" in state:
                before, now = state[f"sound/{layer}{_A}"], weights[layer + _A]
                if not np.array_equal(before, now):
                    state[f"momentum/{layer}{_B}"] = state[f"momentum/{layer}{_B}"] @ (before @ np.linalg.pinv(now))
                if self._spec.projects:
                    turn = left_basis(weights[layer + _B]).T @ left_basis(state[f"sound/{layer}{_B}"])
                    state[f"momentum/{layer}{_A}"] = turn @ state[f"momentum/{layer}{_A}"]


def _count(architecture: Architecture, kind: str) -> int:
    return sum(math.prod(slot.shape) for slot in architecture.slots if slot.kind == kind)
