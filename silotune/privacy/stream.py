"""Secret randomness: AES-256 in counter mode, keyed by the operating system."""

import math
import os
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_CHUNK = 1 << 18
_TERMS = 2
_ZEROS = memoryview(bytes(1 << 22))

_helper = ThreadPoolExecutor(1, "noise")


class SecureStream:
    """The only source of noise and sampling in private training. No job key reaches it; `key` is for tests."""

    def __init__(self, key: bytes | None = None) -> None:
        self._key = algorithms.AES(key or os.urandom(32))
        self._draws = 0
        self._ahead: tuple[int, Future[torch.Tensor]] | None = None

    def uniform(self, count: int) -> torch.Tensor:
        """Float64 multiples of 2**-53 in (0, 1]. `uniform <= q` holds with probability at most q."""
        return _to_uniform(self._words(self._next_draw(), count))

    def normal(self, count: int, device: torch.device | None = None) -> torch.Tensor:
        """Standard normal values in float64.

        The outputs of one floating-point draw have gaps, which can show what the noise was added to. So each value
        is a sum of independent draws, each from 106 fresh bits and with tails out to 8.5 deviations.
        """
        if device is None or device.type != "cuda":
            sizes = [min(_CHUNK, count - start) for start in range(0, count, _CHUNK)]
            return torch.cat([_to_normal(self._words(self._next_draw(), _words_for(n)))[:n] for n in sizes])
        self.prefetch(count, device)
        assert self._ahead is not None
        (_, words), self._ahead = self._ahead, None
        return _to_normal(words.result().to(device, non_blocking=True))[:count]

    def prefetch(self, count: int, device: torch.device) -> None:
        """Start on the bits of the next `normal` in another thread, so that a GPU does not wait for them."""
        if device.type == "cuda" and (self._ahead is None or self._ahead[0] != count):
            self._ahead = count, _helper.submit(self._words, self._next_draw(), _words_for(count), pinned=True)

    def _next_draw(self) -> int:
        self._draws += 1
        return self._draws

    def _words(self, draw: int, count: int, pinned: bool = False) -> torch.Tensor:
        """Each draw has its own 2**64 blocks of the key stream, so no bit is used twice."""
        cipher = Cipher(self._key, modes.CTR(draw.to_bytes(8, "big") + bytes(8))).encryptor()
        # The cipher wants room for one more block than it writes.
        words = torch.empty(count + 2, dtype=torch.int64, pin_memory=pinned)
        target = words.numpy().data.cast("B")
        for start in range(0, 8 * count, len(_ZEROS)):
            cipher.update_into(_ZEROS[: 8 * count - start], target[start:])
        return words[:count]


def _words_for(values: int) -> int:
    return 2 * _TERMS * ((values + 1) // 2)


def _to_uniform(words: torch.Tensor) -> torch.Tensor:
    return words.bitwise_and_(2**53 - 1).add_(1).double().mul_(2.0**-53)


def _to_normal(words: torch.Tensor) -> torch.Tensor:
    """Box and Muller's transform."""
    radius, angle = _to_uniform(words).view(2, _TERMS, -1)
    radius.log_().mul_(-2 / _TERMS).sqrt_()
    angle.mul_(2 * math.pi)
    return torch.cat([(radius * angle.cos()).sum(0), (radius * angle.sin_()).sum(0)])
