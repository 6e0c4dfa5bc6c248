"""Fetches the next tile's rows while the present tile is being computed.

A tile reads its rows in one burst and then works from cache, so memory would sit idle meanwhile.
"""

import dataclasses
from collections.abc import Sequence

from opweld.ir import sizes
from opweld.ir.loops import Nest
from opweld.ir.scalar import Buffer, Fold, Load
from opweld.schedule.machine import Machine
from opweld.schedule.rows import Cut
from opweld.schedule.stages import Stage, cost, estimated_bytes
from opweld.schedule.tiling import Tiling


def prefetch_next_tile(
    nests: Sequence[Nest], stages: Sequence[Stage], cut: Cut, tiling: Tiling, machine: Machine
) -> list[Nest]:
    """Gives each large input's prefetches to a busy nest that has one point for each element."""
    result, written = list(nests), {stage.buffer for stage in stages}
    if len(nests) == 1:
        return result
    streams: dict[Buffer, sizes.Size] = {}
    for stage in stages:
        for load in stage.loads:
            width = sizes.exact_quotient(sizes.product(load.buffer.shape), cut.extent)
            is_large = estimated_bytes(load.buffer) > 4 * machine.level2_bytes
            if (
                width
                and is_large
                and load.buffer not in written
                and load.address // width == cut.row(stage)
            ):
                streams[load.buffer] = width
    for buffer, width in streams.items():
        hosts = [
            at
            for at, nest in enumerate(result)
            if nest.lanes
            and sizes.product(loop.count for loop in nest.loops) == tiling.rows.count * width
            and (cut.matmul_rows or not any(isinstance(x, Fold) and x.loops for x in nest.exprs))
        ]
        if hosts:
            at = max(
                hosts, key=lambda at: cost(result[at].exprs) / (1 + len(result[at].prefetches))
            )
            loops = result[at].loops
            point = sizes.flatten(
                [x.variable.size - x.start for x in loops], [x.count for x in loops]
            )
            ahead = Load(
                buffer, ((tiling.base + tiling.rows.start + tiling.height) * width + point,)
            )
            result[at] = dataclasses.replace(result[at], prefetches=(*result[at].prefetches, ahead))
    return result
