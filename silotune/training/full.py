"""Full fine-tuning, the baseline for LoRA. Its trainable tensors are changes to the model's own weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from silotune.training.architecture import Architecture
from silotune.training.weights import view


class OwnWeights:
    """Between calls the model is as it was loaded, so that sites can still share it."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        self._parameters = [(s, model.get_parameter(s.name)) for s in architecture.slots if s.kind == "change"]
        self._loaded = [parameter.detach().clone() for _, parameter in self._parameters]

    def change(self, flat: torch.Tensor | None) -> None:
        for (slot, parameter), loaded in zip(self._parameters, self._loaded, strict=True):
            if flat is None:
                parameter.data.copy_(loaded)
            else:
                torch.add(loaded, view(flat, slot), out=parameter.data)

    @contextmanager
    def adding_gradients_to(self, total: torch.Tensor) -> Iterator[None]:
        for slot, parameter in self._parameters:
            parameter.requires_grad_().grad = view(total, slot)
        try:
            yield
        finally:
            for _, parameter in self._parameters:
                parameter.requires_grad_(False).grad = None
