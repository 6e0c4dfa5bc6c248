"""Gives a buffer that only one kernel uses the room for one tile."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from opweld.ir import sizes
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Shape, Size
from opweld.ops.primitives.views import replace_axis
from opweld.schedule.cost import LINE_BYTES
from opweld.schedule.fuse.rows import Cut
from opweld.schedule.lower.packing import FAR_APART
from opweld.schedule.machine import Machine
from opweld.schedule.stages import Span, Stage
from opweld.schedule.tile.tiling import Tiling

# For a buffer, its one-tile version, and the index there for an index and a row of the tile.
Place = Callable[[Shape, Size], Shape]
Shrunk = Mapping[Buffer, tuple[Buffer, Place]]


def shrink(
    stages: Sequence[Stage],
    cut: Cut,
    tiling: Tiling,
    spans: Mapping[Stage, Span],
    exported: Collection[Buffer],
    machine: Machine,
) -> Shrunk:
    writers: dict[Buffer, list[Stage]] = {}
    for stage in stages:
        if stage.buffer not in exported:
            writers.setdefault(stage.buffer, []).append(stage)
    shrunk = {}
    for buffer, (first, *others) in writers.items():
        axes, panels = _row_axes(first, cut), first.panel_axis
        if axes is not None and all(_row_axes(other, cut) == axes for other in others):
            shape, place = _at_row(axes, 1, buffer.shape, tiling.height), partial(_at_row, axes, 0)
        elif panels is not None and cut.variables[first] == (first.lane,) and not cut.period:
            if (count := sizes.exact_quotient(tiling.height, buffer.shape[-1])) is None:
                continue
            shape, place = _at_row([panels], 1, buffer.shape, count), partial(_in_panel, first)
        elif not others and not machine.is_gpu and (led := _led_axis(first, cut)):
            axis, length = led
            shape = replace_axis(buffer.shape, axis, tiling.height * length)
            place = partial(_from, axis, (tiling.base + tiling.rows.start) * length)
        else:
            continue
        column = (spans[first].column,) if first in spans else None
        for axis in (at for at, variables in first.axes.items() if tuple(variables) == column):
            if tiling.strip and axes is not None:
                shape = replace_axis(shape, axis, tiling.strip.width)
                place = partial(_in_strip, place, axis, tiling.strip.start)
        local = dataclasses.replace(buffer, shape=shape)
        if cut.matmul_rows and not machine.is_gpu:
            local = _padded(_staggered(local) if first.packs and panels is None else local)
        shrunk[buffer] = local, place
    return shrunk


def _padded(buffer: Buffer) -> Buffer:
    """Long rows get an odd number of cache lines, or a column of them would crowd into one set."""
    line, size = LINE_BYTES // buffer.dtype.itemsize, buffer.dtype.itemsize
    if not buffer.shape or (length := buffer.shape[buffer.layout[-1]]) * size == buffer.bytes:
        return buffer
    if 2 * sizes.estimate(length) * size < FAR_APART:
        return buffer
    lines = 2 * (sizes.ceil_divide(length, line) // 2) + 1
    return dataclasses.replace(
        buffer, shape=replace_axis(buffer.shape, buffer.layout[-1], lines * line)
    )


def _staggered(copy: Buffer) -> Buffer:
    """The same for a copy whose rows have several short axes, as a convolution's pixels are."""
    inner: Size = copy.dtype.itemsize
    for axis in reversed(copy.layout):
        step, inner = inner, inner * copy.shape[axis]
        if 2 * sizes.estimate(inner) >= FAR_APART:
            is_crowded = sizes.estimate(inner) % FAR_APART == 0 and inner != copy.bytes
            if is_crowded and axis != copy.layout[-1]:
                more = copy.shape[axis] + sizes.ceil_divide(LINE_BYTES, sizes.estimate(step))
                return dataclasses.replace(copy, shape=replace_axis(copy.shape, axis, more))
            break
    return copy


def _row_axes(stage: Stage, cut: Cut) -> list[int] | None:
    """The buffer's axes that the rows run along, unless they share an axis with another loop."""
    rows = cut.variables[stage]
    axes = [axis for axis, variables in stage.axes.items() if variables[0] in rows]
    covered = {variable for axis in axes for variable in stage.axes[axis]}
    return sorted(axes, key=stage.buffer.layout.index) if covered == set(rows) else None


def _led_axis(stage: Stage, cut: Cut) -> tuple[int, Size] | None:
    """An axis of which each row has a stretch, as an image has of a convolution's pixels, and the
    length of that."""
    rows = cut.variables[stage]
    for axis, variables in stage.axes.items():
        if rows and tuple(variables[: len(rows)]) == rows:
            return axis, sizes.product(x.extent for x in variables[len(rows) :])
    return None


def _from(axis: int, start: Size, index: Shape, row: Size) -> Shape:
    return replace_axis(index, axis, index[axis] - start)


def _in_panel(pack: Stage, index: Shape, row: Size) -> Shape:
    assert pack.panel_axis is not None
    width = pack.buffer.shape[-1]
    return (*_at_row([pack.panel_axis], 0, index, row // width)[:-1], row % width)


def _in_strip(place: Place, axis: int, start: Size, index: Shape, row: Size) -> Shape:
    return replace_axis(place(index, row), axis, index[axis] - start)


def _at_row(axes: list[int], others: Size, given: Shape, last: Size) -> Shape:
    changed = {**dict.fromkeys(axes, others), **dict.fromkeys(axes[-1:], last)}
    return tuple(changed.get(axis, size) for axis, size in enumerate(given))
