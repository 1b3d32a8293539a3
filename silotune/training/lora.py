"""A LoRA layer whose one backward pass yields a separate gradient for every row."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import embedding_bag, linear
from transformers.pytorch_utils import Conv1D

from silotune.training.architecture import Slot
from silotune.training.packing import MicroBatch, Run
from silotune.training.weights import view


class RowGradients:
    """Receives one micro-batch's gradients: a row of `matrix` for each of its rows, over all trainable tensors."""

    def __init__(self, matrix: torch.Tensor, batch: MicroBatch | None, factors: Mapping[str, float]) -> None:
        """With no `batch`, the matrix has one row, which takes the gradients of all."""
        self.matrix = matrix
        self._batch = batch
        self._factors = factors
        self._written: set[str] = set()

    def add_products(
        self, slot: Slot, left: torch.Tensor, right: torch.Tensor, factor: float = 1.0, owner: int | None = None
    ) -> None:
        """Add to each row's gradient the sum, over that row's positions, of the outer products of left and right.

        If a row is named as their `owner`, all the positions are that row's.
        """
        rows, batch, factor = len(self.matrix), self._batch, factor * self._factors[slot.name]
        if not factor:
            return
        target = view(self.matrix, slot).view(rows, left.shape[1], right.shape[1])
        # The matrix is never cleared: the first product overwrites. Only layers that are shared come here twice.
        keep = slot.name in self._written
        self._written.add(slot.name)
        if owner is not None:
            (target if keep else target.zero_())[owner].add_((left.T @ right).float() * factor)
        elif batch and batch.shape and len(left) == batch.tokens:
            _write(target, _sums_by_row(left, right, batch), factor, keep)
        elif batch and (batch.shape or len(left) == rows):
            _write(target, left[:rows, :, None].float() * right[:rows, None], factor, keep)
        else:
            # A lone row owns every position, however the model arranged them.
            row = token = 0
            for run in batch.runs if batch and rows > 1 else [Run(1, len(left))]:
                lefts = left[token : token + run.tokens].unflatten(0, (run.rows, run.width)).mT
                rights = right[token : token + run.tokens].unflatten(0, (run.rows, run.width))
                if left.dtype == target.dtype:
                    target[row : row + run.rows].baddbmm_(lefts, rights, beta=float(keep), alpha=factor)
                else:
                    _write(target[row : row + run.rows], lefts @ rights, factor, keep)
                row, token = row + run.rows, token + run.tokens

    def finish(self, slots: Sequence[Slot]) -> torch.Tensor:
        for slot in slots:
            if slot.name not in self._written:
                self.matrix[:, slot.span] = 0.0
        return self.matrix


def _sums_by_row(left: torch.Tensor, right: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """[rows, left's width, right's]. A bag adds up its own tokens in order, so one call serves rows of any lengths."""
    tokens, starts = batch.bags(left.shape[1])
    weights = left[: len(tokens) // left.shape[1]].T.flatten()
    sums = embedding_bag(tokens, right, starts, mode="sum", per_sample_weights=weights)
    return sums.unflatten(0, (-1, len(batch))).transpose(0, 1)


def _write(target: torch.Tensor, values: torch.Tensor, factor: float, keep: bool) -> None:
    if keep:
        target.add_(values.float() * factor)
    else:
        target.copy_(values).mul_(factor)


class AdapterContext:
    """What all the LoRA layers of a backbone currently use. Empty between calls, so a shared backbone holds nothing."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.gradients: RowGradients | None = None
        self.bases: dict[str, torch.Tensor] = {}
        """By B's name: rows that stand in for B in the gradient of A, which is then the projection on them."""
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        """Makes autograd visit the lowest adapters, whose inputs need no gradient."""
        self.owner: int | None = None

    @contextmanager
    def owned_by(self, row: int) -> Iterator[None]:
        """For inputs that are not the batch's tokens, and whose whole gradient belongs to one row."""
        self.owner = row
        try:
            yield
        finally:
            self.owner = None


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
        ctx.layer, ctx.owner = layer, layer.context.owner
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
        gradients.add_products(layer.b, low, upstream, layer.scaling, ctx.owner)
        basis = layer.context.bases.get(layer.b.name)
        projected = back if basis is None else linear(upstream, basis)
        gradients.add_products(layer.a, projected, inputs, layer.scaling, ctx.owner)
        if not ctx.needs_input_grad[0]:
            return None, None, None
        downstream = upstream @ layer.dense_weight(upstream.dtype)
        return downstream.addmm_(back, tensors[layer.a.name], alpha=layer.scaling), None, None
