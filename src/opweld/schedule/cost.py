"""The one model of time, in cycles of a described machine. It steers speed, and never a result.

    kernel = (instructions + traffic - their overlap) × the busiest core's share + launch

Instructions are counted in whole vectors, so empty lanes cost. Traffic is priced by the level of
cache that holds what is touched between two uses of a byte.
"""

import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.scalar import Apply, Buffer, Expr, Fold, Load, walk
from opweld.ir.sizes import Atom
from opweld.schedule.machine import Machine

LINE_BYTES, _SECTOR_BYTES = 64, 32
# The vector instructions in each function. Every other counts as one.
_INSTRUCTIONS = {"divide": 4, "sqrt": 5, "quotient": 40, "fmod": 80, "cast": 2}
_INSTRUCTIONS |= dict.fromkeys(("exp", "erf"), 20) | dict.fromkeys(
    ("expm1", "log", "log1p", "tanh"), 30
)
_INSTRUCTIONS |= {"sin": 24, "cos": 24, "power": 200, "atan2": 200}
_INSTRUCTIONS |= {"log1p_exp": 26, "decay": 14, "logistic": 16, "normal_mass": 20}
# The instructions in a load whose address is loaded, and in summing the lanes of a vector.
_INDIRECT, _ACROSS_LANES = 6, 16
# The cycles to enter a nest or a loop of loaded length, and to wait for a jump in memory.
ENTRY, _JUMP = 25, 80
# A register tile keeps the multipliers this busy.
PRODUCT_RATE = 0.9
# The cycles until a multiply-add's result can be added to.
_SUM_LATENCY = 4
# A store first fetches its line.
STORE_FACTOR = 1.5
# This share of the shorter of instructions and traffic is hidden behind the longer.
OVERLAP = 0.5
# The cycles for each byte of a result that changes cores, as between the chiplets of Zen 5.
_CROSSING = 0.5
# One core may be slower than another by this share, if only because another thread runs on it.
UNEVEN = 0.5


def function_instructions(name: str) -> int:
    return _INSTRUCTIONS.get(name, 1)


def instructions(exprs: Iterable[Expr]) -> int:
    """The arithmetic in `exprs`, in vector instructions."""
    total = 0
    for expr in exprs:
        if isinstance(expr, Apply):
            total += _INSTRUCTIONS.get(expr.function, 1)
        elif isinstance(expr, Load) and expr.children:
            total += _INDIRECT
    return total


def has_polynomial(exprs: Iterable[Expr]) -> bool:
    """Whether one of them is a long chain of instructions, as an exponential is."""
    return any(isinstance(x, Apply) and function_instructions(x.function) > 10 for x in exprs)


def issue(count: float, machine: Machine) -> float:
    """The time of so many vector instructions. They have other units beside the multipliers."""
    return count / (1.25 * machine.multiply_adds)


def term_cycles(rows: int, vectors: int, machine: Machine) -> float:
    """The time of one term in a register tile. A small tile waits for its sums, and loads more."""
    return max(rows * vectors / machine.multiply_adds, _SUM_LATENCY) + (rows + vectors) / 16


def traffic(count: float, footprint: float, machine: Machine) -> float:
    """The time to fetch `count` bytes, of which a core touches `footprint` before the same again."""
    total = before = 0.0
    levels = machine.level1_bytes, machine.level2_bytes, machine.level3_bytes / machine.cores
    for level, rate in zip(levels, machine.bandwidths, strict=True):
        if footprint > level:
            total += (1 - level / footprint) * (1 / rate - before)
        before = 1 / rate
    return count * total


def is_far(buffer: Buffer, machine: Machine) -> bool:
    """Whether it is unlikely to be in a core's own caches."""
    return buffer.likely_bytes > machine.level2_bytes // 2


def is_large(buffer: Buffer, machine: Machine) -> bool:
    """Whether little of it is in a core's own caches, even just after its use."""
    return buffer.likely_bytes > 4 * machine.level2_bytes


def is_unforeseen(load: Load, written: Container[Buffer], machine: Machine) -> bool:
    """Whether it gathers from afar, by indices that can be read ahead since they are not `written`."""
    sources = [x for x in walk(load.children) if isinstance(x, Load | Fold)]
    indices = [x for x in sources if isinstance(x, Load) and x.buffer not in written]
    # The hardware foresees rows that come in rising order.
    is_rising = all(x.buffer.is_sorted and not x.children for x in indices)
    return len(indices) == len(sources) and not is_rising and is_far(load.buffer, machine)


