"""Run a list of kernels on several threads in one call.

Threads draw tickets for tasks, and a task starts once every task of the earlier stages is done. So a thread may join
late or never, and plain Python threads will do: Numba's own pool, which clashes with torch's, is never started.
"""

import math
import platform
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from quantkit.kernels.compiler import native
from quantkit.kernels.emitter import I32, I64, Emitter, Value, operation
from quantkit.kernels.lanes import INTEGER, integers

TASKS_PER_THREAD = 4
PATIENCE = 4000  # spins before a waiting thread offers its core to another
HUGE_PAGE = 2**21
# The columns of a program's table. ROWS is 0 for an op that takes all of a step's.
KERNEL, ARGUMENTS, ITEMS, PER_ROW, GRAIN, WAITS, ROWS, COLUMNS = range(8)


def record(*fields: str, **floats: type) -> np.dtype:
    """The arguments of a kernel: addresses and counts, then any floats."""
    return np.dtype([*((name, np.int64) for name in fields), *floats.items()], align=True)


def task_signature(arguments: np.dtype) -> Any:
    """`kernel(arguments, start, stop, rows, scratch)` does the items from start up to stop."""
    return types.void(numba.from_dtype(arguments), *[INTEGER] * 4)


def aligned_zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, or if there are many, on a huge page."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    alignment = HUGE_PAGE if size >= 8 * HUGE_PAGE else 64
    memory = np.zeros(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size].view(dtype).reshape(shape)


class Arguments:
    """A kernel's record. It keeps alive the arrays whose addresses it holds."""

    def __init__(self, kind: np.dtype, **values: Any) -> None:
        self.record = np.zeros(1, kind)
        self.values: dict[str, Any] = {}
        self.update(**values)

    def update(self, **values: Any) -> None:
        self.values |= values
        for name, value in values.items():
            self.record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value or 0


@dataclass(frozen=True)
class Op:
    kernel: Any
    arguments: Arguments
    items: int
    per_row: bool  # `items` counts those of one row
    grain: int  # the most items in a task
    waits: bool = True  # False if it needs nothing from the op before


def table_of(ops: Sequence[Op]) -> np.ndarray:
    rows = [
        (op.kernel.address, op.arguments.record.ctypes.data, op.items, op.per_row, op.grain, op.waits, 0) for op in ops
    ]
    return np.array(rows, np.int64)


Call = Callable[[int], list[np.ndarray] | None]
"""Python between two ops. It is told the number of rows, and may return tables to run next."""


class Workers:
    """Threads, each with scratch memory."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pool = ThreadPoolExecutor(threads, "quantkit")
        self.scratch = aligned_zeros((threads, 0), np.uint8)

    def reserve(self, size: int) -> None:
        if size > self.scratch.shape[1]:
            self.scratch = aligned_zeros((self.threads, -(-2 * size // 4096) * 4096), np.uint8)

    def run(self, tables: Sequence[np.ndarray], rows: int) -> None:
        if not tables:
            return
        # New counters each time: a thread that wakes after the run has ended must find its tickets gone.
        table, counters = tables[0] if len(tables) == 1 else np.concatenate(tables), np.zeros(32, np.int64)
        kernel, scratch = _work_kernel().ctypes, self.scratch

        def work(thread: int) -> None:
            own = scratch.ctypes.data + thread * scratch.shape[1]
            kernel(table.ctypes.data, len(table), rows, thread, self.threads, counters.ctypes.data, own)

        for thread in range(1, self.threads):
            self.pool.submit(work, thread)
        work(0)


class Program:
    def __init__(self, ops: Sequence[Op | Call], workers: Workers) -> None:
        self.ops, self.workers = [op for op in ops if isinstance(op, Op)], workers
        self._parts: list[np.ndarray | Call] = []
        for compiled, group in groupby(ops, lambda op: isinstance(op, Op)):
            own: list[Any] = list(group)
            self._parts += [table_of(own)] if compiled else own
        _work_kernel()  # compiled now, not within the first step

    def run(self, rows: int) -> None:
        """Tables that follow each other run as one, since waking the threads takes as long as a small product."""
        tables: list[np.ndarray] = []
        for part in self._parts:
            if isinstance(part, np.ndarray):
                tables.append(part)
            else:
                self.workers.run(tables, rows)
                tables = part(rows) or []
        self.workers.run(tables, rows)


@operation(INTEGER, INTEGER)
def increment(e: Emitter, address: Value) -> Value:
    return e.ir.atomic_rmw("add", e.ir.inttoptr(address, I64.as_pointer()), I64(1), "acq_rel")


@operation(INTEGER, INTEGER)
def observe(e: Emitter, address: Value) -> Value:
    return e.ir.load_atomic(e.ir.inttoptr(address, I64.as_pointer()), "acquire", 8)


@operation(types.void, types.boolean)
def relax(e: Emitter, tired: Value) -> None:
    if platform.machine() in ("x86_64", "AMD64"):
        e.call("llvm.x86.sse2.pause", ir.VoidType())
    with e.ir.if_then(tired):
        e.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@operation(types.void, *[INTEGER] * 6)
def call(e: Emitter, kernel: Value, arguments: Value, start: Value, stop: Value, rows: Value, scratch: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * 5)
    e.ir.call(e.ir.inttoptr(kernel, kind.as_pointer()), [arguments, start, stop, rows, scratch])


@cache
def _work_kernel() -> Any:
    def work(table: int, ops: int, all_rows: int, thread: int, threads: int, counters: int, scratch: int) -> None:
        tickets, done = counters, counters + 128  # on cache lines of their own
        ticket, first, needed = increment(tickets), 0, 0
        for index in range(ops):
            op = integers(table + 8 * COLUMNS * index)
            rows = op[ROWS] or all_rows
            items = op[ITEMS] * rows if op[PER_ROW] else op[ITEMS]
            grain = max(1, min(op[GRAIN], items // (threads * TASKS_PER_THREAD)))
            needed = first if op[WAITS] else needed
            last = first + (items + grain - 1) // grain
            while ticket < last:
                spins = 0
                while observe(done) < needed:
                    spins += 1
                    relax(spins > PATIENCE)
                start = (ticket - first) * grain
                call(op[KERNEL], op[ARGUMENTS], start, min(start + grain, items), rows, scratch)
                increment(done)
                ticket = increment(tickets)
            first = last
        spins = 0
        while thread == 0 and observe(done) < first:
            spins += 1
            relax(spins > PATIENCE)

    return native(work, types.void(*[INTEGER] * 7))
