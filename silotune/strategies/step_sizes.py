"""The rules of training in stages. They read only public values, and were chosen on validation data.

In each, `ratio` is one over the deviation of the noise in a round's mean gradient, in clipping norms.
"""

from dataclasses import dataclass

import numpy as np

from silotune.schema.spec import Recipe

_MOST_MOMENTUM = 0.9
AVERAGING = 0.07
"""The saved head is a running mean of the iterates, which covers about this share of those so far."""


@dataclass(frozen=True)
class Descent:
    """Gradient descent with momentum, on a mean gradient in clipping norms."""

    rate: np.ndarray
    most: float
    """The largest rate that is stable."""
    momentum: np.ndarray


def head_descent(recipe: Recipe, ratio: np.ndarray, rounds: int) -> Descent:
    """The rate at which all the rounds' noise moves a logit by about 1. Where the noise is so small that this rate
    would be unstable, momentum makes up the distance."""
    classes = 2 if recipe.task == "multi-label" else len(recipe.labels)
    distance, most = min(1.0, 0.4 + 0.1 * classes) * ratio * rounds**0.5, 8.0 * (classes + 1)
    momentum = np.clip(1 - most * rounds / np.maximum(distance, 1e-9), 0, _MOST_MOMENTUM)
    steps = sum((1 - momentum**step) / (1 - momentum) for step in range(1, rounds + 1))
    return Descent(distance / steps, most, momentum)


def adapter_descent(recipe: Recipe, ratio: np.ndarray, rounds: int) -> Descent:
    return Descent(ratio * 0 + 1.0, 1.0, ratio * 0 + 0.8)


def adapter_share(allowed: tuple[float, ...], ratio: float, weights: int) -> float:
    return allowed[0]
