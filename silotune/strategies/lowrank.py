"""Algebra on matrices that are held as two thin factors, in float64. The whole matrix is never formed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

ITERATIONS = 4
"""The fewest. More follow where singular values are so close that the error is still falling."""
OVERSAMPLING = 2
"""The iteration follows this many times the rank, so that it converges where singular values are nearly equal."""

# With fewer columns beyond the rank, a random start too often all but misses one of the best directions.
_FEWEST_SPARE = 8
# The iteration ends once a step takes less than this share off the squared error.
_SETTLED = 1e-3
_MOST_ITERATIONS = 50
# Squared lengths below this share of the largest are rounding.
_NEGLIGIBLE = 1e-14
# Covers the rounding of sums of up to a million products.
_ROUNDING = 1e-9
_ORTHONORMAL = 1e-13
# Eight random columns make a squared norm seem ten times too small less than once in a thousand tries.
_PROBES, _PROBE_MARGIN = 8, 10.0

_Gram = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Product:
    """The matrix `left @ right`. An adapter is B on the left and A on the right."""

    left: np.ndarray
    right: np.ndarray

    @property
    def transposed(self) -> "Product":
        return Product(self.right.T, self.left.T)

    def times(self, columns: np.ndarray) -> np.ndarray:
        return self.left @ (self.right @ columns)

    def squared_norm_bound(self) -> float:
        """The squared Frobenius norm, from two small Gram matrices. Never too low, however the terms cancel."""
        left, right = self.left.T @ self.left, self.right @ self.right.T
        uncancelled = np.sqrt(left.diagonal() * right.diagonal()).sum() ** 2
        return float((left * right).sum() + _ROUNDING * uncancelled)


def weighted_sum(products: Sequence[Product], weights: Sequence[float]) -> Product:
    """Exact: the factors are laid side by side."""
    left = np.concatenate([product.left for product in products], axis=1, dtype=np.float64)
    right = np.concatenate([product.right for product in products], dtype=np.float64)
    right *= np.repeat(weights, [len(product.right) for product in products])[:, None]
    return Product(left, right)


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """Householder's basis, which is orthonormal even where the columns are zero or dependent."""
    return np.linalg.qr(columns.astype(np.float64, copy=False))[0]


def truncate(product: Product, previous: np.ndarray) -> Product:
    """Nearly the best approximation of the rank of `previous`, an earlier A. Its A has orthonormal rows.

    Where the product has too low a rank, A is filled up from `previous`, so that no row of it is dead.
    """
    # With fewer terms, the iteration's Gram matrices cost less than the one step.
    many_terms = len(product.right) > 4 * (len(previous) + _PROBES)
    return (_one_step(product, previous) if many_terms else None) or _iterated(product, previous)


def singular_form(adapter: Product) -> Product:
    """The same matrix as `U S` times `V^T`. Where it is zero, A's rows still span what they did."""
    basis, triangle = np.linalg.qr(adapter.right.T.astype(np.float64))
    u, values, turn = np.linalg.svd(adapter.left @ triangle.T, full_matrices=False)
    return _padded(u * values, turn @ basis.T, len(adapter.right))


def _one_step(product: Product, previous: np.ndarray) -> Product | None:
    """One power step from `previous`, in time linear in the terms. None unless that is shown to be near the best.

    Let U span the product M times `previous`, let E be the part of M outside U, and let V span `M^T U`, whose least
    singular value is s. If `|E| < s`, then no rows leave a squared error that is lower than V's by more than
    `|E V|^2 |E|^2 / (s^2 - |E|^2)`, in Frobenius norms. Of these only `|E|` is dear, so random columns estimate it.
    """
    rank, inputs = previous.shape
    if min(len(product.left), inputs) < rank:
        return None
    probes = np.random.default_rng(0).standard_normal((inputs, _PROBES))
    images = product.times(np.hstack([previous.T, probes]))
    outputs = orthonormal(images[:, :rank])
    basis, triangle = np.linalg.qr(product.transposed.times(outputs))
    left = product.times(basis)
    least = np.linalg.svd(triangle, compute_uv=False)[-1] ** 2
    # `|E|^2` is the sum of these two: the result's squared error, and `|E V|^2`.
    error = np.square(images[:, rank:] - left @ (basis.T @ probes)).sum() / _PROBES
    gain = np.square(left - outputs @ triangle.T).sum()
    gap = least - _PROBE_MARGIN * error - gain
    settled = gap > _NEGLIGIBLE * np.square(triangle).sum() and gain * (error + gain) <= _SETTLED * error * gap
    return Product(left, basis.T) if settled else None


