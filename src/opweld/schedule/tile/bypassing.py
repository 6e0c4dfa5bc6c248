"""Sends large results straight to memory, past the caches.

A plain store first fetches its line, which nearly doubles the time of a copy. That is wasted on a
result that would leave the caches before the next kernel reads it.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from opweld.ir import sizes
from opweld.ir.loops import Nest, Store
from opweld.ir.scalar import Buffer, Expr, Fold, Load, Rewriter
from opweld.ir.sizes import Size
from opweld.schedule.cost import LINE_BYTES, instructions, is_large
from opweld.schedule.machine import Machine
from opweld.schedule.tile.tiling import Tiling

# The share of the last cache that one kernel's data can count on. It is less for a result that no
# kernel reads: its memory is new, so no line of it is in the cache from the call before.
_CACHE_SHARE, _UNREAD_SHARE = 0.75, 0.5
# With this many instructions between its stores, a nest does not wait for them.
_SPACING = 12
# In a run of this many lines, a part of one at the end does no harm.
_MANY_LINES = 16


def results_to_bypass(
    nests: Sequence[Nest],
    exported: Collection[Buffer],
    unread: Collection[Buffer],
    widths: Mapping[Buffer, Size],
    tiling: Tiling,
    work: float,
    machine: Machine,
) -> set[Buffer]:
    """`widths` has the rows' length in each stream. The kernel's instructions take `work` cycles."""
    writes = Counter(store.buffer for nest in nests for store in nest.stores)
    first_reads = {x.buffer: at for at, nest in reversed([*enumerate(nests)]) for x in nest.loads}
    large = {x for x in (*writes, *first_reads) if is_large(x, machine)}
    moved = sum(x.likely_bytes for x in large)
    if machine.is_gpu or moved <= _UNREAD_SHARE * machine.level3_bytes:
        return set()
    wanted = exported if moved > _CACHE_SHARE * machine.level3_bytes else unread
    # Long arithmetic hides a prefetch of the results, but not a burst of these stores.
    may_burst = work < 2 * moved / machine.bandwidths[-1]

    def can_keep_tile(nest: Nest, buffer: Buffer) -> bool:
        """A piece of a concatenation would leave gaps in it."""
        width, points = widths.get(buffer, 0), sizes.product(loop.count for loop in nest.loops)
        return points == tiling.rows.count * width and tiling.is_small(buffer, width, machine)

    return {
        buffer
        for at, nest in enumerate(nests)
        for store in nest.stores
        if (buffer := store.buffer) in large and buffer in wanted and writes[buffer] == 1
        if buffer not in first_reads or first_reads[buffer] > at and can_keep_tile(nest, buffer)
        if _fills_lines(nest, store) and (may_burst or _is_busy(nest))
    }


def bypass_caches(
    nests: Sequence[Nest],
    results: Collection[Buffer],
    widths: Mapping[Buffer, Size],
    tiling: Tiling,
) -> tuple[list[Nest], list[Buffer]]:
    """The nests, and a tile for each result that they read back."""
    if not results:
        return list(nests), []
    read = (x.buffer for nest in nests for x in nest.loads if x.buffer in results)
    tiles = {x: Buffer(x.name, (tiling.height * widths[x],), x.dtype) for x in dict.fromkeys(read)}

    def in_tile(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.buffer not in tiles:
            return expr
        start = (tiling.base + tiling.rows.start) * widths[expr.buffer]
        return Load(tiles[expr.buffer], (expr.address - start,))

    def changed(store: Store) -> list[Store]:
        index, value = tuple(map(change.size, store.index)), change.expr(store.value)
        stores = [Store(store.buffer, index, value, store.combine, store.buffer in results)]
        if isinstance(copy := change.expr(store.target), Load) and store.buffer in tiles:
            stores.append(Store(copy.buffer, copy.index, value))
        return stores

    change = Rewriter(rule=in_tile)
    return [
        dataclasses.replace(
            nest,
            loops=tuple(loop.rebuild(change.size) for loop in nest.loops),
            stores=tuple(x for store in nest.stores for x in changed(store)),
        )
        for nest in nests
    ], list(tiles.values())


def _fills_lines(nest: Nest, store: Store) -> bool:
    """Whether it writes whole cache lines, from end to end. A part of one would be slow."""
    if not nest.lanes or nest.ordered or store.combine:
        return False
    last, line = nest.loops[-1], LINE_BYTES // store.buffer.dtype.itemsize
    if sizes.stride(store.target.address, last.variable) != 1:
        return False
    first = sizes.substitute(store.target.address, {last.variable: last.start})
    is_whole = sizes.exact_quotient(last.count, line) is not None
    is_long = last.estimate() >= _MANY_LINES * line
    return (is_whole or is_long) and sizes.exact_quotient(first, line) is not None


def _is_busy(nest: Nest) -> bool:
    return instructions(nest.exprs) >= _SPACING or any(isinstance(x, Fold) for x in nest.exprs)
