"""Running sums, products, maxima and minima along an axis."""

from typing import Any

from opweld.ir import dtypes
from opweld.ir.dtypes import BOOL, FLOATS, INT32, INT64
from opweld.ir.graph import Value
from opweld.ir.sizes import product
from opweld.ops.primitives.indexing import Take
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.routines import Scan, running_winner
from opweld.ops.primitives.views import normalize_axis, reshape


def for_routine(x: Value) -> Value:
    """`x` in a dtype that scans and sorts accept, with its values and their order unchanged."""
    return cast(x, INT32 if x.dtype == BOOL else dtypes.accumulator(x.dtype))


def _around_axis(op: str, x: Value, axis: int) -> Value:
    shape = x.shape or (1,)
    axis = normalize_axis(op, axis, len(shape))
    return reshape(x, (product(shape[:axis]), shape[axis], product(shape[axis + 1 :])))


def _accumulate(kind: str, x: Value, axis: int, dtype: Any) -> Value:
    x = cast(x, dtype if dtype is not None else x.dtype if x.dtype in FLOATS else INT64)
    running = Scan(kind)(for_routine(_around_axis(f"cum{kind}", x, axis)))
    return cast(reshape(running, x.shape), x.dtype)


def cumsum(x: Value, axis: int = -1, *, dtype: Any = None) -> Value:
    """The running sum. Integers and bools give int64 unless `dtype` says otherwise."""
    return _accumulate("sum", x, axis, dtype)


def cumprod(x: Value, axis: int = -1, *, dtype: Any = None) -> Value:
    """The running product. Integers and bools give int64 unless `dtype` says otherwise."""
    return _accumulate("prod", x, axis, dtype)


def running_extreme(kind: str, x: Value, axis: int) -> tuple[Value, Value]:
    """The running max or min, and the position that each of its elements comes from."""
    lines = _around_axis(f"cum{kind}", x, axis)
    keys = for_routine(lines)
    positions = running_winner(keys, Scan(kind)(keys))
    return reshape(Take(1)(lines, positions), x.shape), reshape(positions, x.shape)
