"""What stands in square brackets: slices, index arrays and masks, for reading and writing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.errors import IndexOutOfRange, InvalidArgument
from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, INT64
from opweld.ir.graph import OPERATORS, Value, reject
from opweld.ir.sizes import Poly, Shape, Size, product
from opweld.ir.source import current_source
from opweld.ops.indexing.lengths import with_length
from opweld.ops.math.scans import cumsum
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.indexing import along_axis, check_index, combine_at, take, take_slices
from opweld.ops.primitives.pointwise import Operand, as_value, cast, pointwise, where
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.routines import Nonzero
from opweld.ops.primitives.sources import as_size, constant, full
from opweld.ops.primitives.views import (
    broadcast_shapes,
    broadcast_to,
    concat,
    expand_dims,
    inverse_order,
    narrow,
    pad_axis,
    reshape,
    slice_axis,
    squeeze,
    transpose,
)

# One entry for each leading axis: integers, or None for the whole axis. A mask takes several.
Indices = Sequence[Value | None]


def flatten(x: Value) -> Value:
    return reshape(x, (product(x.shape),))


def flat_nonzero(x: Value, typical: Size | None = None) -> Value:
    """The row-major positions of the elements that are not zero."""
    mask = flatten(cast(x, BOOL))
    if mask.shape == (0,):
        return full((0,), 0, INT64)
    # A test for one type among several picks few, and so does a table of pairs. A guess of all
    # would have each expert's layer run on every row.
    is_sparse = x.ndim > 1 or x.op and x.op.name == "equal"
    typical = typical or sizes.ceil_divide(mask.shape[0], 8 if is_sparse else 1)
    return Nonzero(as_size(reduce(cast(mask, INT64), "sum"), typical))(mask)


def _coordinates(positions: Value, shape: Shape) -> list[Value]:
    result = []
    for extent in shape[:0:-1]:
        result.append(pointwise("fmod", positions, extent))
        positions = pointwise("quotient", positions, extent)
    return [positions, *result[::-1]][: len(shape)]


def nonzero(x: Value) -> Value:
    """A row of coordinates for each element that is not zero, in row-major order."""
    positions = flat_nonzero(x)
    columns = [expand_dims(column, 1) for column in _coordinates(positions, x.shape)]
    return concat(columns, 1) if columns else full((positions.shape[0], 0), 0, INT64)


def masked_select(x: Value, mask: Value) -> Value:
    """The elements at which `mask` holds, after broadcasting the two together."""
    shape = broadcast_shapes("masked_select", x.shape, mask.shape)
    return take_slices(flatten(broadcast_to(x, shape)), flat_nonzero(broadcast_to(mask, shape)), 0)


def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    """`x` with the leading elements of `source` in the places where `mask` holds."""
    shape = broadcast_shapes("masked_scatter", x.shape, mask.shape)
    mask, source = broadcast_to(mask, shape), flatten(source)
    used = cumsum(flatten(mask))
    message = "masked_scatter needs at least {value} elements in its source, got {bound}"
    used = check(used, used <= source.shape[0], InvalidArgument, message, source.shape[0])
    return where(mask, take_slices(pad_axis(source, 0, 1, 0), reshape(used, shape), 0), x)


@dataclass(frozen=True)
class _Selection:
    """Advanced indices as one index into one axis, into which the indexed axes are merged."""

    order: list[int]  # the axes, with the indexed ones side by side
    axis: int
    merged: Value
    positions: Value

    @property
    def shape(self) -> Shape:
        around = self.merged.shape
        return (*around[: self.axis], *self.positions.shape, *around[self.axis + 1 :])


def _select(op: str, x: Value, indices: Indices) -> _Selection:
    axes: list[int] = []
    parts: list[tuple[Value, Size]] = []
    axis = 0
    for index in indices:
        span = index.ndim if index is not None and index.dtype == BOOL else 1
        if axis + span > x.ndim:
            reject(op, f"indices for at most {x.ndim} axes", f"indices for {axis + span}")
        if index is not None:
            extents = x.shape[axis : axis + span]
            parts.append((_positions(op, index, extents), product(extents)))
            axes.extend(range(axis, axis + span))
        axis += span
    # As in NumPy, the new axes come first unless the indexed ones are neighbours.
    others = [axis for axis in range(x.ndim) if axis not in axes]
    first = axes[0] if axes and axes[-1] - axes[0] + 1 == len(axes) else 0
    order = [*others[:first], *axes, *others[first:]]
    shape = [x.shape[axis] for axis in others]
    shape.insert(first, product(extent for _, extent in parts))
    positions = parts[0][0] if parts else full((), 0, INT64)
    for part, extent in parts[1:]:
        positions, part = _line_up(op, positions, part)
        positions = positions * extent + part
    return _Selection(order, first, reshape(transpose(x, order), shape), positions)


def _positions(op: str, index: Value, extents: Shape) -> Value:
    if index.dtype != BOOL:
        return check_index(op, index, extents[0], wrap=True)
    return flat_nonzero(_fit_mask(op, index, extents))


def _fit_mask(op: str, mask: Value, extents: Shape) -> Value:
    for axis, extent in enumerate(extents):
        mask = with_length(f"the mask of {op}", mask, axis, extent)
    return mask


def _line_up(op: str, a: Value, b: Value) -> tuple[Value, Value]:
    """Two indices with shapes that broadcast, where a length may be known only at run time."""
    for back in range(1, min(a.ndim, b.ndim) + 1):
        if isinstance(a.shape[-back], Poly) and isinstance(b.shape[-back], int):
            if b.shape[-back] != 1:
                a = with_length(op, a, a.ndim - back, b.shape[-back], repeat=True)
        elif a.shape[-back] != 1:
            b = with_length(op, b, b.ndim - back, a.shape[-back], repeat=True)
    return a, b


def index(x: Value, indices: Indices) -> Value:
    """NumPy's advanced indexing. Negative positions count from the end."""
    selection = _select("index", x, indices)
    return take_slices(selection.merged, selection.positions, selection.axis)


