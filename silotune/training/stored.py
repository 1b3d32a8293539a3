"""A checkpoint's tensors, read one at a time. No file is mapped, so what has been read does not stay in memory."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import cached_file

from silotune.training import hub


class StoredTensors:
    """The files stay open, so a checkpoint that is replaced meanwhile is not mixed with the new one."""

    def __init__(self, source: str) -> None:
        with hub.loading(source, "the weights"):
            files = [safe_open(file, "pt", backend="pread") for file in _weight_files(source)]
        self._files: dict[str, Any] = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}

    def read(self, name: str) -> torch.Tensor:
        return self._files[name].get_tensor(name)


def _weight_files(source: str) -> list[str]:
    try:
        return [cached_file(source, "model.safetensors")]
    except OSError:
        index = json.loads(Path(cached_file(source, "model.safetensors.index.json")).read_bytes())
        return [cached_file(source, name) for name in sorted(set(index["weight_map"].values()))]
