"""Views, joins, and the `*_scatter` forms that stand for writes through a view."""

import itertools
from collections.abc import Sequence
from typing import Any

from opweld.ir import sizes
from opweld.ir.dtypes import INT64
from opweld.ir.graph import Value, reject
from opweld.ir.sizes import Shape, Size
from opweld.ops.math.statistics import positions
from opweld.ops.nn.padding import pad
from opweld.ops.primitives import views
from opweld.ops.primitives.indexing import ScatterReduce, Take, check_index, take
from opweld.ops.primitives.pointwise import cast, equal, stop_gradient, where
from opweld.ops.primitives.sources import full, full_like, iota
from opweld.ops.primitives.views import (
    broadcast_to,
    concat,
    expand_dims,
    narrow,
    replace_axis,
    reshape,
)
from opweld.ops.primitives.windows import Window
from opweld.pytorch.aten.images import widths
from opweld.pytorch.aten.scalars import depends_on_data, named
from opweld.pytorch.aten.table import Decline, Site, lowers

# A slice whose start the data decide is taken to be one of so many.
_LIKELY_GROUPS = 8


def wrap_axis(axis: int, x: Value) -> int:
    """PyTorch lets a tensor with no axes have axis 0 or -1."""
    return views.normalize_axis("an op", axis, max(x.ndim, 1))


def _views(*names: str) -> Any:
    """Registers each op together with its `_copy` twin."""
    parts = (name.partition(".") for name in names)
    return lowers(*names, *(f"{op}_copy{dot}{overload}" for op, dot, overload in parts))


@lowers("clone", "contiguous", "alias", "alias_copy", "lift_fresh", "lift_fresh_copy", "lift")
def _same(x: Value) -> Value:
    return x


@_views("view.default", "squeeze", "unsqueeze", "_reshape_alias")
@lowers("reshape", "_unsafe_view", "prims::squeeze", "prims::split_dim", "prims::collapse_view")
def _reshape(x: Value, *_: Any, site: Site) -> Value:
    count = sizes.product(site.shape)
    if sizes.product(x.shape) != count:
        x = site.resize(reshape(x, (-1,)), 0, count)
    return reshape(x, site.shape)


@_views("expand")
def _expand(x: Value, *_: Any, site: Site, implicit: bool = False) -> Value:
    return broadcast_to(x, site.shape)


