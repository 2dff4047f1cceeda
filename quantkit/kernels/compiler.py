"""Compile kernels once, and keep them on disk."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

from quantkit.machine import cache_root

helper = numba.njit(error_model="numpy", no_cfunc_wrapper=True, no_cpython_wrapper=True, _nrt=False)
"""For functions that only kernels call. They are compiled into their callers, and only when those are."""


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
