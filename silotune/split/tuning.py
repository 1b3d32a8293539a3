"""The tensors that one side trains, with their optimizer, and the files that they are saved in."""

import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from silotune.io.atomic import write_atomically
from silotune.io.checksums import checksum_of_tensors
from silotune.split.layers import Layers

Shapes = dict[str, tuple[int, ...]]


def trained_shapes(layers: Layers, indices: Collection[int], full: bool, adapted: Collection[str], rank: int) -> Shapes:
    if full:
        return layers.weight_shapes(indices)
    shapes: Shapes = {}
    for name, (outputs, inputs) in layers.linear_shapes(indices).items():
        if name in adapted:
            shapes |= {f"{name}.lora_A.weight": (rank, inputs), f"{name}.lora_B.weight": (outputs, rank)}
    return shapes


def initial(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Each tensor has a generator of its own, so it starts the same whichever side holds it."""
    if not name.endswith(".lora_A.weight"):
        # A server takes no turns, and a load in another thread may have changed the default type.
        return torch.zeros(shape, dtype=torch.float32)
    generator, bound = np.random.default_rng([seed, zlib.crc32(name.encode())]), shape[-1] ** -0.5
    return torch.from_numpy(generator.uniform(-bound, bound, shape)).float()


class Tuning:
    """Adam treats each number apart, so two sides that step separately train as one model would."""

    def __init__(self, shapes: Shapes, seed: int, device: torch.device) -> None:
        self.tensors = {name: initial(name, shape, seed).to(device).requires_grad_() for name, shape in shapes.items()}
        self._adam = torch.optim.Adam([{"params": list(self.tensors.values())}], betas=(0.9, 0.99), fused=True)

    def step(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()

    def state(self) -> dict[str, torch.Tensor]:
        moments = {
            f"{name}/{key}": value
            for name, tensor in self.tensors.items()
            for key, value in self._adam.state.get(tensor, {}).items()
        }
        return self.tensors | moments

    @torch.no_grad()
    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        moments: dict[int, Any] = {}
        for at, (name, tensor) in enumerate(self.tensors.items()):
            tensor.copy_(state[name]).grad = None
            if f"{name}/step" in state:
                moments[at] = {key: state[f"{name}/{key}"].clone() for key in ("step", "exp_avg", "exp_avg_sq")}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], header: str) -> bytes:
    """Durably, and all or nothing. Returns what was written."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    content = safetensors.torch.save(plain, {"silotune": header, "sha256": _checksum(header, plain)})
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, content)
    return content


def load_tensors(path: Path) -> tuple[dict[str, torch.Tensor], str]:
    with safetensors.safe_open(path, "pt") as file:
        tensors, metadata = file.get_tensors(), file.metadata() or {}
    header = metadata.get("silotune", "")
    # Up to version 0.2 there was no checksum.
    if metadata.keys() - {"silotune"} and metadata.get("sha256") != _checksum(header, tensors):
        raise ValueError(f"{path} does not match its checksum.")
    return tensors, header


def _checksum(header: str, tensors: Mapping[str, torch.Tensor]) -> str:
    return checksum_of_tensors(
        header, {name: each.reshape(-1).view(torch.uint8).numpy() for name, each in tensors.items()}
    )
