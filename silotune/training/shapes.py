"""The small public set of shapes in which isolated rows share a pass."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from silotune.training.packing import Shape

_CPU_STEP, _CPU_MOST, _CPU_SLOTS = 64, 512, 32
_GPU_LEAST, _GPU_SLOTS = 512, 256
_LEAST_SLOTS = 4


@dataclass(frozen=True)
class Shapes:
    sizes: tuple[int, ...]
    """In tokens, rising. With none, every row has a pass of its own."""
    slots: int
    """The most rows in a pass."""

    @staticmethod
    def for_device(device: torch.device, max_tokens: int, max_rows: int) -> "Shapes":
        """A CPU's products gain nothing beyond a few hundred tokens, but every token of filler costs it time."""
        if device.type == "cuda":
            sizes, slots = [_GPU_LEAST << doublings for doublings in range(8)], _GPU_SLOTS
        else:
            sizes, slots = list(range(_CPU_STEP, _CPU_MOST + 1, _CPU_STEP)), _CPU_SLOTS
        fitting = max(_LEAST_SLOTS, 1 << (max_rows.bit_length() - 1))
        return Shapes(tuple(size for size in sizes if size <= max_tokens), min(slots, fitting))

    def cut(self, lengths: Sequence[int]) -> Iterator[tuple[slice, Shape | None]]:
        """Cut rows, in order, into passes. A row that fits no shape goes alone, in one that follows from its length."""
        start, sizes = 0, self.sizes
        while start < len(lengths):
            totals = [each for each in accumulate(lengths[start : start + self.slots]) if sizes and each <= sizes[-1]]
            if not totals:
                count, size = 1, lengths[start] + -lengths[start] % _CPU_STEP
            elif start + len(totals) == len(lengths):
                count, size = len(totals), self._holding(totals[-1])
            else:
                # A pass costs about as much as its tokens and one step more.
                total = max(totals, key=lambda each: each / (self._holding(each) + _CPU_STEP))
                count, size = totals.index(total) + 1, self._holding(total)
            yield slice(start, start + count), Shape(size, self.slots) if sizes else None
            start += count

    def _holding(self, tokens: int) -> int:
        return self.sizes[bisect_left(self.sizes, tokens)]
