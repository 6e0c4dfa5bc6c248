"""Fetches the rows of the next tile while the products of the present one run.

A product works from cache for long, and the nests between products wait for their rows. So the
products ask for those rows, at an even pace and each for a share that matches its time.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT32
from opweld.ir.loops import Nest
from opweld.ir.scalar import Buffer, Fold, Load, Loop, Rewriter, computed_in, walk
from opweld.ir.sizes import Size, Variable
from opweld.schedule.cost import LINE_BYTES, is_unforeseen
from opweld.schedule.machine import Machine
from opweld.schedule.tile.tiling import Tiling

# A row is asked for in up to this many steps, since the cache waits for only a few lines at a time.
_MOST_STEPS = 4
# A longer row would hold a register tile up, and is left to `lookahead`.
MOST_LINES = 16


class Row(NamedTuple):
    """So many adjacent elements from `first`, which depends on the tiling's row."""

    first: Load
    width: int

    @property
    def starts(self) -> range:
        """One for each of its lines. A row that is no whole number of them may touch one more."""
        line = LINE_BYTES // self.first.dtype.itemsize
        return range(0, self.width + line * bool(self.width % line), line)


def fetch_during_products(
    nests: Sequence[Nest], streams: Mapping[Buffer, Size], tiling: Tiling, machine: Machine
) -> list[Nest] | None:
    """`streams` has the length of each one's rows. None if products would take less time than they."""
    times, height = [product_cycles(nest, machine) for nest in nests], tiling.height
    if not any(times) or tiling.strip or not isinstance(height, int):
        return None
    # The pace is set now, from the likely lengths of the loops. Those of a span or a short tile mislead.
    if 2 * tiling.rows.estimate() < height or any(map(_has_loaded_length, nests)):
        return None
    written, row = {x.buffer for nest in nests for x in nest.stores}, tiling.rows.variable
    rows = [
        Row(Load(buffer, ((tiling.base + row.size) * width,)), sizes.estimate(width))
        for buffer, width in streams.items()
    ]
    rows += (x for nest in nests for x in _gathered_rows(nest, tiling.rows, written, machine))
    rows = [
        x
        for x in dict.fromkeys(rows)
        if len(x.starts) <= MOST_LINES and tiling.is_small(x.first.buffer, x.width, machine)
    ]
    lines = tiling.rows.estimate() * sum(len(x.starts) for x in rows)
    if not rows or sum(times) < lines * LINE_BYTES / machine.bandwidths[-1]:
        return None

    parts = min(_MOST_STEPS, max(len(x.starts) for x in rows))
    step = Variable("step", parts * height)
    ahead = Rewriter({row: tiling.rows.start + tiling.rows.count + step.size // parts})
    hints = []
    for x in rows:
        count, start = -(-len(x.starts) // parts), ahead.size(x.first.address)
        for at in range(count):
            offset = sizes.minimum((step.size % parts * count + at) * x.starts.step, x.width - 1)
            hints.append(Load(x.first.buffer, (start + offset,)))
    result = list(nests)
    for at, nest in enumerate(nests):
        first, end = (int(parts * height * sum(times[:n]) / sum(times)) for n in (at, at + 1))
        if first < end:
            share = Loop(step, first, end - first)
            result[at] = dataclasses.replace(nest, prefetches=tuple(hints), meanwhile=share)
    return result


def product_cycles(nest: Nest, machine: Machine) -> float:
    """The least time of its products."""
    products = (x for x in nest.exprs if isinstance(x, Fold) and x.kind == "dot" and nest.lanes)
    terms = sum(math.prod(loop.estimate() for loop in (*nest.loops, *x.loops)) for x in products)
    return terms / machine.lanes(FLOAT32) / machine.multiply_adds


def _has_loaded_length(nest: Nest) -> bool:
    """Whether it is a product whose size the data decide."""
    products = [x for x in nest.exprs if isinstance(x, Fold) and x.kind == "dot"]
    return any(computed_in(loop.count) for x in products for loop in (*nest.loops, *x.loops))


def _gathered_rows(
    nest: Nest, rows: Loop, written: Collection[Buffer], machine: Machine
) -> Iterator[Row]:
    """What a nest over the tile's rows gathers for each, by an index that is there from the start."""
    if not nest.loops or (nest.loops[0].start, nest.loops[0].count) != (rows.start, rows.count):
        return
    own, *inner = nest.loops
    in_folds = {loop.variable for x in nest.exprs if isinstance(x, Fold) for loop in x.loops}
    # An index is really loaded, so it must not be one past the last row's.
    last = sizes.minimum(rows.variable.size, rows.variable.extent - 1)
    at_start = Rewriter({own.variable: last, **{loop.variable: loop.start for loop in inner}})
    for x in nest.loads:
        if x.buffer in written or in_folds & x.leaves or not is_unforeseen(x, written, machine):
            continue
        steps = [sizes.stride(x.address, loop.variable) for loop in inner]
        if None in steps or not any(own.variable in y.leaves for y in walk(x.children)):
            continue
        spans = ((step or 0) * (loop.count - 1) for step, loop in zip(steps, inner, strict=True))
        width = 1 + sizes.estimate(sum(spans))
        if 2 * width * x.dtype.itemsize >= LINE_BYTES:
            yield Row(Load(x.buffer, (at_start.size(x.address),)), width)
