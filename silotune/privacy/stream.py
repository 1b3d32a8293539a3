"""Secret randomness: AES-256 in counter mode, keyed by the operating system."""

import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_CHUNK = 1 << 18
_TERMS = 2


class SecureStream:
    """The only source of noise and sampling in private training. No job key reaches it; `key` is for tests."""

    def __init__(self, key: bytes | None = None) -> None:
        self._cipher = Cipher(algorithms.AES(key or os.urandom(32)), modes.CTR(bytes(16))).encryptor()

    def uniform(self, count: int) -> torch.Tensor:
        """Float64 multiples of 2**-53 in (0, 1]. `uniform <= q` holds with probability at most q."""
        return _to_uniform(self._words(count))

    def normal(self, count: int, device: torch.device | None = None) -> torch.Tensor:
        """Standard normal values in fp32.

        A sampler that works in fp32 leaves gaps in its outputs, from which an attacker can tell what the noise was
        added to, and cuts its tails near 5.8. So each value is a sum of independent float64 draws, each with 53
        fresh bits and tails out to 8.5, and is rounded to fp32 once, at the end.
        """
        on_gpu = device is not None and device.type == "cuda"
        chunk = count if on_gpu else _CHUNK
        noise = torch.empty(count, dtype=torch.float32, device=device)
        for part in noise.split(max(chunk, 1)):
            pairs = (len(part) + 1) // 2
            words = self._words(2 * _TERMS * pairs)
            if on_gpu:
                words = words.pin_memory().to(device, non_blocking=True)
            radius, angle = _to_uniform(words).view(2, _TERMS, pairs)
            radius.log_().mul_(-2 / _TERMS).sqrt_()
            angle.mul_(2 * math.pi)
            both = torch.cat([(radius * angle.cos()).sum(0), (radius * angle.sin_()).sum(0)])
            part.copy_(both[: len(part)])
        return noise

    def _words(self, count: int) -> torch.Tensor:
        # The cipher wants room for one more block than it writes.
        words = np.empty(count + 2, dtype=np.int64)
        self._cipher.update_into(bytes(8 * count), memoryview(words).cast("B"))
        return torch.from_numpy(words[:count])


def _to_uniform(words: torch.Tensor) -> torch.Tensor:
    return words.bitwise_and_(2**53 - 1).add_(1).double().mul_(2.0**-53)
