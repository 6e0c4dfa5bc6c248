"""Fetches the rows of a later tile while the present tile is being computed.

A tile reads its rows in one burst, works from cache, and writes in another burst, so memory would
sit idle meanwhile.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from opweld.ir import sizes
from opweld.ir.loops import Nest
from opweld.ir.scalar import Buffer, Fold, Load
from opweld.ir.sizes import Size
from opweld.schedule.cost import instructions, is_far
from opweld.schedule.fuse.rows import Cut
from opweld.schedule.machine import Machine
from opweld.schedule.stages import Stage
from opweld.schedule.tile.tiling import Tiling

# A row that is asked for late in one tile would not arrive before the next tile needs it.
TILES_AHEAD = 2


def prefetch_later_tile(
    nests: Sequence[Nest], widths: Mapping[Buffer, Size], cut: Cut, tiling: Tiling, machine: Machine
) -> list[Nest]:
    """Gives each stream's prefetches to a busy nest that has one point for each element."""
    result = list(nests)
    if len(nests) == 1:
        return result
    for buffer, width in widths.items():
        # Rows that come too early would push the present tile out of the cache.
        if not tiling.is_small(buffer, width, machine):
            continue
        hosts = [
            at
            for at, nest in enumerate(result)
            if nest.lanes
            and sizes.product(loop.count for loop in nest.loops) == tiling.rows.count * width
            and (cut.matmul_rows or not any(isinstance(x, Fold) and x.loops for x in nest.exprs))
        ]
        if hosts:
            at = max(
                hosts,
                key=lambda at: instructions(result[at].exprs) / (1 + len(result[at].prefetches)),
            )
            loops = result[at].loops
            point = sizes.flatten(
                [x.variable.size - x.start for x in loops], [x.count for x in loops]
            )
            row = tiling.base + tiling.rows.start + TILES_AHEAD * tiling.height
            ahead = Load(buffer, (row * width + point,))
            result[at] = dataclasses.replace(result[at], prefetches=(*result[at].prefetches, ahead))
    return result


def stream_widths(
    nests: Sequence[Nest], stages: Sequence[Stage], cut: Cut, machine: Machine
) -> dict[Buffer, Size]:
    """The far inputs and results that the kernel goes through row by row, with a row's length."""
    written = {stage.buffer for stage in stages}
    results = {store.buffer for nest in nests for store in nest.stores}
    accesses = [(x, stage) for stage in stages for x in stage.loads if x.buffer not in written]
    accesses += [(stage.target, stage) for stage in stages if stage.buffer in results]
    streams = {}
    for access, stage in accesses:
        width = sizes.exact_quotient(sizes.product(access.buffer.shape), cut.extent)
        if width and is_far(access.buffer, machine) and access.address // width == cut.row(stage):
            streams[access.buffer] = width
    return streams
