"""Bring an expert's tokens together, and add its results back to theirs."""

from functools import cache
from typing import Any

from quantkit.kernels.compiler import native
from quantkit.kernels.emitter import LANES
from quantkit.kernels.lanes import floats, integers, load, splat, store
from quantkit.kernels.program import record, task_signature

DISPATCH = record(
    "tokens",  # a row for each of the step's
    "own",  # a row for each that chose the expert
    "stride",
    "columns",
    "rows",  # every expert's, end to end
    "factors",  # one for each of those
    "first",  # the address of the expert's first place in them
    "returns",
)


@cache
def dispatch_kernel() -> Any:
    def dispatch(op: Any, start: int, stop: int, rows: int, scratch: int) -> None:
        for index in range(start, stop):
            place = integers(op.first)[0] + index
            token, own = floats(op.tokens, integers(op.rows)[place] * op.stride), floats(op.own, index * op.stride)
            factor = splat(floats(op.factors, place)[0])
            for i in range(0, op.columns, LANES):
                if op.returns:
                    store(token, i, load(token, i) + load(own, i) * factor)
                else:
                    store(own, i, load(token, i) * factor)

    return native(dispatch, task_signature(DISPATCH))