def _iterated(product: Product, previous: np.ndarray) -> Product:
    """Subspace iteration on the coefficients of `product.right`'s rows, from a random start."""
    rank, inner = len(previous), len(product.right)
    width = min(max(OVERSAMPLING * rank, rank + _FEWEST_SPARE), inner)
    # Each term's two factors get the same length, or a term with a huge row and a tiny column would swamp the rest.
    lefts, rights = _lengths(product.left.T), _lengths(product.right)
    to_left, to_right = (
        np.sqrt(y / np.where(x > 0, x, np.inf))[:, None] for x, y in ((lefts, rights), (rights, lefts))
    )
    left_gram, right_gram = _gram(product.left.T, to_left, width), _gram(product.right, to_right, width)
    start = np.random.default_rng(0).standard_normal((inner, width))
    basis = product.right.T @ (to_right * _best_coefficients(left_gram, right_gram, start, rank))
    # It is orthonormal already unless the product is ill-conditioned, and a tall QR is the dearest step.
    if basis.shape[1] < rank or np.abs(basis.T @ basis - np.eye(rank)).max() > _ORTHONORMAL:
        basis = orthonormal(np.hstack([basis, previous.T[:, : rank - basis.shape[1]]]))
    return _padded(product.times(basis), basis.T, rank)


def _best_coefficients(left_gram: _Gram, right_gram: _Gram, block: np.ndarray, rank: int) -> np.ndarray:
    """The combinations of the right factor's rows that are orthonormal and keep most of the product."""
    for _ in range(ITERATIONS - 1):
        block = orthonormal(left_gram(right_gram(block)))
    kept = 0.0
    for done in range(ITERATIONS - 1, _MOST_ITERATIONS + 1):
        images = right_gram(block)
        following = left_gram(images)
        # Rayleigh and Ritz: the rows that the block spans, by how much of the product's squared norm each keeps.
        lengths, axes = _principal(block.T @ images)
        whitening = axes / np.sqrt(lengths)
        squares, best = _principal((images @ whitening).T @ (following @ whitening))
        coefficients = block @ whitening @ best[:, :rank]
        # What the spare rows keep is part of the squared error, so this errs towards going on.
        gain, kept = squares[:rank].sum() - kept, squares[:rank].sum()
        if done >= ITERATIONS and gain <= _SETTLED * squares[rank:].sum() + _NEGLIGIBLE * kept:
            break
        block = orthonormal(following)
    return coefficients


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(rows, rows))


def _gram(rows: np.ndarray, scales: np.ndarray, width: int) -> _Gram:
    """Multiplies by the scaled rows' Gram matrix. It is formed only while that is cheaper, so time stays linear."""
    if len(rows) <= 4 * width * (ITERATIONS + 1):
        return (scales * (rows @ rows.T) * scales.T).__matmul__
    return lambda block: scales * (rows @ ((scales * block).T @ rows).T)


def _principal(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues that are clearly positive, largest first, and their vectors."""
    values, vectors = np.linalg.eigh(symmetric)
    kept = np.flatnonzero(values > _NEGLIGIBLE * values.max(initial=0.0))[::-1]
    return values[kept], vectors[:, kept]


def _padded(left: np.ndarray, right: np.ndarray, rank: int) -> Product:
    """A layer may be narrower than the rank."""
    if missing := rank - len(right):
        left, right = np.pad(left, ((0, 0), (0, missing))), np.pad(right, ((0, missing), (0, 0)))
    return Product(left, right)
