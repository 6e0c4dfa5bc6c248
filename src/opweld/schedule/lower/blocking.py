"""Cuts a product whose panel would not stay in cache into several, each over some of the terms.

Each goes on from the sums of the one before. So the terms keep their order, and no bit changes.
"""

import dataclasses
import math

from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Fold, Load, Loop, Rewriter
from opweld.ir.sizes import Variable
from opweld.schedule.machine import Machine
from opweld.schedule.stages import Stage, reuse_loops

# Each block is one more nest to compile.
_MOST_BLOCKS = 8


def in_blocks(stage: Stage, machine: Machine) -> list[Stage]:
    fold, stages = stage.value, list[Stage]()
    if not isinstance(fold, Fold) or (count := _block_count(stage, fold, machine)) < 2:
        return [stage]
    (terms, *inner), result, initial = fold.loops, stage.buffer, fold.initial
    total = sizes.estimate(terms.count)
    length = math.ceil(total / count)
    for start in range(0, total, length):
        own = Variable(terms.variable.name, min(length, total - start))
        body = Rewriter({terms.variable: start + own.size}).expr(fold.body)
        is_last = start + length >= total
        partial = Buffer(f"{result.name}b{len(stages)}", result.shape, result.dtype, result.layout)
        value = Fold(fold.kind, (Loop.over(own), *inner), body, initial, False)
        stages.append(
            dataclasses.replace(stage, buffer=result if is_last else partial, value=value)
        )
        initial = Load(partial, stage.index)
    return stages


def _block_count(stage: Stage, fold: Fold, machine: Machine) -> int:
    """A panel that only one register tile passes by need not stay anywhere."""
    if fold.kind != "dot" or not fold.loops or not stage.lane or machine.is_gpu:
        return 1
    rows = sizes.estimate(sizes.product(x.count for x in reuse_loops(stage.loops, fold)))
    terms = sizes.product(x.count for x in fold.loops)
    if not isinstance(terms, int) or rows <= machine.tile_rows(machine.tile_vectors):
        return 1
    # The other half of the cache is for the next panel.
    width = min(machine.panel(fold.dtype), sizes.estimate(stage.lane.extent))
    wanted = math.ceil(terms * width * fold.dtype.itemsize / (machine.level2_bytes / 2))
    return min(wanted, _MOST_BLOCKS, sizes.estimate(fold.loops[0].count))
