"""The step that bounds what one unit can do."""

import torch

_BLOCK = 4096

# Norms and products are rounded in fp32. Clipping this far inside the bound keeps the rounded result within it.
_MARGIN = 1 - 1e-5


def clipped_sum(gradients: torch.Tensor, clip_norm: float, weights: torch.Tensor) -> torch.Tensor:
    """Sum the rows of `gradients`, one for each unit, after scaling each to a norm of at most `clip_norm`.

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
    # A caller's mixed precision would round the product past the bound.
    with torch.autocast(gradients.device.type, enabled=False):
        return factors.nan_to_num(nan=0.0) @ gradients


def row_norms(matrix: torch.Tensor) -> torch.Tensor:
    """L2 norms, summed in blocks: one fp32 running sum over millions of squares can come out too small."""
    whole = matrix.shape[1] // _BLOCK * _BLOCK
    blocks = torch.linalg.vector_norm(matrix[:, :whole].unflatten(1, (-1, _BLOCK)), dim=2) if whole else matrix[:, :0]
    rest = torch.linalg.vector_norm(matrix[:, whole:], dim=1, keepdim=True)
    return torch.cat([blocks, rest], dim=1).square().sum(dim=1).sqrt()
