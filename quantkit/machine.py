"""What this process may use."""

import ctypes
import os
import sys
from pathlib import Path

import psutil


def physical_cores() -> int:
    """Cores that this process may run on. A second thread on a core only slows the kernels down."""
    logical = psutil.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else logical
    return min(allowed, psutil.cpu_count(logical=False) or logical)


def available_memory() -> int:
    """Bytes that can be allocated without swapping, or being killed by a container's limit."""
    available = psutil.virtual_memory().available
    for file in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.exists() and (limit := file.read_text(encoding="ascii").strip()).isdigit():
            available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def return_freed_memory() -> None:
    """glibc keeps freed pages that lie between live ones, and over many blocks those add up."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def peak_memory() -> int:
    """The most memory that this process has had resident, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the parent's memory at the time of the fork
        return 1024 * int(Path("/proc/self/status").read_text(encoding="utf-8").split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
