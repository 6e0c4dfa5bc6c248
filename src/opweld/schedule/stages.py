"""A stage is one loop nest that fills one buffer: the unit that fusion arranges."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.graph import Node
from opweld.ir.interning import cached
from opweld.ir.loops import Call, ReadSize
from opweld.ir.scalar import (
    Apply,
    Buffer,
    Checked,
    Expr,
    Fold,
    Load,
    Loop,
    as_size,
    computed_in,
    walk,
)
from opweld.ir.sizes import Atom, Shape, Size, Variable
from opweld.schedule import cost
from opweld.schedule.machine import Machine


@dataclass(frozen=True)
class Span:
    """Outside `[starts, stops)`, the loop over `column` is of no use. Neither end falls along `row`."""

    column: Variable
    row: Variable
    starts: Expr
    stops: Expr


@dataclass(eq=False)
class Stage:
    """For every point of `loops`, puts `value` at `index`, or combines it with what is there.

    A stage with a `chunk` length holds partial results: its first loop counts chunks, and its
    value is a fold whose first loop runs over one chunk. One that `is_piece` writes a part of its
    buffer that no other does. A stage that `packs` copies an operand into the order in which it is
    read. For a matmul's panels, its last loop runs along `panel_axis` and the last axis. One with a
    `row_list` writes the distinct rows that this buffer lists, which its first loop runs over. A
    scatter's `apart` has a loop and a length: no two chunks of that loop write one element. A stage
    on edges may belong to a numbered `sweep` over them.
    """

    buffer: Buffer
    loops: tuple[Loop, ...]
    index: Shape
    value: Expr
    nodes: tuple[Node, ...]
    combine: str | None = None
    chunk: Size | None = None
    is_piece: bool = False
    packs: bool = False
    panel_axis: int | None = None
    row_list: Buffer | None = None
    apart: tuple[Loop, Size] | None = None
    sweep: int | None = None
    span: Span | None = None

    def set_value(self, value: Expr, nodes: tuple[Node, ...]) -> None:
        self.value, self.nodes = value, nodes
        for derived in ["exprs", "loads", "reads", "folds", "leaves", "touched", "outline"]:
            self.__dict__.pop(derived, None)

    @cached
    def exprs(self) -> list[Expr]:
        return walk([self.value, *(expr for size in self.index for expr in computed_in(size))])

    @cached
    def loads(self) -> list[Load]:
        found = [expr for expr in self.exprs if isinstance(expr, Load)]
        return [*found, self.target] if self.combine else found

    @cached
    def reads(self) -> tuple[Buffer, ...]:
        ends = walk([self.span.starts, self.span.stops]) if self.span else ()
        loads = (*self.loads, *(x for x in ends if isinstance(x, Load)))
        return tuple(dict.fromkeys(load.buffer for load in loads))

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.buffer,)

    @cached
    def target(self) -> Load:
        return Load(self.buffer, self.index)

    @cached
    def variables(self) -> list[Variable]:
        return [loop.variable for loop in self.loops]

    @cached
    def folds(self) -> list[Fold]:
        return [expr for expr in self.exprs if isinstance(expr, Fold)]

    @property
    def extents(self) -> list[Size]:
        inner = (loop for fold in self.folds for loop in fold.loops)
        return [loop.variable.extent for loop in (*self.loops, *inner)]

    @cached
    def is_matmul(self) -> bool:
        return any(fold.kind == "dot" for fold in self.folds)

    @property
    def is_ragged(self) -> bool:
        """Whether it has a loop of loaded length."""
        return any(loop.typical is not None for fold in self.folds for loop in fold.loops)

    @property
    def can_fail(self) -> bool:
        return any(isinstance(expr, Checked) for expr in self.exprs)

    @cached
    def lane(self) -> Variable | None:
        """The loop whose points can share a vector, unless a fold inside has the lanes."""
        if not self.loops or any(fold.interleaved for fold in self.folds):
            return None
        last = self.loops[-1].variable
        bounds = (size for f in self.folds for loop in f.loops for size in (loop.start, loop.count))
        if any(last in sizes.leaves(size) for size in bounds):
            return None
        scatters = self.combine or self.row_list
        return None if scatters and sizes.stride(self.target.address, last) != 1 else last

    @cached
    def leaves(self) -> frozenset[Atom]:
        extents = (*self.buffer.shape, *(loop.count for loop in self.loops), *self.index)
        return self.value.leaves.union(*map(sizes.leaves, extents))

    @cached
    def points(self) -> Size:
        """How often the innermost expression is evaluated."""
        inner = {loop.variable: loop for fold in self.folds for loop in fold.loops}.values()
        outer = sizes.product(loop.count for loop in self.loops)
        return outer * sizes.product(map(_typical_count, inner))

    @cached
    def counts(self) -> dict[Atom, float]:
        """The likely length of each loop, from the outside in."""
        inner = (loop for fold in self.folds for loop in fold.loops)
        return {loop.variable: max(1, loop.estimate()) for loop in (*self.loops, *inner)}

    @cached
    def touched(self) -> dict[Load, float]:
        """The likely bytes of each access. A gather moves only its own rows, each once."""
        found = {}
        for access in (self.target, *self.loads):
            leaves = cost.reach(access.leaves, self.folds)
            elements = math.prod([n for x, n in self.counts.items() if x in leaves])
            found[access] = min(elements * access.dtype.itemsize, access.buffer.likely_bytes)
        return found

    @cached
    def outline(self) -> Hashable:
        """Equal for stages that differ only in their buffers, as those of repeated layers do."""
        parts = tuple([_outline_of(expr) for expr in (*self.exprs, self.target)])
        kind = self.combine, self.chunk, self.row_list, self.panel_axis, self.apart
        return self.loops, parts, kind

    def cycles(self, machine: Machine) -> float:
        """The likely time of its instructions."""
        lanes = [fold.loops[0].variable for fold in self.folds if fold.interleaved]
        lanes += [self.lane] if self.lane else []
        return cost.loop_cycles(self.exprs, [self.target], self.counts, lanes, machine)

    def coordinates(self, index: Shape) -> dict[Variable, Size]:
        """The values of the loop variables that write at `index`, as far as they can be told."""
        if (found := self._coordinates.get(index)) is not None:
            return found
        found = self._coordinates[index] = {}
        for axis, variables in self.axes.items():
            parts = sizes.unflatten(index[axis], [variable.extent for variable in variables])
            found.update(zip(variables, parts, strict=True))
        if self.row_list:
            for row in computed_in(index[0]):
                if (
                    isinstance(row, Load)
                    and row.buffer is self.row_list
                    and as_size(row) == index[0]
                ):
                    found[self.variables[0]] = row.address
        if self.panel_axis is not None:
            found[self.variables[-1]] = index[self.panel_axis] * self.buffer.shape[-1] + index[-1]
        return found

    @cached
    def _coordinates(self) -> dict[Shape, dict[Variable, Size]]:
        return {}

    @cached
    def axes(self) -> dict[int, list[Variable]]:
        """The buffer's axes that loops cover exactly once, each with those loops' variables."""
        found = {}
        for axis, (position, extent) in enumerate(zip(self.index, self.buffer.shape, strict=True)):
            variables = [v for v in self.variables if v in sizes.leaves(position)]
            extents = [variable.extent for variable in variables]
            whole = sizes.product(extents) == extent
            if (
                variables
                and whole
                and position == sizes.flatten([v.size for v in variables], extents)
            ):
                found[axis] = variables
        return found


Unit = Stage | Call | ReadSize


def _outline_of(expr: Expr) -> Hashable:
    if isinstance(expr, Load):
        return expr.index, expr.buffer.shape, expr.buffer.layout, expr.buffer.dtype
    if isinstance(expr, Fold):
        return expr.kind, expr.loops, expr.interleaved, expr.dtype, expr.leaves
    return (expr.function, expr.dtype, expr.leaves) if isinstance(expr, Apply) else expr.parts[1]


def _typical_count(loop: Loop) -> Size:
    varies = any(isinstance(leaf, Variable) for leaf in sizes.leaves(loop.count))
    return loop.estimate() if varies or loop.typical is not None else loop.count


def reuse_loops(loops: Sequence[Loop], product: Fold) -> list[Loop]:
    """A matmul's rows: the loops along which the operand in the vector lanes stays the same."""
    in_lanes = [x.leaves for x in product.body.children if loops and loops[-1].variable in x.leaves]
    # Each chunk has terms of its own.
    ends = (sizes.leaves(n) for x in (*product.loops, *loops[-1:]) for n in (x.start, x.count))
    moving = frozenset().union(*in_lanes, *ends)
    return [loop for loop in loops[:-1] if loop.variable not in moving]


def places(exprs: Iterable[Expr]) -> Iterator[Size]:
    """Every address, position and loop bound that `exprs` evaluate."""
    for expr in exprs:
        yield from [expr.address] if isinstance(expr, Load) else expr.parts[1]
