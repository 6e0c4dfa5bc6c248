"""Fixes the order of every reduction, and cuts long ones into chunks that threads can share.

The order follows from memory layout and from formulas in the run-time sizes. Fusion, tiling, the
thread count and whether a size is symbolic never change it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.graph import DataSize, Node, Value
from opweld.ir.scalar import Buffer, Expr, Fold, Index, Load, Loop, Rewriter, Write, apply, walk
from opweld.ir.sizes import Size, Variable
from opweld.ops.control.within import LARGEST_SQUARE, Within
from opweld.ops.primitives.products import is_short
from opweld.ops.primitives.reductions import chunk_terms
from opweld.schedule.lower.blocking import in_blocks
from opweld.schedule.lower.packing import Packer
from opweld.schedule.machine import LONGEST_STEP, Machine
from opweld.schedule.reshaping import (
    Values,
    find_split,
    join,
    layout_from,
    memory_order,
    step_length,
)
from opweld.schedule.stages import Stage, places

# One set of vector accumulators takes this many terms, which bounds the rounding error.
LANE_RUN = 16384
# The same for terms that are added one after another.
SERIAL_RUN = 256
# A GPU's program takes a run of this many terms as one block.
_GPU_RUN = 2048
# So few programs leave much of a GPU idle. Each takes at least so many columns that lie together.
_FEW_PROGRAMS, _GPU_COLUMNS = 128, 16
# Attention's backward holds at most this many partial gradients of the queries.
_MOST_PARTS = 16
# The gradients of layers up to this wide have chunks of one length.
_NARROW = 64


class Conventions(NamedTuple):
    """What all stages of a graph agree on.

    `edge_chunks` has a chunk's length for each number of edges. Sums over them take that, so that
    they can share a kernel with the scatters.
    """

    edge_chunks: Mapping[Size, Size]
    channels_last: bool


def fold_stages(
    buffer: Buffer, write: Write, nodes: tuple[Node, ...], packer: Packer, agreed: Conventions
) -> list[Stage]:
    """The stages for a write whose value is a fold."""
    assert isinstance(write.value, Fold)
    fold, free = write.value, list(write.loops)
    is_plain = fold.kind != "dot" and all(loop.typical is None for loop in fold.loops)
    order = [*free, *fold.loops]
    if is_plain:
        order = memory_order(order, walk([fold.body]), agreed.channels_last)
        if order and order[0] in free:
            # A window's taps and positions take equal steps. Here the positions fill the lanes.
            order = memory_order(order, walk([fold.body]), agreed.channels_last, free)
            if len(order) > 1 and order[-2] in free and _is_strided_window(fold, *order[-2:]):
                order.append(order.pop(-2))
    elif fold.kind != "dot" and agreed.channels_last:
        order = [*memory_order(free, walk([fold.body]), True), *fold.loops]
    reduced = [loop for loop in order if loop not in free]
    buffer.layout = layout_from([loop for loop in order if loop in free], write.index)
    # Whether the outermost and the innermost steps in memory are reduced.
    leads, trails = bool(reduced) and order[0] in reduced, bool(reduced) and order[-1] in reduced

    stage = Stage(buffer, tuple(loop for loop in order if loop in free), write.index, fold, nodes)
    stage = _normalize(stage, reduced)
    assert isinstance(stage.value, Fold)
    fold = stage.value
    if nodes[-1].op.attributes.get("rows_first") and not _has_close_rows(stage, fold):
        *batch, row, column = range(len(buffer.shape))
        buffer.layout = row, *batch, column
    shared = agreed.edge_chunks.get(fold.loops[0].count) if len(fold.loops) == 1 else None
    chunk, right = None, nodes[-1].inputs[-1]
    is_streamed = fold.kind == "dot" and len(fold.loops) == 1 and isinstance(right.op, Within)
    if is_streamed and not packer.machine.is_gpu:
        # Its operand is made in the same tile, so is not packed.
        return _chunked(stage, fold, _streamed_chunk(right, packer.machine.chunks), False)
    if fold.kind == "dot":
        # A GPU leaves long products to its library.
        chunk = None if packer.machine.is_gpu else _matmul_chunk(stage, fold, shared)
    elif is_plain and (leads or packer.machine.is_gpu and _has_few_tasks(stage, fold, trails)):
        if trails and len(fold.loops) == 1:
            chunk = _run_chunk(fold, packer.machine)
        else:
            chunk = shared or _column_chunk(stage, fold, packer.machine)
    if chunk is not None and not sizes.known_at_most(fold.loops[0].count, chunk):
        stages = _chunked(stage, fold, chunk, is_plain and trails)
    elif is_plain:
        stages = [
            dataclasses.replace(stage, value=_ordered(fold.kind, fold.loops, fold.body, trails))
        ]
    elif any(isinstance(x.op, Within) for x in nodes[-1].inputs):
        stages = [stage]  # A span narrows its terms, so they stay in one loop.
    else:
        *copies, packed = packer.pack(stage)
        return [*copies, *in_blocks(packed, packer.machine)]
    return [packed for stage in stages for packed in packer.pack(stage)]


def _has_close_rows(stage: Stage, product: Fold) -> bool:
    """Whether a product's rows could fill the lanes, as the pixels of a channels-first image can."""
    lefts = (x for x in product.body.children[:1] if isinstance(x, Load))
    steps = (step_length(x.address, row) for x in lefts for row in stage.variables[-2:-1])
    return any(step <= LONGEST_STEP for step in steps)


