"""Measuring time, memory and the machine, and what all the benchmarks' command lines share."""

import argparse
import json
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def parser(description: str | None, needs_data: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data-root", type=Path, required=needs_data, help="The data sets; see docs/results.md.")
    result.add_argument("--json", type=Path, help="Also write the figures here.")
    return result


def save(path: Path | None, figures: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps({"format": 1, **figures}, indent=2) + "\n")


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def resident_bytes(field: str = "VmRSS") -> int:
    """Linux's figure for this process: `VmRSS` now, or `VmHWM` at its highest."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def peak_bytes(device: torch.device) -> int:
    """On a CPU the whole process, libraries and weights included; on a GPU, PyTorch's tensors."""
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else resident_bytes("VmHWM")


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second: the best of several tries at several sizes of square matrix product."""
    best = 0.0
    for size in (4096, 8192) if device.type == "cuda" else (1024, 2048):
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        best = max(best, *(2 * size**3 / seconds(lambda m=matrix: m @ m, device) for _ in range(8)))  # type: ignore[misc]
    return best


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = found[1] if found else platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
