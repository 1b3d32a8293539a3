"""Generation on a fitted A: gradient descent whose step follows from the noise. It was tuned on validation data."""

import numpy as np

from silotune.strategies.noisy_sum import MeanGradient
from silotune.training.architecture import Weights
from silotune.training.fitted_a import TOKEN_GRADIENT

_NOISE, _STABLE, _MOST_MOMENTUM = 0.9, 16.0, 0.7
"""The first two are in units in which a token's gradient has the norm 1."""


def generation_step(gradient: MeanGradient, done: int, rounds: int, state: Weights) -> np.ndarray:
    """The change to B. The rate is that at which all the rounds' noise does a set amount of harm, and it falls
    linearly. Where the noise is so small that this rate would be unstable, momentum makes up the distance."""
    wanted = _NOISE * float(gradient.planned_ratio[0]) / rounds**0.5
    momentum = float(np.clip(1 - _STABLE / max(wanted, 1e-9), 0, _MOST_MOMENTUM))
    trust = min(1.0, float(gradient.precision[0]))
    state["velocity"] = (momentum * state.get("velocity", 0.0) - trust * gradient.value).astype(np.float32)
    return min(wanted, _STABLE) / TOKEN_GRADIENT * (1 - done / rounds) * state["velocity"]
