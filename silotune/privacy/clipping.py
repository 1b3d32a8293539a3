"""The step that bounds what one unit can do."""

import torch

# Clipping this far inside the bound keeps the result within it, however the sums are rounded.
_MARGIN = 1 - 1e-5
# A squared norm from Gram matrices is raised by this share of what it would be if nothing cancelled.
_CANCELLATION = 1e-6
_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}


def clipped_sum(gradients: torch.Tensor, clip_norm: float, weights: torch.Tensor) -> torch.Tensor:
    """Sum the rows of `gradients`, one for each unit, in float64, after scaling each to a norm within `clip_norm`.

    Guarantee: adding or removing a row moves the result by at most `clip_norm` in L2, whatever the row and its
    weight hold. A row that is not finite counts as zero.
    """
    if gradients.dtype != torch.float32:
        raise TypeError(f"Gradients are clipped in float32, not {gradients.dtype}.")
    total = gradients.new_zeros(gradients.shape[1], dtype=torch.float64)
    count = max(1, _AT_ONCE[gradients.device.type] // max(1, len(total)))
    for some, weight in zip(gradients.split(count), weights.clamp(0.0, 1.0).split(count), strict=True):
        # In fp32, one more row could change how the others' norms and sum are rounded.
        rows = some.double()
        norms = torch.linalg.vector_norm(rows, dim=1)
        finite = norms.isfinite()
        # Zero times NaN is NaN, so a zero factor is not enough. On a GPU, asking first would make the host wait.
        if rows.is_cuda or not finite.all():
            rows.masked_fill_(~finite[:, None], 0.0)
        total.addmv_(rows.T, ((clip_norm * _MARGIN / norms).clamp(max=1.0) * weight).nan_to_num(nan=0.0))
    return total


def clipped_sum_of_products(
    left: torch.Tensor, right: torch.Tensor, clip_norm: float, weights: torch.Tensor
) -> torch.Tensor:
    """As `clipped_sum`, where unit u's gradient is the matrix `left[u].T @ right[u]`. Both are [units, rows, width].

    The guarantee is the same. The norms come from the rows' Gram matrices, and are never too low.
    """
    left, right = left.double(), right.double()
    terms = (left @ left.mT) * (right @ right.mT)
    uncancelled = terms.diagonal(dim1=1, dim2=2).sqrt().sum(1).square()
    norms = (terms.sum((1, 2)) + _CANCELLATION * uncancelled).sqrt()
    finite = norms.isfinite()[:, None, None]
    factors = (clip_norm * _MARGIN / norms).clamp(max=1.0) * weights.clamp(0.0, 1.0)
    scaled = (left * factors.nan_to_num(nan=0.0)[:, None, None]).where(finite, 0.0)
    return scaled.flatten(0, 1).T @ right.where(finite, 0.0).flatten(0, 1)