def _is_strided_window(fold: Fold, positions: Loop, taps: Loop) -> bool:
    """Whether a few taps lie closer than their positions, which would fill more lanes.

    Windows that do not overlap may be another version's rows, so only their extremes count.
    """
    if taps not in fold.loops or not isinstance(taps.count, int) or not is_short(taps.count):
        return False
    longest = min(LONGEST_STEP, taps.count - (fold.kind not in ("max", "min")))
    return any(
        sizes.stride(x.address, taps.variable) == 1
        and sizes.stride(x.address, positions.variable) in range(2, longest + 1)
        for x in walk([fold.body])
        if isinstance(x, Load)
    )


def _normalize(stage: Stage, reduced: list[Loop]) -> Stage:
    """Splits loops until addresses are affine, joins reduced ones, and names those by depth."""
    assert isinstance(stage.value, Fold)
    fold, free, index = stage.value, list(stage.loops), stage.index

    def change(values: Values) -> None:
        nonlocal fold, index, reduced
        new = Rewriter(values)
        index, reduced = tuple(map(new.size, index)), [loop.rebuild(new.size) for loop in reduced]
        fold = Fold(fold.kind, (), new.expr(fold.body), new.expr(fold.initial), False)

    while True:
        found = list(places(walk([fold.body, fold.initial])))
        if split := find_split(free, found):
            free = split[0]
        elif split := find_split(reduced, found):
            reduced = split[0]
        else:
            break
        change(split[1])
    for at in reversed(range(1, len(reduced))):
        if joined := join(reduced[at - 1], reduced[at], places(walk([fold.body]))):
            reduced[at - 1 : at + 1] = [joined[0]]
            change(joined[1])
    # Equal names let folds over the same range share a loop, and equal folds be one.
    names = {x.variable: Variable(f"k{at}", x.variable.extent) for at, x in enumerate(reduced)}
    change({old: new.size for old, new in names.items()})
    loops = tuple(dataclasses.replace(loop, variable=names[loop.variable]) for loop in reduced)
    value = Fold(fold.kind, loops, fold.body, fold.initial, False)
    return Stage(stage.buffer, tuple(free), index, value, stage.nodes)


def _chunk_length(loops: Sequence[Loop], least: Size, chunks: int = 64) -> Size:
    """The chunk of the first loop."""
    length = chunk_terms(sizes.product(loop.count for loop in loops), chunks)
    inner = sizes.maximum(sizes.product(loop.count for loop in loops[1:]), 1)
    return sizes.ceil_divide(sizes.maximum(length, least), inner)


