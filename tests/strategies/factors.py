"""Small sets of weights and updates, and the dense float64 matrices that they stand for."""

import numpy as np

from silotune.protocol.update import Update

SHAPES = {"low": (12, 20), "top": (24, 10)}
A, B = ".lora_A.weight", ".lora_B.weight"


def tensors(generator, rank, a=1.0, b=1.0, head=1.0, shapes=SHAPES):
    found = {"head.weight": head * generator.standard_normal((3, 5)), "head.bias": head * generator.standard_normal(3)}
    for layer, (outputs, inputs) in shapes.items():
        found[layer + A] = a * generator.standard_normal((rank, inputs))
        found[layer + B] = b * generator.standard_normal((outputs, rank))
    return {name: value.astype(np.float32) for name, value in found.items()}


def update(change, size=1, supervised=(True, True, True)):
    return Update(change, size, supervised)


def dense(weights, layer, change=None):
    a, b = (weights[layer + x].astype(float) + (change[layer + x].astype(float) if change else 0) for x in (A, B))
    return b @ a


def best_error(matrix, rank):
    return np.linalg.norm(np.linalg.svd(matrix, compute_uv=False)[rank:])
