"""FedMentor's mechanism as its summaries describe it. It gives NO FORMAL GUARANTEE.

Noise is added to the trained weights, with no clipping and no composition. Nothing bounds what one unit can do, so
the `epsilon` that sets the noise is a dial, not a bound.
"""

import torch

from silotune.privacy.stream import SecureStream

BASE_DEVIATION = 0.01


def add_weight_noise(weights: torch.Tensor, scales: torch.Tensor, dial: float, stream: SecureStream) -> torch.Tensor:
    return weights + stream.normal(weights.numel(), weights.device).float() * scales * (BASE_DEVIATION / dial)
