"""The local optimizer and its schedule. It sees only released gradients, so it needs no accounting."""

import math

import torch

from silotune.schema.settings import Training
from silotune.training.architecture import Weights

_SECOND_BETA = 0.99
_STEPS_OF_KNOWN_NOISE = 16


class Optimizer:
    """Adam or SGD on one flat vector. A site keeps nothing between rounds, so it starts afresh in each.

    Fresh Adam takes the mere sign of its first gradient, which wastes over a third of what a noisy step paid for.
    Under privacy the gradients' variance is known, as it is nearly all noise, so Adam starts from that.
    """

    def __init__(self, training: Training, rates: torch.Tensor, noise_deviations: torch.Tensor) -> None:
        self._training, self._rates = training, rates
        self._first: torch.Tensor | None = None
        self._first_weight = 0.0
        known = bool(noise_deviations.any())
        self._second_weight = 1 - _SECOND_BETA**_STEPS_OF_KNOWN_NOISE if known else 0.0
        self._second = noise_deviations.square() * self._second_weight

    def state(self) -> Weights:
        state = {"second": self._second, "weights": torch.tensor([self._first_weight, self._second_weight])}
        return {key: value.numpy() for key, value in (state | {"first": self._first}).items() if value is not None}

    def restore(self, state: Weights) -> None:
        if state:
            self._first = torch.tensor(state["first"]) if "first" in state else None
            self._second = torch.tensor(state["second"])
            self._first_weight, self._second_weight = state["weights"].tolist()

    def step(self, weights: torch.Tensor, gradient: torch.Tensor, rate_factor: float) -> None:
        training, direction = self._training, gradient
        if beta := training.momentum:
            self._first = gradient.clone() if self._first is None else self._first.mul_(beta).add_(gradient)
            self._first_weight = beta * self._first_weight + 1
            direction = self._first / self._first_weight if training.optimizer == "adam" else self._first
        if training.optimizer == "adam":
            self._second.mul_(_SECOND_BETA).addcmul_(gradient, gradient, value=1 - _SECOND_BETA)
            self._second_weight = _SECOND_BETA * self._second_weight + (1 - _SECOND_BETA)
            size = (self._second / self._second_weight).sqrt_().add_(1e-10)
            direction = torch.div(direction, size, out=size)
        if training.weight_decay:
            direction = direction.add(weights, alpha=training.weight_decay)
        weights.addcmul_(direction, self._rates, value=-rate_factor)


def rate_factor(training: Training, step: int, steps: int) -> float:
    """The share of the learning rate at `step`, counted from 0, of a run of `steps`."""
    warmup = round(training.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, steps - warmup))
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[training.schedule]
