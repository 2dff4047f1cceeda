"""Compile kernels once, and keep them on disk."""

import hashlib
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numpy._core._multiarray_umath import __cpu_features__

from quantkit.kernels.emitter import enabled_features
from quantkit.machine import cache_root

_APPLE_SILICON = (platform.system(), platform.machine()) == ("Darwin", "arm64")
# LLVM finds no features on a Mac, and overlooks ARM's dot product on Linux. Numba reads this at its first function.
if numba.config.CPU_FEATURES is None and (__cpu_features__.get("ASIMDDP") or _APPLE_SILICON):
    numba.config.CPU_FEATURES = f"{get_host_cpu_features()},+neon,+dotprod".lstrip(",")

helper = numba.njit(error_model="numpy", no_cfunc_wrapper=True, no_cpython_wrapper=True, _nrt=False)
"""For functions that only kernels call. They are compiled into their callers, and only when those are."""


def cpu_features() -> frozenset[str]:
    """What Numba compiles for here. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES narrow it."""
    return enabled_features(cpu_target.target_context.codegen().magic_tuple()[2])


@cache
def cache_folder() -> Path:
    """Numba notices a change in a kernel's own file but not in its callees', so the name covers all the sources."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return Path(cache_root(), "kernels", hashlib.sha256(sources).hexdigest()[:16])


@contextmanager
def _own_cache() -> Iterator[None]:
    with global_compiler_lock:
        numba.config.reload_config()
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
        try:
            yield
        finally:
            numba.config.CACHE_DIR = theirs


def native(function: Callable[..., None], signature: Any, *variant: int) -> Any:
    """Compile a function to a C entry point: `.address` for other kernels, `.ctypes` for Python.

    A closure may hold only integers, or the cache never hits. `variant` lists them, since two compiled functions
    with one name would share a symbol.
    """
    function.__qualname__ = "_".join([function.__name__, *map(str, variant)])
    with _own_cache():
        return numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(function)
