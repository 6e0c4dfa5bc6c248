"""Legality: the ways to cut stages into rows, and when two stages agree on one.

A kernel gives each thread whole rows. Stages can share a kernel if each of them reads only the
row that it is working on from what the others write.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.scalar import Fold, Load
from opweld.ir.sizes import Size, Variable
from opweld.schedule.machine import Machine
from opweld.schedule.reshaping import join, own_stride, step_length
from opweld.schedule.stages import Stage, estimated_bytes, places, reuse_loops

# Fewer rows than this do not pay for streaming a matmul's other operand.
MATMUL_ROWS = 24
# A tile takes at least this much of each piece of memory that it touches. Pieces shorter than a
# stream are slow to fetch, because the hardware cannot prefetch them. Both are in bytes.
PIECE, STREAM = 256, 1024


@dataclass(frozen=True)
class Cut:
    """One way to cut a set of stages into `extent` rows.

    Each stage's row is the flattened value of its `variables`. Blocks of rows may not cross a
    multiple of `period`. A stage with partial results makes each task one `chunk`, and if they are
    read in the same kernel, `whole_chunks` forbids tiles within it. A matmul needs tiles of
    `matmul_rows`. Of the `cycles` of work, `lane_cycles` have their vectors along the rows, so want
    tiles that are `width` rows high. A row takes at most `row_bytes` of any one buffer, in pieces
    of at least `piece_bytes`. Every tile reads the whole of a buffer of `shared_bytes`.
    """

    extent: Size
    variables: Mapping[Stage, tuple[Variable, ...]]
    period: Size | None = None
    chunk: Size | None = None
    whole_chunks: bool = False
    matmul_rows: int = 0
    cycles: int = 0
    lane_cycles: int = 0
    width: int = 1
    # Whether the addresses follow the row number without dividing it.
    is_flat: bool = True
    # Whether a GPU's rows have loops of loaded length. They wait on memory, so a chunk of them, one
    # after another, would be slow.
    is_ragged: bool = False
    row_bytes: int = 0
    piece_bytes: int = STREAM
    shared_bytes: int = 0

    @property
    def alignment(self) -> int:
        """Part-filled vectors are fine for a small share of the work, such as statistics."""
        return self.width if 64 * self.lane_cycles > self.cycles else 1

    @property
    def least_tile(self) -> int:
        return max(self.alignment, self.matmul_rows, -(-PIECE // self.piece_bytes))

    def fits(self, machine: Machine) -> bool:
        """Whether a tile stays in cache from one stage to the next."""
        rows = sizes.estimate(self.chunk) if self.whole_chunks and self.chunk else self.least_tile
        return rows * self.row_bytes <= machine.level2_bytes // 2

    def is_choppy(self, machine: Machine) -> bool:
        """Whether every stage would fetch its tile from memory again, in short pieces."""
        return self.least_tile * self.piece_bytes < STREAM and not self.fits(machine)

    def row(self, stage: Stage, at: Mapping[Variable, Size] | None = None) -> Size:
        variables = self.variables[stage]
        position = [at[v] if at is not None else v.size for v in variables]
        return sizes.flatten(position, [v.extent for v in variables])

    def by_chunk(self, stage: Stage) -> bool:
        """Whether the stage's rows are the terms of its fold."""
        return any(v not in stage.variables for v in self.variables[stage])


def whole(stages: Iterable[Stage]) -> Cut:
    """Everything as one row, which is always legal."""
    return Cut(1, dict.fromkeys(stages, ()))


def cuts_of(stage: Stage, machine: Machine) -> list[Cut]:
    return [_with_footprint(cut, stage, machine) for cut in _legal_cuts(stage, machine)]


