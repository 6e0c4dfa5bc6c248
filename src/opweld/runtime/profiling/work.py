"""Counts the arithmetic that a kernel does and the memory that it must touch."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from opweld.ir import dtypes, sizes
from opweld.ir.loops import Kernel, Nest
from opweld.ir.scalar import Apply, Buffer, Fold, Load, Loop
from opweld.ir.sizes import Atom, Size

_NOT_ARITHMETIC = ("cast", "bitcast", "where")
_SAMPLES = 32


def count_work(kernel: Kernel, known: Mapping[Atom, int]) -> tuple[int, int]:
    """Bytes and floating-point operations, for the run-time sizes that are `known`.

    A byte counts once if it is read and once if it is written, however often that happens.
    """
    flops = 0.0
    loads: dict[Buffer, float] = defaultdict(float)
    stores: dict[Buffer, float] = defaultdict(float)
    for nest in kernel.nests:
        trips = _Trips(kernel, nest, known)
        for expr in nest.exprs:
            if isinstance(expr, Load):
                loads[expr.buffer] += trips.of(expr.leaves)
            elif expr.dtype not in dtypes.FLOATS:
                continue
            elif isinstance(expr, Fold):
                flops += trips.of([*expr.leaves, *(loop.variable for loop in expr.loops)])
            elif isinstance(expr, Apply) and expr.function not in _NOT_ARITHMETIC:
                flops += trips.of(expr.leaves) * (2 if expr.function == "fma" else 1)
        for store in nest.stores:
            count = trips.of([*store.target.leaves, *store.value.leaves])
            stores[store.buffer] += count
            flops += count if store.combine and store.buffer.dtype in dtypes.FLOATS else 0
    moved = sum(
        min(count * buffer.dtype.itemsize, _value(buffer.bytes, known))
        for buffer, count in (*loads.items(), *stores.items())
        if buffer not in kernel.private
    )
    return round(moved), round(flops)


class _Trips:
    def __init__(self, kernel: Kernel, nest: Nest, known: Mapping[Atom, int]) -> None:
        folds = (expr for expr in reversed(nest.exprs) if isinstance(expr, Fold))
        inner = (loop for fold in folds for loop in fold.loops)
        # From the outermost.
        loops = (*kernel.grid, *kernel.tiles, *nest.loops, *inner)
        self._loops: dict[Atom, Loop] = {loop.variable: loop for loop in loops}
        # A tile's own buffers are filled anew for each tile, though their addresses stay the same.
        self._outer = [loop.variable for loop in (*kernel.grid, *kernel.tiles)]
        self._points = functools.cache(lambda loops: _points(loops, known))

    def of(self, leaves: Iterable[Atom]) -> float:
        """How often something that depends on `leaves` has a new value."""
        pending, reached = [*leaves, *self._outer], set()
        while pending:
            if (leaf := pending.pop()) in self._loops and leaf not in reached:
                reached.add(leaf)
                loop = self._loops[leaf]
                pending += sizes.leaves(loop.start) | sizes.leaves(loop.count)
        return self._points(tuple(x for variable, x in self._loops.items() if variable in reached))


def _points(loops: Sequence[Loop], known: Mapping[Atom, int]) -> float:
    """The last tile may be short, so inner counts are averaged. One that is loaded is a guess."""
    if not loops:
        return 1
    outer, *inner = loops
    count = outer.typical or max(0, _value(outer.count, known))
    if not count or not any(outer.variable in sizes.leaves(loop.count) for loop in inner):
        return count * _points(inner, known)
    samples = range(0, count, -(-count // _SAMPLES))
    given = ({**known, outer.variable: _value(outer.start, known) + at} for at in samples)
    return count * statistics.fmean(_points(inner, values) for values in given)


def _value(size: Size, known: Mapping[Atom, int]) -> int:
    return sizes.estimate(sizes.substitute(size, known))
