from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from silotune.privacy.clipping import clipped_sum
from silotune.privacy.plain import PlainPlan
from silotune.privacy.plan import GRID, Plan
from silotune.privacy.stream import SecureStream


def plan(**changes):
    fields = {"size": 200, "sample_rate": 0.25, "noise_multiplier": 3.0, "clip_norm": 0.5, "max_rows": 2, "steps": 4}
    return Plan(**fields | changes, stream=SecureStream(bytes(32)))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(width=32), min_size=5, max_size=5), st.floats(width=32), st.sampled_from([1e-6, 0.5, 1e6]))
def test_any_row_with_any_weight_moves_the_sum_by_at_most_the_norm(row, weight, clip_norm):
    moved = clipped_sum(torch.tensor([row]), clip_norm, torch.tensor([weight]))
    assert moved.double().norm() <= clip_norm


def test_a_callers_mixed_precision_does_not_round_a_row_past_the_norm():
    rows = torch.randn(100, 1, 500, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        assert max(clipped_sum(row, 1.0, torch.ones(1)).double().norm() for row in rows) <= 1.0


@pytest.mark.parametrize("make", [torch.ones, torch.randn, torch.rand])
def test_rounding_keeps_a_huge_gradient_within_the_norm(device, make):
    gradient = make(1, 20_000_003, device=device) * 0.3
    norm = clipped_sum(gradient, 1.0, torch.ones(1, device=device)).double().norm().item()
    assert 0.9999 < norm <= 1.0


def test_small_rows_pass_large_rows_shrink_and_broken_rows_count_as_zero(device):
    rows = torch.tensor([[0.3, 0.0], [0.0, 8.0], [float("nan"), 1.0], [float("inf"), 1.0], [0.0, 0.0]], device=device)
    total = clipped_sum(rows, 1.0, torch.tensor([1.0, 0.5, 1.0, 1.0, 1.0], device=device))
    assert total.tolist() == pytest.approx([0.3, 0.5], abs=1e-4)


def test_half_precision_is_refused():
    with pytest.raises(TypeError, match="float32"):
        clipped_sum(torch.ones(1, 2).bfloat16(), 1.0, torch.ones(1))


def test_a_release_has_the_planned_mean_and_deviation():
    mechanism = plan()
    released = mechanism.add_noise(torch.full((400_000,), 10.0))
    assert released.mean().item() == pytest.approx(10 / 50, abs=2e-4)
    assert released.std().item() == pytest.approx(3.0 * 0.5 / 50, rel=0.005)
    assert mechanism.noise_deviation == pytest.approx(3.0 * 0.5 / 50)


def test_units_are_sampled_independently_at_the_charged_rate():
    mechanism, units = plan(), [[index] for index in range(400)]
    samples = [mechanism.sample(units) for _ in range(1000)]
    sizes = torch.tensor([len(sample) for sample in samples]).double()
    rate = mechanism.event.sample_rate
    assert sizes.mean().item() == pytest.approx(400 * rate, rel=0.01)
    assert sizes.var().item() == pytest.approx(400 * rate * (1 - rate), rel=0.15)
    counts = Counter(unit[0] for sample in samples for unit in sample)
    scatter = sum((counts[index] - 1000 * rate) ** 2 for index in range(400)) / (1000 * rate * (1 - rate))
    assert 0.001 < stats.chi2.cdf(scatter, 400) < 0.999


def test_each_unit_is_capped_at_a_fresh_choice_of_its_rows():
    mechanism = plan(sample_rate=1.0)
    samples = [mechanism.sample([list("abcde"), ["z"]]) for _ in range(200)]
    assert all(len(set(large)) == 2 and small == ["z"] for large, small in samples)
    assert len({frozenset(large) for large, _ in samples}) == 10


def test_no_units_give_an_empty_sample():
    assert plan().sample([]) == []


def test_the_last_bits_of_a_release_do_not_show_whether_the_sum_was_zero(device):
    def release(total):
        return plan().add_noise(torch.full((50_000,), total, dtype=torch.float64, device=device))

    points = release(0.0).double() * GRID / plan().noise_deviation
    assert (points - points.round()).abs().max() < 1e-3
    assert torch.equal(release(0.0), release(1e-13))
    assert not torch.equal(release(0.0), release(1e-3))


def test_a_baseline_with_no_privacy_takes_no_more_rows_of_a_unit_than_the_job():
    units = [list(range(10 * unit, 10 * unit + 6)) for unit in range(8)]
    drawn = [PlainPlan(8, 1, (0,), step, max_rows=2).sample(units) for step in (0, 0, 1)]
    assert {len(rows) for sample in drawn for rows in sample} == {2}
    assert drawn[0] == drawn[1]
    assert sorted(map(sorted, drawn[0])) != sorted(map(sorted, drawn[2]))
