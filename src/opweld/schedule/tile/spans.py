"""Narrows a kernel's loops to the span of columns that a tile's rows can see, as under a mask.

A fold that has a span skips the other terms. A stage that only such folds read then skips them too.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from opweld.ir import sizes
from opweld.ir.dtypes import INT64
from opweld.ir.scalar import Buffer, Const, Expr, Load, Loop, Rewriter, apply, as_size, cast
from opweld.ir.sizes import Size, Variable
from opweld.schedule.fuse.rows import Cut
from opweld.schedule.stages import Span, Stage
from opweld.schedule.tile.tiling import Strip

# Spans start and end at multiples of 2**_BITS, so that each term stays in its lane and its panel.
_BITS = 6
UNIT = 1 << _BITS


def find_spans(
    stages: Sequence[Stage], cut: Cut, exported: Collection[Buffer]
) -> dict[Stage, Span]:
    spans: dict[Stage, Span] = {}
    if not any(stage.span for stage in stages):
        return spans
    reads: dict[Buffer, list[tuple[Stage, Load]]] = defaultdict(list)
    for stage in reversed(stages):
        span = stage.span
        if not (span or stage.buffer in exported or stage.combine or stage.chunk or stage.can_fail):
            wanted = {passed_to(stage, load, spans.get(x)) for x, load in reads[stage.buffer]}
            span = wanted.pop() if len(wanted) == 1 else None
        if span and _suits(span, stage, cut):
            spans[stage] = span
        for load in stage.loads:
            reads[load.buffer].append((stage, load))
    return spans


def passed_to(writer: Stage, load: Load, span: Span | None) -> Span | None:
    """A reader's span, in the variables of the stage that writes what it loads."""
    if span is None:
        return None
    own = {at: variable for variable, at in writer.coordinates(load.index).items()}
    used = {span.column, span.row, *span.starts.leaves, *span.stops.leaves}
    names = {x: own.get(x.size) for x in used if isinstance(x, Variable)}
    column, row = names[span.column], names[span.row]
    if not (column and row and all(y and y.extent == x.extent for x, y in names.items())):
        return None
    change = Rewriter({x: y.size for x, y in names.items() if y})
    return Span(column, row, change.expr(span.starts), change.expr(span.stops))


def _suits(span: Span, stage: Stage, cut: Cut) -> bool:
    """A tile must be rows on end, inside the other loops that the span depends on."""
    rows = cut.variables[stage]
    if rows[-1:] != (span.row,) or len(rows) > 1 and cut.period != span.row.extent:
        return False
    if cut.by_chunk(stage):
        inside = [variable for variable in stage.variables[1:] if variable not in rows]
    else:
        inside = stage.variables[stage.variables.index(span.row) + 1 :]
    is_free = span.column in stage.variables
    return (not is_free or span.column in inside) and all(
        end.leaves.isdisjoint(inside) for end in (span.starts, span.stops)
    )


def narrowed(
    loop: Loop,
    span: Span,
    first: Mapping[Variable, Size],
    last: Mapping[Variable, Size],
    strip: Strip | None,
) -> Loop:
    """The part of `loop` that a tile needs, given the variables in its first and its last row."""
    unit, length = UNIT, span.column.extent
    start = _units(Rewriter(first).expr(span.starts), 0)
    stop = _units(Rewriter(last).expr(span.stops), unit - 1)
    typical = max(1, loop.estimate() // 2)
    if strip:
        start = sizes.maximum(start, strip.start // unit)
        stop, typical = sizes.minimum(stop, (strip.start + strip.width) // unit), strip.width // 2
    whole_units = sizes.exact_quotient(length, unit)
    if whole_units is not None and (loop.start, loop.count) == (0, length):
        count = sizes.maximum(sizes.minimum(stop, whole_units) - start, 0)
        return Loop(loop.variable, unit * start, unit * count, typical)
    start = unit * start if loop.start == 0 else sizes.maximum(unit * start, loop.start)
    stop = sizes.minimum(unit * stop, loop.start + loop.count)
    return Loop(loop.variable, start, sizes.maximum(stop - start, 0), typical)


def _units(end: Expr, rounding: int) -> Size:
    held = apply("maximum", cast(end, INT64), Const(0, INT64))
    rounded = apply("add", held, Const(rounding, INT64)) if rounding else held
    return as_size(apply("shift_right", rounded, Const(_BITS, INT64)))
