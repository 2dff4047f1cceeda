"""The backends, and choosing among them. Each is imported only when it is opened."""

import logging
import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from quantkit.backends.base import TORCH_MODES, Backend
from quantkit.backends.parallel import Leader, follow
from quantkit.errors import QuantkitError, require_at_least, require_choice
from quantkit.formats.checkpoint import Checkpoint
from quantkit.kernels.gpu import NO_GPU, why_no_gpu
from quantkit.machine import physical_cores
from quantkit.team import ALONE, Team

log = logging.getLogger(__name__)

NAMES = ("cpu", "cuda", "exllamav2", "reference")
ON_GPU = ("cuda", "exllamav2")


@dataclass(frozen=True)
class Status:
    name: str
    available: bool
    kernel: str | None
    reason: str | None


def statuses() -> list[Status]:
    from quantkit.kernels.instruction_sets import this_cpu

    kernels = f"{this_cpu().name}, int4 and int8", "Triton and torch, int4 and int8", "exllamav2 int4", "torch float32"
    found = zip(NAMES, kernels, map(why_unavailable, NAMES), strict=True)
    return [Status(name, not reason, None if reason else kernel, reason) for name, kernel, reason in found]


def why_unavailable(name: str) -> str | None:
    reasons = [why_no_gpu()] if name in ON_GPU else []
    if name == "exllamav2":
        if not find_spec("gptqmodel_ext"):
            reasons.append('its sources come with an extra. Run `pip install ".[exllamav2]"` in quantkit\'s folder')
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
        if not (shutil.which("nvcc") or shutil.which("nvcc", path=Path(home, "bin"))):
            reasons.append("it is compiled with nvcc. Run `conda install -c conda-forge cuda-nvcc`, or set CUDA_HOME")
    return "; and ".join(filter(None, reasons)) or None


def require_available(name: str) -> None:
    require_choice("backend", name, ("auto", *NAMES))
    if reason := why_unavailable(name):
        raise QuantkitError(f"The {name} backend cannot run: {reason}. --backend auto picks one that can.")


def _gpu_obstacle(checkpoint: Checkpoint, name: str, mode: str, team: Team) -> str | None:
    from quantkit.backends.gpu import obstacle

    if team.size > 1:
        return "it uses every GPU from one process, so start it without torchrun"
    return obstacle(checkpoint, name, mode == "fused")


def open_backend(
    checkpoint: Checkpoint,
    name: str = "auto",
    threads: int | None = None,
    kv_bits: int = 16,
    mode: str = "fused",
    team: Team = ALONE,
) -> Backend:
    """`mode` is "eager" or one of COMPILE_MODES."""
    require_available(name)
    require_at_least("--threads", threads, 1)
    require_choice("--kv-bits", kv_bits, (16, 8))
    chosen, reason = name, None
    if name == "auto":
        reason = why_no_gpu() or _gpu_obstacle(checkpoint, "cuda", mode, team)
        chosen = "cpu" if reason else "cuda"
    elif name in ON_GPU and (reason := _gpu_obstacle(checkpoint, name, mode, team)):
        raise QuantkitError(f"The {name} backend cannot run {checkpoint}: {reason}. --backend auto picks one that can.")
    team.from_leader(("open", (checkpoint.files.origin, chosen, threads, kv_bits, mode)))
    backend = _open(checkpoint, chosen, threads, kv_bits, mode, team)
    if team.size > 1:
        backend = Leader(backend, team)
    if name == "auto":
        why = "there is no NVIDIA GPU" if reason == NO_GPU else f"cuda cannot run it: {reason}"
        log.info(f"Backend: {backend.name} ({backend.kernel}), since {why if reason else 'the GPU holds the model'}.")
    activations = {scheme.activations for scheme in checkpoint.contents.schemes}
    if "static" in activations or ("dynamic" in activations and name != "reference"):
        log.warning(f"The {backend.name} backend skips this checkpoint's activation quantization, which vLLM applies.")
    return backend


def assist(team: Team) -> None:
    """Hold this process's share of whatever the leader opens, and take part in its steps."""
    follow(team, lambda origin, *settings: _open(Checkpoint(*origin), *settings, team=team))  # type: ignore[misc]


def _open(checkpoint: Checkpoint, name: str, threads: int | None, kv_bits: int, mode: str, team: Team) -> Backend:
    if name == "reference":
        from quantkit.backends.modular import open_reference

        backend: Backend = open_reference(checkpoint, threads, kv_bits, team)
    elif name in ON_GPU:
        from quantkit.backends.gpu import open_gpu

        backend = open_gpu(checkpoint, name, kv_bits, mode == "fused")
    else:
        from quantkit.backends.cpu import open_cpu

        threads = threads or max(1, physical_cores() // team.neighbours)
        backend = open_cpu(checkpoint, threads, kv_bits, mode == "fused", team)
    if mode in TORCH_MODES:
        from quantkit.backends.modular import ModularBackend

        assert isinstance(backend, ModularBackend)
        backend.compile(mode)
    return backend
