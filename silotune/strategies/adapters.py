"""The adapters in a set of weights, as products."""

from collections.abc import Iterator, Sequence

import numpy as np

from silotune.protocol.update import Update
from silotune.strategies.lowrank import Product, weighted_sum
from silotune.training.architecture import Weights

_A, _B = ".lora_A.weight", ".lora_B.weight"


def layers(weights: Weights) -> Iterator[str]:
    return (name.removesuffix(_B) for name in weights if name.endswith(_B))


def head_of(weights: Weights) -> Weights:
    return {name: value for name, value in weights.items() if not name.endswith((_A, _B))}


def adapter(weights: Weights, layer: str) -> Product:
    """`B A`, without LoRA's scaling."""
    return Product(weights[layer + _B].astype(np.float64), weights[layer + _A].astype(np.float64))


def as_weights(layer: str, product: Product) -> Weights:
    return {
        layer + _A: np.ascontiguousarray(product.right, np.float32),
        layer + _B: np.ascontiguousarray(product.left, np.float32),
    }


def product_change(weights: Weights, change: Weights, layer: str) -> Product:
    """`(B + dB)(A + dA) - B A`, as `dB (A + dA) + B dA`, in which nothing large cancels."""
    old, moved = adapter(weights, layer), adapter(change, layer)
    return weighted_sum([Product(moved.left, old.right + moved.right), Product(old.left, moved.right)], [1.0, 1.0])


def mean_product(weights: Weights, updates: Sequence[Update], layer: str, rate: float = 1.0) -> Product:
    """The sites' trained products, weighted by declared size. A `rate` other than 1 goes that share of the way."""
    old = adapter(weights, layer)
    shares = np.array([update.size for update in updates], dtype=np.float64)
    shares *= rate / shares.sum()
    # Written in place, since copying the factors would take as long as all the algebra on them.
    left, right = np.empty((len(updates), *old.left.T.shape)), np.empty((len(updates), *old.right.shape))
    before = np.ascontiguousarray(old.left.T)
    for at, update in enumerate(updates):
        np.add(before, update.change[layer + _B].T, out=left[at])
        np.add(old.right, update.change[layer + _A], out=right[at])
    right *= shares[:, None, None]
    mean = Product(left.reshape(-1, len(old.left)).T, right.reshape(-1, old.right.shape[1]))
    return mean if rate == 1 else weighted_sum([mean, old], [1.0, 1 - rate])
