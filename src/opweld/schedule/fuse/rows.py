"""Legality: the ways to cut stages into rows, and when two stages agree on one.

A kernel gives each thread whole rows. Stages can share a kernel if each of them reads only the
row that it is working on from what the others write.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from opweld.ir import sizes
from opweld.ir.scalar import Fold, Load
from opweld.ir.sizes import Shape, Size, Variable
from opweld.ops.control.within import LARGEST_SQUARE
from opweld.schedule.cost import Demand
from opweld.schedule.machine import Machine
from opweld.schedule.reshaping import join
from opweld.schedule.stages import Stage, places, reuse_loops

Access = tuple[Stage, Stage, Load]


@dataclass(eq=False)
class Cut:
    """One way to cut a set of stages into `extent` rows.

    Each stage's row is the flattened value of its `variables`. Blocks of rows may not cross a
    multiple of `period`. A stage with partial results makes each task one `chunk`, and if they are
    read in the same kernel, `whole_chunks` forbids tiles within it. Each row gives some matmul no
    more than `matmul_rows` rows of its own. Vectors that run along the rows are `width` wide.
    """

    extent: Size
    variables: dict[Stage, tuple[Variable, ...]]
    period: Size | None = None
    chunk: Size | None = None
    whole_chunks: bool = False
    matmul_rows: int = 0
    width: int = 1
    # Whether the addresses follow the row number without dividing it.
    is_flat: bool = True
    # Whether a GPU's rows have loops of loaded length. They wait on memory, so a chunk of them, one
    # after another, would be slow.
    is_ragged: bool = False
    demand: Demand = field(default_factory=Demand)

    def row(self, stage: Stage, at: Mapping[Variable, Size] | None = None) -> Size:
        variables = self.variables[stage]
        position = [at[v] if at is not None else v.size for v in variables]
        return sizes.flatten(position, [v.extent for v in variables])

    def by_chunk(self, stage: Stage) -> bool:
        """Whether the stage's rows are the terms of its fold."""
        return stage.chunk is not None and self.variables[stage][-1:] == _term(stage)


def whole(stages: Iterable[Stage]) -> Cut:
    """Everything as one row, which is always legal."""
    return Cut(1, dict.fromkeys(stages, ()))


def legal_cuts(stage: Stage, machine: Machine) -> Iterator[Cut]:
    """Every run of adjacent loops can be the rows, as long as no two rows write one element."""
    if stage.chunk is not None:
        assert isinstance(stage.value, Fold)
        inner = _likely(loop.count for loop in stage.value.loops[1:]) * stage.is_matmul
        term, lanes = _term(stage), stage.value.interleaved
        yield Cut(term[0].extent, {stage: term}, None, stage.chunk, lanes, inner)
        if batch := _batch(stage):
            extent = sizes.product(x.extent for x in (*batch, *term))
            yield Cut(extent, {stage: (*batch, *term)}, term[0].extent, stage.chunk, lanes, inner)
    if stage.apart and stage.apart[0] in stage.loops:
        edges, length = stage.apart
        yield Cut(edges.count, {stage: (edges.variable,)}, chunk=length)
    # A GPU needs so many tasks that it also takes chunks as rows.
    loops = stage.loops[stage.chunk is not None and not machine.is_gpu :]
    reused = reuse_loops(loops, stage.folds[-1]) if stage.is_matmul else []
    found = [*places(stage.exprs), stage.target.address] if len(loops) > 1 else []
    joinable = [join(a, b, found) is not None for a, b in itertools.pairwise(loops)]
    is_ragged = machine.is_gpu and stage.is_ragged
    may_conflict = stage.combine and not machine.is_gpu
    for first, last in itertools.combinations_with_replacement(range(len(loops)), 2):
        variables = tuple(loop.variable for loop in loops[first : last + 1])
        if may_conflict and not all(v in itertools.chain(*stage.axes.values()) for v in variables):
            continue
        cut = Cut(sizes.product(v.extent for v in variables), {stage: variables})
        cut.is_flat, cut.is_ragged = all(joinable[first:last]), is_ragged
        if stage.packs and not cut.is_flat and _is_turned_along(stage, variables[:-1]):
            continue  # It could no longer be transposed in registers.
        if variables[-1] is stage.lane:
            if not cut.is_flat:
                continue
            cut.width = machine.panel(stage.buffer.dtype) if first > 0 or stage.folds else 1
        elif loops[last] in reused:
            cut.matmul_rows = _likely(x.count for x in loops[last + 1 :] if x in reused)
            # The rows of one register tile must be evenly spaced in memory.
            if not cut.is_flat and loops[last] == reused[-1]:
                cut.period = variables[-1].extent
        elif reused and reused[-1] in loops[first:last]:
            continue  # Neighbouring rows would share no operand, and make no register tile.
        yield cut


def streamed_shapes(stages: Iterable[Stage]) -> set[Shape]:
    """The last two sizes of the large matrices that are read within spans."""
    pairs = [(x.span.row.extent, x.span.column.extent) for x in stages if x.span]
    large = [x for x in pairs if sizes.estimate(sizes.product(x)) > LARGEST_SQUARE]
    return {*large, *(x[::-1] for x in large)}


def divides_matrix(cut: Cut, stage: Stage) -> bool:
    """Whether a tile has only some lines of the stage's last two axes, and so can have a span."""
    return not sizes.leaves(sum(stage.index[-2:])).isdisjoint(cut.variables[stage])


def combine(a: Cut, b: Cut, accesses: Iterable[Access]) -> Cut | None:
    """Both cuts as one, given each writer, reader and load that connects their stages.

    Its `variables` are left empty, because most such cuts are only priced.
    """
    if a.extent != b.extent:
        return None
    periods, chunks = {a.period, b.period} - {None}, {a.chunk, b.chunk} - {None}
    is_ragged = a.is_ragged or b.is_ragged
    if len(periods) > 1 or len(chunks) > 1 or is_ragged and chunks:
        return None
    # Chunks are counted from the start of a period.
    if periods and any(x.chunk is not None and x.period is None for x in (a, b)):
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
        {},
        next(iter(periods), None),
        next(iter(chunks), None),
        whole_chunks,
        min(a.matmul_rows, b.matmul_rows) or a.matmul_rows or b.matmul_rows,
        max(a.width, b.width),
        a.is_flat and b.is_flat,
        is_ragged,
        a.demand.beside(b.demand),
    )


def _is_turned_along(copy: Stage, variables: Iterable[Variable]) -> bool:
    return any(sizes.stride(x.address, v) == 1 for x in copy.loads for v in variables)


def _term(stage: Stage) -> tuple[Variable, ...]:
    """The variable that runs over one chunk of a stage with partial results."""
    value = stage.value
    assert isinstance(value, Fold)
    return (value.loops[0].variable,)


def _batch(stage: Stage) -> tuple[Variable, ...]:
    """The outer variables of a product in chunks that move both of its operands."""
    operands = stage.folds[-1].body.children if stage.is_matmul else ()
    shared = frozenset.intersection(*(x.leaves for x in operands)) if operands else frozenset()
    return tuple(itertools.takewhile(shared.__contains__, stage.variables[1:-1]))


def _likely(counts: Iterable[Size]) -> int:
    return max(1, sizes.estimate(sizes.product(counts)))
