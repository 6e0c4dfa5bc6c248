"""Writes a group of stages as one kernel.

    for each task:                      in parallel
        for each tile of its rows:
            nest; nest; ...             each over the tile's rows and its own inner loops

A buffer that only this kernel uses shrinks to one tile. Stages with the same loops share a nest,
and hand values on in registers.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from opweld.ir import scalar, sizes
from opweld.ir.dtypes import INT64
from opweld.ir.loops import Kernel, Nest, Store
from opweld.ir.scalar import Buffer, Const, Expr, Fold, Index, Load, Loop, Rewriter, apply
from opweld.ir.sizes import Size, Variable
from opweld.schedule.cost import is_large
from opweld.schedule.fuse.groups import Group
from opweld.schedule.fuse.profit import Pricing
from opweld.schedule.fuse.rows import Cut, whole
from opweld.schedule.machine import Machine
from opweld.schedule.memory import private_memory
from opweld.schedule.reshaping import Values, join
from opweld.schedule.stages import Span, Stage, places
from opweld.schedule.tile.bypassing import bypass_caches, results_to_bypass
from opweld.schedule.tile.lookahead import fetch_long_rows
from opweld.schedule.tile.merging import merge_nests
from opweld.schedule.tile.overlapping import fetch_during_products
from opweld.schedule.tile.rereading import prefetch_during_sums
from opweld.schedule.tile.shrinking import Shrunk, shrink
from opweld.schedule.tile.spans import find_spans, narrowed
from opweld.schedule.tile.streaming import prefetch_later_tile, stream_widths
from opweld.schedule.tile.strips import strip_width, sums_columns
from opweld.schedule.tile.tiling import Tiling, choose_tiling, in_strips

# A sweep holds the next tile's rows beside the present ones. Small weights need no taller tile.
_SWEEP_HEIGHT = 64


def build_kernel(
    group: Group, exported: Collection[Buffer], unread: Collection[Buffer], pricing: Pricing
) -> Kernel:
    """`exported` are the buffers that something outside the group reads or writes. Only the program's
    caller reads those that are `unread`."""
    # Scatters can share a loop once all their bases are in place.
    bases = {stage.buffer for stage in group.stages if stage.combine}
    stages = sorted(
        group.stages,
        key=lambda x: x.buffer not in bases or not group.writes.keys().isdisjoint(x.reads),
    )
    cut, height = (group.best[0], group.best[1].height) if group.cuts else (whole(stages), 1)
    cycles, machine = _cycles(group, pricing), pricing.machine
    if (
        group.sweep is not None
        and cut.matmul_rows
        and 4 * cut.demand.shared <= machine.level2_bytes
    ):
        height = min(height, _SWEEP_HEIGHT)
    tiling = choose_tiling(cut, height, sizes.estimate(cycles), machine)
    spans = {} if tiling.rows.count == 1 else find_spans(stages, cut, exported)
    if strips := strip_width(stages, spans, exported, sizes.estimate(tiling.height), machine):
        tiling = in_strips(tiling, *strips)
    shrunk = shrink(stages, cut, tiling, spans, exported, machine)
    sums = [x.buffer for x in stages if strips and sums_columns(x, spans)]
    carried = [shrunk[x][0] if x in shrunk else x for x in sums]
    nests = []
    for stage in stages:
        if stage in spans and cut.by_chunk(stage):
            nests.append(_cleared(_nest(stage, cut, tiling, shrunk, None, machine), tiling))
        nests.append(_nest(stage, cut, tiling, shrunk, spans.get(stage), machine))
    nests = merge_nests(nests, {*exported, *carried} if carried else exported, machine)
    far = stream_widths(nests, stages, cut, machine)
    widths = {buffer: width for buffer, width in far.items() if is_large(buffer, machine)}
    work = sum(map(pricing.cycles, stages))
    bypassed = results_to_bypass(nests, exported, unread, widths, tiling, work, machine)
    nests, kept_tiles = bypass_caches(nests, bypassed, widths, tiling)
    streams = {buffer: width for buffer, width in widths.items() if buffer not in bypassed}
    overlapped = None if machine.is_gpu else fetch_during_products(nests, streams, tiling, machine)
    nests = overlapped or prefetch_later_tile(nests, streams, cut, tiling, machine)
    cached = {buffer: width for buffer, width in far.items() if buffer not in bypassed}
    nests = fetch_long_rows(nests, cached, tiling, machine)
    nests = prefetch_during_sums(nests, tiling, machine)

    small = {*kept_tiles, *(local for local, _ in shrunk.values())}
    accesses = ((*nest.loads, *(store.target for store in nest.stores)) for nest in nests)
    uses = [carried, *([x.buffer for x in own] for own in accesses), carried]
    private, scratch = private_memory(
        [[x for x in own if x in small] for own in uses],
        sizes.product(loop.count for loop in tiling.grid),
    )
    nodes = tuple(dict.fromkeys(node for stage in stages for node in stage.nodes))
    fills = frozenset(x.buffer for x in stages if x.is_piece)
    return Kernel(tiling.grid, tiling.tiles, tuple(nests), cycles, nodes, private, scratch, fills)


def _cycles(group: Group, pricing: Pricing) -> Size:
    """One core's time, as a formula that grows with the run-time sizes."""
    scale, per_size = 1 + group.outside / max(1, group.work), defaultdict[Size, float](float)
    for stage in group.stages:
        per_size[stage.points] += pricing.cycles(stage) * scale
    parts = (n * math.ceil(256 * x / max(1, sizes.estimate(n))) for n, x in per_size.items())
    return sum(parts) // 256


