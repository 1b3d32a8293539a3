"""Outputs of the frozen layers below the lowest adapter, which are the same at every step."""

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from silotune.data.record import Example
from silotune.errors import RefusalError
from silotune.io.logs import trace
from silotune.schema.settings import Compute
from silotune.training.architecture import Architecture

log = logging.getLogger(__name__)

TAG = 16
"""The bytes that a row takes on disk beyond its values."""
_LEFT_FREE = 2**28


class FrozenCache:
    """Derived from private records: it lives in memory only, and belongs to whoever holds those records.

    It is never on a GPU, where what it took would depend on the rows, and could decide whether a round is refused.
    It fills up and then stops. Every row is drawn equally often, so no eviction order would do better.
    """

    def __init__(self, megabytes: int) -> None:
        self._megabytes, self.room = megabytes, megabytes * 2**20
        self._features: dict[str, FrozenCache] = {}
        self._values: dict[tuple[tuple[int, ...], ...], tuple[torch.Tensor, torch.device]] = {}

    def features(self, adapters: str) -> "FrozenCache":
        """For the head's inputs under the adapters with this digest. Those under none, and the latest, are kept."""
        if adapters not in self._features:
            kept = {key: cache for key, cache in self._features.items() if not (key and adapters)}
            self._features = kept | {adapters: FrozenCache(self._megabytes)}
        return self._features[adapters]

    def has(self, example: Example) -> bool:
        return (example.ids, example.type_ids) in self._values

    def get(self, example: Example) -> torch.Tensor | None:
        held = self._values.get((example.ids, example.type_ids))
        return None if held is None else held[0].to(held[1])

    def put(self, example: Example, value: torch.Tensor) -> None:
        if value.nbytes <= self.room and not self.has(example):
            self.room -= value.nbytes
            self._values[example.ids, example.type_ids] = value.to("cpu", copy=True), value.device


class DiskCache(FrozenCache):
    """For streamed layers. It is one file that has no name, so the system frees it however the process ends.
    Freed blocks keep their contents, so the rows are encrypted, under a key that is never stored.

    The file takes its whole size when room is reserved, and never grows by itself. So neither the disk's free space nor
    a refusal depends on the rows. One that does not fit, or does not come back as it was written, is computed again.
    The head's inputs, which are one vector a row, stay in memory.
    """

    def __init__(self, megabytes: int) -> None:
        super().__init__(megabytes)
        self.room = self._end = 0
        self._file: IO[bytes] | None = None
        self._owners: set[str] = set()
        self._places: dict[tuple[tuple[int, ...], ...], tuple[int, torch.Size, torch.dtype, torch.device]] = {}
        self._cipher = AESGCM(AESGCM.generate_key(256))

    def reserve(self, owner: str, size: int, folder: Path) -> None:
        """Add `size` bytes, once for each owner. Simulated sites share the file, in the first one's folder."""
        if owner in self._owners:
            return
        try:
            if shutil.disk_usage(folder).free < size + _LEFT_FREE:
                raise OSError("it has too little free space")
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), self._end + self.room, size)
        except OSError as error:
            log.error("Cannot reserve room for streaming in %s: %s.", folder, error.strerror or error)
            raise RefusalError(
                "disk",
                f"`compute.stream` needs {(size + _LEFT_FREE) / 1e9:,.1f} GB of this site's disk for the job, and "
                "cannot have it. Lower `training.max_length` or `privacy.max_rows_per_unit`, or have the site free "
                "some space.",
            ) from None
        self._owners.add(owner)
        self.room += size

    def has(self, example: Example) -> bool:
        return (example.ids, example.type_ids) in self._places

    def get(self, example: Example) -> torch.Tensor | None:
        key = example.ids, example.type_ids
        if self._file is None or key not in self._places:
            return None
        start, shape, dtype, device = self._places[key]
        value = torch.empty(shape, dtype=dtype)
        try:
            self._file.seek(start)
            _bytes(value)[:] = self._cipher.decrypt(_nonce(start), self._file.read(value.nbytes + TAG), None)
        except (OSError, InvalidTag) as error:
            log.warning("A row's activations could not be read back, and are computed again: %s", trace(error))
            del self._places[key]
            return None
        return value.to(device)

    def put(self, example: Example, value: torch.Tensor) -> None:
        size = value.nbytes + TAG
        if self._file is None or size > self.room or self.has(example):
            return
        # Whatever happens, a place is used only once, since it is the nonce.
        start, self._end, self.room = self._end, self._end + size, self.room - size
        try:
            self._file.seek(start)
            self._file.write(self._cipher.encrypt(_nonce(start), _bytes(value.cpu().contiguous()), None))
        except OSError as error:
            log.warning("No more activations can be written, so they are computed when needed: %s", trace(error))
            self._end, self.room = self._end + self.room, 0
        else:
            self._places[example.ids, example.type_ids] = start, value.shape, value.dtype, value.device


def new_cache(compute: Compute) -> FrozenCache:
    """One on disk holds nothing until room is reserved in it."""
    return DiskCache(compute.cache_mb) if compute.stream else FrozenCache(compute.cache_mb)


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
        caches[architecture, compute] = new_cache(compute)
    return caches[architecture, compute]


def _bytes(value: torch.Tensor) -> memoryview:
    return value.view(-1).view(torch.uint8).numpy().data


def _nonce(start: int) -> bytes:
    return start.to_bytes(12)
