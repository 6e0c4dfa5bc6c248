"""Applies the cost model to finished kernels, at the sizes of one call."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opweld.ir import dtypes, sizes
from opweld.ir.loops import Kernel, Nest, Step
from opweld.ir.scalar import Apply, Buffer, Expr, Fold, Load, Loop
from opweld.ir.sizes import Atom, Size
from opweld.schedule import cost
from opweld.schedule.machine import Machine

_NOT_ARITHMETIC = ("cast", "bitcast", "where")
_SAMPLES = 16
Known = Mapping[Atom, int]


class Prediction(NamedTuple):
    """A byte counts once if it is read and once if it is written, however often that happens."""

    cycles: float
    bytes: int
    flops: int


def predict(steps: Sequence[Step], known: Known, machine: Machine) -> dict[Kernel, Prediction]:
    """A buffer comes from the level that holds what was touched since its last use, or call."""
    works = {step: _Work(step, known, machine) for step in steps if isinstance(step, Kernel)}
    found, clock, last_use = {}, 0.0, dict[Buffer, float]()
    for kernel, work in [*works.items()] * 2:
        moved, fetching = sum(work.loads.values()) + sum(work.stores.values()), work.refetching
        for buffer in {**work.loads, **work.stores}:
            distance = clock - last_use.get(buffer, clock) + moved
            count = max(work.loads.get(buffer, 0), cost.STORE_FACTOR * work.stores.get(buffer, 0))
            # What threads share was last touched by any of them, so is in no core's own cache.
            least = 4 * machine.level2_bytes if work.tasks > 1 < machine.cores else 0
            fetching += cost.traffic(count, max(least, distance / machine.cores), machine)
        clock += moved
        last_use.update(dict.fromkeys((*work.loads, *work.stores), clock))
        longer, shorter = sorted((work.cycles, fetching), reverse=True)
        alone = longer + (1 - cost.OVERLAP) * shorter
        # Only a routine knows how long its loops are.
        if any(nest.ordered for nest in kernel.nests):
            alone = _value(kernel.cycles, known)
        cycles = cost.kernel_cycles(alone, work.tasks, machine)
        found[kernel] = Prediction(cycles, round(moved), round(work.flops))
    return found


class _Work:
    """`loads` and `stores` have the distinct bytes. `refetching` is the time to touch them again."""

    def __init__(self, kernel: Kernel, known: Known, machine: Machine) -> None:
        self._kernel, self._known, self._machine = kernel, known, machine
        self.tasks = max(1, _value(sizes.product(loop.count for loop in kernel.grid), known))
        self.cycles = self.flops = self.refetching = 0.0
        self.loads: dict[Buffer, float] = defaultdict(float)
        self.stores: dict[Buffer, float] = defaultdict(float)
        # The bytes that pass, each counted once for each tile and nest, and those at loaded places.
        self._passing: dict[Buffer, float] = defaultdict(float)
        self._jumping: dict[Buffer, float] = defaultdict(float)
        self._places = list(_sample_tiles((*kernel.grid, *kernel.tiles), known))
        self._tiles = max(1.0, sum(weight for weight, _ in self._places))
        for nest in kernel.nests:
            self._add(nest)
        whole = {buffer: _value(buffer.bytes, known) for buffer in self._passing}
        tile = sum(
            min(count / self._tiles, whole[buffer]) for buffer, count in self._passing.items()
        )
        for buffer, count in self._passing.items():
            for counted in (self.loads, self.stores):
                if buffer in kernel.private:
                    counted.pop(buffer, None)
                elif buffer in counted:
                    counted[buffer] = min(counted[buffer], whole[buffer])
            again = max(0, count - self.loads.get(buffer, 0) - self.stores.get(buffer, 0))
            self.refetching += cost.traffic(again, tile, machine)
            self.refetching += cost.traffic(self._jumping[buffer], whole[buffer], machine)

    def _add(self, nest: Nest) -> None:
        folds = [expr for expr in nest.exprs if isinstance(expr, Fold)]
        loops = (*nest.loops, *(loop for fold in folds for loop in fold.loops))
        counts: dict[Atom, float] = {loop.variable: self._mean_count(loop) for loop in loops}
        lanes = [fold.loops[0].variable for fold in folds if fold.interleaved]
        lanes += [nest.loops[-1].variable] if nest.lanes else []
        targets = [store.target for store in nest.stores]
        once = cost.loop_cycles(nest.exprs, targets, counts, lanes, self._machine)
        self.cycles += self._tiles * (once + cost.ENTRY)

        def trips(expr: Expr, *more: Atom) -> float:
            leaves = cost.reach(expr.leaves.union(more), folds)
            return self._tiles * math.prod(n for x, n in counts.items() if x in leaves)

        for expr in (x for x in nest.exprs if x.dtype in dtypes.FLOATS):
            if isinstance(expr, Fold):
                self.flops += trips(expr, *(loop.variable for loop in expr.loops))
            elif isinstance(expr, Apply) and expr.function not in _NOT_ARITHMETIC:
                self.flops += trips(expr) * (2 if expr.function == "fma" else 1)
        for load in nest.loads:
            self._touch(load, trips(load), self.loads, counts)
        for store in nest.stores:
            count = trips(store.target, *store.value.leaves)
            self._touch(store.target, count, self.stores, counts)
            self.flops += count if store.combine and store.buffer.dtype in dtypes.FLOATS else 0

    def _touch(
        self, access: Load, trips: float, counted: dict[Buffer, float], counts: Mapping[Atom, float]
    ) -> None:
        count = trips * access.dtype.itemsize
        counted[access.buffer] += count
        self._passing[access.buffer] += min(
            count, self._tiles * _value(access.buffer.bytes, self._known)
        )
        if access.children:
            along = (n for x, n in counts.items() if sizes.stride(access.address, x))
            whole_row = _value(sizes.product(access.buffer.shape[1:]), self._known)
            row = max(1, math.prod(along), min(whole_row, 4)) * access.dtype.itemsize
            self._jumping[access.buffer] += count * max(1, cost.LINE_BYTES / row)

    def _mean_count(self, loop: Loop) -> float:
        """The last tile may be short. A count that is loaded is a guess."""
        if loop.typical is not None:
            return loop.typical
        if sizes.leaves(loop.count) <= self._known.keys():
            return _value(loop.count, self._known)
        if not self._places:
            return 0
        weights, places = zip(*self._places, strict=True)
        count = sizes.map_atoms(loop.count, lambda atom: 1 if atom.is_opaque else atom.size)
        return statistics.fmean([max(0, _value(count, x)) for x in places], weights)


def _sample_tiles(loops: Sequence[Loop], known: Known) -> Iterator[tuple[float, Known]]:
    """Some points of the loops, each with the number that it stands for."""
    if not loops:
        yield 1, known
        return
    count = max(0, _value(loops[0].count, known))
    samples = range(0, count, -(-count // _SAMPLES) | 1)
    for at in samples:
        for weight, place in _sample_tiles(loops[1:], {**known, loops[0].variable: at}):
            yield weight * count / len(samples), place


def _value(size: Size, known: Known) -> int:
    return sizes.estimate(sizes.substitute(size, known))
