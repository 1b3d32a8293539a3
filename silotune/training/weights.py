"""The trainable tensors: their starting values, their checks, and their flat form."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch

from silotune.training.architecture import Architecture, Slot, Weights


def initial_weights(architecture: Architecture, seed: int) -> Weights:
    """A is drawn as PEFT draws it. B and the head are zero, so the model starts with no opinion. A regression
    starts in the middle of its range."""
    generator = np.random.default_rng(seed)
    weights = {}
    for slot in architecture.slots:
        bound = slot.shape[-1] ** -0.5
        value = generator.uniform(-bound, bound, slot.shape) if slot.kind == "a" else np.zeros(slot.shape)
        if architecture.range and slot.kind == "head" and len(slot.shape) == 1:
            value += sum(architecture.range) / 2
        weights[slot.name] = value.astype(np.float32)
    return weights


def a_matrices(architecture: Architecture, weights: Weights) -> Weights:
    return {slot.name: weights[slot.name] for slot in architecture.slots if slot.kind == "a"}


def has_adapters(architecture: Architecture, weights: Weights) -> bool:
    """Whether anything below the head differs from the base model."""
    return any(weights[slot.name].any() for slot in architecture.slots if slot.kind in ("b", "change"))


def digest_of(weights: Weights) -> str:
    """Of the names, types and shapes too, since the same bytes can be two different models."""
    layout = [(name, value.dtype.str, value.shape) for name, value in sorted(weights.items())]
    return hashlib.sha256(f"{layout}{digest_of_bytes(weights)}".encode()).hexdigest()


def digest_of_bytes(weights: Weights) -> str:
    """As logs and ledgers store it, for tensors whose layout is fixed by something else."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()


def mismatch(weights: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """What is wrong with `weights`, if they are not finite floats of exactly these names and shapes."""
    if missing := sorted(shapes.keys() - weights.keys()):
        return f"the tensor {missing[0]} is missing"
    if extra := sorted(weights.keys() - shapes.keys()):
        return f"the tensor {extra[0]!r:.200} does not belong"
    for name, value in weights.items():
        if value.shape != shapes[name]:
            return f"the tensor {name} has shape {value.shape}, not {shapes[name]}"
        if value.dtype not in (np.float32, np.float16):
            return f"the tensor {name} is not of type float32 or float16"
        if not np.isfinite(value).all():
            return f"the tensor {name} is not finite"
    return None


def shapes_of(architecture: Architecture, with_a: bool = True) -> dict[str, tuple[int, ...]]:
    return {slot.name: slot.shape for slot in architecture.slots if with_a or slot.kind != "a"}


def flatten(architecture: Architecture, weights: Weights) -> torch.Tensor:
    parts = [(weights[slot.name].T if slot.kind == "b" else weights[slot.name]).ravel() for slot in architecture.slots]
    return torch.from_numpy(np.concatenate(parts, dtype=np.float32))


def unflatten(architecture: Architecture, flat: torch.Tensor) -> Weights:
    flat = flat.cpu()
    views = [(slot, view(flat, slot)) for slot in architecture.slots]
    return {slot.name: (value.T if slot.kind == "b" else value).numpy().copy() for slot, value in views}


def view(flat: torch.Tensor, slot: Slot) -> torch.Tensor:
    """One tensor out of the last dimension of `flat`. B lies transposed, as products are faster with the rank first."""
    return flat[..., slot.span].unflatten(-1, slot.shape[::-1] if slot.kind == "b" else slot.shape)
