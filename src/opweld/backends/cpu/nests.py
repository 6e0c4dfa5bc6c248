"""Emits a nest as register tiles: some vectors of its last loop, by some points of another.

The same mechanism gives matmul its tile, a segment sum its accumulators, and a transposing copy
its square.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opweld.backends import maths
from opweld.backends.cpu.bypassing import can_bypass, store_past_caches
from opweld.backends.cpu.expressions import LARGEST_TABLE, Environment, Evaluator
from opweld.backends.cpu.folds import WOVEN, evaluate_all, run_folds
from opweld.backends.cpu.prefetching import (
    prefetch_meanwhile,
    prefetch_rows,
    ranges_of_tile,
    stream_level,
    tail_accesses,
)
from opweld.backends.cpu.stepping import fitting_lanes, is_regular, step_through
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.transposing import load_transposed, transposed_loads
from opweld.backends.cpu.writer import Register, Scope
from opweld.ir import scalar, sizes
from opweld.ir.dtypes import FLOATS
from opweld.ir.loops import Nest
from opweld.ir.scalar import Expr, Fold, Load, Loop, Rewriter, outside_folds
from opweld.ir.sizes import Atom, Size
from opweld.schedule.cost import LINE_BYTES, has_polynomial, instructions, term_cycles
from opweld.schedule.machine import Machine
from opweld.schedule.stages import reuse_loops

# A fold takes this much of each row in one pass over its terms.
ROW_BYTES = 256
# Summing a row of up to this many terms is mostly a wait for the shuffles at its end.
SHORT_ROW = 64
# A loop of light work over up to this many vectors is mostly its own counting, unless it is unrolled.
_FEW_VECTORS = 16


@dataclass(frozen=True)
class Level:
    loop: Loop
    lanes: int = 1
    copies: int = 1


def emit_nest(environment: Environment, scope: Scope, nest: Nest) -> None:
    evaluator, stores = Evaluator(environment, scope), _with_polynomials(nest, environment.target)
    evaluator.written = {store.buffer for store in nest.stores}
    levels, turned = _plan(nest, environment.target.machine)
    if nest.lanes:
        panel = environment.target.machine.panel(nest.stores[0].buffer.dtype)
        evaluator.is_narrow = sizes.known_at_most(nest.loops[-1].count, panel)
    if nest.ordered and len(levels) == 1 and not nest.lanes:
        return _emit_in_order(evaluator, scope, nest, stores)
    shallow = [e for e in outside_folds(value for _, value in stores) if not isinstance(e, Fold)]
    late = tail_accesses(nest, shallow, environment.target.machine)

    hints, progress = () if nest.meanwhile else nest.prefetches, dict[int, tuple[Size, Size]]()

    def enter(scope: Scope, depth: int, tile: list[dict[Atom, Size]]) -> None:
        if depth == len(levels):
            prefetch_meanwhile(evaluator, scope, nest, progress.values())
            evaluator.ranges = ranges_of_tile(nest, progress.values())
            finish(scope, [Rewriter(point) for point in tile])
            return
        level = levels[depth]

        def visit(inner: Scope, points: list[Size], _: list[Register]) -> list[Register]:
            variable = level.loop.variable
            is_passing = any(outer.lanes > 1 for outer in levels[:depth])
            if is_passing or nest.meanwhile or nest.ranges:
                step, done = level.lanes * level.copies, points[0] - loop.start
                progress[depth] = done // step, sizes.ceil_divide(loop.count, step)
            if is_passing:
                evaluator.passing[depth] = progress[depth]
            if depth == 0 and level.lanes == level.copies == 1 and not nest.ordered:
                accesses = (expr for store in stores for expr in store)
                prefetch_rows(evaluator, inner, level.loop, points[0], accesses)
            enter(inner, depth + 1, [{**old, variable: new} for new in points for old in tile])
            return []

        loop = level.loop.rebuild(Rewriter(tile[0]).size)
        step_through(evaluator, scope, loop, visit, lanes=level.lanes, copies=level.copies)

    def finish(scope: Scope, copies: list[Rewriter]) -> None:
        if nest.ordered:
            evaluator.pinned = {target.buffer: scope for target, _ in stores}
        for load in turned:
            load_transposed(evaluator, [copy.expr(load) for copy in copies])
        for access in late:
            line = LINE_BYTES // access.dtype.itemsize
            places = (copy.size(access.address) for copy in copies)
            for place in dict.fromkeys(x - sizes.terms(x).get((), 0) % line for x in places):
                evaluator.prefetch(scope, access.buffer, place)
        if any(isinstance(expr, Fold) for expr in nest.exprs):
            run_folds(evaluator, [copy.expr(value) for copy in copies for _, value in stores])
        for first in range(0, len(copies), WOVEN):
            woven = copies[first : first + WOVEN]
            for hint in hints:
                cache = stream_level(nest, hint, environment.target.machine)
                for copy in woven[:: _copies_in_line(levels[-1], hint)]:
                    evaluator.prefetch(scope, hint.buffer, copy.size(hint.address), cache)
            for expr in shallow:
                for copy in woven:
                    evaluator.value(copy.expr(expr))
            past = []
            for copy in woven:
                values = evaluate_all(evaluator, [copy.expr(value) for _, value in stores])
                for store, value in zip(nest.stores, values, strict=True):
                    target = store.target.rebuild(copy.expr, copy.size)
                    if store.bypasses_caches and not turned and can_bypass(evaluator, target):
                        past.append((target, value))
                    else:
                        evaluator.store(scope, target, value)
            store_past_caches(evaluator, scope, past)

    enter(scope, 0, [{}])


def _with_polynomials(nest: Nest, target: Target) -> list[tuple[Load, Expr]]:
    expand = Rewriter(rule=functools.partial(maths.expand_on_cpu, "avx512f" in target.features))
    return [(store.target, expand.expr(store.new_value)) for store in nest.stores]


def _copies_in_line(level: Level, access: Load) -> int:
    """How many vectors side by side lie in one cache line."""
    return max(1, LINE_BYTES // (level.lanes * access.dtype.itemsize)) if level.lanes > 1 else 1


def _emit_in_order(
    evaluator: Evaluator, scope: Scope, nest: Nest, stores: Sequence[tuple[Load, Expr]]
) -> None:
    """One point after another. A buffer of one number stays in a register meanwhile."""
    (loop,), counters = nest.loops, [target for target, _ in stores if not target.buffer.shape]

    def visit(inner: Scope, points: list[Size], state: list[Register]) -> list[Register]:
        change = Rewriter({loop.variable: points[0]})
        evaluator.pinned = {target.buffer: inner for target, _ in stores}
        evaluator.values.update(zip(counters, state, strict=True))
        for hint in nest.prefetches:
            evaluator.prefetch(inner, hint.buffer, change.size(hint.address), level=1)
        values = {target: evaluator.value(change.expr(value)) for target, value in stores}
        for target, value in values.items():
            if target not in counters:
                evaluator.store(inner, target.rebuild(change.expr, change.size), value)
        return [values[target] for target in counters]

    start = [evaluator.load_at(target.buffer, 0) for target in counters]
    for target, end in zip(
        counters, step_through(evaluator, scope, loop, visit, start), strict=True
    ):
        evaluator.store(scope, target, end)


def _plan(nest: Nest, machine: Machine) -> tuple[list[Level], Sequence[Load]]:
    """The loops from the outside in, and the loads to be read across and then transposed."""
    levels = [Level(loop) for loop in nest.loops]
    if not nest.lanes:
        if levels and _sums_short_rows(nest):
            levels[-1] = Level(nest.loops[-1], 1, _even(nest.loops[-1].count, WOVEN))
        return levels, ()
    *outer, last = levels
    floats = [expr.dtype for expr in nest.exprs if expr.dtype in FLOATS]
    widest = max(floats or [s.buffer.dtype for s in nest.stores], key=lambda d: d.itemsize)
    lanes = fitting_lanes(last.loop.count, machine.lanes(widest))
    vectors = sizes.ceil_divide(last.loop.count, lanes)
    folds = [
        e for e in outside_folds(s.value for s in nest.stores) if isinstance(e, Fold) and e.loops
    ]
    is_chain = is_regular(last.loop.count) and 10 < instructions(nest.exprs) < 128
    copies = WOVEN if is_chain else 1
    if outer and instructions(nest.exprs) <= 10 and vectors in range(2, _FEW_VECTORS + 1):
        copies = _even(vectors, WOVEN)
    if nest.stores[0].combine and last.loop.count == 3 and not folds:
        # A load waits long for a masked store, and forces come to one atom many times in a row.
        return [*outer, Level(last.loop, 1, 3)], ()
    if nest.ordered or nest.stores[0].combine:
        return [*outer, Level(last.loop, lanes, 1 if nest.ordered else copies)], ()

    if not folds and _mostly_gathers(nest):
        return [*outer, Level(last.loop, 1, WOVEN)], ()
    if not folds:
        for level in reversed(outer):
            is_free = level.loop.variable not in sizes.leaves(last.loop.count)
            if is_free and (turned := transposed_loads(nest, level.loop, lanes)):
                others = [x for x in outer if x is not level]
                return [*others, Level(last.loop, lanes), Level(level.loop, 1, lanes)], turned
        return [*outer, Level(last.loop, lanes, copies)], ()

    def across(most: int) -> Level:
        return Level(last.loop, lanes, min(most, vectors) if isinstance(vectors, int) else most)

    if folds[0].kind == "dot":
        # The panel stays in cache while all the rows pass by it.
        panel, rows = across(machine.tile_vectors), reuse_loops(nest.loops, folds[0])
        batch = [level for level in outer if level.loop not in rows]
        return [*batch, panel, *_stack(rows, _tile_height(rows, panel.copies, machine))], ()
    # Folds over different loops run one after the other.
    together = max(Counter(fold.loops for fold in folds).values())
    accumulators = max(1, min(8, max(12, machine.registers // 2) // together))
    if machine.registers < 32 and has_polynomial(scalar.walk(fold.body for fold in folds)):
        # Their woven copies leave no registers for more sums.
        accumulators = min(accumulators, WOVEN)
    row = across(_even(vectors, min(ROW_BYTES // machine.vector_bytes, accumulators)))
    bounds = [size for fold in folds for x in fold.loops for size in (x.start, x.count)]
    if not outer or any(outer[-1].loop.variable in sizes.leaves(x) for x in bounds):
        return [*outer, row], ()
    return [*outer[:-1], *_stack([outer[-1].loop], accumulators // row.copies), row], ()


def _sums_short_rows(nest: Nest) -> bool:
    """Whether it has one or two such sums for each of a known number of rows, as over heads."""
    folds = [x for x in nest.exprs if isinstance(x, Fold)]
    are_short = (x.interleaved and sizes.known_at_most(x.loops[0].count, SHORT_ROW) for x in folds)
    is_free = not (nest.ordered or nest.stores[0].combine)
    return (
        is_free and isinstance(nest.loops[-1].count, int) and 0 < len(folds) <= 2 and all(are_short)
    )


def _tile_height(rows: Sequence[Loop], vectors: int, machine: Machine) -> int:
    """Where the rows are counted at run time, those that fill no register tile go one by one."""
    most = machine.tile_rows(vectors)
    if not rows or isinstance(rows[-1].count, int):
        return most
    usual = rows[-1].estimate()
    if usual > 8 * most and not sizes.known_at_most(rows[-1].count, usual):
        return most

    def cycles(height: int) -> float:
        whole, rest = divmod(usual, height)
        return whole * term_cycles(height, vectors, machine) + rest * term_cycles(
            1, vectors, machine
        )

    return min(range(most, 0, -1), key=cycles)


def _mostly_gathers(nest: Nest) -> bool:
    """A vector gather is slower than scalar loads, so it needs arithmetic to make up for it."""
    lane = nest.loops[-1].variable
    gathers = [
        x
        for x in nest.exprs
        if isinstance(x, Load)
        and x.children
        and sizes.stride(x.address, lane) is None
        and not sizes.known_at_most(sizes.product(x.buffer.shape), LARGEST_TABLE)
    ]
    return bool(gathers) and instructions(x for x in nest.exprs if not isinstance(x, Load)) <= len(
        gathers
    )


def _stack(loops: Sequence[Loop], height: int) -> list[Level]:
    """Makes a tile of up to `height` points from the innermost loops, in pieces of like size."""
    levels = []
    for loop in reversed(loops):
        copies = _even(loop.count, height)
        levels.append(Level(loop, 1, copies))
        height = height // copies if loop.count == copies else 1
    return levels[::-1]


def _even(count: Size, most: int) -> int:
    """The size of the fewest like pieces of `count`."""
    return math.ceil(count / math.ceil(count / most)) if isinstance(count, int) and count else most
