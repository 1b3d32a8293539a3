"""PowerDP's releases: how far neighbouring inputs move them, and how much noise they get."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silotune.privacy.server_plan import ServerPlan
from silotune.privacy.stream import SecureStream
from silotune.schema.settings import PowerDP
from silotune.strategies.private_mean import clipped_mean, private_step
from tests.strategies.factors import SHAPES, A, B, dense, tensors, update

WAYS = ("products", "paper", "input", "output")
FACTORS = {"low": 2.0, "top": 0.5, "head.weight": 3.0, "head.bias": 3.0}
ONES = dict.fromkeys(FACTORS, 1.0)


@dataclass(frozen=True)
class Watched(ServerPlan):
    """Keeps what each release was given and gave. With `forced`, it gives those outputs instead of its own."""

    forced: dict | None = None
    given: dict = field(default_factory=dict)
    gave: dict = field(default_factory=dict)

    def releases(self):
        def watch(number, release):
            def watched(values):
                self.given.setdefault(number, []).append(values.copy())
                outputs = self.gave.setdefault(number, [])
                outputs.append(self.forced[number][len(outputs)] if self.forced else release(values))
                return outputs[-1]

            return watched

        return (watch(number, release) for number, release in enumerate(super().releases()))


def plan_for(noise, sites, multiplier=0.01, forced=None, **keys):
    return Watched(PowerDP(noise=noise, **keys), sites, multiplier, True, SecureStream(bytes(32)), forced)


def step(weights, updates, plan, factors=FACTORS, supervisors=None, rate=1.0):
    return private_step(clipped_mean(weights, updates, factors, plan), plan, supervisors or [plan.sites] * 3, rate)


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays])


def movements(weights, updates, neighbour, noise, sites, factors=FACTORS, **keys):
    """Of each release's input, given the same earlier outputs, over its sensitivity."""
    first = plan_for(noise, sites, **keys)
    result = step(weights, updates, first, factors)
    second = plan_for(noise, sites, forced=first.gave, **keys)
    other = step(weights, neighbour, second, factors)
    assert all(np.array_equal(result[name], other[name]) for name in result), "the data got past the releases"
    assert sorted(first.given) == list(range(len(first.sensitivities)))
    moved = [np.linalg.norm(flat(first.given[at]) - flat(second.given[at])) for at in sorted(first.given)]
    return np.divide(moved, first.sensitivities)


@pytest.mark.parametrize("noise", WAYS)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    sites=st.sampled_from([1, 2, 6]),
    rank=st.sampled_from([1, 3, 16]),
    sizes=st.tuples(*[st.sampled_from([0.0, 1e-3, 1.0, 1e30])] * 3),
    start=st.sampled_from([0.0, 1.0]),
    other=st.sampled_from(["opposite", "missing", "unrelated"]),
    iterations=st.integers(1, 3),
)
def test_one_site_moves_no_release_by_more_than_is_charged(noise, seed, sites, rank, sizes, start, other, iterations):
    generator = np.random.default_rng(seed)
    weights = tensors(generator, rank, b=start)
    updates = [update(tensors(generator, rank, *sizes)) for _ in range(sites)]
    changed = {
        "opposite": [update({name: v if name.endswith(A) else -v for name, v in updates[0].change.items()})],
        "missing": [] if sites > 1 else [update(tensors(generator, rank, 0, 0, 0))],
        "unrelated": [update(tensors(generator, rank, 100, 100, 0))],
    }[other]
    moved = movements(weights, updates, changed + updates[1:], noise, sites, iterations=iterations, clip_norm=0.5)
    assert moved.max() <= 1


@pytest.mark.parametrize("noise", ["products", "input"])
def test_the_charge_is_no_more_than_opposite_updates_need(noise):
    generator = np.random.default_rng(0)
    weights, change = tensors(generator, 3, b=0), tensors(generator, 3, a=0)
    opposite = {name: -value for name, value in change.items()}
    assert 0.999 < movements(weights, [update(change)], [update(opposite)], noise, 6)[0] <= 1


