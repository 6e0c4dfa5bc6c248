"""Evaluates folds. Those with the same loops run in one loop, each with its own accumulator."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from opweld.backends.cpu import instructions
from opweld.backends.cpu.expressions import Evaluator, lane_of
from opweld.backends.cpu.prefetching import (
    prefetch_next_rows,
    prefetch_panel,
    prefetch_ranges,
    prefetch_rows,
)
from opweld.backends.cpu.stepping import fitting_lanes, is_regular, step_through
from opweld.backends.cpu.writer import Register, Scope
from opweld.ir import scalar, sizes
from opweld.ir.dtypes import FLOATS
from opweld.ir.scalar import Apply, Expr, Fold, Loop, Rewriter, outside_folds
from opweld.ir.sizes import Size
from opweld.schedule.machine import Machine

# Vector `i` of an interleaved fold goes to accumulator `i % ACCUMULATORS`.
ACCUMULATORS = 4
# This many copies of a body are written instruction by instruction, so that their latencies overlap.
WOVEN = 4
# A product of this many terms pays for being unrolled.
_MANY_TERMS = 16


def evaluate_all(evaluator: Evaluator, exprs: Sequence[Expr]) -> list[Register]:
    run_folds(evaluator, exprs)
    return [evaluator.value(expr) for expr in exprs]


def run_folds(evaluator: Evaluator, exprs: Iterable[Expr]) -> None:
    """Gives a value to each fold in `exprs`."""
    pending = [e for e in outside_folds(exprs) if isinstance(e, Fold) and e not in evaluator.values]
    needs = {fold: set(scalar.walk(fold.children)) for fold in pending}
    while pending := [fold for fold in pending if fold not in evaluator.values]:
        ready = [fold for fold in pending if needs[fold].isdisjoint(pending)]
        first = _signature(evaluator, ready[0])
        group = [fold for fold in ready if _signature(evaluator, fold) == first]
        # The copies of one body come together, so that they are woven with each other.
        group.sort(key=lambda fold: len(needs[fold]))
        run = _interleaved if group[0].interleaved else _sequential
        results = run(evaluator, evaluator.scope_of(group[0].leaves), group)
        evaluator.values.update(zip(group, results, strict=True))


def _signature(evaluator: Evaluator, fold: Fold) -> object:
    lanes = evaluator.environment.target.machine.lanes(fold.dtype) if fold.interleaved else 0
    return fold.loops, lanes, evaluator.scope_of(fold.leaves)


def _combine(evaluator: Evaluator, fold: Fold, a: Register, b: Register) -> Register:
    return instructions.operate(evaluator.f, scalar.COMBINERS[fold.kind], (a, b), fold.dtype)


def _weave(evaluator: Evaluator, bodies: Sequence[Expr]) -> None:
    for exprs in itertools.zip_longest(*(outside_folds([body]) for body in bodies)):
        for expr in filter(None, exprs):
            evaluator.value(expr)


def _woven_values(evaluator: Evaluator, bodies: Sequence[Expr]) -> Iterator[Register]:
    """The next few are computed only when they are asked for, so they wait in no register."""
    run_folds(evaluator, bodies)
    for first in range(0, len(bodies), WOVEN):
        _weave(evaluator, bodies[first : first + WOVEN])
        yield from map(evaluator.value, bodies[first : first + WOVEN])


def _terms_at_once(terms: Loop, accumulators: int, machine: Machine) -> int:
    """In a small register tile, counting the terms one by one takes a fifth of the instructions.

    Only whole tiles over many terms are worth the longer code.
    """
    is_whole = 2 * accumulators >= machine.registers
    is_long = is_regular(terms.count) and terms.estimate() >= _MANY_TERMS
    return 4 if machine.registers < 32 and is_whole and is_long else 1


def _sequential(evaluator: Evaluator, scope: Scope, folds: list[Fold]) -> list[Register]:
    machine = evaluator.environment.target.machine

    def enter(
        scope: Scope, loops: Sequence[Loop], bodies: list[Expr], totals: list[Register], done: Size
    ) -> list[Register]:
        if not loops:
            run_folds(evaluator, bodies)
            sums: list[Register] = []
            for first in range(0, len(folds), WOVEN):
                some = slice(first, first + WOVEN)
                if folds[0].kind != "dot":
                    _weave(evaluator, bodies[some])
                sums += map(add_term, folds[some], bodies[some], totals[some])
            return sums

        is_product = folds[0].kind == "dot" and len(loops) == 1
        copies = _terms_at_once(loops[0], len(folds), machine) if is_product else 1

        def visit(inner: Scope, points: list[Size], totals: list[Register]) -> list[Register]:
            here = done * loops[0].estimate() + points[0] - loops[0].start
            if is_product:
                prefetch_ranges(evaluator, inner, folds[0], here, len(points))
                term = Rewriter({loops[0].variable: points[0]}).expr(bodies[0])
                prefetch_panel(evaluator, inner, folds[0], term)
                prefetch_next_rows(evaluator, inner, folds, points[0], len(points))
            for point in points:
                if loops[0].typical is not None:
                    prefetch_rows(evaluator, inner, loops[0], point, bodies)
                change = Rewriter({loops[0].variable: point})
                rest = [loop.rebuild(change.size) for loop in loops[1:]]
                totals = enter(inner, rest, [change.expr(body) for body in bodies], totals, here)
            return totals

        return step_through(evaluator, scope, loops[0], visit, totals, copies=copies)

    def add_term(fold: Fold, body: Expr, total: Register) -> Register:
        if isinstance(body, Apply) and body.function == "multiply_pairs":
            return instructions.add_pairs(evaluator.f, total, *map(evaluator.value, body.children))
        if fold.kind == "dot" and fold.dtype in FLOATS:
            return evaluator.f.intrinsic("fma", *map(evaluator.value, body.children), total)
        return _combine(evaluator, fold, total, evaluator.value(body))

    initial = []
    for fold in folds:
        lane = lane_of(fold.leaves)
        width = sizes.estimate(lane.extent) if lane else 1
        initial.append(evaluator.f.splat(evaluator.value(fold.initial), width))
    return enter(scope, folds[0].loops, [fold.body for fold in folds], initial, 0)


def _interleaved(evaluator: Evaluator, scope: Scope, folds: list[Fold]) -> list[Register]:
    """The accumulators rotate, and are combined in a way that no rotation changes.

    So the result does not depend on how far the loop is unrolled, or on where its tail begins.
    """
    f, (loop,) = evaluator.f, folds[0].loops
    machine = evaluator.environment.target.machine
    lanes = fitting_lanes(loop.count, machine.lanes(folds[0].dtype))
    depth = 1 if sizes.known_at_most(loop.count, lanes) else ACCUMULATORS
    neutral = [instructions.constant(f, scalar.neutral(x.kind, x.dtype), x.dtype) for x in folds]

    def visit(inner: Scope, points: list[Size], state: list[Register]) -> list[Register]:
        changes = (Rewriter({loop.variable: point}) for point in points)
        bodies = [change.expr(fold.body) for change in changes for fold in folds]
        values = _woven_values(evaluator, bodies)
        for point in points:
            terms, lane = list(itertools.islice(values, len(folds))), lane_of(sizes.leaves(point))
            if lane in evaluator.masks:
                terms = [
                    f.select(evaluator.masks[lane], *x) for x in zip(terms, neutral, strict=True)
                ]
            oldest, state = state[: len(folds)], state[len(folds) :]
            state += [
                f.splat(term, lanes) if total in start else _combine(evaluator, fold, total, term)
                for fold, total, term in zip(folds, oldest, terms, strict=True)
            ]
        return state

    # Unless the loop is unrolled, each fold's accumulators are moved round at every step.
    is_short = len(outside_folds(fold.body for fold in folds)) <= 24 * len(folds)
    copies = ACCUMULATORS if is_short and is_regular(loop.count) else 1
    start = [f.splat(x, lanes) for x in neutral] * depth
    state = step_through(evaluator, scope, loop, visit, start, lanes=lanes, copies=copies)
    results = []
    for number, fold in enumerate(folds):
        combine = functools.partial(_combine, evaluator, fold)
        parts = state[number :: len(folds)]
        while half := len(parts) // 2:
            parts = list(map(combine, parts[:half], parts[half:]))
        (total,) = parts
        while half := total.lanes // 2:
            total = combine(f.shuffle(range(half), total), f.shuffle(range(half, 2 * half), total))
        results.append(combine(evaluator.value(fold.initial), total))
    return results
