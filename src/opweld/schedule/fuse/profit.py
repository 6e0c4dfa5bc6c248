"""Prices a cut: what its stages demand, the tile that suits them best, and the time that results."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Variable
from opweld.schedule import cost
from opweld.schedule.cost import Demand
from opweld.schedule.fuse.blocks import block_heights
from opweld.schedule.fuse.rows import Cut, legal_cuts
from opweld.schedule.machine import Machine
from opweld.schedule.reshaping import own_stride, step_length
from opweld.schedule.stages import Stage

# The heights that are tried for a matmul's tile. Past the last, its other operand costs nothing.
_MATMUL_HEIGHTS = 16, 32, 64, 96, 144
# Blocks whose times are within this factor count as alike.
_LIKE_BLOCKS = 1.1
# Each tile costs a product as much as this many more rows: its panels come into the first cache,
# partial sums are fetched and stored, and the ends of its loops are mispredicted.
_ROWS_TO_START = 6


class Price(NamedTuple):
    cycles: float
    height: int
    tasks: int


class Pricing:
    """Remembers what it works out, so that the stages of repeated layers are analysed once."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._cycles: dict[Hashable, float] = {}
        self._cuts: dict[Hashable, list[tuple[Cut, tuple[Variable, ...]]]] = {}
        self._prices: dict[Hashable, Price] = {}
        self._fetches: dict[int, float] = {}

    def cycles(self, stage: Stage) -> float:
        if (found := self._cycles.get(stage.outline)) is None:
            found = self._cycles[stage.outline] = stage.cycles(self.machine)
        return found

    def cuts(self, stage: Stage) -> list[Cut]:
        if (known := self._cuts.get(stage.outline)) is None:
            known = [(cut, cut.variables[stage]) for cut in legal_cuts(stage, self.machine)]
            for cut, _ in known:
                cut.demand = _demand_of(stage, cut, self.cycles(stage), self.machine)
            self._cuts[stage.outline] = known
        return [Cut(**{**vars(cut), "variables": {stage: rows}}) for cut, rows in known]

    def measure_blocks(self, cut: Cut, stages: Sequence[Stage]) -> None:
        """A GPU's block is sized for the stages that are left once others have been inlined."""
        if self.machine.is_gpu:
            parts = (_demand_of(x, cut, self.cycles(x), self.machine) for x in stages)
            total = functools.reduce(Demand.beside, parts)
            cut.demand = total._replace(lane_cycles=min(total.cycles, cut.demand.lane_cycles))

    def price(self, cut: Cut, outside: float, reused: float, may_grow: bool) -> Price:
        """`outside` is the time on what other kernels see, and `reused` the bytes that stay inside."""
        rows = cut.extent, cut.chunk, cut.whole_chunks, cut.matmul_rows, cut.width, cut.is_ragged
        if (
            found := self._prices.get(key := (rows, cut.demand, outside, reused, may_grow))
        ) is None:
            price = _price_blocks if self.machine.is_gpu else _price
            found = self._prices[key] = price(cut, outside, reused, may_grow, self.machine)
        return found

    def fetch(self, count: float, buffer: Buffer) -> float:
        """The time to get so many bytes of a buffer from another kernel."""
        if (rate := self._fetches.get(size := buffer.likely_bytes)) is None:
            rate = self._fetches[size] = cost.between_kernels(1, size, self.machine)
        return count * rate


def _demand_of(stage: Stage, cut: Cut, cycles: float, machine: Machine) -> Demand:
    rows, counts = cut.variables[stage], stage.counts
    moved = widest = pieces = shared = 0.0
    once = {*rows, *stage.variables[: stage.chunk is not None]}
    for access, count in stage.touched.items():
        leaves = cost.reach(access.leaves, stage.folds)
        # How many rows on end use the same elements.
        last = max((at for at, x in enumerate(rows) if x in leaves), default=-1)
        if last < 0 or math.prod(counts[x] for x in rows[last + 1 :]) > _MATMUL_HEIGHTS[1]:
            elements = math.prod([n for x, n in counts.items() if x in leaves and x not in once])
            shared += min(count, elements * access.dtype.itemsize)
            continue
        moved, widest = moved + count, max(widest, count)
        if count > machine.level1_bytes and not stage.is_matmul:
            step = abs(sizes.estimate(own_stride(access.address, rows[-1]) or 0))
            others = (x for x in stage.counts if x in leaves and x not in rows)
            if step and any(step_length(access.address, x) > step for x in others):  # type: ignore[arg-type]
                pieces += count / (step * access.dtype.itemsize)
    refills = (
        _ROWS_TO_START * cycles / (max(1, sizes.estimate(cut.extent)) * cut.matmul_rows)
        if cut.matmul_rows
        else 0
    )
    block = sizes.estimate(stage.points) if machine.is_gpu else 0
    is_by_columns = stage.is_matmul and cut.width > 1
    crossing = cost.crossing(shared, stage.buffer, machine) if is_by_columns else 0
    return Demand(
        cycles + crossing,
        cycles * (cut.width > 1),
        refills,
        moved,
        widest,
        pieces,
        shared,
        1,
        block,
    )


