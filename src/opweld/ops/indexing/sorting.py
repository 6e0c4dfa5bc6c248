"""Stable sorts, and picking the largest or smallest elements. NaN counts as the largest."""

from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.graph import Value, reject
from opweld.ir.sizes import Size
from opweld.ops.indexing.lengths import prefix
from opweld.ops.math.scans import for_routine
from opweld.ops.primitives.indexing import Take
from opweld.ops.primitives.routines import Argsort
from opweld.ops.primitives.views import normalize_axis, reshape, swap_axes


class Sorted(NamedTuple):
    values: Value
    indices: Value


def _first_in_order(op: str, x: Value, axis: int, count: Size | None, descending: bool) -> Sorted:
    lined = reshape(x, x.shape or (1,))
    axis = normalize_axis(op, axis, lined.ndim)
    length = lined.shape[axis]
    count = length if count is None else count
    if sizes.known_at_most(count, -1) or sizes.known_at_most(length + 1, count):
        reject(op, f"k in [0, {length}]", count)
    moved = swap_axes(lined, axis, -1)
    rows = reshape(for_routine(moved), (sizes.product(moved.shape[:-1]), length))
    keep = count if isinstance(count, int) and count not in (0, length) else None
    order = Argsort(descending, keep)(rows)
    order = swap_axes(reshape(order, (*moved.shape[:-1], order.shape[1])), axis, -1)
    order = prefix(op, order, axis, count)
    values = Take(axis)(lined, order)
    return Sorted(values, order) if x.ndim else Sorted(reshape(values, ()), reshape(order, ()))


def sort(x: Value, axis: int = -1, *, descending: bool = False) -> Sorted:
    """The elements in order along `axis`, and where each came from. Ties keep their order."""
    return _first_in_order("sort", x, axis, None, descending)


def argsort(x: Value, axis: int = -1, *, descending: bool = False) -> Value:
    """The positions that sort `x` along `axis`. Ties keep their order."""
    return _first_in_order("argsort", x, axis, None, descending).indices


def topk(x: Value, k: Size, axis: int = -1, *, largest: bool = True) -> Sorted:
    """The `k` largest or smallest elements along `axis`, in order. The earlier of a tie wins."""
    return _first_in_order("topk", x, axis, k, largest)
