"""The steps of private generation, which follow from the noise."""

import numpy as np
import pytest

from silotune.strategies.generation_descent import generation_step
from silotune.strategies.noisy_sum import MeanGradient


def steps(planned, ratio=None, rounds=20):
    """How far each round moves against a gradient that stays the same."""
    state, gradient = {}, MeanGradient(np.ones(1), np.array([ratio or planned]), np.array([planned]), None, None)
    return np.array([-generation_step(gradient, done, rounds, state)[0] for done in range(rounds)])


def test_the_noise_moves_the_weights_as_far_whatever_its_size_and_the_rounds():
    moved = [np.linalg.norm(steps(ratio, rounds=rounds)) / ratio for ratio, rounds in ((10, 20), (50, 20), (50, 80))]
    assert moved == pytest.approx([moved[0]] * 3, rel=0.05)


def test_with_little_noise_the_first_step_stays_stable_and_momentum_goes_further():
    little, none = steps(120), steps(1e6)
    assert little[0] == none[0]
    assert 1.5 * little.sum() < none.sum() < 4 * little.sum()


def test_a_round_with_fewer_sites_counts_less_and_one_with_less_noise_no_more():
    assert (steps(50, 25)[0], steps(50, 100)[0]) == pytest.approx((steps(50)[0] / 4, steps(50)[0]))
