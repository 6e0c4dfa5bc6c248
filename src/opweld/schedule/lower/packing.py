"""Chooses a stage's lane axis, and copies what it reads many times into the order of reading."""

import dataclasses
from collections.abc import Collection, Sequence

from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Expr, Fold, Load, Loop, Rewriter
from opweld.ir.sizes import Shape, Variable
from opweld.schedule import cost
from opweld.schedule.machine import Machine
from opweld.schedule.reshaping import step_length
from opweld.schedule.stages import Stage, reuse_loops

# An operand that is read fewer times than this is not worth a copy.
REUSE = 48
# Terms that lie this many bytes apart crowd into a few sets of the cache.
FAR_APART = 1024
# So far apart they crowd into one, and a copy pays for so few columns.
_ONE_SET, _SOME_COLUMNS = 4096, 32
# A convolution's windows overlap. Copying each element up to so often pays where the columns
# fill so many vectors, since each vector takes one multiply-add with the element.
_MOST_COPIES, _MANY_VECTORS = 9, 16


class Packer:
    """Packs each operand once, however many stages use it.

    The buffers in `lasting` stay the same from run to run, and so do their copies.
    """

    def __init__(
        self, machine: Machine, scratch_limit: int | None, lasting: Collection[Buffer] = ()
    ) -> None:
        self.machine, self._limit, self._lasting = machine, scratch_limit, lasting
        self._buffers: dict[tuple[Expr, Shape], Buffer] = {}
        self._new: list[Stage] = []

    def pack(self, stage: Stage) -> list[Stage]:
        """The stage, after a stage for each of its operands that pays to be packed."""
        if not stage.lane or stage.combine or self.machine.is_gpu:
            return [stage]
        lanes = self.machine.lanes(stage.buffer.dtype)
        is_narrow = sizes.known_at_most(stage.lane.extent, lanes - 1)
        if stage.folds and is_narrow and len(stage.loops) > 1 + (stage.chunk is not None):
            *outer, rows, columns = stage.loops
            turned = dataclasses.replace(stage, loops=(*outer, columns, rows))
            stage = min([stage, turned] if turned.lane else [stage], key=self._cycles)
        return self._packed(stage)

    def _cycles(self, stage: Stage) -> float:
        """The time that it would take with its last loop in the lanes, copies included."""
        *copies, packed = Packer(self.machine, self._limit)._packed(stage)
        moved = sum(x.buffer.likely_bytes for x in copies) * (1 + cost.STORE_FACTOR)
        work = sum(x.cycles(self.machine) for x in (*copies, packed))
        return work + cost.between_kernels(moved, moved, self.machine)

    def _packed(self, stage: Stage) -> list[Stage]:
        self._new, value = [], stage.value
        if isinstance(value, Fold) and value.kind == "dot":
            body = value.body.rebuild(lambda x: self._factor(x, stage), lambda size: size)
            value = Fold(value.kind, value.loops, body, value.initial, False)
        else:
            span = _vector_loops(stage, self.machine)
            packed: dict[Expr, Expr] = {x: self._along(x, stage, span) for x in stage.loads}
            if any(old is not new for old, new in packed.items()):
                value = Rewriter(rule=lambda x: packed.get(x, x)).expr(value)
        return [
            *self._new,
            stage if value is stage.value else dataclasses.replace(stage, value=value),
        ]

    def _factor(self, operand: Expr, stage: Stage) -> Expr:
        """A matmul's right operand goes into panels as wide as the register tile."""
        lane, terms = stage.lane, [loop.variable for loop in stage.folds[-1].loops]
        batch = [v for v in stage.variables[:-1] if v in operand.leaves]
        assert lane
        if lane not in operand.leaves:
            turns = _needs_turning(operand, stage, (*batch, *terms), self.machine)
            return self._dense(operand, stage, (*batch, *terms)) if turns else operand
        if not _needs_panels(operand, stage, self.machine, self._lasting):
            return operand
        width = self.machine.panel(operand.dtype)
        width = min(width, lane.extent) if isinstance(lane.extent, int) else width
        # A chunked product packs all its chunks at once.
        panels = sizes.ceil_divide(lane.extent, width)
        shape = (*(v.extent for v in batch), panels, *(v.extent for v in terms), width)
        index = (*(v.size for v in batch), lane.size // width, *(v.size for v in terms))
        variables = (*batch, *terms, lane)
        return self._copy(operand, stage, variables, shape, (*index, lane.size % width), len(batch))

    def _along(self, load: Load, stage: Stage, span: Sequence[Variable]) -> Expr:
        """A small operand that would be gathered is laid along the loops that fill a vector."""
        if load.children or load.leaves.isdisjoint(span) or _is_dense(load, span):
            return load
        inner = [loop for fold in stage.folds for loop in fold.loops]
        if any(loop.typical is not None for loop in inner):
            return load
        variables = dict.fromkeys(loop.variable for loop in (*stage.loops, *inner))
        own = [*(v for v in variables if v in load.leaves and v not in span), *span]
        count = sizes.estimate(sizes.product(v.extent for v in own))
        pays = 0 < REUSE * count <= sizes.estimate(stage.points)
        return self._dense(load, stage, own) if pays else self._transposed(load, stage)

    def _transposed(self, load: Load, stage: Stage) -> Expr:
        """Where the last loop is short, as a convolution's taps are, only a copy can be turned in
        registers. Its lanes run along all the loops inside the one that the operand is dense along."""
        lanes, variables = self.machine.lanes(load.dtype), stage.variables
        dense = [at for at, v in enumerate(variables[:-2]) if sizes.stride(load.address, v) == 1]
        if stage.folds or not dense or not sizes.known_at_most(variables[-1].extent, lanes // 2):
            return load
        outer, inner = variables[: dense[-1] + 1], variables[dense[-1] + 1 :]
        extents = [v.extent for v in inner]
        joined = Variable("joined", sizes.product(extents))
        is_fixed = isinstance(joined.extent, int) and load.leaves.issuperset(variables)
        if not is_fixed or min(sizes.estimate(v.extent) for v in (outer[-1], joined)) < 2 * lanes:
            return load
        apart = dict(zip(inner, sizes.unflatten(joined.size, extents), strict=True))
        copy = self._dense(Rewriter(apart).expr(load), stage, (*outer, joined))
        return Rewriter({joined: sizes.flatten([v.size for v in inner], extents)}).expr(copy)

    def _dense(self, operand: Expr, stage: Stage, variables: Sequence[Variable]) -> Expr:
        shape, index = zip(*((v.extent, v.size) for v in variables), strict=True)
        return self._copy(operand, stage, variables, shape, index, None)

    def _copy(
        self,
        operand: Expr,
        stage: Stage,
        variables: Sequence[Variable],
        shape: Shape,
        index: Shape,
        panel_axis: int | None,
    ) -> Expr:
        """The operand as it is, if the copy would be over the op's share of the scratch limit."""
        share = stage.nodes and stage.nodes[-1].op.attributes.get("memory_share") or 1
        count = sizes.estimate(sizes.product(shape)) * operand.dtype.itemsize
        if self._limit is not None and count > share * self._limit:
            return operand
        anonymous = {v: Variable(f"p{at}", v.extent).size for at, v in enumerate(variables)}
        key = Rewriter(anonymous).expr(operand), shape
        if key not in self._buffers:
            self._buffers[key] = buffer = Buffer(f"k{len(self._buffers)}", shape, operand.dtype)
            loops, nodes = tuple(map(Loop.over, variables)), stage.nodes[-1:]
            copy = Stage(buffer, loops, index, operand, nodes, packs=True, panel_axis=panel_axis)
            self._new.append(copy)
        return Load(self._buffers[key], index)


def _vector_loops(stage: Stage, machine: Machine) -> list[Variable]:
    """The last loop, and the one before it too if it takes both to fill a vector."""
    last = stage.variables[-2:]
    is_short = sizes.known_at_most(last[-1].extent, machine.lanes(stage.buffer.dtype) - 1)
    largest = max(stage.loads, key=lambda load: len(load.leaves), default=stage.target)
    joins = is_short and all(_is_dense(x, last) for x in (stage.target, largest))
    return last if joins else last[-1:]


def _is_dense(access: Load, variables: Sequence[Variable]) -> bool:
    """Whether the variables, taken as one loop, step through memory an element at a time."""
    return all(
        sizes.stride(access.address, v) == sizes.product(x.extent for x in variables[at + 1 :])
        for at, v in enumerate(variables)
    )


def _needs_turning(
    operand: Expr, stage: Stage, variables: Sequence[Variable], machine: Machine
) -> bool:
    """Whether a matmul's left operand is stored transposed, and is read often enough for a copy."""
    assert stage.lane and isinstance(stage.value, Fold)
    if not isinstance(operand, Load) or not stage.value.loops:
        return False
    step = (
        sizes.estimate(sizes.stride(operand.address, variables[-1]) or 0) * operand.dtype.itemsize
    )
    count = sizes.estimate(sizes.product(v.extent for v in variables))
    held = sizes.estimate(sizes.product(operand.buffer.shape))
    # Each chunk reads terms of its own, so chunks add no reuse.
    others = (v for v in stage.variables[stage.chunk is not None :] if v not in variables)
    columns = sizes.estimate(sizes.product(v.extent for v in others))
    if count > held:
        is_reused = columns >= _MANY_VECTORS * machine.lanes(operand.dtype)
        return 2 * step >= FAR_APART and is_reused and count <= _MOST_COPIES * held
    if step >= _ONE_SET:
        return columns >= _SOME_COLUMNS
    # Many terms at half that distance overfill the sets that they use, even in the second cache.
    terms = sizes.estimate(sizes.product(x.count for x in stage.value.loops))
    is_long = 2 * step >= FAR_APART and 2 * step * terms >= machine.level2_bytes
    is_spread = step >= FAR_APART or is_long or _is_scattered(operand, stage)
    return is_spread and columns > 2 * machine.panel(operand.dtype)


def _is_scattered(operand: Load, stage: Stage) -> bool:
    """Whether each element of one matrix has a cache line to itself, as when a batch axis is last."""
    product = stage.folds[-1]
    rows = (x for x in reuse_loops(stage.loops, product) if x.variable in operand.leaves)
    step = min(step_length(operand.address, x.variable) for x in (*rows, *product.loops))
    return step * operand.dtype.itemsize >= cost.LINE_BYTES


def _needs_panels(
    operand: Expr, stage: Stage, machine: Machine, lasting: Collection[Buffer]
) -> bool:
    assert stage.lane and isinstance(stage.value, Fold)
    if not isinstance(operand, Load) or sizes.stride(operand.address, stage.lane) != 1:
        return True
    terms = stage.value.loops
    step = sizes.stride(operand.address, terms[-1].variable) if terms else 0
    others = [v.extent for v in stage.variables[bool(stage.chunk) :] if v not in operand.leaves]
    width, count = machine.panel(operand.dtype), sizes.product(x.count for x in terms)
    # Narrow rows with gaps between them use only some sets of the cache, which many of them overfill.
    if sizes.estimate(count * (step or 0)) * operand.dtype.itemsize > machine.level2_bytes:
        width = min(width, sizes.estimate(stage.lane.extent))
    is_sparse = step is None or sizes.estimate(step) > 2 * width
    return is_sparse and (
        operand.buffer in lasting or sizes.estimate(sizes.product(others)) >= REUSE
    )
