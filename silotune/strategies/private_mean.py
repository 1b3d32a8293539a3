"""PowerDP's round: clip the sites' changes, release a low-rank form of their mean, and add that to the weights.

The private mean reaches the result only through the plan's releases. Each is used on every layer exactly once.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from silotune.privacy.server_plan import Release, ServerPlan, shrinking
from silotune.protocol.update import Update
from silotune.strategies.adapters import adapter, as_weights, head_of, layers, product_change
from silotune.strategies.lowrank import Product, orthonormal, singular_form, truncate, weighted_sum
from silotune.training.architecture import Weights


@dataclass(frozen=True)
class Mean:
    """PRIVATE. The clipped changes over the number of sites. Layers are formed one at a time, to save memory."""

    weights: Weights
    updates: Sequence[Update]
    shares: Sequence[float]
    factors: Mapping[str, float]

    def layer(self, name: str) -> Product:
        changes = [product_change(self.weights, update.change, name) for update in self.updates]
        return weighted_sum(changes, [share * self.factors[name] for share in self.shares])

    def head(self, name: str) -> np.ndarray:
        parts = (share * _own_rows(update, name) for share, update in zip(self.shares, self.updates, strict=True))
        return self.factors[name] * sum(parts, np.zeros(self.weights[name].shape))


Noised = tuple[Iterator[tuple[str, Product]], Release | None]
"""Each layer's released change, and the release in which the head goes out."""


def clipped_mean(weights: Weights, updates: Sequence[Update], factors: Mapping[str, float], plan: ServerPlan) -> Mean:
    """`factors` turn each layer's `B A`, and each tensor of the head, into the units of the clipping norm."""

    def norm(update: Update) -> float:
        squares = {name: product_change(weights, update.change, name).squared_norm_bound() for name in layers(weights)}
        squares |= {name: float(np.square(_own_rows(update, name)).sum()) for name in head_of(weights)}
        return math.sqrt(math.fsum(square * factors[name] ** 2 for name, square in squares.items()))

    return Mean(weights, updates, [plan.share(norm(update)) for update in updates], factors)


def private_step(mean: Mean, plan: ServerPlan, supervisors: Sequence[int], rate: float = 1.0) -> Weights:
    """The next weights. `supervisors` counts, for each head row, the job's sites that have its label."""
    changes, for_head = _WAYS[plan.settings.noise](mean, plan, plan.releases())
    weights, result = mean.weights, Weights()
    for name, change in changes:
        old = adapter(weights, name)
        result |= as_weights(name, truncate(weighted_sum([old, change], [1.0, rate / mean.factors[name]]), old.right))
    gains = np.array([plan.sites / count if count else 0.0 for count in supervisors])
    for name, value in head_of(weights).items():
        assert for_head is not None
        change = (for_head(mean.head(name)).T * gains).T
        result[name] = (value + change * rate / mean.factors[name]).astype(np.float32)
    return result


def _on_every_product(mean: Mean, plan: ServerPlan, releases: Iterator[Release]) -> Noised:
    """Every basis is public: the first is the last released A, and the others come from noisy products."""
    pairs = [(next(releases), next(releases)) for _ in range(plan.settings.iterations)]

    def released(name: str) -> Product:
        matrix, rows = mean.layer(name), adapter(mean.weights, name).right.T
        for forward, backward in pairs:
            basis = orthonormal(rows)
            along = forward(matrix.times(basis))
            columns = orthonormal(along)
            rows = backward(matrix.transposed.times(columns))
        # The last two products are both kept: the first has all of the mean that lies along the basis, and the second
        # adds what it found outside.
        outside = rows - basis @ (basis.T @ rows)
        return Product(np.hstack([along, columns]), np.hstack([basis, outside]).T)

    return _each(mean, released), pairs[0][0]


def _in_the_papers_order(mean: Mean, plan: ServerPlan, releases: Iterator[Release]) -> Noised:
    forward, backward = next(releases), next(releases)

    def released(name: str) -> Product:
        matrix, secret = mean.layer(name), orthonormal(adapter(mean.weights, name).right.T)
        for _ in range(plan.settings.iterations):
            secret = orthonormal(matrix.transposed.times(orthonormal(matrix.times(secret))))
        columns = orthonormal(forward(matrix.times(secret)))
        return Product(columns, backward(matrix.transposed.times(columns)).T)

    return _each(mean, released), next(releases, None)


def _on_the_input(mean: Mean, plan: ServerPlan, releases: Iterator[Release]) -> Noised:
    """The one place where a whole matrix is formed."""
    (release,) = releases

    def released(name: str) -> Product:
        matrix = mean.layer(name)
        noisy = release(matrix.left @ matrix.right)
        narrow = np.eye(min(noisy.shape))
        return Product(narrow, noisy) if len(noisy) == len(narrow) else Product(noisy, narrow)

    return _each(mean, released), release


def _on_the_output(mean: Mean, plan: ServerPlan, releases: Iterator[Release]) -> Noised:
    release, factors = next(releases), {}
    for name in layers(mean.weights):
        form = singular_form(truncate(mean.layer(name), adapter(mean.weights, name).right))
        roots = np.sqrt(np.linalg.norm(form.left, axis=0))
        factors[name] = form.left / np.where(roots > 0, roots, 1.0), form.right * roots[:, None]
    norm = math.sqrt(math.fsum(np.square(factor).sum() for pair in factors.values() for factor in pair))
    kept = shrinking(norm, plan.signal_norm)
    noisy = _each(mean, lambda name: Product(*(release(kept * factor) for factor in factors[name])))
    return noisy, next(releases, None)


_WAYS = {"products": _on_every_product, "paper": _in_the_papers_order, "input": _on_the_input, "output": _on_the_output}


def _each(mean: Mean, released: Callable[[str], Product]) -> Iterator[tuple[str, Product]]:
    return ((name, released(name)) for name in layers(mean.weights))


def _own_rows(update: Update, name: str) -> np.ndarray:
    """A site has no say in the head rows of labels that it lacks."""
    return (update.change[name].astype(np.float64).T * np.array(update.supervised)).T
