"""Copies a matmul's right operand into panels as wide as the register tile."""

import dataclasses

from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Expr, Fold, Load, Loop, Rewriter
from opweld.ir.sizes import Shape, Variable
from opweld.schedule.machine import Machine
from opweld.schedule.stages import Stage

# With fewer rows to use it, a panel that is contiguous already is not worth a copy.
REUSE = 48


class Packer:
    """Packs each operand once, however many products use it."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._buffers: dict[tuple[Expr, Shape], Buffer] = {}

    def pack(self, stage: Stage) -> list[Stage]:
        """The matmul's stage, after a stage that packs its operand if that pays."""
        fold, lane, packs = stage.value, stage.lane, []
        assert isinstance(fold, Fold)

        def packed(operand: Expr) -> Expr:
            if (
                not lane
                or lane not in operand.leaves
                or not _needs_packing(operand, stage, self.machine)
            ):
                return operand
            batch = [v for v in stage.variables[:-1] if v in operand.leaves]
            # A chunked product packs all its chunks at once.
            terms = [loop.variable for loop in fold.loops]
            width = self.machine.panel(operand.dtype)
            width = min(width, lane.extent) if isinstance(lane.extent, int) else width
            panels = sizes.ceil_divide(lane.extent, width)
            shape = (*(v.extent for v in batch), panels, *(v.extent for v in terms), width)
            index: Shape = (
                *(v.size for v in batch),
                lane.size // width,
                *(v.size for v in terms),
                lane.size % width,
            )
            variables = (*batch, *terms, lane)
            anonymous = {v: Variable(f"p{at}", v.extent).size for at, v in enumerate(variables)}
            key = Rewriter(anonymous).expr(operand), shape
            if key not in self._buffers:
                self._buffers[key] = buffer = Buffer(f"{stage.buffer.name}k", shape, operand.dtype)
                loops = tuple(map(Loop.over, variables))
                packs.append(
                    Stage(buffer, loops, index, operand, stage.nodes[-1:], panel_axis=len(batch))
                )
            return Load(self._buffers[key], index)

        body = fold.body.rebuild(packed, lambda size: size)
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