def between_kernels(count: float, size: float, machine: Machine) -> float:
    """The time to fetch `count` bytes of a buffer of `size`, with a few others like it about."""
    return traffic(count, max(4 * size / machine.cores, 2 * machine.level1_bytes), machine)


def crossing(operand_bytes: float, result: Buffer, machine: Machine) -> float:
    """What it costs to share out a product of many rows by its columns.

    The kernels around it keep each row with one core, so its lines change cores before and after.
    """
    is_tall = operand_bytes > machine.level2_bytes / 4 and not machine.is_gpu
    return is_tall * _CROSSING * result.likely_bytes


def kernel_cycles(work: float, tasks: float, machine: Machine, *, may_grow: bool = False) -> float:
    """The time from a kernel's start to its end. One whose sizes `may_grow` counts as parallel."""
    # Cores claim tasks, so a slow one ends at most a task late. A GPU's end only a little apart.
    turns = math.ceil(tasks / machine.cores)
    share = min(1, (turns + (0.1 if machine.is_gpu else min(1, UNEVEN * turns))) / tasks)
    if may_grow or machine.is_gpu or tasks > 1 and work >= 2 * machine.grain:
        return work * share + machine.launch_cycles
    return work + 2 * ENTRY


def reach(leaves: frozenset[Atom], folds: Sequence[Fold]) -> frozenset[Atom]:
    """`leaves`, and what the bounds of the folds' loops among them depend on. Inner folds come first."""
    for fold in folds:
        for loop in reversed(fold.loops):
            if loop.variable in leaves:
                leaves = leaves | sizes.leaves(loop.start)
    return leaves


