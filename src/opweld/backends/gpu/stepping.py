"""Runs a loop a block of points at a time, and holds the rules for the sizes of blocks."""

import contextlib
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from opweld.backends.gpu.expressions import Evaluator, index_type
from opweld.backends.gpu.instructions import convert, extreme, operate
from opweld.backends.gpu.writer import RANK, Block, BlockShape, Scope, common_shape, type_name
from opweld.ir import sizes
from opweld.ir.dtypes import INT32
from opweld.ir.scalar import Loop, Rewriter
from opweld.ir.sizes import Atom, Binary, Size, Variable

# The most elements in one value. A row up to this long stays in registers from nest to nest.
LARGEST_BLOCK = 4096
# The terms of a segment that are taken at once lie between these, whatever its typical length.
FEWEST_TERMS, MOST_TERMS = 4, 8


@dataclass(frozen=True)
class Level:
    """A loop, and how many of its points are taken at once. A `dense` one runs along memory."""

    loop: Loop
    length: int
    dense: bool


@dataclass(frozen=True)
class Inside:
    """The body of some loops. `change` puts it in terms of their blocks, which lie along `axes`."""

    scope: Scope
    change: Rewriter
    variables: tuple[Variable, ...]
    axes: dict[int, int]


def wanted_length(loop: Loop) -> int:
    """The power of two that covers the loop, or its likely length."""
    if loop.typical is not None:
        return min(max(sizes.power_of_two(loop.typical), FEWEST_TERMS), MOST_TERMS)
    most = _most(loop.count)
    return min(
        sizes.power_of_two(max(loop.estimate(), 16) if most is None else most), LARGEST_BLOCK
    )


def plan(
    loops: Sequence[Loop], dense: bool, taken: BlockShape, reserved: int, spare: int
) -> list[Level]:
    """Shares the room in a block among `loops`, the innermost first.

    Outer loops have `taken` some of it. `reserved` elements and `spare` axes are for inner ones.
    """
    room = LARGEST_BLOCK // math.prod(taken) // reserved
    axes = RANK - sum(length > 1 for length in taken) - spare
    levels: list[Level] = []
    for loop in reversed(loops):
        length = max(1, min(wanted_length(loop), room)) if axes > 0 else 1
        room, axes = room // length, axes - (length > 1)
        levels.insert(0, Level(loop, length, dense and not levels))
    return levels


class Loops:
    """Loops over the same range get the same variable if one block covers it.

    Then equal expressions in different nests are one value, and a stored value can be read back
    from its registers.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.f = evaluator, evaluator.f
        self._axes: dict[Hashable, int] = {}
        self._covering: dict[Hashable, Variable] = {}

    def shape_of(self, leaves: Collection[Atom]) -> BlockShape:
        return common_shape(x.shape for x in self.evaluator.blocks_of(leaves))

    @contextlib.contextmanager
    def enter(self, scope: Scope, levels: Iterable[Level], taken: BlockShape) -> Iterator[Inside]:
        """Until this ends, lines that are added to `scope` come before the loops."""
        free = [axis for axis in range(RANK) if not taken or taken[axis] == 1]
        values: dict[Variable, Size] = {}
        variables, axes = [], {}
        with contextlib.ExitStack() as stack:
            for level in levels:
                loop, length, axis = level.loop.rebuild(Rewriter(values).size), level.length, 0
                if length > 1:
                    axis = self._choose_axis(loop, level.dense, free)
                    axes[axis] = length
                    free.remove(axis)
                if loop.count == 1 or length > 1 and sizes.known_at_most(loop.count, length):
                    key = loop.variable.extent, loop.start, loop.count, length, axis
                    if key not in self._covering:
                        self._covering[key] = self._variable(loop, length, axis, None)
                    variable = self._covering[key]
                else:
                    step = stack.enter_context(self._steps(scope, loop, length))
                    scope, variable = step.scope, self._variable(loop, length, axis, step)
                values[loop.variable] = variable.size
                variables.append(variable)
            yield Inside(scope, Rewriter(values), tuple(variables), axes)

    def _choose_axis(self, loop: Loop, dense: bool, free: list[int]) -> int:
        default = free[-1] if dense else free[0]
        usual = self._axes.setdefault((loop.start, loop.count), default)
        return usual if usual in free else default

    @contextlib.contextmanager
    def _steps(self, scope: Scope, loop: Loop, length: int) -> Iterator[Block]:
        """Segments that share a block all take as many steps as the longest."""
        f, count = self.f, self._count(loop)
        stop, body, name = extreme(f, "max", count), scope.child(), f.new_name("step")
        yield f.emit(body, f"tl.full((), {name}, {type_name(count.dtype)})", count.dtype, ())
        scope.attach(f"for {name} in range(0, {stop}, {length})", body)

    def _count(self, loop: Loop) -> Block:
        count = self.evaluator.index(loop.count, index_type(loop.variable.extent))
        mask = self.evaluator.mask(sizes.leaves(loop.start) | sizes.leaves(loop.count))
        return operate(self.f, "where", mask, count, 0) if mask else count

    def _variable(self, loop: Loop, length: int, axis: int, step: Block | None) -> Variable:
        f, evaluator, count = self.f, self.evaluator, self._count(loop)
        variable = Variable(f.new_name("block"), loop.variable.extent)
        done = step or evaluator.index(0, count.dtype)
        if length > 1:
            shape = tuple(length if at == axis else 1 for at in range(RANK))
            index = ", ".join(":" if at == axis else "None" for at in range(RANK))
            points = f.pure(f"tl.arange(0, {length})[{index}]", INT32, shape=shape)
            points = convert(f, points, count.dtype)
            done = operate(f, "add", step, points) if step else points
            if not step and loop.start == 0 and isinstance(loop.count, int):
                evaluator.whole[variable] = axis
        start = evaluator.index(loop.start, count.dtype)
        evaluator.positions[variable] = done if loop.start == 0 else operate(f, "add", start, done)
        is_even = loop.count != 0 and sizes.exact_quotient(loop.count, length) is not None
        if count.shape or not is_even or not step and loop.count != length:
            evaluator.masks[variable] = operate(f, "less", done, count)
        return variable


def _most(count: Size) -> int | None:
    atom = sizes.as_atom(count)
    if isinstance(atom, Binary) and atom.function == "min":
        known = [most for side in (atom.left, atom.right) if (most := _most(side)) is not None]
        return min(known, default=None)
    bound = sizes.bounds(count)[1]
    return bound if isinstance(bound, int) else None
