"""Parts for the kernels that are written by hand, because their points depend on each other."""

from collections.abc import Sequence

from opweld.ir import sizes
from opweld.ir.dtypes import DType
from opweld.ir.loops import Call, Kernel, Nest, Store
from opweld.ir.scalar import Buffer, Const, Expr, Load, Loop, apply, cast
from opweld.ir.sizes import Shape, Size, Variable
from opweld.schedule.machine import Machine
from opweld.schedule.memory import private_memory


def flat(buffer: Buffer, position: Size) -> Load:
    return Load(buffer, (position,))


def loop(name: str, count: Size) -> tuple[Loop, Size]:
    variable = Variable(name, count)
    return Loop.over(variable), variable.size


def put(target: Load, value: Expr) -> Store:
    return Store(target.buffer, target.index, cast(value, target.dtype))


def in_order(loops: Sequence[Loop], *stores: Store, lanes: bool = False) -> Nest:
    return Nest(tuple(loops), stores, lanes, ordered=True)


def fill(loops: Sequence[Loop], target: Load, value: Expr) -> Nest:
    return Nest(tuple(loops), (put(target, value),), bool(loops))


def temporary(shape: Shape, dtype: DType) -> Buffer:
    return Buffer("temporary", shape, dtype)


def counter(dtype: DType) -> Load:
    """One number, which an ordered nest keeps in a register."""
    return Load(temporary((), dtype), ())


def plus(a: Expr, b: Expr | int) -> Expr:
    return apply("add", a, Const(b, a.dtype) if isinstance(b, int) else cast(b, a.dtype))


def kernel(call: Call, grid: Sequence[Loop], cycles: Size, *nests: Nest) -> Kernel:
    return Kernel(tuple(grid), (), nests, cycles, (call.node,))


class RowByRow:
    """A kernel that takes each `row` through a number of rounds, on its thread's own temporaries."""

    def __init__(self, rows: Size, rounds: int, cycles_per_row: Size, machine: Machine) -> None:
        self._cycles = rows * cycles_per_row
        length = max(1, machine.grain // max(1, sizes.estimate(cycles_per_row)))
        self._blocks, block = loop("block", sizes.ceil_divide(rows, length))
        tiles, tile = loop("tile", length * rounds)
        count = sizes.minimum(length, rows - block * length) * rounds
        self._tiles = Loop(tiles.variable, 0, count)
        self.row, self.round = block * length + tile // rounds, tile % rounds

    def kernel(self, call: Call, nests: Sequence[Nest]) -> Kernel:
        written = (store.buffer for nest in nests for store in nest.stores)
        own = [buffer for buffer in dict.fromkeys(written) if buffer not in call.writes]
        memory = private_memory([own], self._blocks.count)
        grid, tiles = (self._blocks,), (self._tiles,)
        return Kernel(grid, tiles, tuple(nests), self._cycles, (call.node,), *memory)