def loop_cycles(
    exprs: Sequence[Expr],
    targets: Iterable[Load],
    counts: Mapping[Atom, float],
    lanes: Collection[Atom],
    machine: Machine,
) -> float:
    """The time of a nest's instructions. `counts` has its loops from the outside in, then its folds'.

    Each expression runs in the outermost loop that it can be in, and on vectors along `lanes`.
    """
    folds = [expr for expr in exprs if isinstance(expr, Fold)]
    terms = {x.variable for fold in folds if fold.kind == "dot" for x in fold.loops}
    own = {loop.variable for fold in folds for loop in fold.loops}
    outer, width = [x for x in counts if x not in own], max(1, machine.vector_bytes // 4)
    known: dict[frozenset[Atom], tuple[float, Atom | None]] = {}

    def runs(leaves: frozenset[Atom]) -> tuple[float, Atom | None]:
        if leaves not in known:
            inside = own & reach(leaves, folds)
            depth = max((at + 1 for at, x in enumerate(outer) if x in leaves), default=0)
            loops = (*outer, *inside) if inside else outer[:depth]
            lane = next((x for x in loops if x in lanes and x in leaves), None)
            trips = (counts[x] if x not in lanes else math.ceil(counts[x] / width) for x in loops)
            known[leaves] = math.prod(trips), lane
        return known[leaves]

    count = cycles = 0.0
    for expr in (*exprs, *targets):
        if isinstance(expr, Fold):
            trips, lane = runs(expr.leaves.union(loop.variable for loop in expr.loops))
            if expr.kind == "dot":
                cycles += (
                    trips * max(4, expr.dtype.itemsize) / 4 / (PRODUCT_RATE * machine.multiply_adds)
                )
                continue
            is_ragged = any(loop.typical is not None for loop in expr.loops)
            count += (
                trips * (1 if lane else 3) + runs(expr.leaves)[0] * _ACROSS_LANES * expr.interleaved
            )
            cycles += is_ragged * ENTRY * runs(expr.leaves.difference(lanes))[0] / len(folds)
        elif isinstance(expr, Apply | Load):
            trips, lane = runs(expr.leaves)
            is_gather = isinstance(expr, Load) and lane and _is_gather(expr, lane)
            if not is_gather and not terms.isdisjoint(expr.leaves):
                continue  # A register tile hides its operands' loads.
            if isinstance(expr, Apply):
                each = _INSTRUCTIONS.get(expr.function, 1) * max(1, expr.dtype.itemsize // 4)
                count += trips * (each if lane else each / 2)
            elif lane and is_gather:
                cycles += trips * min(width, counts[lane])
            else:
                count += trips * (0.5 if lane else 0.25)
    return issue(count, machine) + cycles


def _is_gather(load: Load, lane: Atom) -> bool:
    """An address that only divides the lane's position is a panel's, which holds whole vectors."""
    step = sizes.stride(load.address, lane)
    return bool(load.children) if step is None else step not in (0, 1)


class Demand(NamedTuple):
    """What stages ask of the machine when they run tile by tile. Bytes are for all rows together.

    Of the `cycles` of instructions, `lane_cycles` have their vectors along the rows. A matmul takes
    `refills` over again with each tile, to bring its panels into the first cache. The stages move
    `moved` bytes along with the rows, at most `widest` of one buffer. Those in `pieces` do not
    follow each other in memory from row to row. Every tile reads all of `shared`. On a GPU, the
    largest value has `block` points.
    """

    cycles: float = 0
    lane_cycles: float = 0
    refills: float = 0
    moved: float = 0
    widest: float = 0
    pieces: float = 0
    shared: float = 0
    stages: int = 0
    block: float = 0

    def beside(self, other: "Demand") -> "Demand":
        return Demand(
            self.cycles + other.cycles,
            self.lane_cycles + other.lane_cycles,
            self.refills + other.refills,
            self.moved + other.moved,
            max(self.widest, other.widest),
            self.pieces + other.pieces,
            self.shared + other.shared,
            self.stages + other.stages,
            max(self.block, other.block),
        )

    @property
    def live(self) -> float:
        """The bytes that are in use at one time, if all rows were one tile."""
        return min(self.moved, 6 * self.widest)


def tiled_cycles(
    demand: Demand, rows: int, height: int, width: int, reused: float, machine: Machine
) -> float:
    """One core's time, without the first fetch of each buffer. `reused` bytes are touched again."""
    tiles, footprint = max(1, rows / height), demand.live * height / rows
    cycles = demand.cycles + demand.lane_cycles * (-(-height // width) * width / height - 1)
    cycles += tiles * (demand.stages * ENTRY + demand.refills) + traffic(reused, footprint, machine)
    cycles += traffic(max(0, tiles - 1) * demand.shared, demand.shared + footprint, machine)
    if demand.pieces and height < rows:
        is_cached = footprint <= machine.level2_bytes and reused < demand.moved
        cycles += demand.pieces / height * _JUMP * (1 - is_cached * reused / demand.moved)
    return cycles


def block_cycles(
    demand: Demand, rows: int, height: int, is_ragged: bool, reused: float, machine: Machine
) -> float:
    """The same for a GPU, where a tile is a block in the registers of a program of its own."""
    tiles, share = math.ceil(rows / height), min(1, height / rows)
    # Threads past the last point or row are masked, but take their turns.
    cycles = demand.cycles * max(
        tiles * share, machine.fewest_points / max(1, demand.block * share)
    )
    if is_ragged:
        # Segments take as many steps as the longest in their block.
        cycles *= 1 + math.log2(min(height, rows)) / 4
    # No cache is a program's own, so each fetches what all share, and spills what it cannot hold.
    cycles += tiles * (machine.latency_cycles + demand.shared / machine.bandwidths[0])
    # However short a piece is, a whole sector of a line comes with it.
    cycles += (height < rows) * demand.pieces / height * _SECTOR_BYTES / machine.bandwidths[-1]
    return cycles + traffic(reused, demand.live * share, machine)


class GraphCosts(NamedTuple):
    """The same model for graph passes, which know shapes but no loops yet."""

    machine: Machine

    def product(self, rows: int, terms: int, columns: int) -> float:
        vectors = math.ceil(4 * columns / self.machine.vector_bytes)
        return rows * terms * vectors / self.machine.multiply_adds

    def transpose(self, elements: int) -> float:
        moved = (1 + STORE_FACTOR) * 4 * elements
        return elements / 2 + between_kernels(moved, 4 * elements, self.machine)

    def compute_row(self, functions: Iterable[tuple[str, int]]) -> float:
        """For each pointwise function, with the elements that it has in a row."""
        lanes = max(1, self.machine.vector_bytes // 4)
        count = sum(function_instructions(name) * math.ceil(n / lanes) for name, n in functions)
        return issue(count, self.machine)

    def fetch_row(self, row_bytes: int, rows: int) -> float:
        """For one row at a random place among so many."""
        return traffic(max(row_bytes, LINE_BYTES), row_bytes * rows, self.machine) + issue(
            _INDIRECT, self.machine
        )

    def store_row(self, row_bytes: int, rows: int) -> float:
        return between_kernels(STORE_FACTOR * row_bytes, row_bytes * rows, self.machine)
