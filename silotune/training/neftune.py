"""NEFTune (Jain et al., 2023): uniform noise on the token embeddings, in training only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from silotune.privacy.stream import SecureStream
from silotune.training.packing import MicroBatch


@contextmanager
def noisy_embeddings(model: Any, batch: MicroBatch, alpha: float | None) -> Iterator[None]:
    """The noise is secret and fresh. From a seed, one more unit in the batch would shift everyone else's."""
    if not alpha:
        yield
        return
    sizes = batch.joined([batch.tensor(np.repeat(alpha / np.sqrt(batch.lengths), batch.widths))])

    def add_noise(_module: Any, _inputs: Any, embedded: torch.Tensor) -> torch.Tensor:
        width = embedded.shape[-1]
        noise = (2 * SecureStream().uniform(len(sizes) * width) - 1).view(-1, width).to(embedded.device)
        return embedded + (noise * sizes[:, None] / width**0.5).to(embedded.dtype)

    hook = model.get_input_embeddings().register_forward_hook(add_noise)
    try:
        yield
    finally:
        hook.remove()
