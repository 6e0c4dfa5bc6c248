"""The loop IR: a program as kernels of scalar loop nests. Every back end starts from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from opweld.ir.graph import DataSize, Node
from opweld.ir.interning import cached
from opweld.ir.scalar import (
    COMBINERS,
    Buffer,
    Checked,
    Expr,
    Load,
    Loop,
    apply,
    computed_in,
    walk,
)
from opweld.ir.sizes import Shape, Size


@dataclass(frozen=True)
class Store:
    """Puts `value` at `index`. With `combine`, it is reduced into what is there.

    That it `bypasses_caches` is a hint: the element would leave them before it is read.
    """

    buffer: Buffer
    index: Shape
    value: Expr
    combine: str | None = None
    bypasses_caches: bool = False

    @property
    def target(self) -> Load:
        return Load(self.buffer, self.index)

    @property
    def new_value(self) -> Expr:
        """What the element holds afterwards."""
        if self.combine in (None, "set"):
            return self.value
        return apply(COMBINERS[self.combine], self.target, self.value)


@dataclass(frozen=True)
class Nest:
    """At each point of `loops`, computes the value of every store and then stores them.

    With `lanes`, the points of the last loop are independent, so they may share a vector. With
    `ordered`, a point may read what an earlier one stored, and the outer loops run in order.
    `prefetches` are hints, which may point past the end of their buffers. They go with each point,
    or with each point of `meanwhile`, which is spread evenly over the nest's time. Each of
    `ranges` is a hint for so many elements on end, which is spread over the terms of its products.
    """

    loops: tuple[Loop, ...]
    stores: tuple[Store, ...]
    lanes: bool
    ordered: bool = False
    prefetches: tuple[Load, ...] = ()
    meanwhile: Loop | None = None
    ranges: tuple[tuple[Load, int], ...] = ()

    @cached
    def exprs(self) -> list[Expr]:
        """Every expression that the nest evaluates."""
        places = [size for loop in self.loops for size in (loop.start, loop.count)]
        places += [size for store in self.stores for size in store.index]
        indices = [expr for size in places for expr in computed_in(size)]
        return walk([*indices, *(store.value for store in self.stores)])

    @cached
    def loads(self) -> list[Load]:
        return [expr for expr in self.exprs if isinstance(expr, Load)]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Each point of `grid` is a task for any thread. A task runs `nests` in order for each tile.

    `private` buffers live for one task, at the given byte offsets in the thread's own row of
    `scratch`, or else in `stack_bytes` on its stack. `cycles` is a rough cost, and `nodes` are the
    primitives that the kernel computes.
    One that `is_beside` the kernel before it is in the same wave, and need not wait for it.
    Of the buffers in `fills` it writes only pieces that are its own, as of a concatenation.
    """

    grid: tuple[Loop, ...]
    tiles: tuple[Loop, ...]
    nests: tuple[Nest, ...]
    cycles: Size
    nodes: tuple[Node, ...]
    private: Mapping[Buffer, Size] = field(default_factory=dict)
    scratch: Buffer | None = None
    fills: frozenset[Buffer] = frozenset()
    stack_bytes: int = 0
    is_beside: bool = False

    @cached
    def reads(self) -> tuple[Buffer, ...]:
        loads = (load.buffer for nest in self.nests for load in nest.loads)
        return tuple(buffer for buffer in dict.fromkeys(loads) if buffer not in self.private)

    @cached
    def writes(self) -> tuple[Buffer, ...]:
        stored = dict.fromkeys(store.buffer for nest in self.nests for store in nest.stores)
        shared = [buffer for buffer in stored if buffer not in self.private]
        return (*shared, self.scratch) if self.scratch else tuple(shared)

    @cached
    def can_fail(self) -> bool:
        return any(isinstance(expr, Checked) for nest in self.nests for expr in nest.exprs)


@dataclass(frozen=True, eq=False)
class Call:
    """A node that runs whole, on row-major buffers. In a program, Python runs it."""

    node: Node
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class ReadSize:
    """The host learns a data-dependent size, so that it can allocate for it."""

    size: DataSize
    reads: tuple[Buffer, ...]
    writes: tuple[()] = ()


Step = Kernel | Call | ReadSize
# Scratch memory whose size becomes known at one time. The buffers of a slot take turns in it.
Slot = tuple[Buffer, ...]
Region = tuple[Slot, ...]


def waves_of(steps: Iterable[Step]) -> list[list[Step]]:
    """The steps of each wave, which may run at the same time."""
    waves: list[list[Step]] = []
    for step in steps:
        if isinstance(step, Kernel) and step.is_beside and waves:
            waves[-1].append(step)
        else:
            waves.append([step])
    return waves


@dataclass(frozen=True, eq=False)
class Program:
    """`setup` runs once, and `steps` on every call.

    An output that updates an input is that input's buffer. `constants` come with their contents.
    `regions` hold the temporaries, and `kept` buffers what `setup` leaves for `steps`.
    `refusals` say why fusions were not made.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: Mapping[Buffer, np.ndarray]
    setup: tuple[Step, ...]
    steps: tuple[Step, ...]
    regions: tuple[Region, ...]
    kept: tuple[Buffer, ...]
    refusals: tuple[str, ...]