def alignment(cut: Cut) -> int:
    """Part-filled vectors are fine for a small share of the work, such as statistics."""
    return cut.width if 64 * cut.demand.lane_cycles > cut.demand.cycles else 1


def _price(cut: Cut, outside: float, reused: float, may_grow: bool, machine: Machine) -> Price:
    rows = max(1, sizes.estimate(cut.extent))
    chunk = None if cut.chunk is None else max(1, min(rows, sizes.estimate(cut.chunk)))
    best = None
    for height in [chunk] if chunk and cut.whole_chunks else _heights(cut, chunk or rows, machine):
        work = outside + cost.tiled_cycles(cut.demand, rows, height, cut.width, reused, machine)
        # A size that varies may well be larger than the one that was seen.
        tasks = rows / (chunk or height) * (1 if isinstance(cut.extent, int) else 4)
        # The last task is short, unless it is one of a product's few tiles, which are made alike.
        shares = math.ceil(tasks) if cut.matmul_rows and not chunk else max(1, tasks)
        cycles = cost.kernel_cycles(work, shares, machine, may_grow=may_grow)
        if best is None or cycles < best.cycles:
            best = Price(cycles, height, math.ceil(tasks))
    assert best
    return best


def _price_blocks(
    cut: Cut, outside: float, reused: float, may_grow: bool, machine: Machine
) -> Price:
    """A GPU's task is one tile, or one chunk. Of like heights, the largest has room to grow."""
    rows = max(1, sizes.estimate(cut.extent))
    chunk = None if cut.chunk is None else max(1, min(rows, sizes.estimate(cut.chunk)))
    prices = []
    for height in [chunk] if chunk and cut.whole_chunks else block_heights(cut, alignment(cut)):
        work = outside + cost.block_cycles(cut.demand, rows, height, cut.is_ragged, reused, machine)
        tasks = math.ceil(rows / (chunk or height))
        cycles = cost.kernel_cycles(work, tasks, machine, may_grow=may_grow)
        prices.append(Price(cycles, height, tasks * (1 if isinstance(cut.extent, int) else 4)))
    least = min(price.cycles for price in prices)
    best = [price for price in prices if price.cycles <= _LIKE_BLOCKS * least][-1]
    return best._replace(cycles=least)


def _heights(cut: Cut, most: int, machine: Machine) -> list[int]:
    """Tiles that fill a level of cache, or that feed a matmul, or that give every core some."""
    rows = max(1, sizes.estimate(cut.extent))
    if cut.matmul_rows:
        heights = [-(-height // cut.matmul_rows) for height in _MATMUL_HEIGHTS]
    else:
        row_bytes = max(1, cut.demand.live / rows)
        # What all rows share, such as a wide norm's weights, can take much of the first cache.
        room, shared = float(machine.level1_bytes), cut.demand.shared
        room -= shared if room / 4 < shared < room else 0
        filled = int(room / row_bytes), int(machine.level2_bytes / 2 / row_bytes)
        heights = [*filled, math.isqrt(filled[0] * filled[1])]
        heights.append(min(filled[0], rows // (4 * machine.cores)))
        heights += [most] * bool(cut.demand.pieces)  # One tile never jumps.
    unit = alignment(cut)
    if not isinstance(cut.extent, int):
        most = max(most, *heights[:2])
    return sorted({min(most, max(unit, height // unit * unit)) for height in heights})
