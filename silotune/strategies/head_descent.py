"""The head's stage: gradient descent whose step follows from the noise. It was tuned on validation data."""

import numpy as np

from silotune.schema.spec import Recipe
from silotune.strategies.noisy_sum import MeanGradient
from silotune.training.architecture import Weights

_MOST_MOMENTUM = 0.9
_OF_TAGS = 6
"""A sentence holds many words, so a head for tags bears the longer steps of one with this many classes."""
AVERAGING = 0.07
"""The saved head is a running mean of the iterates, which covers about this share of those so far."""


def head_step(recipe: Recipe, gradient: MeanGradient, rounds: int, state: Weights) -> np.ndarray:
    """The rate is that at which all the rounds' noise moves a logit by about 1. Where the noise is so small that this
    rate would be unstable, momentum makes up the distance."""
    classes = 2 if recipe.traits.independent else max(_OF_TAGS if recipe.traits.per_token else 2, len(recipe.outputs))
    distance, stable = min(1.0, 0.4 + 0.1 * classes) * gradient.planned_ratio * rounds**0.5, 8.0 * (classes + 1)
    momentum = np.clip(1 - stable * rounds / np.maximum(distance, 1e-9), 0, _MOST_MOMENTUM)
    steps = (rounds - momentum * (1 - momentum**rounds) / (1 - momentum)) / (1 - momentum)
    rate = np.minimum(distance / steps * gradient.precision, stable)
    state["velocity"] = (momentum * state.get("velocity", 0.0) - rate * gradient.value).astype(np.float32)
    return state["velocity"]
