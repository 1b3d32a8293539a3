"""The factored algebra against dense float64 matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silotune.strategies import lowrank
from silotune.strategies.adapters import mean_product, product_change
from silotune.strategies.fedpower import refactored_mean
from silotune.strategies.lowrank import Product, orthonormal, singular_form, truncate
from tests.strategies.factors import SHAPES, A, B, best_error, dense, tensors, update

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)
sizes = st.sampled_from([0.0, 1e-12, 1e-3, 0.1, 1.0, 1e4, 1e15])


@st.composite
def rounds(draw):
    generator, rank = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([1, 2, 4, 16]))
    weights = tensors(generator, rank, b=draw(st.sampled_from([0.0, 0.01, 1.0])))
    updates = []
    for _ in range(draw(st.sampled_from([1, 2, 6, 50]))):
        if len(updates) < 6:
            a, b, deficient = draw(sizes), draw(sizes), draw(st.booleans())
        change = tensors(generator, rank, a, b)
        for layer in SHAPES if deficient else ():
            change[layer + B][:] = change[layer + B][:, :1]
        updates.append(update(change, int(generator.integers(1, 1000))))
    return weights, updates, rank


def dense_mean(weights, updates, layer):
    return np.average([dense(weights, layer, u.change) for u in updates], 0, [u.size for u in updates])


@seeded
@given(rounds())
def test_the_mean_of_products_is_exact(round_):
    weights, updates, _ = round_
    for layer in SHAPES:
        mean, reference = mean_product(weights, updates, layer), dense_mean(weights, updates, layer)
        assert np.linalg.norm(mean.left @ mean.right - reference) <= 1e-13 * np.linalg.norm(reference)


@seeded
@given(rounds())
def test_refactoring_is_within_a_hundredth_of_the_truncated_svd(round_):
    weights, updates, rank = round_
    result = refactored_mean(weights, updates)
    assert {name: (value.shape, value.dtype) for name, value in result.items()} == {
        name: (value.shape, value.dtype) for name, value in weights.items()
    }
    for layer, (_, inputs) in SHAPES.items():
        reference = dense_mean(weights, updates, layer)
        # The result is rounded to float32.
        allowed = 1.01 * best_error(reference, rank) + 3e-7 * np.linalg.norm(reference)
        assert np.linalg.norm(dense(result, layer) - reference) <= allowed
        rows = result[layer + A][:inputs]
        assert np.allclose(rows @ rows.T, np.eye(len(rows)), atol=1e-5)


@pytest.mark.parametrize("decay", [1.0, 0.999, 0.97, 0.9, 0.7, 0.3, "cliff"])
@pytest.mark.parametrize("inner", [48, 480])
def test_any_spectrum_is_truncated_well(decay, inner):
    generator = np.random.default_rng(0)
    values = np.where(np.arange(inner) < 8, 1.0, 0.7) if decay == "cliff" else decay ** np.arange(inner)
    left, right = (orthonormal(generator.standard_normal((500, inner))) for _ in range(2))
    mixing = generator.standard_normal((inner, inner))
    found = truncate(Product(left * values @ mixing, np.linalg.solve(mixing, right.T)), right.T[-8:])
    assert np.linalg.norm(found.left @ found.right - left * values @ right.T) <= 1.01 * np.linalg.norm(values[8:])


@pytest.mark.parametrize("sites", [3, 6, 12])
@pytest.mark.parametrize("rank", [1, 2, 4, 8])
def test_a_low_step_in_the_spectrum_is_found_however_the_sites_share_it(rank, sites):
    generator, inner = np.random.default_rng(0), rank * sites
    for step in np.linspace(0.6, 0.99, 100):
        values = np.where(np.arange(inner) < rank, 1.0, step)
        left, right = (orthonormal(generator.standard_normal((100, inner))) for _ in range(2))
        mixing = generator.standard_normal((inner, inner))
        found = truncate(Product(left * values @ mixing, np.linalg.solve(mixing, right.T)), right.T[-rank:])
        error = np.linalg.norm(found.left @ found.right - left * values @ right.T)
        assert error <= 1.01 * np.linalg.norm(values[rank:])


def test_many_sites_that_moved_a_little_need_no_iteration(monkeypatch):
    monkeypatch.delattr(lowrank, "_iterated")
    generator = np.random.default_rng(0)
    left, right = generator.standard_normal((200, 8)), generator.standard_normal((8, 150))
    sites = [Product(*(x + 0.3 * generator.standard_normal(x.shape) for x in (left, right))) for _ in range(60)]
    mean = lowrank.weighted_sum(sites, [1 / 60] * 60)
    found, matrix = truncate(mean, right), mean.left @ mean.right
    assert np.linalg.norm(found.left @ found.right - matrix) <= 1.001 * best_error(matrix, 8)
    assert np.allclose(found.right @ found.right.T, np.eye(8))


@pytest.mark.parametrize("rank", [1, 4])
@pytest.mark.parametrize("tail", [0.0, 1e-6, 1e-3, 0.03])
def test_an_earlier_a_that_misleads_does_not_spoil_the_result(rank, tail):
    """Its last row leans, a little or wholly, towards a direction that is just beyond the rank."""
    generator, inner = np.random.default_rng(0), 100
    for rival in (0.0, 0.01, 0.1, 0.3, 0.7, 0.95):
        values = np.r_[np.ones(rank), rival, np.full(inner - rank - 1, tail)]
        for angle in (0.0, 0.01, 0.1, 0.5, 1.0, 1.5, np.pi / 2):
            left, right = (orthonormal(generator.standard_normal((120, inner))) for _ in range(2))
            previous = np.vstack(
                [right.T[: rank - 1], np.cos(angle) * right.T[rank - 1] + np.sin(angle) * right.T[rank]]
            )
            found = truncate(Product(left * values, right.T), previous)
            error = np.linalg.norm(found.left @ found.right - left * values @ right.T)
            assert error <= 1.01 * np.linalg.norm(values[rank:]) + 1e-7


def test_the_mean_of_the_factors_is_not_that_of_the_products():
    generator = np.random.default_rng(0)
    weights, change = tensors(generator, 2, a=0, b=0), tensors(generator, 2)
    opposite = {name: -value for name, value in change.items()}
    result = refactored_mean(weights, [update(change), update(opposite)])
    assert np.allclose(dense(result, "top"), dense(change, "top"), atol=1e-5)


def test_a_zero_product_keeps_the_rows_that_a_had():
    weights = tensors(np.random.default_rng(0), 3, b=0)
    result = refactored_mean(weights, [update({name: 0 * value for name, value in weights.items()})])
    before, after = weights["low" + A], result["low" + A]
    assert not result["low" + B].any()
    assert np.allclose(before @ after.T @ after, before, atol=1e-5)


def test_the_servers_rate_goes_part_of_the_way():
    generator = np.random.default_rng(0)
    weights, change = tensors(generator, 2), tensors(generator, 2, a=0)
    result = refactored_mean(weights, [update(change)], rate=0.25)
    wanted = 0.75 * dense(weights, "top") + 0.25 * dense(weights, "top", change)
    assert np.allclose(dense(result, "top"), wanted, atol=1e-5)
    assert np.allclose(result["head.bias"], weights["head.bias"] + change["head.bias"] / 4)


@seeded
@given(rounds())
def test_the_norm_of_a_change_is_tight_and_never_too_low(round_):
    weights, updates, _ = round_
    change = product_change(weights, updates[0].change, "top")
    true = np.linalg.norm(change.left @ change.right) ** 2
    assert true <= change.squared_norm_bound() <= 1.001 * true
    after = dense(weights, "top", updates[0].change)
    assert np.allclose(change.left @ change.right, after - dense(weights, "top"), atol=1e-12 * np.abs(after).max())


def test_factors_that_cancel_cannot_hide_a_change_from_the_norm():
    generator = np.random.default_rng(0)
    for _ in range(50):
        left, right, small = 1e9 * generator.standard_normal((9, 1)), *generator.standard_normal((2, 1, 9))
        hidden = Product(np.hstack([left, left]), np.vstack([right, 1e-9 * small - right]))
        assert hidden.squared_norm_bound() >= np.linalg.norm(hidden.left @ hidden.right) ** 2 > 0.1


@pytest.mark.parametrize(("rank", "b"), [(3, 1.0), (3, 0.0), (16, 1.0)])
def test_the_singular_form_is_the_svd_of_the_product(rank, b):
    weights = tensors(np.random.default_rng(0), rank, b=b)
    form, matrix = singular_form(Product(weights["top" + B], weights["top" + A])), dense(weights, "top")
    assert (form.left.shape, form.right.shape) == ((24, rank), (rank, 10))
    assert np.allclose(form.left @ form.right, matrix)
    assert np.allclose(np.linalg.norm(form.left, axis=0)[:10], np.linalg.svd(matrix, compute_uv=False)[:rank])
    assert np.allclose(form.right[:10] @ form.right[:10].T, np.eye(min(rank, 10)))
