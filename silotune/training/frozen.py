"""Each row's output of the layers that no adapter touches: from a cache, or else computed.

Streamed layers are read from disk for every computation. So there, many rows are computed before they are needed.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

import torch

from silotune.data.record import Example
from silotune.io.logs import trace
from silotune.training.cache import TAG, FrozenCache
from silotune.training.packing import MicroBatch

if TYPE_CHECKING:
    from silotune.training.backbone import Backbone

log = logging.getLogger(__name__)

Item = TypeVar("Item")

_BYTES_AT_ONCE = 2**27
"""Of hidden states in memory. All of them pass through a streamed layer before the next layer is read."""
_READY = "frozen rows"


class FrozenRows:
    def __init__(self, backbone: "Backbone") -> None:
        self._backbone = backbone
        self._token_bytes = backbone.hidden_size * backbone.dtype.itemsize

    @torch.no_grad()
    def of(self, batch: MicroBatch, cache: FrozenCache | None) -> list[torch.Tensor]:
        found = dict(batch.memo.get(_READY, {}))
        for example in batch.examples:
            if example not in found and cache and (value := cache.get(example)) is not None:
                found[example] = value
        if self._backbone.streamed and not batch.isolated and {*batch.examples} <= {*self._backbone.probe}:
            found |= self._probe
        missing = [example for example in batch.examples if example not in found]
        found.update(self._computed(missing, batch.isolated, cache))
        return [found[example] for example in batch.examples]

    def ahead(
        self, batches: Iterable[tuple[slice, MicroBatch]], cache: FrozenCache | None
    ) -> Iterator[tuple[slice, MicroBatch]]:
        """The same batches. Where layers are streamed, the rows of as many as fit in memory are computed together."""
        if not self._backbone.streamed or self._backbone.architecture.head_only:
            yield from batches
            return

        def uncached(batch: MicroBatch) -> list[Example]:
            return [example for example in batch.examples if not (cache and cache.has(example))]

        # The margin is for the filler in the rows' passes.
        for window in self._windows(batches, lambda item: 1.25 * sum(len(each.ids) for each in uncached(item[1]))):
            rows = [example for _, batch in window for example in uncached(batch)]
            found = dict(self._attempted(rows, window[0][1].isolated, cache))
            while window:
                span, batch = window.pop(0)
                batch.memo[_READY] = found
                yield span, batch
            found.clear()

    def fill(self, examples: Sequence[Example], isolated: bool, cache: FrozenCache) -> None:
        """Compute as many of these rows as the cache has room for."""
        missing = [example for example in examples if not cache.has(example)]
        totals = accumulate(self.stored_bytes(len(example.ids)) for example in missing)
        fitting = [example for example, total in zip(missing, totals, strict=True) if total <= cache.room]
        for _ in self._attempted(fitting, isolated, cache):
            pass

    def stored_bytes(self, length: int) -> int:
        """The most that a row of this many tokens takes in a cache."""
        architecture = self._backbone.architecture
        pooled = architecture.head_only and architecture.traits.pools
        return TAG + (4 * architecture.head_inputs if pooled else length * self._token_bytes)

    @cached_property
    def _probe(self) -> dict[Example, torch.Tensor]:
        """The public text, which a classifier goes through a row at a time."""
        return dict(self._computed(self._backbone.probe, False, None))

    def _attempted(
        self, examples: Sequence[Example], isolated: bool, cache: FrozenCache | None
    ) -> Iterator[tuple[Example, torch.Tensor]]:
        """An error here belongs to no one row. Each that is left out is computed when it is needed, and fails there."""
        try:
            ordered = examples if isolated else sorted(examples, key=lambda example: -len(example.ids))
            yield from self._computed(ordered, isolated, cache)
        except Exception as error:
            log.warning("Rows could not be streamed together, so each pass reads the model: %s", trace(error))

    @torch.no_grad()
    def _computed(
        self, examples: Sequence[Example], isolated: bool, cache: FrozenCache | None
    ) -> Iterator[tuple[Example, torch.Tensor]]:
        backbone = self._backbone
        passes = (batch for _, batch in backbone.passes(examples, isolated))
        windows = self._windows(passes, lambda batch: batch.tokens) if backbone.streamed else ([b] for b in passes)
        for window in windows:
            rows = (example for batch in window for example in batch.examples)
            for example, value in zip(rows, backbone.frozen_outputs(window), strict=True):
                if cache:
                    cache.put(example, value)
                yield example, value

    def _windows(self, items: Iterable[Item], tokens: Callable[[Item], float]) -> Iterator[list[Item]]:
        window, total = list[Item](), 0.0
        for item in items:
            size = tokens(item) * self._token_bytes
            if window and total + size > _BYTES_AT_ONCE:
                yield window
                window, total = [], 0.0
            window.append(item)
            total += size
        if window:
            yield window