def _streamed_chunk(rows: Value, chunks: int) -> Size:
    """The rows of `Within` are never all there, so only few partial sums may stand for them."""
    *batch, count, length = rows.shape
    parts = sizes.ceil_divide(chunks, sizes.maximum(sizes.product(batch), 1))
    units = sizes.ceil_divide(count, 64 * sizes.minimum(parts, _MOST_PARTS))
    return 64 * sizes.maximum(
        units, sizes.ceil_divide(LARGEST_SQUARE // 64, sizes.maximum(length, 1))
    )


def _matmul_chunk(stage: Stage, fold: Fold, shared: Size | None) -> Size | None:
    """A product is cut only where its terms are the rows of both operands: a weight's gradient."""
    if not fold.loops or not all(isinstance(x, Load) for x in fold.body.children):
        return None
    term, extents = fold.loops[0].variable, []
    for operand in fold.body.children:
        assert isinstance(operand, Load)
        own = [v for v in stage.variables if v in operand.leaves]
        if any(step_length(operand.address, v) > step_length(operand.address, term) for v in own):
            return None
        extents.append(sizes.product(v.extent for v in own))
    # Partial results must stay small beside the rows that they stand for. Those of up to 64 by 64
    # stay in the first cache, so they may be twice as many, which gives a small batch more tasks.
    outputs = sizes.product(v.extent for v in stage.variables)
    weight = outputs // (4 * (extents[0] + extents[-1]))
    least = sizes.minimum(sizes.maximum(16 * weight, 64 * (weight - 6)), 1024)
    # A long one is a power of two, which divides a batch of images evenly and as other chunks do.
    least = sizes.minimum(least, sizes.maximum(256, 512 * (least // 512)))
    return shared or _chunk_length(fold.loops, sizes.maximum(least, _ample_chunk(fold)))


def _has_few_tasks(stage: Stage, fold: Fold, trails: bool) -> bool:
    """Whether a few programs of a GPU would take many blocks of terms each, while the rest idled."""
    outputs = sizes.estimate(sizes.product(v.extent for v in stage.variables))
    terms = sizes.estimate(sizes.product(loop.count for loop in fold.loops))
    abreast = 1 if trails else _GPU_COLUMNS
    return outputs <= _FEW_PROGRAMS * abreast and terms * abreast > 8 * _GPU_RUN


def _run_chunk(fold: Fold, machine: Machine) -> Size:
    """A GPU's program waits for each block of a run in turn, so only very long runs have several."""
    if not machine.is_gpu:
        return LANE_RUN
    is_long = sizes.estimate(fold.loops[0].count) > _GPU_RUN * _GPU_RUN
    return LANE_RUN if is_long else _GPU_RUN


def _column_chunk(stage: Stage, fold: Fold, machine: Machine) -> Size:
    """A narrow bias's gradient is cut as its weight's is, so that one kernel can hold both."""
    if machine.is_gpu:
        return _chunk_length(fold.loops, 0, machine.chunks)
    outputs = sizes.product(v.extent for v in stage.variables)
    is_narrow = 1 - sizes.minimum(outputs // (_NARROW + 1), 1)
    return _chunk_length(fold.loops, is_narrow * _ample_chunk(fold), machine.chunks)


def _ample_chunk(fold: Fold) -> Size:
    """Where there are terms enough for eight such tasks, each has a few tiles to repay its start.

    Rows that data counts get no less than a narrow weight asks for, so all have one formula.
    """
    terms = sizes.product(loop.count for loop in fold.loops)
    ample = 128 * sizes.minimum(terms // 1024, 2)
    is_counted = any(isinstance(leaf, DataSize) for leaf in sizes.leaves(terms))
    return sizes.maximum(ample, 128) if is_counted else ample


def _ordered(kind: str, loops: Sequence[Loop], body: Expr, in_lanes: bool) -> Expr:
    """The fold, with its last loop dealt out to vector lanes if that loop runs along memory."""
    if kind == "deviation":
        mean = _per(_ordered("sum", loops, body, in_lanes), sizes.product(x.count for x in loops))
        return _ordered("sum", loops, _squared_gap(body, mean), in_lanes)
    if not in_lanes:
        return _in_runs(kind, loops, body)
    *outer, last = loops
    if not sizes.known_at_most(last.count, LANE_RUN):
        run, last = _cut(last, LANE_RUN, "run")
        body = scalar.fold(kind, [run], scalar.fold(kind, [last], body, True))
    else:
        body = scalar.fold(kind, [last], body, True)
    return _in_runs(kind, outer, body) if outer else body


def _in_runs(kind: str, loops: Sequence[Loop], body: Expr) -> Expr:
    """Terms in order. A long sum starts afresh after each run, or small terms would be lost."""
    # A chunk is short already.
    if kind != "sum" or not loops or loops[0] != Loop.over(loops[0].variable):
        return scalar.fold(kind, loops, body)
    first, *inner = loops
    terms = sizes.maximum(sizes.product(loop.count for loop in inner), 1)
    length = sizes.ceil_divide(SERIAL_RUN, terms)
    if sizes.known_at_most(first.count, length):
        return scalar.fold(kind, loops, body)
    runs, within = _cut(first, length, f"{first.variable.name}run")
    return scalar.fold(kind, [runs], scalar.fold(kind, [within, *inner], body))


def _cut(loop: Loop, length: Size, name: str) -> tuple[Loop, Loop]:
    """A loop over the pieces of a whole loop, and a loop over one piece."""
    piece = Variable(name, sizes.ceil_divide(loop.count, length))
    start = piece.size * length
    is_even = sizes.exact_quotient(loop.count, length) is not None
    count = length if is_even else sizes.minimum(length, loop.count - start)
    return Loop.over(piece), Loop(loop.variable, start, count)


def _chunked(stage: Stage, fold: Fold, length: Size, in_lanes: bool) -> list[Stage]:
    """Stages for each chunk's partial result, then one that combines them."""
    chunks, within = _cut(fold.loops[0], length, "chunk")
    loops, result = (within, *fold.loops[1:]), stage.buffer
    index = (chunks.variable.size, *stage.index)
    stages: list[Stage] = []

    def partial(kind: str, body: Expr) -> Expr:
        layout = (0, *(axis + 1 for axis in result.layout))
        name = f"{result.name}p{len(stages)}"
        buffer = Buffer(name, (chunks.count, *result.shape), result.dtype, layout)
        value = _ordered(kind, loops, body, in_lanes)
        stages.append(
            Stage(buffer, (chunks, *stage.loops), index, value, stage.nodes, chunk=length)
        )
        return Load(buffer, index)

    if fold.kind == "deviation":
        sums, terms = partial("sum", fold.body), sizes.product(loop.count for loop in loops)
        own = partial("sum", _squared_gap(fold.body, _per(sums, terms)))
        mean = _per(_in_runs("sum", [chunks], sums), sizes.product(x.count for x in fold.loops))
        between = apply("multiply", _squared_gap(_per(sums, terms), mean), _number(terms, mean))
        total = _in_runs("sum", [chunks], apply("add", own, between))
    else:
        kind = "sum" if fold.kind == "dot" else fold.kind
        total = _in_runs(kind, [chunks], partial(fold.kind, fold.body))
    return [*stages, Stage(result, stage.loops, stage.index, total, stage.nodes[-1:])]


def _number(count: Size, like: Expr) -> Expr:
    if isinstance(count, int):
        return scalar.Const(dtypes.convert(count, like.dtype), like.dtype)
    return scalar.cast(Index(count), like.dtype)


def _per(total: Expr, count: Size) -> Expr:
    return apply("divide", total, _number(count, total))


def _squared_gap(a: Expr, b: Expr) -> Expr:
    gap = apply("subtract", a, b)
    return apply("multiply", gap, gap)
