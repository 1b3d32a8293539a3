"""A checkpoint's tensors, read one at a time. Safetensors are not mapped, so what was read does not stay in memory."""

from collections.abc import Callable
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors import safe_open

from silotune.training import hub


class StoredTensors:
    """The files stay open, so a checkpoint that is replaced meanwhile is not mixed with the new one."""

    def __init__(self, source: str) -> None:
        self._readers: dict[str, Callable[[str], torch.Tensor]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        with hub.loading(source, "the weights"):
            for file in hub.weight_files(source):
                shapes, reader = _pickled(file) if is_pickled(file) else _safetensors(file)
                self.shapes |= shapes
                self._readers |= dict.fromkeys(shapes, reader)

    def read(self, name: str) -> torch.Tensor:
        return self._readers[name](name)


def is_pickled(file: Path) -> bool:
    return file.suffix != ".safetensors"


def _safetensors(path: Path) -> tuple[dict[str, tuple[int, ...]], Callable[[str], torch.Tensor]]:
    file = safe_open(path, "pt", backend="pread")
    return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}, file.get_tensor  # noqa: SIM118


def _pickled(path: Path) -> tuple[dict[str, tuple[int, ...]], Callable[[str], torch.Tensor]]:
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    shapes = {name: tuple(value.shape) for name, value in tensors.items()}
    return shapes, lambda name: tensors[name].detach().contiguous()