def index_put(x: Value, indices: Indices, values: Operand, *, accumulate: bool = False) -> Value:
    """`x` with `values` written, or added, where `index` would read."""
    values = cast(values, x.dtype)
    if (filled := _fill_under_mask(x, indices, values, accumulate)) is not None:
        return filled
    selection = _select("index_put", x, indices)
    merged, axis = selection.merged, selection.axis
    values = _with_rank(values, len(selection.shape))
    for other, length in enumerate(selection.shape):
        values = with_length("index_put", values, other, length, repeat=True)
    rows = along_axis(selection.positions, axis, merged.ndim)
    values = reshape(values, (*merged.shape[:axis], rows.shape[axis], *merged.shape[axis + 1 :]))
    result = combine_at("sum" if accumulate else "set", axis, merged, rows, values)
    result = reshape(result, [x.shape[axis] for axis in selection.order])
    return transpose(result, inverse_order(selection.order))


def _with_rank(values: Value, ndim: int) -> Value:
    extra = max(values.ndim - ndim, 0)
    if any(size != 1 for size in values.shape[:extra]):
        reject("index_put", f"values with at most {ndim} axes", values.type)
    return reshape(values, (1,) * (ndim - values.ndim) + values.shape[extra:])


def _fill_under_mask(x: Value, indices: Indices, values: Value, accumulate: bool) -> Value | None:
    """Writing the same values wherever one mask holds is pointwise, and needs no count."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype != BOOL or given[0][0] + given[0][1].ndim > x.ndim:
        return None
    ((axis, mask),) = given
    values = _with_rank(values, x.ndim - mask.ndim + 1)
    if values.shape[axis] != 1:
        return None
    mask = _fit_mask("index_put", mask, x.shape[axis : axis + mask.ndim])
    values = reshape(values, values.shape[:axis] + (1,) * mask.ndim + values.shape[axis + 1 :])
    values = broadcast_to(values, x.shape)
    mask = reshape(mask, mask.shape + (1,) * (x.ndim - axis - mask.ndim))
    return where(mask, x + values if accumulate else values, x)


def _subscript(item: Any) -> Any:
    """Arrays and lists become values, and NumPy's integers Python's."""
    if isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
        array = np.asarray(item)
        return constant(array if array.size or array.dtype == BOOL else array.astype(INT64))
    if isinstance(item, np.integer):
        return int(item)
    if item is None or item is Ellipsis or isinstance(item, Value | slice | int | Poly):
        return item
    reject("indexing", "integers, slices, None, `...`, index arrays or masks", repr(item))


def _axes_used(item: Any) -> int:
    if isinstance(item, Value) and item.dtype == BOOL:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _slice_bound(bound: Any) -> Any:
    if not (bound is None or isinstance(bound, int | np.integer | Poly)):
        reject("a slice", "integers or sizes", repr(bound))
    return int(bound) if isinstance(bound, np.integer) else bound


def _pick(x: Value, axis: int, position: Size) -> Value:
    extent = x.shape[axis]
    if isinstance(position, int) and isinstance(extent, int) and not -extent <= position < extent:
        message = f"index needs indices in [-{extent}, {extent}), got {position}"
        raise IndexOutOfRange(message, current_source())
    start = position + extent if sizes.known_at_most(position, -1) else position
    if sizes.known_at_most(0, start) and sizes.known_at_most(start + 1, extent):
        return squeeze(narrow(x, axis, start, 1), [axis])
    return take(x, as_value(position), axis, op="index", wrap=True)


def getitem(x: Value, key: Any) -> Value:
    """`x[key]` by NumPy's rules."""
    items = [_subscript(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(map(_axes_used, items))
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        reject("indexing", f"indices for at most {x.ndim} axes, and one `...`", repr(key))
    advanced = any(isinstance(item, Value) for item in items)
    indices: list[Value | None] = []
    axis = 0
    for item in items:
        if item is None or (isinstance(item, Value) and _axes_used(item) == 0):
            x, item = expand_dims(x, axis), None if item is None else reshape(item, (1,))
        elif isinstance(item, slice):
            start, stop, step = map(_slice_bound, (item.start, item.stop, item.step))
            x, item = slice_axis(x, axis, start, stop, 1 if step is None else step), None
        elif isinstance(item, int | Poly) and not advanced:
            x = _pick(x, axis, item)
            continue
        if item is Ellipsis:
            indices.extend([None] * spare)
            axis += spare
        else:
            indices.append(None if item is None else as_value(item))
            axis += 1 if item is None else _axes_used(item)
    return index(x, indices) if advanced else x


OPERATORS["getitem"] = getitem
