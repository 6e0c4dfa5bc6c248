"""Takes a tile's long rows a strip of columns at a time, so that they stay in the second cache.

Attention's backward allows that: no column waits for a sum along its row. Each such sum goes on
from the strip before, so its terms keep their order and no bit changes.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Fold
from opweld.ir.sizes import Size
from opweld.schedule.machine import Machine
from opweld.schedule.stages import Span, Stage
from opweld.schedule.tile.spans import UNIT, passed_to


def strip_width(
    stages: Sequence[Stage],
    spans: Mapping[Stage, Span],
    exported: Collection[Buffer],
    height: int,
    machine: Machine,
) -> tuple[int, Size] | None:
    """The columns in a strip and in all, if strips are possible and needed."""
    lengths = {span.column.extent for span in spans.values()}
    if machine.is_gpu or len(lengths) != 1 or not _allow_strips(stages, spans):
        return None
    kept = [x.buffer for x in spans if not sums_columns(x, spans) and x.buffer not in exported]
    column_bytes = max(1, height * sum(x.dtype.itemsize for x in kept))
    (length,) = lengths
    if 2 * column_bytes * sizes.estimate(length) <= machine.level2_bytes:
        return None
    # The products' other operands need room too.
    width = max(2, machine.level2_bytes // 3 // column_bytes // UNIT) * UNIT
    # What has no span is done once for each strip, so it must be little.
    others = sum(sizes.estimate(x.points) for x in stages if x not in spans)
    is_light = others * sizes.estimate(length) <= width * max(
        sizes.estimate(x.points) for x in spans
    )
    return (width, length) if is_light else None


def sums_columns(stage: Stage, spans: Mapping[Stage, Span]) -> bool:
    return stage in spans and spans[stage].column not in stage.variables


def _allow_strips(stages: Sequence[Stage], spans: Mapping[Stage, Span]) -> bool:
    """A stage without a span runs for every strip, and its last run overwrites the others."""
    writes = Counter(stage.buffer for stage in stages)
    earlier: dict[Buffer, Stage] = {}
    # What is right only after the last strip.
    unfinished: set[Stage] = set()
    for stage in stages:
        span, is_sum = spans.get(stage), sums_columns(stage, spans)
        if stage.combine or stage.can_fail or stage.chunk and not span:
            return False
        if is_sum and not _is_plain_product(stage):
            return False
        for load in (x for x in stage.loads if x.buffer in writes):
            writer = earlier.get(load.buffer)
            if writer is None or writer.chunk or writer.is_piece or writes[load.buffer] > 1:
                return False
            if writer in unfinished:
                unfinished.add(stage)
            elif writer in spans and passed_to(writer, load, span) != spans[writer]:
                return False
        if span and stage in unfinished:
            return False
        unfinished.update([stage] * is_sum)
        earlier[stage.buffer] = stage
    return True


def _is_plain_product(stage: Stage) -> bool:
    fold = stage.value
    return (
        isinstance(fold, Fold) and fold.kind == "dot" and len(fold.loops) == 1 and not stage.chunk
    )
