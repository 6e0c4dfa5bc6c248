"""A stage is one loop nest that fills one buffer: the unit that fusion arranges."""

from collections.abc import Iterable, Iterator, Sequence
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

# Rough costs in vector instructions. Everything else counts as one.
_COSTS = {"divide": 4, "sqrt": 5, "quotient": 40, "fmod": 80, "cast": 2}
_COSTS |= dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf"), 18)
_COSTS |= {"sin": 70, "cos": 70, "power": 200, "atan2": 200}
_GATHER = 6


@dataclass(eq=False)
class Stage:
    """For every point of `loops`, puts `value` at `index`, or combines it with what is there.

    A stage with a `chunk` length holds partial results: its first loop counts chunks, and its
    value is a fold whose first loop runs over one chunk. A stage that `packs` copies an
    operand into the order in which it is read. For a matmul's panels, its last loop runs along
    `panel_axis` and the last axis. One with a
    `row_list` writes the distinct rows that this buffer lists, which its first loop runs over.
    """

    buffer: Buffer
    loops: tuple[Loop, ...]
    index: Shape
    value: Expr
    nodes: tuple[Node, ...]
    combine: str | None = None
    chunk: Size | None = None
    packs: bool = False
    panel_axis: int | None = None
    row_list: Buffer | None = None

    def set_value(self, value: Expr, nodes: tuple[Node, ...]) -> None:
        self.value, self.nodes = value, nodes
        for derived in ("exprs", "loads", "reads", "folds", "leaves", "cycles"):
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
        return tuple(dict.fromkeys(load.buffer for load in self.loads))

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.buffer,)

    @property
    def target(self) -> Load:
        return Load(self.buffer, self.index)

    @property
    def variables(self) -> list[Variable]:
        return [loop.variable for loop in self.loops]

    @cached
    def folds(self) -> list[Fold]:
        return [expr for expr in self.exprs if isinstance(expr, Fold)]

    @property
    def is_matmul(self) -> bool:
        return any(fold.kind == "dot" for fold in self.folds)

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

    @property
    def points(self) -> Size:
        """How often the innermost expression is evaluated."""
        inner = {loop.variable: loop for fold in self.folds for loop in fold.loops}.values()
        outer = sizes.product(loop.count for loop in self.loops)
        return outer * sizes.product(map(_typical_count, inner))

    @cached
    def cycles(self) -> Size:
        if self.is_matmul:
            return self.points // 32
        vectors = self.lane is not None or any(fold.interleaved for fold in self.folds)
        return self.points * (cost(self.exprs) + len(self.loads) + 2) // (24 if vectors else 3)

    def coordinates(self, index: Shape) -> dict[Variable, Size]:
        """The values of the loop variables that write at `index`, as far as they can be told."""
        found: dict[Variable, Size] = {}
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


def _typical_count(loop: Loop) -> Size:
    varies = any(isinstance(leaf, Variable) for leaf in sizes.leaves(loop.count))
    return loop.estimate() if varies or loop.typical is not None else loop.count


def cost(exprs: Iterable[Expr]) -> int:
    """The arithmetic in `exprs`, in vector instructions."""
    return sum(
        _COSTS.get(e.function, 1) if isinstance(e, Apply) else _GATHER
        for e in exprs
        if isinstance(e, Apply) or isinstance(e, Load) and e.children
    )


def reuse_loops(loops: Sequence[Loop], product: Fold) -> list[Loop]:
    """A matmul's rows: the loops along which the operand in the vector lanes stays the same."""
    in_lanes = [x.leaves for x in product.body.children if loops and loops[-1].variable in x.leaves]
    # Each chunk has terms of its own.
    moving = frozenset().union(*in_lanes, *(sizes.leaves(term.start) for term in product.loops))
    return [loop for loop in loops[:-1] if loop.variable not in moving]


def places(exprs: Iterable[Expr]) -> Iterator[Size]:
    """Every address, position and loop bound that `exprs` evaluate."""
    for expr in exprs:
        yield from [expr.address] if isinstance(expr, Load) else expr.parts[1]


def estimated_bytes(buffer: Buffer) -> int:
    return sizes.estimate(buffer.bytes)
