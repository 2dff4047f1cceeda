"""Kernels for NVIDIA GPUs. This module imports neither torch nor Triton until it has found a driver."""

import ctypes
import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

AMPERE = 8, 0
NO_GPU = "it needs an NVIDIA GPU, and none is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def why_no_gpu() -> str | None:
    """What Triton's kernels lack here, with the remedy."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return NO_GPU
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return NO_GPU
    import torch

    if not torch.version.cuda:
        return "this build of torch has no CUDA. Run `pip install --force-reinstall torch` for one that has"
    if not torch.cuda.is_available():
        return "torch cannot use the NVIDIA driver, which may be too old for it. Check `nvidia-smi`"
    if min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))) < AMPERE:
        return "it needs GPUs of compute capability 8.0 (Ampere) or later. Hide others with CUDA_VISIBLE_DEVICES"
    if not find_spec("triton"):
        return f"Triton is missing. Run `pip install {'triton-windows' if sys.platform == 'win32' else 'triton'}`"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if sys.platform != "win32" and not (compiler and Path(sysconfig.get_path("include"), "Python.h").exists()):
        return "Triton builds its launcher with a C compiler and Python's headers. Run `apt install gcc python3-dev`"
    return None


def memory(device: "torch.device") -> tuple[int, int]:
    """The bytes that this process can still allocate there, and the most that it could ever hold."""
    import torch

    free, total = torch.cuda.mem_get_info(device)
    total, held = int(total * torch.cuda.get_per_process_memory_fraction(device)), torch.cuda.memory_allocated(device)
    return min(free + torch.cuda.memory_reserved(device), total) - held, total


def memory_bandwidth() -> float:
    """Bytes a second that a sum over a large tensor reads."""
    import torch
    from triton.testing import do_bench

    data = torch.ones(2**28, device="cuda")
    return 1e3 * data.nbytes / do_bench(data.sum, return_mode="min")
