"""The check, on this device and with public inputs, that a row's bits do not depend on the pass that it is in.

Attention, pooling, the head and the output layer are computed a row at a time. What rows share are the operations on
single tokens. No vendor promises that those round a token alike in every shape and at every position, so it is tried.
"""

import hashlib
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import linear
from transformers.activations import ACT2CLS

from silotune.data.record import Example, Record
from silotune.training.hardware import most_gradients
from silotune.training.lora import RowGradients
from silotune.training.packing import MicroBatch, Shape
from silotune.training.shapes import Shapes
from silotune.training.weights import flatten, initial_weights

if TYPE_CHECKING:
    from silotune.training.backbone import Backbone

log = logging.getLogger(__name__)

ROW_BY_ROW = (
    "Rows are computed one at a time, because this device rounds a row differently in a batch. "
    "The guarantee is the same, but training is slower."
)

_ANCHOR = 3
"""The length of the row that is in a pass of every shape."""
_ACTIVATIONS = tuple({each[0] if isinstance(each, tuple) else each for each in ACT2CLS.values()})

Operation = tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor]
"""A function of each token by itself, and inputs on which any change in its arithmetic would show."""


def checked_shapes(backbone: "Backbone") -> Shapes:
    """The largest group of shapes that give a row the same bits, wherever in them it lies."""
    architecture = backbone.architecture
    tried = Shapes.for_device(backbone.device, backbone.max_tokens, most_gradients(backbone.device, architecture.size))
    sizes = [size for size in tried.sizes if 2 * size // tried.slots <= architecture.longest_input]
    if backbone.stack is None or backbone.own or not sizes:
        return replace(tried, sizes=())
    operations, groups = list(_sharp_operations(backbone, sizes[-1])), defaultdict(list)
    # A classifier's last layer works on the slots.
    if not architecture.traits.pools or all(_moves_alike(each, tried.slots) is not None for each in operations):
        batches = _copies_in(backbone, [Shape(size, tried.slots) for size in sizes])
        for size in sizes:
            try:
                found = [_moves_alike(each, size) for each in operations]
                found.append(None if None in found else _copies_agree(backbone, batches.pop(size)))
            except torch.OutOfMemoryError:
                break
            if None not in found:
                groups[tuple(found)].append(size)
    if not groups:
        log.warning(ROW_BY_ROW)
    return replace(tried, sizes=tuple(max(groups.values(), key=sum, default=())))


def public_row(backbone: "Backbone", length: int) -> Example:
    """Tokens that follow from their number alone, with something to learn for any task."""
    tokens = [token for example in backbone.probe for token in example.ids]
    ids, prompt = random.Random(length).choices(tokens, k=length), backbone.architecture.prompt
    if prompt and prompt.mask is not None:
        ids[-1] = prompt.mask
    architecture = backbone.architecture
    label, value = 0 if architecture.traits.exclusive else None, max(architecture.range, default=0.0)
    record = Record(length, str(length), label=label, flags=(1,) * architecture.labels, value=value)
    targets = () if architecture.head else tuple(range(1, length))
    return Example(record, tuple(ids), targets=targets, tags=(1,) * length)


def _copies_in(backbone: "Backbone", shapes: Sequence[Shape]) -> dict[int, MicroBatch]:
    """By its tokens, a batch of each shape in which copies of three rows fill every token and slot."""
    batches = {}
    for shape in shapes:
        typical = shape.tokens // shape.slots
        lengths = [_ANCHOR, 2 * typical - _ANCHOR] * 2 + [typical] * (shape.slots - 4)
        random.Random(shape.tokens).shuffle(lengths)
        rows = {length: public_row(backbone, length) for length in {*lengths}}
        batches[shape.tokens] = backbone.batch([rows[length] for length in lengths], True, shape)
    if backbone.streamed:
        # Where they do not fit together, each reads the layers for itself.
        with suppress(torch.OutOfMemoryError):
            backbone.stream(list(batches.values()))
    return batches


def _copies_agree(backbone: "Backbone", batch: MicroBatch) -> bytes | None:
    """If the copies' outputs and gradients agree, the anchor's."""
    architecture, lengths = backbone.architecture, batch.lengths
    flat = flatten(architecture, initial_weights(architecture, 0))
    flat = (flat + 0.02 * _normal(len(flat))).to(backbone.device)
    with backbone.adapted(flat), torch.enable_grad():
        into = RowGradients(flat.new_empty(len(batch), len(flat)), batch, defaultdict(lambda: 1.0))
        backbone.context.gradients = into
        outputs = backbone.whole(batch)
        if outputs.requires_grad:
            outputs.backward(_normal(outputs.shape[1]).to(outputs).expand_as(outputs))
        gradients = into.finish(architecture.slots)
    firsts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for length, *own in zip(
        lengths, outputs.detach().split(1 if architecture.traits.pools else lengths), gradients, strict=True
    ):
        # A NaN is not equal to itself, so it cannot hide a difference.
        if not all(map(torch.equal, own, firsts.setdefault(length, (own[0], own[1])))):
            return None
    return _digest(*firsts[_ANCHOR])


def _sharp_operations(backbone: "Backbone", tokens: int) -> Iterator[Operation]:
    """Rounding to bf16 hides most differences. Where an operation has few of them, a whole pass might show none."""
    architecture = backbone.architecture
    activations = {type(each): each for each in backbone.model.modules() if isinstance(each, _ACTIVATIONS)}
    for width in sorted({width for name in architecture.linears for width in architecture.features(name)}):
        inputs = _normal(tokens, width).to(backbone.device)
        # In fp32, vector instructions and the plain code for a thread's last few elements often differ.
        for activation in activations.values():
            yield partial(_with_slope, activation), inputs
    rank, features = architecture.rank, {tuple(architecture.features(name)) for name in architecture.linears}
    for outputs, width in sorted(features | {each[::-1] for each in features}):
        cancelling, rows = (each.to(backbone.device, backbone.dtype) for each in _cancelling(tokens, width, rank))
        yield partial(linear, weight=rows), cancelling
        for forward in (True, False):
            if ((outputs, width) if forward else (width, outputs)) in features:
                yield partial(_frozen_product, rows, outputs, forward), cancelling
        low, factor = (each.to(backbone.device, backbone.dtype) for each in _cancelling(tokens, rank, outputs))
        yield partial(_added_product, factor.T.contiguous()), low


def _cancelling(tokens: int, width: int, outputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and a weight whose products cancel in pairs, which leaves nothing but the order of the additions."""
    order, half = torch.randperm(width, generator=_seeded()), width // 2
    inputs, weight, drawn = torch.zeros(tokens, width), torch.zeros(outputs, width), _normal(tokens + outputs, half)
    inputs[:, order[:half]], inputs[:, order[half : 2 * half]] = drawn[:tokens], -drawn[:tokens]
    weight[:, order[:half]] = weight[:, order[half : 2 * half]] = drawn[tokens:] ** 3
    return inputs, weight


def _frozen_product(rows: torch.Tensor, outputs: int, forward: bool, inputs: torch.Tensor) -> torch.Tensor:
    """With a weight of a frozen layer's size, which is made for each call so that only one is in memory."""
    weight = rows.repeat(-(-outputs // len(rows)), 1)[:outputs]
    if not forward:
        return inputs @ weight.T.contiguous()
    return torch.cat([linear(inputs, weight), linear(inputs, weight, weight.new_zeros(outputs))], dim=1)


def _added_product(factor: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    return inputs.new_zeros(len(inputs), factor.shape[1]).addmm_(inputs, factor, alpha=2.0)


def _with_slope(activation: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        outputs = activation(inputs.requires_grad_())
        return torch.cat([outputs.detach(), *torch.autograd.grad(outputs, inputs, inputs)], dim=1)


def _moves_alike(operation: Operation, tokens: int) -> bytes | None:
    """If moving the tokens moves their results unchanged, and so does making their neighbours NaN, the results of the
    first few."""
    function, inputs = operation
    shift, results, spoilt = tokens // 2 + 1, function(inputs[:tokens].clone()), inputs[:tokens].clone()
    spoilt[1::2] = torch.nan
    same = torch.equal(function(inputs[:tokens].roll(shift, 0)), results.roll(shift, 0))
    return _digest(results[:32]) if same and torch.equal(function(spoilt)[::2], results[::2]) else None


def _digest(*tensors: torch.Tensor) -> bytes:
    return hashlib.sha256(b"".join(tensor.float().cpu().numpy().tobytes() for tensor in tensors)).digest()


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=_seeded())


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