def _with_footprint(cut: Cut, stage: Stage, machine: Machine) -> Cut:
    rows, count = cut.variables[stage], max(1, sizes.estimate(cut.extent))
    moving = [x for x in (stage.target, *stage.loads) if not x.leaves.isdisjoint(rows)]
    loops = [*stage.loops, *(loop for fold in stage.folds for loop in fold.loops)]
    largest = max((estimated_bytes(access.buffer) for access in moving), default=0)
    pieces = [STREAM]
    for access in moving if not stage.is_matmul and not machine.is_gpu else ():
        step = own_stride(access.address, rows[-1])
        if step and estimated_bytes(access.buffer) > max(machine.level1_bytes, largest // 4):
            others = (x.variable for x in loops if x.variable not in rows)
            if any(step_length(access.address, x) > abs(sizes.estimate(step)) for x in others):
                pieces.append(max(1, abs(sizes.estimate(step))) * access.dtype.itemsize)
    shared = max((estimated_bytes(x.buffer) for x in stage.loads if x not in moving), default=0)
    return dataclasses.replace(
        cut, row_bytes=largest // count, piece_bytes=min(pieces), shared_bytes=shared
    )


def _legal_cuts(stage: Stage, machine: Machine) -> Iterator[Cut]:
    """Every run of adjacent loops can be the rows, as long as no two rows write one element."""
    cycles = sizes.estimate(stage.cycles) + 1
    if stage.chunk is not None:
        assert isinstance(stage.value, Fold)
        term, lanes = stage.value.loops[0].variable, stage.value.interleaved
        inner = sizes.product(loop.count for loop in stage.value.loops[1:])
        rows = _rows_for_reuse(inner) if stage.is_matmul else 0
        yield Cut(term.extent, {stage: (term,)}, None, stage.chunk, lanes, rows, cycles)
    # A GPU needs so many tasks that it also takes chunks as rows.
    loops = stage.loops[stage.chunk is not None and not machine.is_gpu :]
    reused = reuse_loops(loops, stage.folds[-1]) if stage.is_matmul else []
    distinct = {v for variables in stage.axes.values() for v in variables}
    found = [*places(stage.exprs), stage.target.address]
    joinable = [join(a, b, found) is not None for a, b in itertools.pairwise(loops)]
    for first, last in itertools.combinations_with_replacement(range(len(loops)), 2):
        variables = tuple(loop.variable for loop in loops[first : last + 1])
        if stage.combine and not machine.is_gpu and not distinct.issuperset(variables):
            continue
        cut = Cut(sizes.product(v.extent for v in variables), {stage: variables}, cycles=cycles)
        if machine.is_gpu and any(x.typical is not None for f in stage.folds for x in f.loops):
            cut = dataclasses.replace(cut, is_ragged=True)
        is_flat = all(joinable[first:last])
        if variables[-1] is stage.lane:
            is_narrow = first > 0 or stage.folds
            width = machine.panel(stage.buffer.dtype) if is_narrow else 1
            if is_flat:
                yield dataclasses.replace(cut, lane_cycles=cycles, width=width)
        elif loops[last] in reused:
            inner = sizes.product(loop.count for loop in loops[last + 1 :] if loop in reused)
            # The rows of one register tile must be evenly spaced in memory.
            period = None if is_flat or loops[last] != reused[-1] else variables[-1].extent
            rows = _rows_for_reuse(inner)
            yield dataclasses.replace(cut, period=period, matmul_rows=rows, is_flat=is_flat)
        else:
            yield dataclasses.replace(cut, is_flat=is_flat)


def _rows_for_reuse(in_each_row: Size) -> int:
    return -(-MATMUL_ROWS // max(1, sizes.estimate(in_each_row)))


def combine(a: Cut, b: Cut, accesses: Iterable[tuple[Stage, Stage, Load]]) -> Cut | None:
    """Both cuts as one, given each writer, reader and load that connects their stages."""
    periods = {cut.period for cut in (a, b)} - {None}
    chunks = {cut.chunk for cut in (a, b)} - {None}
    is_ragged = a.is_ragged or b.is_ragged
    if a.extent != b.extent or len(periods) + len(chunks) > 1 or is_ragged and chunks:
        return None
    whole_chunks = a.whole_chunks or b.whole_chunks
    for writer, reader, load in accesses:
        writing, reading = (a, b) if writer in a.variables else (b, a)
        if writing.by_chunk(writer):
            if not reading.by_chunk(reader) or load.index[0] != reader.index[0]:
                return None
            whole_chunks = True
            continue
        at = writer.coordinates(load.index)
        if not at.keys() >= set(writing.variables[writer]):
            return None
        if writing.row(writer, at) != reading.row(reader):
            return None
    return Cut(
        a.extent,
        {**a.variables, **b.variables},
        next(iter(periods), None),
        next(iter(chunks), None),
        whole_chunks,
        max(a.matmul_rows, b.matmul_rows),
        a.cycles + b.cycles,
        sum(cut.lane_cycles for cut in (a, b) if cut.width > 1),
        max(a.width, b.width),
        a.is_flat and b.is_flat,
        is_ragged,
        max(a.row_bytes, b.row_bytes),
        min(a.piece_bytes, b.piece_bytes),
        max(a.shared_bytes, b.shared_bytes),
    )
