"""A LoRA layer whose one backward pass yields a separate gradient for every row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from silotune.training.architecture import Slot
from silotune.training.packing import Run
from silotune.training.weights import view


class RowGradients:
    """Receives one micro-batch's gradients: a row of `matrix` for each of its rows, over all trainable tensors."""

    def __init__(self, matrix: torch.Tensor, runs: Sequence[Run], factors: Mapping[str, float]) -> None:
        self.matrix = matrix
        self._runs = runs
        self._factors = factors
        self._written: set[str] = set()

    def add_products(self, slot: Slot, left: torch.Tensor, right: torch.Tensor, factor: float = 1.0) -> None:
        """Add to each row's gradient the sum, over that row's positions, of the outer products of left and right."""
        rows, factor = len(self.matrix), factor * self._factors[slot.name]
        if not factor:
            return
        target = view(self.matrix, slot).view(rows, left.shape[1], right.shape[1])
        # A lone row owns every position, however the model arranged them; a pooled layer has one for each row.
        runs = [Run(rows, len(left) // rows)] if rows in (1, len(left)) else self._runs
        # The matrix is never cleared: the first product overwrites. Only layers that are shared come here twice.
        keep = slot.name in self._written
        self._written.add(slot.name)
        row = token = 0
        for run in runs:
            part = target[row : row + run.rows]
            lefts = left[token : token + run.tokens].unflatten(0, (run.rows, run.width)).mT
            rights = right[token : token + run.tokens].unflatten(0, (run.rows, run.width))
            if left.dtype == part.dtype:
                part.baddbmm_(lefts, rights, beta=float(keep), alpha=factor)
            elif keep:
                part.add_(lefts @ rights, alpha=factor)
            else:
                torch.mul(lefts @ rights, factor, out=part)
            row, token = row + run.rows, token + run.tokens

    def finish(self, slots: Sequence[Slot]) -> torch.Tensor:
        for slot in slots:
            if slot.name not in self._written:
                self.matrix[:, slot.span] = 0.0
        return self.matrix


class AdapterContext:
    """What all the LoRA layers of a backbone currently use. Empty between calls, so a shared backbone holds nothing."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.gradients: RowGradients | None = None
        self.bases: dict[str, torch.Tensor] = {}
        """By B's name: rows that stand in for B in the gradient of A, which is then the projection on them."""
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        """Makes autograd visit the lowest adapters, whose inputs need no gradient."""


class LoraLinear(torch.nn.Module):
    def __init__(self, base: torch.nn.Module, a: Slot, b: Slot, scaling: float, context: AdapterContext) -> None:
        super().__init__()
        self.base: Any = base
        self.a, self.b, self.scaling, self.context = a, b, scaling, context

    @property
    def weight(self) -> torch.Tensor:
        return self.base.weight

    @property
    def bias(self) -> torch.Tensor | None:
        return self.base.bias

    def dense_weight(self, dtype: torch.dtype) -> torch.Tensor:
        """[outputs, inputs]. A 4-bit weight is expanded for each use, and never kept."""
        weight = self.base.weight
        if hasattr(weight, "quant_state"):
            from bitsandbytes.functional import dequantize_4bit

            return dequantize_4bit(weight.data, weight.quant_state).to(dtype).view(self.b.shape[0], self.a.shape[1])
        return weight.T if isinstance(self.base, Conv1D) else weight

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.ndim != 2:
            return self.forward(inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], self.b.shape[0])
        if not self.context.tensors:
            return linear(inputs, self.dense_weight(inputs.dtype), self.bias)
        return _Lora.apply(inputs, self.context.anchor, self)


class _Lora(torch.autograd.Function):
    """The frozen product and the low-rank one in a single node, each added in place to the other's result."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, anchor: torch.Tensor, layer: LoraLinear) -> torch.Tensor:
        tensors = layer.context.tensors
        low = linear(inputs, tensors[layer.a.name])
        ctx.layer = layer
        ctx.save_for_backward(inputs, low)
        outputs = linear(inputs, layer.dense_weight(inputs.dtype), layer.bias)
        return outputs.addmm_(low, tensors[layer.b.name], alpha=layer.scaling)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, None, None]:
        layer = ctx.layer
        tensors, gradients = layer.context.tensors, layer.context.gradients
        inputs, low = ctx.saved_tensors
        upstream = upstream.contiguous()
        back = linear(upstream, tensors[layer.b.name])
        gradients.add_products(layer.b, low, upstream, layer.scaling)
        basis = layer.context.bases.get(layer.b.name)
        gradients.add_products(layer.a, back if basis is None else linear(upstream, basis), inputs, layer.scaling)
        if not ctx.needs_input_grad[0]:
            return None, None, None
        downstream = upstream @ layer.dense_weight(upstream.dtype)
        return downstream.addmm_(back, tensors[layer.a.name], alpha=layer.scaling), None, None
