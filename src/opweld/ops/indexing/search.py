"""Binary search, unrolled into lookups and comparisons so that it fuses like pointwise code.

It visits the same pivots as PyTorch's, so the two agree on NaN and on unsorted boundaries too.
"""

from dataclasses import dataclass

import numpy as np

from opweld.errors import InvalidArgument
from opweld.ir import dtypes, sizes
from opweld.ir.dtypes import INT32, INT64, DType
from opweld.ir.graph import Type, Value, reject
from opweld.ir.sizes import Size
from opweld.ops.math.scans import for_routine
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.index_structure import Positions
from opweld.ops.primitives.indexing import Take, check_index
from opweld.ops.primitives.pointwise import Operand, as_value, cast, minimum, where
from opweld.ops.primitives.sources import constant, full
from opweld.ops.primitives.views import broadcast_to, pad_axis, reshape

# Beyond this, laying the boundaries out level by level costs more than it saves.
_LONGEST_TREE = 4095
_MOST_STEPS = 31


@dataclass(frozen=True)
class Search(Positions):
    """Where each of `x` belongs among `boundaries`, along the last axis of both.

    It goes before equal boundaries, or with `right` after them.
    """

    right: bool
    dtype: DType
    name = "searchsorted"

    def infer(self, boundaries: Type, x: Type) -> Type:
        return Type(x.shape, self.dtype)

    def largest(self, boundaries: Value, x: Value) -> Size:  # type: ignore[override]
        return boundaries.shape[-1]

    def reference(self, boundaries: np.ndarray, x: np.ndarray) -> np.ndarray:
        low, high = np.zeros(x.shape, INT64), np.full(x.shape, boundaries.shape[-1])
        while (open_ := low < high).any():
            middle = np.where(open_, (low + high) // 2, 0)
            pivot = np.take_along_axis(boundaries, middle, -1)
            left = x < pivot if self.right else x <= pivot
            low, high = (
                np.where(open_ & ~left, middle + 1, low),
                np.where(open_ & left, middle, high),
            )
        return low

    def decompose(self, boundaries: Value, x: Value) -> Value:
        length = boundaries.shape[-1]
        if length == 0:
            return full(x.shape, 0, self.dtype)
        if boundaries.ndim == 1 and isinstance(length, int) and length <= _LONGEST_TREE:
            return cast(self._walk_tree(boundaries, x, length), self.dtype)
        return cast(self._halve(boundaries, x, length), self.dtype)

    def _goes_left(self, x: Value, pivot: Value) -> Value:
        return x < pivot if self.right else x <= pivot

    def _walk_tree(self, boundaries: Value, x: Value, length: int) -> Value:
        """Each level's pivots are a small table, which a back end can keep in registers.

        The children of node `n` are `2n` on the right and `2n + 1` on the left, which spares
        negating the comparison. `low` and `high` hold the range of every node of the level.
        """
        low, high = np.array([0], INT32), np.array([length], INT32)
        node = None
        for _ in range(length.bit_length()):
            middle = (low + high) // 2
            pivots = Take(0)(boundaries, constant(np.minimum(middle, length - 1)))
            left = self._goes_left(x, pivots if node is None else Take(0)(pivots, node))
            node = cast(left, INT32) if node is None else where(left, node + node + 1, node + node)
            low = np.stack([np.minimum(middle + 1, high), low], 1).ravel()
            high = np.stack([high, middle], 1).ravel()
        assert node is not None
        return length - node if len(low) == length + 1 else Take(0)(constant(low), node)

    def _halve(self, boundaries: Value, x: Value, length: Size) -> Value:
        given, limit = full((), length, INT64), 2**_MOST_STEPS
        message = "searchsorted needs fewer than {bound} boundaries, got {value}"
        high = cast(check(given, given < limit, InvalidArgument, message, limit), INT32)
        low, high = full(x.shape, 0, INT32), broadcast_to(high, x.shape)
        # A search that has ended goes on reading its final position, which may be the length.
        padded = pad_axis(boundaries, -1, 0, 1)
        for _ in range(length.bit_length() if isinstance(length, int) else _MOST_STEPS):
            middle = low + ((high - low) >> 1)
            left = self._goes_left(x, Take(x.ndim - 1)(padded, middle))
            low, high = where(left, low, minimum(middle + 1, high)), where(left, middle, high)
        return low


def _common_dtype(boundaries: Value, x: Value) -> DType:
    """As in PyTorch, a scalar widens the boundaries only if it is of a higher kind."""
    if x.ndim == 0 and dtypes.category(x.dtype) <= dtypes.category(boundaries.dtype):
        return boundaries.dtype
    return dtypes.promote(boundaries.dtype, x.dtype)


def searchsorted(
    boundaries: Value,
    x: Operand,
    *,
    right: bool = False,
    out_int32: bool = False,
    sorter: Value | None = None,
) -> Value:
    """For each element of `x`, how many `boundaries` are below it, or with `right` not above it.

    Flat boundaries serve all of `x`. Otherwise each row of `x` has its own. `sorter` holds the
    positions that put them in order.
    """
    if isinstance(x, float) and boundaries.dtype in dtypes.FLOATS:
        x = cast(x, boundaries.dtype)
    x = as_value(x)
    shared = boundaries.ndim == 1
    if not shared and (0 in (x.ndim, boundaries.ndim) or boundaries.shape[:-1] != x.shape[:-1]):
        needed = "flat boundaries, or a row of them for each row of values"
        reject("searchsorted", needed, f"{boundaries.type} and {x.type}")
    if sorter is not None:
        if sorter.shape != boundaries.shape:
            reject("searchsorted", f"a sorter of shape {boundaries.shape}", sorter.shape)
        order = check_index("searchsorted", sorter, boundaries.shape[-1])
        boundaries = Take(boundaries.ndim - 1)(boundaries, order)
    dtype = _common_dtype(boundaries, x)
    boundaries, values = (for_routine(cast(operand, dtype)) for operand in (boundaries, x))
    values = reshape(values, (sizes.product(x.shape),)) if shared else values
    return reshape(Search(right, INT32 if out_int32 else INT64)(boundaries, values), x.shape)


def bucketize(
    x: Operand, boundaries: Value, *, right: bool = False, out_int32: bool = False
) -> Value:
    """The bucket of each element of `x` between flat `boundaries`. NaN falls in the last one."""
    if boundaries.ndim != 1:
        reject("bucketize", "flat boundaries", boundaries.type)
    return searchsorted(boundaries, x, right=right, out_int32=out_int32)
