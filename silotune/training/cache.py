"""Outputs of the frozen layers below the lowest adapter, which are the same at every step."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from silotune.data.record import Example
from silotune.schema.settings import Compute
from silotune.training.architecture import Architecture


class FrozenCache:
    """Derived from private records: it lives in memory only, and belongs to whoever holds those records.

    It fills up and then stops. Every row is drawn equally often, so no eviction order would do better.
    """

    def __init__(self, megabytes: int) -> None:
        self._megabytes, self._room = megabytes, megabytes * 2**20
        self._features: dict[str, FrozenCache] = {}
        self._values: dict[tuple[tuple[int, ...], ...], torch.Tensor] = {}

    def features(self, adapters: str) -> "FrozenCache":
        """For the head's inputs under the adapters with this digest. Those under none, and the latest, are kept."""
        if adapters not in self._features:
            kept = {key: cache for key, cache in self._features.items() if not (key and adapters)}
            self._features = kept | {adapters: FrozenCache(self._megabytes)}
        return self._features[adapters]

    def get(self, example: Example) -> torch.Tensor | None:
        return self._values.get((example.ids, example.type_ids))

    def put(self, example: Example, value: torch.Tensor) -> None:
        if value.nbytes <= self._room and self.get(example) is None:
            self._room -= value.nbytes
            self._values[example.ids, example.type_ids] = value.clone()


_shared: ContextVar[dict[tuple[Architecture, Compute], FrozenCache] | None] = ContextVar("shared", default=None)


@contextmanager
def sharing_frozen_layers() -> Iterator[None]:
    """Let one run use what the run before it cached, if they have the same model. For whoever holds all the data."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def shared_cache(architecture: Architecture, compute: Compute) -> FrozenCache | None:
    """None outside `sharing_frozen_layers`."""
    caches = _shared.get()
    if caches is None:
        return None
    if (architecture, compute) not in caches:
        caches.clear()
        caches[architecture, compute] = FrozenCache(compute.cache_mb)
    return caches[architecture, compute]
