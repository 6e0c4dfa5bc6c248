"""Prefetches what the hardware cannot foresee: gathered rows, and a matmul's next panel."""

import math
from collections.abc import Collection, Iterable, Sequence

from opweld.backends.cpu.expressions import Evaluator, Lane, lane_of
from opweld.backends.cpu.writer import Scope
from opweld.ir import sizes
from opweld.ir.loops import Nest
from opweld.ir.scalar import Apply, Buffer, Expr, Fold, Load, Loop, Rewriter, walk
from opweld.ir.sizes import Size, Variable
from opweld.schedule.cost import LINE_BYTES, is_far, is_unforeseen
from opweld.schedule.machine import Machine

# How many rows ahead to fetch, for each level of cache. Rows that pass through a polynomial take
# long, so the second number of them covers the wait.
_LOOKAHEADS = {1: (40, 16), 2: (24, 10)}
# The most that is fetched of each row.
MOST_LINES = 8
# A product of this many terms lasts as long as a fetch from memory.
LONG_PRODUCT = 32
# A pace is counted in so many parts of a step. More steps than the most would hold a register tile up.
_FRACTIONS, _MOST_STEPS = 64, 8


def prefetch_panel(evaluator: Evaluator, scope: Scope, product: Fold, term: Expr) -> None:
    """Asks for the next panel from end to end while the register tiles pass by the present one.

    At that even pace, memory is never waited for.
    """
    machine, last = evaluator.environment.target.machine, product.loops[-1].variable
    places, counts = [[x[at] for x in evaluator.passing.values()] for at in (0, 1)]
    tile, tiles = sizes.flatten(places, counts), max(1, sizes.estimate(sizes.product(counts)))
    for whole, here in zip(product.body.children, term.children, strict=True):
        if not (isinstance(whole, Load) and isinstance(here, Load) and lane_of(whole.leaves)):
            continue
        width = machine.panel(whole.dtype)
        start = sizes.substitute(whole.address, {x.variable: x.start for x in product.loops})
        done = sizes.exact_quotient(here.address - start, width)
        is_panel = sizes.stride(whole.address, last) == width
        if is_panel and done is not None and is_far(whole.buffer, machine):
            terms = sizes.product(loop.count for loop in product.loops)
            pace = min(-(-width // tiles), LINE_BYTES // whole.dtype.itemsize)
            evaluator.prefetch(
                scope, here.buffer, start + width * terms + pace * (tile * terms + done)
            )


def prefetch_meanwhile(
    evaluator: Evaluator, scope: Scope, nest: Nest, progress: Collection[tuple[Size, Size]]
) -> None:
    """One register tile's share of the nest's hints. `progress` has each loop's position and count."""
    if (loop := nest.meanwhile) is None:
        return
    tile, tiles = _tile_number(progress)
    pace = -(-_FRACTIONS * loop.estimate() // tiles)
    first = evaluator.counter(evaluator.index(tile * pace // _FRACTIONS), loop.variable.extent)
    for at in range(min(-(-pace // _FRACTIONS), _MOST_STEPS)):
        change = Rewriter({loop.variable: loop.start + first + at})
        for hint in nest.prefetches:
            evaluator.prefetch(scope, hint.buffer, change.size(hint.address))


def ranges_of_tile(
    nest: Nest, progress: Collection[tuple[Size, Size]]
) -> list[tuple[Buffer, Size, int]]:
    """One register tile's part of each of the nest's `ranges`."""
    if not nest.ranges:
        return []
    tile, tiles = _tile_number(progress)
    shares = ((x, -(-count // tiles)) for x, count in nest.ranges)
    return [(x.buffer, x.address + tile * share, share) for x, share in shares]


def prefetch_ranges(
    evaluator: Evaluator, scope: Scope, product: Fold, done: Size, step: int
) -> None:
    """Asks for the part of the tile's ranges that goes with `step` terms, after `done` others."""
    terms = max(1, math.prod(loop.estimate() for loop in product.loops))
    for buffer, start, count in evaluator.ranges:
        pace = -(-count // terms)
        for at in range(0, pace * step, LINE_BYTES // buffer.dtype.itemsize):
            evaluator.prefetch(scope, buffer, start + pace * done + at)


def _tile_number(progress: Collection[tuple[Size, Size]]) -> tuple[Size, int]:
    """That of the present register tile, and how many there are likely to be."""
    places, counts = zip(*progress, strict=True)
    tile, tiles = sizes.flatten(places, counts), max(1, sizes.estimate(sizes.product(counts)))
    return sizes.substitute(tile, {x: 0 for x in sizes.leaves(tile) if isinstance(x, Lane)}), tiles


def stream_level(nest: Nest, hint: Load, machine: Machine) -> int:
    """The cache for a later tile's rows, which must not push out the present tile."""
    tile_bytes = math.prod(loop.estimate() for loop in nest.loops) * hint.dtype.itemsize
    return 1 if machine.prefetches_near and 8 * tile_bytes <= machine.level1_bytes else 2


def prefetch_next_rows(
    evaluator: Evaluator, scope: Scope, products: Sequence[Fold], point: Size, count: int
) -> None:
    """A narrow product reads its rows only once. While it sums `count` terms, the next tile's come."""
    machine, (terms, *others) = evaluator.environment.target.machine, products[0].loops
    rows = [x for x in dict.fromkeys(_factors(products)) if not lane_of(x.leaves)]
    first = rows[0] if rows and not others else None
    if not isinstance(first, Load) or not evaluator.is_narrow or not is_far(first.buffer, machine):
        return
    if sizes.stride(first.address, terms.variable) == 1 and not first.children:
        start = sizes.substitute(first.address, {terms.variable: 0})
        ahead = start + len(rows) * (2 * terms.count + point)
        for at in range(0, len(rows) * count, LINE_BYTES // first.dtype.itemsize):
            evaluator.prefetch(scope, first.buffer, ahead + at)


def _factors(products: Sequence[Fold]) -> Iterable[Expr]:
    return (x for product in products for x in product.body.children)


def tail_accesses(nest: Nest, tail: Iterable[Expr], machine: Machine) -> list[Load]:
    """What a register tile will load and store once its product is summed, if that is far away.

    Sums that it goes on from are needed at once, so it asks for those of the next panel.
    """
    products = [x for x in nest.exprs if isinstance(x, Fold) and x.kind == "dot"]
    terms = sum(math.prod(loop.estimate() for loop in x.loops) for x in products)
    if terms < LONG_PRODUCT or not nest.lanes:
        return []
    targets = (x.target for x in nest.stores if not x.bypasses_caches)
    accesses = (*(x for x in tail if isinstance(x, Load)), *targets)
    first = set(walk(x.initial for x in products))
    return [
        Load(x.buffer, (x.address + machine.panel(x.dtype),)) if x in first else x
        for x in dict.fromkeys(accesses)
        if is_far(x.buffer, machine) and sizes.stride(x.address, nest.loops[-1].variable) == 1
    ]


def prefetch_rows(
    evaluator: Evaluator, scope: Scope, loop: Loop, point: Size, exprs: Iterable[Expr]
) -> None:
    """At `point` of `loop`, asks for the rows that `exprs` will gather some points later."""
    variable, environment = loop.variable, evaluator.environment
    lines: dict[tuple[Buffer, Size], None] = {}
    parts = walk(exprs)
    gathers = [x for x in parts if isinstance(x, Load) and x.children]
    is_slow = any(isinstance(x, Apply) and x.function == "fma" for x in parts)
    level = 1 if environment.target.machine.prefetches_near else 2
    distance = _LOOKAHEADS[level][is_slow]
    # An index that is itself gathered has to arrive before the row that it names can be asked for.
    indices = set(walk(child for x in gathers for child in x.children))
    for load in gathers:
        if not is_unforeseen(load, evaluator.written, environment.target.machine):
            continue
        sources = [x for x in walk(load.children) if isinstance(x, Load)]
        # An index that this kernel makes is there only as far as the loop itself reads it.
        is_settled = all(x.buffer in environment.settled for x in sources)
        end = variable.extent if is_settled else loop.start + loop.count
        ahead = sizes.minimum(point + distance * (1 + (load in indices)), end - 1)
        inner = {x for x in load.leaves - {variable} if isinstance(x, Variable)}
        inner -= evaluator.variables.keys()
        if not any(variable in x.leaves for x in sources) or any(inner & x.leaves for x in sources):
            continue
        steps = (sizes.stride(load.address, x) for x in inner)
        span = sum(
            sizes.estimate((s or 0) * (x.extent - 1)) for s, x in zip(steps, inner, strict=True)
        )
        first = Rewriter({**dict.fromkeys(inner, 0), variable: ahead}).size(load.address)
        step = LINE_BYTES // load.dtype.itemsize
        first -= sizes.terms(first).get((), 0) % step  # Vectors side by side share a line.
        lines.update(
            ((load.buffer, first + at), None) for at in range(0, span + 1, step)[:MOST_LINES]
        )
    for buffer, address in lines:
        evaluator.prefetch(scope, buffer, address, level)
