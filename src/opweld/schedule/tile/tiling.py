"""Chooses how many rows make a tile, which shares cache, and a task, which shares a thread."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Loop
from opweld.ir.sizes import Size, Variable
from opweld.schedule.cost import LINE_BYTES
from opweld.schedule.fuse.profit import alignment
from opweld.schedule.fuse.rows import Cut
from opweld.schedule.machine import Machine


class Strip(NamedTuple):
    """The columns that are being worked on."""

    start: Size
    width: int


@dataclass(frozen=True)
class Tiling:
    """The kernel's loops. The row being worked on is `base + rows.variable`.

    With a `strip`, the loop over `tiles` takes each strip of each tile.
    """

    grid: tuple[Loop, ...]
    tiles: tuple[Loop, ...]
    base: Size
    rows: Loop
    height: Size
    block: Size
    strip: Strip | None = None

    def is_small(self, buffer: Buffer, width: Size, machine: Machine) -> bool:
        """Whether the second cache has room for one more tile of it, with rows of this length."""
        tile_bytes = sizes.estimate(self.height * width) * buffer.dtype.itemsize
        return tile_bytes <= machine.level2_bytes // 8


def choose_tiling(cut: Cut, wanted: int, cycles: int, machine: Machine) -> Tiling:
    """`wanted` is the height that the cost model chose, and `cycles` the work in all rows."""
    period = cut.extent if cut.period is None else cut.period
    height: Size
    if machine.is_gpu:
        height, length = _block_of_rows(cut, wanted)
    elif cut.chunk is not None:
        length = cut.chunk
        height = length if cut.whole_chunks else _fit(wanted, length, 1, 0)
    else:
        height = _fit(wanted, period, alignment(cut), 4 * machine.cores * bool(cut.matmul_rows))
        rows = max(1, sizes.estimate(cut.extent))
        # Long tasks keep the prefetchers running; many of them even out the threads.
        per_task = max(machine.grain * rows // max(1, cycles), rows // (16 * machine.cores))
        length = height * max(1, per_task // sizes.estimate(height))
        length = period if sizes.known_at_most(period, length) else length

    outer, base = _counter("outer", cut.extent // period)
    blocks, block = _counter("block", sizes.ceil_divide(period, length))
    whole_blocks = sizes.exact_quotient(period, length) is not None
    in_block = length if whole_blocks else sizes.minimum(length, period - block * length)
    tiles, tile = _counter("tile", 1 if height == length else sizes.ceil_divide(length, height))
    tiles = tuple(Loop(x.variable, 0, sizes.ceil_divide(in_block, height)) for x in tiles)
    whole_tiles = all(sizes.exact_quotient(n, height) is not None for n in (period, length))
    count = height if whole_tiles else sizes.minimum(height, in_block - tile * height)
    rows_loop = Loop(Variable("row", period), block * length + tile * height, count)
    return Tiling((*outer, *blocks), tiles, base * period, rows_loop, height, block)


def in_strips(tiling: Tiling, width: int, length: Size) -> Tiling:
    """Each tile's `length` columns are taken `width` at a time. With none, there is still a strip."""
    strips = sizes.maximum(sizes.ceil_divide(length, width), 1)
    most = sizes.product(x.variable.extent for x in tiling.tiles)
    variable = Variable("tile", most * strips)
    values: dict[sizes.Atom, Size] = {x.variable: variable.size // strips for x in tiling.tiles}
    loop = Loop(variable, 0, sizes.product(x.count for x in tiling.tiles) * strips)
    rows = tiling.rows.rebuild(lambda size: sizes.substitute(size, values))
    strip = Strip(variable.size % strips * width, width)
    return replace(tiling, tiles=(loop,), rows=rows, strip=strip)


def _counter(name: str, count: Size) -> tuple[tuple[Loop, ...], Size]:
    variable = Variable(name, count)
    return ((), 0) if count == 1 else ((Loop.over(variable),), variable.size)


def _block_of_rows(cut: Cut, height: int) -> tuple[Size, Size]:
    """A GPU's tile and task. A task has several tiles only if it is a chunk."""
    whole = cut.extent if cut.chunk is None else cut.chunk
    if cut.whole_chunks or sizes.known_at_most(whole, height):
        return sizes.maximum(whole, 1), sizes.maximum(whole, 1)
    return height, height if cut.chunk is None else cut.chunk


def _fit(height: int, extent: Size, least: int, few: int) -> int:
    """A height near the wanted one that leaves no ragged tile, if there is one.

    Up to `few` tiles are made alike instead, or a thread would wait beside a short last one.
    """
    unit = max(least, 16 if height >= 16 else 1)
    if height >= 16 * LINE_BYTES:
        # So many rows may be single elements. Each tile then starts a line, even in bfloat16.
        unit = math.lcm(unit, LINE_BYTES // 2)
    height = max(unit, height // unit * unit)
    if not isinstance(extent, int):
        return height
    if extent <= height:
        return max(1, extent)
    if (tiles := -(-extent // height)) <= few:
        return -(-extent // (tiles * least)) * least
    return next((n for n in range(height, height // 2, -unit) if extent % n == 0), height)
