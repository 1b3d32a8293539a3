"""Why PyTorch cannot use this machine's NVIDIA GPU."""

import os
import re
import shutil
import subprocess

_OLDEST_DRIVER = {"12": 525, "13": 580}
"""By CUDA's major version."""
_TURING = 7.5
_OLDER_BUILD = "install PyTorch's build for CUDA 12.6"


def gpu_fault(cuda: str | None) -> str | None:
    """What the driver's own list shows to be wrong. `cuda` is the version for which PyTorch was built."""
    if not (cards := _cards()):
        return None
    driver, capability = max(cards, key=lambda card: card[1])
    if cuda is None:
        older = driver < _OLDEST_DRIVER["13"] or capability < _TURING
        fix = f"For this GPU and driver, {_OLDER_BUILD}." if older else "Install its default build, for CUDA."
        return f"There is an NVIDIA GPU, and this PyTorch is built for the CPU alone. {fix}"
    major, minor = cuda.split(".")[:2]
    if capability < _TURING and (int(major), int(minor)) > (12, 6):
        return (
            f"PyTorch's build for CUDA {cuda} has no code for a GPU of compute capability {capability}, such as a V100 "
            f"or a Pascal card. No driver mends that, so {_OLDER_BUILD}."
        )
    if driver < (needed := _OLDEST_DRIVER.get(major, 0)):
        other = f", or {_OLDER_BUILD}" if driver >= _OLDEST_DRIVER["12"] else ""
        return (
            f"PyTorch's build for CUDA {cuda} needs NVIDIA driver {needed} or later, and this is {driver}. Upgrade the "
            f"driver{other}."
        )
    return None


def compiler_fault() -> str | None:
    if os.environ.get("TORCH_DISABLE_NATIVE_JIT") == "1" or "CC" in os.environ:
        return None
    if shutil.which("gcc") or shutil.which("clang"):
        return None
    return "PyTorch compiles some GPU code as it runs, and there is no C compiler. Set TORCH_DISABLE_NATIVE_JIT=1."


def _cards() -> list[tuple[int, float]]:
    """Each one's driver and compute capability."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [(int(driver), float(code)) for driver, code in re.findall(r"^(\d+)[\d.]*, *(\d+\.\d+)", listed, re.M)]
