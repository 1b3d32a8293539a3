"""The step that bounds what one unit can do."""

import torch

_BLOCK = 4096

# Norms and products are rounded in fp32. Clipping this far inside the bound keeps the rounded result within it.
_MARGIN = 1 - 1e-5
# A squared norm from Gram matrices is raised by this share of what it would be if nothing cancelled.
_CANCELLATION = 1e-6
_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}


def clipped_sum(gradients: torch.Tensor, clip_norm: float, weights: torch.Tensor) -> torch.Tensor:
    """Sum the rows of `gradients`, one for each unit, in float64, after scaling each to a norm within `clip_norm`.

    Guarantee: adding or removing a row moves the result by at most `clip_norm` in L2, whatever the row and its
    weight hold. A row that is not finite counts as zero, and is overwritten.
    """
    if gradients.dtype != torch.float32:
        raise TypeError(f"Gradients are clipped in float32, not {gradients.dtype}.")
    norms = row_norms(gradients)
    finite = norms.isfinite()
    # Zero times NaN is NaN, so a zero factor is not enough. On a GPU, asking first would make the host wait.
    if gradients.is_cuda or not finite.all():
        gradients.masked_fill_(~finite[:, None], 0.0)
    factors = (clip_norm * _MARGIN / norms).clamp(max=1.0) * weights.clamp(0.0, 1.0)
    factors = factors.nan_to_num(nan=0.0).double()
    # In fp32, one more row would change how all the others are rounded. Blocks keep the float64 copy small.
    width = max(1, _AT_ONCE[gradients.device.type] // max(1, len(gradients)))
    return torch.cat([factors @ block.double() for block in gradients.split(width, dim=1)])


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


def row_norms(matrix: torch.Tensor) -> torch.Tensor:
    """L2 norms, summed in blocks: one fp32 running sum over millions of squares can come out too small."""
    whole = matrix.shape[1] // _BLOCK * _BLOCK
    blocks = torch.linalg.vector_norm(matrix[:, :whole].unflatten(1, (-1, _BLOCK)), dim=2) if whole else matrix[:, :0]
    rest = torch.linalg.vector_norm(matrix[:, whole:], dim=1, keepdim=True)
    return torch.cat([blocks, rest], dim=1).square().sum(dim=1).sqrt()
