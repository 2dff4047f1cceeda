"""The backends, and choosing among them. Each is imported only when it is opened."""

import logging
from dataclasses import dataclass

from quantkit.backends.base import TORCH_MODES, Backend
from quantkit.backends.parallel import Leader, follow
from quantkit.errors import QuantkitError, require_at_least, require_choice
from quantkit.formats.checkpoint import Checkpoint
from quantkit.machine import physical_cores
from quantkit.team import ALONE, Team

log = logging.getLogger(__name__)

NO_GPU_KERNELS = "it needs an NVIDIA GPU and GPU kernels, and this release of quantkit has no GPU kernels"
UNAVAILABLE = {"cuda": NO_GPU_KERNELS, "exllamav2": NO_GPU_KERNELS}
NAMES = ("cpu", *UNAVAILABLE, "reference")


@dataclass(frozen=True)
class Status:
    name: str
    available: bool
    kernel: str | None
    reason: str | None


def statuses() -> list[Status]:
    from quantkit.kernels.instruction_sets import this_cpu

    kernels = {"cpu": f"{this_cpu().name}, int4 and int8", "reference": "torch float32"}
    return [Status(name, name in kernels, kernels.get(name), UNAVAILABLE.get(name)) for name in NAMES]


def require_available(name: str) -> None:
    require_choice("backend", name, ("auto", *NAMES))
    if name in UNAVAILABLE:
        raise QuantkitError(
            f"The {name} backend cannot run: {UNAVAILABLE[name]}. Use --backend cpu, or serve with vLLM."
        )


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
    team.from_leader(("open", (checkpoint.files.origin, name, threads, kv_bits, mode)))
    backend = _open(checkpoint, name, threads, kv_bits, mode, team)
    if team.size > 1:
        backend = Leader(backend, team)
    if name == "auto":
        log.info(f"Backend: {backend.name} ({backend.kernel}), the fastest that runs here.")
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
    else:
        from quantkit.backends.cpu import open_cpu

        threads = threads or max(1, physical_cores() // team.neighbours)
        backend = open_cpu(checkpoint, threads, kv_bits, mode == "fused", team)
    if mode in TORCH_MODES:
        from quantkit.backends.modular import ModularBackend

        assert isinstance(backend, ModularBackend)
        backend.compile(mode)
    return backend