@lowers("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    placed = dict(zip(axes, x.shape, strict=True))
    return broadcast_to(reshape(x, [placed.get(axis, 1) for axis in range(len(shape))]), shape)


@_views("permute")
def _permute(x: Value, axes: Sequence[int]) -> Value:
    return views.transpose(x, axes)


@_views("transpose.int")
def _transpose(x: Value, first: int, second: int) -> Value:
    return views.swap_axes(x, first, second) if x.ndim else x


@_views("t")
def _t(x: Value) -> Value:
    return views.transpose(x)


def _from_start(position: Size, extent: Size) -> Size:
    """A position that counts from the end if it is negative, which may not be known yet."""
    if sizes.known_at_most(0, position):
        return position
    return position + extent * sizes.minimum(sizes.maximum(-position, 0), 1)


def _span(extent: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first position and the length of a slice."""
    if not isinstance(step, int):
        raise Decline

    def clamp(position: Size) -> Size:
        if isinstance(position, int) and position >= 2**62:
            return extent
        return sizes.minimum(sizes.maximum(_from_start(position, extent), 0), extent)

    first, last = clamp(start or 0), extent if end is None else clamp(end)
    length = sizes.ceil_divide(sizes.maximum(last - first, 0), step)
    if not depends_on_data(start or 0):
        return first, length
    return named(first, 0), named(length, extent // _LIKELY_GROUPS)


@_views("slice.Tensor")
def _slice(x: Value, axis: int, start: Size | None, end: Size | None, step: Any) -> Value:
    return narrow(x, axis, *_span(x.shape[axis], start, end, step), step)


@_views("select.int")
def _select(x: Value, axis: int, position: Size) -> Value:
    if depends_on_data(position - x.shape[axis]):
        return take(x, full((), position, INT64), axis, op="select", wrap=True)
    return views.squeeze(narrow(x, axis, _from_start(position, x.shape[axis]), 1), [axis])


@_views("unbind.int")
def _unbind(x: Value, axis: int) -> list[Value]:
    count = x.shape[axis]
    if not isinstance(count, int):
        raise Decline
    return [_select(x, axis, position) for position in range(count)]


@_views("split_with_sizes")
@lowers("unsafe_split_with_sizes")
def _split_with_sizes(x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    pairs = zip(starts, lengths, strict=False)
    if any(map(depends_on_data, (*lengths, x.shape[axis]))):
        return [_slice(x, axis, start, start + length, 1) for start, length in pairs]
    return [narrow(x, axis, start, length) for start, length in pairs]


@lowers("flip", "prims::rev")
def _flip(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.ndim else ():
        x = views.flip(x, axis)
    return x


@lowers("cat")
def _cat(pieces: Sequence[Value], axis: int, *, site: Site) -> Value:
    # An empty vector may stand beside tensors of any rank.
    kept = [x for x in pieces if x.shape != (0,)]
    return concat([cast(x, site.dtype) for x in kept], axis) if kept else full((0,), 0, site.dtype)


@lowers("stack")
def _stack(pieces: Sequence[Value], axis: int, *, site: Site) -> Value:
    return concat([expand_dims(cast(x, site.dtype), axis) for x in pieces], axis)


@lowers("repeat")
def _repeat(x: Value, counts: Sequence[Size]) -> Value:
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    tiled = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return reshape(tiled, [count * size for count, size in pairs])


@lowers("constant_pad_nd")
def _constant_pad(x: Value, amounts: Sequence[Size], value: Any) -> Value:
    if isinstance(value, int | float):
        return pad(x, widths(amounts), value=value)
    for axis, before, after in zip(range(x.ndim)[::-1], amounts[::2], amounts[1::2], strict=False):
        margins = [replace_axis(x.shape, axis, sizes.maximum(n, 0)) for n in (before, after)]
        first, last = (broadcast_to(cast(value, x.dtype), margin) for margin in margins)
        length = x.shape[axis] + before + after
        x = narrow(concat([first, x, last], axis), axis, sizes.maximum(-before, 0), length)
    return x


def _triangle(upper: bool) -> Any:
    def lowering(x: Value, diagonal: Size) -> Value:
        distance = positions(x, x.ndim - 1) - positions(x, x.ndim - 2)
        return where(distance >= diagonal if upper else distance <= diagonal, x, False)

    return lowering


lowers("triu")(_triangle(upper=True))
lowers("tril")(_triangle(upper=False))


def _diagonal_span(x: Value, offset: int, first: int, second: int) -> tuple[int, int, Size]:
    """The diagonal's first row and column, and its length."""
    row, column = max(-offset, 0), max(offset, 0)
    length = sizes.minimum(x.shape[first] - row, x.shape[second] - column)
    return row, column, sizes.maximum(length, 0)


def _matrix_axes_last(x: Value, first: int, second: int) -> list[int]:
    pair = [wrap_axis(first, x), wrap_axis(second, x)]
    return [*(axis for axis in range(x.ndim) if axis not in pair), *pair]


@_views("diagonal.default")
def _diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    row, column, length = _diagonal_span(x, offset, first, second)
    *batch, rows, columns = (x := views.transpose(x, _matrix_axes_last(x, first, second))).shape
    flat = reshape(x, (*batch, rows * columns))
    index = iota(length) * (columns + 1) + (row * columns + column)
    return Take(len(batch))(flat, reshape(index, (*[1] * len(batch), length)))


@lowers("diagonal_scatter")
def _diagonal_scatter(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    row, _, length = _diagonal_span(x, offset, first, second)
    if length == 0:
        return x
    order = _matrix_axes_last(x, first, second)
    x = views.transpose(x, order)
    by_row = views.pad_axis(cast(source, x.dtype), -1, row, x.shape[-2] - row - length)
    on_diagonal = equal(positions(x, x.ndim - 1) - positions(x, x.ndim - 2), offset)
    result = where(on_diagonal, expand_dims(by_row, -1), x)
    return views.transpose(result, views.inverse_order(order))


@_views("unfold")
def _unfold(x: Value, axis: int, size: Size, step: Size, *, site: Site) -> Value:
    if not x.ndim:
        return narrow(reshape(x, (1,)), 0, 0, size)
    axis = wrap_axis(axis, x)
    windows = Window(axis, site.shape[axis], size, step)(x)
    others = [a for a in range(windows.ndim) if a != axis + 1]
    return views.transpose(windows, [*others, axis + 1])


@lowers("slice_scatter")
def _slice_scatter(
    x: Value, source: Value, axis: int, start: Size | None, end: Size | None, step: int
) -> Value:
    axis = wrap_axis(axis, x)
    extent = x.shape[axis]
    first, length = _span(extent, start, end, step)
    if not depends_on_data(length - source.shape[axis]) and source.shape[axis] != 1:
        length = source.shape[axis]
    source = broadcast_to(cast(source, x.dtype), replace_axis(x.shape, axis, length))
    if step == 1:
        after = narrow(x, axis, first + length, extent - first - length)
        return concat([narrow(x, axis, 0, first), source, after], axis)
    return ScatterReduce("set", axis)(x, positions(source, axis) * step + first, source)


@lowers("select_scatter")
def _select_scatter(x: Value, source: Value, axis: int, position: Size) -> Value:
    axis = wrap_axis(axis, x)
    place = check_index("select", full((), position, INT64), x.shape[axis], wrap=True)
    source = broadcast_to(cast(source, x.dtype), x.shape[:axis] + x.shape[axis + 1 :])
    return where(equal(positions(x, axis), place), expand_dims(source, axis), x)


def _addresses(shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    """Where each element of a strided view lies in its memory."""
    result = full(shape, offset, INT64)
    for axis, stride in enumerate(strides):
        result = result + positions(result, axis) * stride
    return result


@_views("as_strided")
def _as_strided(
    x: Value, shape: Shape, strides: Shape, offset: Size | None, *, site: Site
) -> Value:
    (memory, start), (own_strides, own_offset) = site.storage(), site.strides()
    if memory.shape[0] != sizes.product(x.shape) or 0 in own_strides:
        # Memory outside `x` may be read, but PyTorch sends no gradient there.
        own = reshape(_addresses(x.shape, own_strides, own_offset - start), (-1,))
        inside = ScatterReduce("set", 0)(full(memory.shape, 0, INT64), own, full_like(own, 1))
        memory = where(inside, memory, stop_gradient(memory))
    offset = own_offset if offset is None else offset
    return take(memory, _addresses(shape, strides, offset - start), op="as_strided")


@lowers("as_strided_scatter")
def _as_strided_scatter(
    x: Value, source: Value, shape: Shape, strides: Shape, offset: Size | None, *, site: Site
) -> Value:
    (memory, start), (own_strides, own_offset) = site.storage(), site.strides()
    if source.shape != tuple(shape):
        reject("as_strided_scatter", f"a source of shape {tuple(shape)}", source.shape)
    written = _addresses(shape, strides, (own_offset if offset is None else offset) - start)
    index = check_index("as_strided_scatter", reshape(written, (-1,)), memory.shape[0])
    memory = ScatterReduce("set", 0)(memory, index, reshape(cast(source, x.dtype), (-1,)))
    return take(memory, _addresses(x.shape, own_strides, own_offset - start))
