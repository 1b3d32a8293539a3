"""PowerDP for each unit: the bases on which a unit's gradient for a whole weight, G, is projected.

With orthonormal A and P, `G A^T` and `P^T G` are both LoRA gradients, so G is never formed. They are clipped after the
projection, so the guarantee holds whatever the bases are.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from silotune.training.architecture import Weights
from silotune.training.backbone import Backbone


def left_basis(b: np.ndarray) -> np.ndarray:
    """P, whose orthonormal columns span those of B, and are random while B is zero. Sites and server agree on it."""
    columns = b.astype(np.float64) if b.any() else np.random.default_rng(0).standard_normal(b.shape)
    basis, triangle = np.linalg.qr(columns)
    basis *= np.where(triangle.diagonal() < 0, -1, 1)
    return np.pad(basis, ((0, 0), (0, b.shape[1] - basis.shape[1])))


@contextmanager
def projecting(backbone: Backbone, weights: Weights) -> Iterator[None]:
    names = (slot.name for slot in backbone.architecture.slots if slot.kind == "b")
    bases = {name: torch.from_numpy(left_basis(weights[name]).T.copy()) for name in names}
    backbone.context.bases = {name: basis.to(backbone.device, backbone.dtype) for name, basis in bases.items()}
    try:
        yield
    finally:
        backbone.context.bases = {}
