"""Copies a matmul's right operand into panels as wide as the register tile."""

import dataclasses

from opweld.ir import sizes
from opweld.ir.scalar import Apply, Buffer, Expr, Fold, Load, Loop
from opweld.schedule.machine import Machine
from opweld.schedule.stages import Stage

# With fewer rows to use it, a panel that is contiguous already is not worth a copy.
REUSE = 48


def pack_operands(stage: Stage, machine: Machine) -> list[Stage]:
    """The matmul's stage, after a stage that packs its operand if that pays."""
    fold, lane = stage.value, stage.lane
    assert isinstance(fold, Fold) and isinstance(fold.body, Apply)
    packs: list[Stage] = []

    def pack(operand: Expr) -> Expr:
        if lane not in operand.leaves or not _needs_packing(operand, stage, machine):
            return operand
        assert lane
        # A chunked product packs all its chunks at once.
        batch = [v for v in stage.variables[:-1] if v in operand.leaves]
        terms = [loop.variable for loop in fold.loops]
        width = sizes.minimum(lane.extent, machine.panel(operand.dtype))
        width = width if isinstance(width, int) else machine.panel(operand.dtype)
        panel, column = lane.size // width, lane.size % width
        panels = sizes.ceil_divide(lane.extent, width)
        shape = (*(v.extent for v in batch), panels, *(v.extent for v in terms), width)
        index: sizes.Shape = (*(v.size for v in batch), panel, *(v.size for v in terms), column)
        buffer = Buffer(f"{stage.buffer.name}k{len(packs)}", shape, operand.dtype)
        loops = tuple(map(Loop.over, (*batch, *terms, lane)))
        packs.append(Stage(buffer, loops, index, operand, stage.nodes[-1:], packs=True))
        return Load(buffer, index)

    body = fold.body.rebuild(pack, lambda size: size)
    value = Fold(fold.kind, fold.loops, body, fold.initial, False)
    return [*packs, dataclasses.replace(stage, value=value)]


def _needs_packing(operand: Expr, stage: Stage, machine: Machine) -> bool:
    assert stage.lane and isinstance(stage.value, Fold)
    if not isinstance(operand, Load) or sizes.stride(operand.address, stage.lane) != 1:
        return True
    terms = stage.value.loops
    step = sizes.stride(operand.address, terms[-1].variable) if terms else 0
    others = [v.extent for v in stage.variables[bool(stage.chunk) :] if v not in operand.leaves]
    is_sparse = step is None or sizes.estimate(step) > 2 * machine.panel(operand.dtype)
    return is_sparse and sizes.estimate(sizes.product(others)) >= REUSE