@pytest.mark.parametrize("noise", WAYS)
def test_nearly_equal_singular_values(noise):
    """One small vote decides which of two directions is the top one, so a basis from the private mean jumps."""

    def vote(direction):
        change = tensors(np.random.default_rng(0), 1, 0, 0, 0, {"top": (2, 2)})
        change["top" + A][0] = np.eye(2)[direction] - 1
        change["top" + B][direction] = 1.0
        return update(change)

    weights = tensors(np.random.default_rng(0), 1, 0, 0, 0, {"top": (2, 2)}) | {"top" + A: np.ones((1, 2), "f")}
    rest, keys = [vote(0), vote(1)] * 20, {"iterations": 20} if noise == "paper" else {}
    moved = movements(weights, [vote(0), *rest], [vote(1), *rest], noise, 41, ONES, **keys)
    assert moved.max() <= 1
    if noise in ("paper", "output"):
        assert moved[0] * plan_for(noise, 41).sensitivities[0] > 10 * 2 / 41


@pytest.mark.parametrize("noise", WAYS)
def test_the_releases_of_a_round_are_together_one_gaussian_at_the_charged_multiplier(noise):
    generator, plan = np.random.default_rng(0), plan_for(noise, 6, multiplier=1.5, level="unit", sample_rate=0.2)
    shapes = {"low": (300, 300), "top": (300, 300)}
    weights = tensors(generator, 8, shapes=shapes) | {"head.weight": np.zeros((3, 3000), "f")}
    step(weights, [update({name: 0 * value for name, value in weights.items()})], plan)
    added = [flat(plan.gave[at]) - flat(plan.given[at]) for at in sorted(plan.given)]
    precision = sum(
        (sensitivity / each.std()) ** 2 for sensitivity, each in zip(plan.sensitivities, added, strict=True)
    )
    assert 1 / math.sqrt(precision) == pytest.approx(plan.event.noise_multiplier, rel=0.03)
    assert (plan.event.sample_rate, plan.event.steps) == (0.2, 1)
    low, top = (out - held for out, held in zip(plan.gave[0][:2], plan.given[0][:2], strict=True))
    assert low.shape != top.shape or abs(np.corrcoef(low.ravel(), top.ravel())[0, 1]) < 0.1


@pytest.mark.parametrize("noise", WAYS)
def test_with_hardly_any_noise_the_step_is_the_mean_over_all_the_jobs_sites(noise):
    generator = np.random.default_rng(0)
    weights, changes = tensors(generator, 3), [tensors(generator, 3, a=0, b=0.1) for _ in range(2)]
    updates = [update(changes[0], 10, (True, True, False)), update(changes[1], 999, (True, False, False))]
    plan = plan_for(noise, 4, 1e-9, clip_norm=100.0)
    result = step(weights, updates, plan, supervisors=[4, 1, 0], rate=0.5)
    for layer in SHAPES:
        moved = sum(dense(weights, layer, change) - dense(weights, layer) for change in changes) / 4
        assert np.allclose(dense(result, layer), dense(weights, layer) + 0.5 * moved, atol=1e-4)
    first, second = (change["head.bias"] for change in changes)
    wanted = 0.5 * np.array([(first[0] + second[0]) / 4, first[1], 0])
    assert np.allclose(result["head.bias"] - weights["head.bias"], wanted, atol=1e-4)


def test_a_site_is_clipped_over_all_layers_and_the_head_together():
    generator = np.random.default_rng(0)
    weights, change = tensors(generator, 3), tensors(generator, 3)
    squares = [np.square(FACTORS[x] * (dense(weights, x, change) - dense(weights, x))).sum() for x in SHAPES]
    squares += [np.square(3.0 * change[name]).sum() for name in ("head.weight", "head.bias")]
    (share,) = clipped_mean(weights, [update(change)], FACTORS, plan_for("products", 5, clip_norm=2.0)).shares
    assert share == pytest.approx(2.0 / math.sqrt(sum(squares)) / 5)


def test_noise_on_every_product_finds_what_lies_outside_the_last_a():
    generator = np.random.default_rng(0)
    weights, change = tensors(generator, 2, b=0), tensors(generator, 2)
    result = step(weights, [update(change)], plan_for("products", 1, 1e-12, clip_norm=1e4))
    assert np.allclose(dense(result, "low"), dense(weights, "low", change), atol=1e-4)
