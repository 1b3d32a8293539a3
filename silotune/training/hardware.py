"""Choosing the device, the type of the frozen weights, and the size of a pass."""

import ctypes
import os
import platform

import torch

from silotune.errors import InputError
from silotune.schema.settings import Compute

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GRADIENT_BYTES = {"cpu": 2**28, "cuda": 2**32}


def choose_device(compute: Compute) -> torch.device:
    if compute.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # PyTorch refuses an index such as 01, and wraps a large one round to a small one.
    kind, _, index = compute.device.partition(":")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"`compute.device` is '{compute.device}', but PyTorch sees {torch.cuda.device_count()} GPUs. "
            'Check the driver and that PyTorch is a CUDA build, or set device = "cpu".'
        )
    return torch.device(kind, int(index)) if index else torch.device(kind)


def choose_dtype(compute: Compute, device: torch.device) -> torch.dtype:
    if compute.precision != "auto":
        return torch.bfloat16 if compute.precision == "bf16" else torch.float32
    # Without the instructions for it, bf16 is emulated, and several times slower than fp32.
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if fast else torch.float32


def choose_tokens(compute: Compute, device: torch.device, width: int) -> int:
    """A GPU is fastest with few passes. A CPU gains nothing from long ones, so there a pass is held to about a
    gigabyte of activations. `width` is the model's hidden size times its depth."""
    return compute.micro_batch_tokens or (16384 if device.type == "cuda" else min(1024, max(256, 10**7 // width)))


def most_gradients(device: torch.device, size: int) -> int:
    """How many rows' gradients, each of `size` weights, to hold at once."""
    return max(1, _GRADIENT_BYTES[device.type] // (4 * size))


def keep_freed_memory() -> None:
    """By default glibc hands each pass's tensors back to the kernel, and faulting them in again takes a sixth of a
    step on a CPU. This holds for the whole process, so a user's own settings are left alone."""
    tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        # Older versions refuse a threshold above 32 MB.
        if mallopt(_M_MMAP_THRESHOLD, 2**28) or mallopt(_M_MMAP_THRESHOLD, 2**25):
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without making the host wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
