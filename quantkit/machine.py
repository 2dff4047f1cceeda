"""What this process may use."""

import ctypes
import os
import sys
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of every cgroup, of either version, that this process is in or under."""
    for line in MEMBERSHIP.read_text(encoding="utf-8").splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (own, *own.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names if (folder / name).is_file() for word in (folder / name).read_text("ascii").split()]


def physical_cores() -> int:
    """Cores that this process may use. A second thread on a core only slows the kernels down."""
    logical = psutil.cpu_count() or 1
    cores = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else logical]
    for folder in _control_groups("cpu"):
        quota, period, *_ = *_words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"), "", ""
        cores += [max(1, int(quota) // int(period))] if quota.isdigit() else []
    return min(*cores, psutil.cpu_count(logical=False) or logical)


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def available_memory() -> int:
    """Bytes that can be allocated without swapping, or being killed by a container's or a job's limit."""
    available = psutil.virtual_memory().available
    for folder in _control_groups("memory"):
        limit, *_ = *_words(folder, "memory.max", "memory.limit_in_bytes"), ""
        if limit.isdigit():
            words = _words(folder, "memory.stat")
            usage = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # Cached files do not count: the system drops them when it must.
            held = usage.get("anon", usage.get("total_rss", 0)) + usage.get("total_shmem", usage.get("shmem", 0))
            available = min(available, int(limit) - held)
    return max(available, 0)


def cache_root() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("QUANTKIT_CACHE") or Path(shared, "quantkit"))


def return_freed_memory() -> None:
    """glibc keeps freed pages that lie between live ones, and over many blocks those add up."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def timings(work: Callable[[], object], rounds: int = 4) -> list[float]:
    """In seconds, the quickest first."""
    return sorted(timeit.repeat(work, number=1, repeat=rounds))


def peak_memory() -> int:
    """The most memory that this process has had resident, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the parent's memory at the time of the fork
        return 1024 * int(Path("/proc/self/status").read_text(encoding="utf-8").split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
