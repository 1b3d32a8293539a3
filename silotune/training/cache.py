"""Outputs of the frozen layers below the lowest adapter, which are the same at every step."""

import torch

from silotune.data.record import Example


class FrozenCache:
    """Derived from private records: it lives in memory only, and belongs to whoever holds those records.

    It fills up and then stops. Every row is drawn equally often, so no eviction order would do better.
    """

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes * 2**20
        self._values: dict[tuple[tuple[int, ...], ...], torch.Tensor] = {}

    def get(self, example: Example) -> torch.Tensor | None:
        return self._values.get((example.ids, example.type_ids))

    def put(self, example: Example, value: torch.Tensor) -> None:
        if value.nbytes <= self._room and self.get(example) is None:
            self._room -= value.nbytes
            self._values[example.ids, example.type_ids] = value.clone()
