import pytest
import torch

from silotune.privacy.clipping import clipped_sum, clipped_sum_of_products


@pytest.mark.parametrize("place", [0, 2000, 4096])
def test_one_unit_among_thousands_moves_the_sum_by_no_more_than_the_norm(place):
    """The rows nearly agree, so the sum is large, and in fp32 its rounding would exceed the margin."""
    rows = 5 * (torch.randn(1, 600) + 0.1 * torch.randn(4097, 600))
    without = torch.cat([rows[:place], rows[place + 1 :]])
    moved = clipped_sum(rows, 0.1, torch.ones(4097)) - clipped_sum(without, 0.1, torch.ones(4096))
    assert 0.0999 < moved.norm() <= 0.1


def test_products_are_clipped_as_their_matrices_would_be():
    left, right, weights = torch.randn(30, 3, 5), torch.randn(30, 3, 7) * torch.rand(30, 1, 1), torch.rand(30)
    left[0, 0, 0], right[1, 2, 3] = torch.nan, torch.inf
    formed = clipped_sum((left.mT @ right).flatten(1), 4.0, weights)
    torch.testing.assert_close(
        clipped_sum_of_products(left, right, 4.0, weights).flatten(), formed, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("size", [1.0, 1e8, 1e12, 1e100])
def test_rows_that_nearly_cancel_cannot_slip_past_the_norm(size):
    left, right = torch.randn(1, 1, 5).double(), torch.randn(1, 1, 7).double()
    pair = torch.cat([left, -left], 1), size * torch.cat([right, right + 1e-9 * torch.randn(1, 1, 7)], 1)
    assert clipped_sum_of_products(*pair, 0.1, torch.ones(1)).norm() <= 0.1
