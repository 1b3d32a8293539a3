"""Goldfish loss (Hans et al., 2024): a model cannot recite a passage of which it was never taught every token."""

import hashlib
from dataclasses import replace

import numpy as np

from silotune.data.record import Example


def with_fewer_targets(example: Example, one_in: int, context: int) -> Example:
    """Drop a token from the loss where the hash of the `context` tokens that end in it falls below 1 / `one_in`.

    The hash has no seed or key, so copies of a passage lose the same tokens wherever they are, at every site.
    """
    raw, size = np.array(example.ids, dtype="<u4").tobytes(), 4

    def kept(at: int) -> bool:
        window = raw[size * max(0, at + 1 - context) : size * (at + 1)]
        return int.from_bytes(hashlib.blake2b(window, digest_size=8).digest()) * one_in >= 2**64

    return replace(example, targets=tuple(filter(kept, example.targets)))