def _nest(
    stage: Stage, cut: Cut, tiling: Tiling, shrunk: Shrunk, span: Span | None, machine: Machine
) -> Nest:
    """The stage, restricted to the rows of one tile, with offsets for indices."""
    rows, variables, by_chunk = tiling.rows, cut.variables[stage], cut.by_chunk(stage)
    row_loops = [] if rows.count == 1 else [rows]
    loops: list[Loop] = []
    for loop in stage.loops[by_chunk:]:
        if loop.variable not in variables:
            loops.append(loop)
        elif loop.variable is variables[-1]:
            loops += row_loops
    named, values = _named_by_depth(loops)
    row = rows.start if rows.count == 1 else values.get(rows.variable, rows.variable.size)
    position = sizes.unflatten(tiling.base + row, [v.extent for v in variables])
    values.update(zip(variables, position, strict=True))

    def narrow(loop: Loop, column: Variable | Size | None) -> Loop:
        if span is None or column not in (loop.variable, loop.variable.size):
            return loop
        ends = (tiling.base + rows.start + at for at in (0, rows.count - 1))
        places = (sizes.unflatten(end, [v.extent for v in variables]) for end in ends)
        first, last = ({**values, **dict(zip(variables, x, strict=True))} for x in places)
        return narrowed(loop, span, first, last, tiling.strip)

    if span:
        named = tuple(narrow(loop, values.get(span.column)) for loop in named)

    def localize(expr: Expr) -> Expr:
        if span and isinstance(expr, Fold):
            own = tuple(narrow(loop, span.column) for loop in expr.loops)
            return Fold(expr.kind, own, expr.body, expr.initial, expr.interleaved)
        if not isinstance(expr, Load):
            return expr
        if expr.buffer not in shrunk:
            return Load(expr.buffer, (expr.address,))
        local, place = shrunk[expr.buffer]
        return Load(local, (local.address(place(expr.index, row - rows.start)),))

    if by_chunk:
        fold = stage.value
        assert isinstance(fold, Fold)
        change = Rewriter({**values, stage.variables[0]: tiling.block}, localize)
        target, initial = change.expr(stage.target), fold.initial
        for tile in tiling.tiles:
            # Each tile takes up the chunk's sum where the one before left it.
            is_first = apply("equal", Index(tile.variable.size), Const(0, INT64))
            initial = target if span else apply("where", is_first, initial, target)
        inner = (*row_loops, *fold.loops[1:])
        value: Expr = Fold(fold.kind, inner, change.expr(fold.body), initial, fold.interleaved)
    else:
        change = Rewriter(values, localize)
        target, value = change.expr(stage.target), change.expr(stage.value)
        if span and tiling.strip and isinstance(value, Fold) and span.column not in stage.variables:
            is_first = apply("equal", Index(tiling.strip.start), Const(0, INT64))
            initial = apply("where", is_first, value.initial, target)
            value = Fold(value.kind, value.loops, value.body, initial, False)
    assert isinstance(target, Load)
    lanes = stage.lane is not None and (stage.lane not in variables or bool(row_loops))
    nest = Nest(named, (Store(target.buffer, target.index, value, stage.combine),), lanes)
    if span:
        return nest
    return _join_loops(nest, loops.index(rows) if rows in loops else None, machine)


def _cleared(partial: Nest, tiling: Tiling) -> Nest:
    """Zeros for a chunk's partial sums, in its first tile. Each tile adds only within its span."""
    (store,), (first, *others) = partial.stores, partial.loops
    for tile in tiling.tiles:
        count = first.count * (1 - sizes.minimum(tile.variable.size, 1))
        first = dataclasses.replace(first, count=count)
    zero = Store(store.buffer, store.index, Const(0.0, store.buffer.dtype))
    return Nest((first, *others), (zero,), partial.lanes)


def _named_by_depth(loops: Sequence[Loop]) -> tuple[tuple[Loop, ...], Values]:
    """Nests with like loops then have the very same, and can merge."""
    names = {x: Variable(f"i{at}", x.variable.extent) for at, x in enumerate(loops)}
    renamed = tuple([Loop(name, x.start, x.count, x.typical) for x, name in names.items()])
    return renamed, {x.variable: name.size for x, name in names.items()}


def _join_loops(nest: Nest, rows_at: int | None, machine: Machine) -> Nest:
    """Joins loops where that fills vectors. `rows_at` is the position of the loop over rows."""
    loops, (store,) = list(nest.loops), nest.stores

    def change(values: Values) -> Store:
        new = Rewriter(values)
        index = tuple(map(new.size, store.index))
        return Store(store.buffer, index, new.expr(store.value), store.combine)

    for at in reversed(range(1, len(loops))):
        outer, inner = loops[at - 1 : at + 1]
        lanes = machine.lanes(store.buffer.dtype)
        is_ragged = isinstance(inner.count, int) and inner.count % lanes and inner.count < 4 * lanes
        if at - 1 != rows_at or is_ragged and nest.lanes:
            found = places(scalar.walk([store.value, store.target]))
            if joined := join(outer, inner, found):
                loops[at - 1 : at + 1] = [joined[0]]
                store = change(joined[1])
    if len(loops) == len(nest.loops):
        return nest
    named, values = _named_by_depth(loops)
    return Nest(named, (change(values),), nest.lanes)
