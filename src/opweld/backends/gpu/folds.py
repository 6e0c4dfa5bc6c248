"""Evaluates folds. Each element of a block has an accumulator, and those are combined last."""

from collections.abc import Iterable, Iterator, Sequence

from opweld.backends.gpu import products
from opweld.backends.gpu.instructions import constant, operate, reduce
from opweld.backends.gpu.stepping import Loops, plan, wanted_length
from opweld.backends.gpu.writer import RANK, Block, common_shape
from opweld.ir import scalar
from opweld.ir.scalar import Const, Expr, Fold, Loop
from opweld.ir.sizes import Variable


def outermost_folds(exprs: Iterable[Expr]) -> list[Fold]:
    """The folds in `exprs` that are not in the body of another."""
    found, stack, seen = [], list(exprs)[::-1], set()
    while stack:
        if (expr := stack.pop()) not in seen:
            seen.add(expr)
            found += [expr] if isinstance(expr, Fold) else []
            stack += [expr.initial] if isinstance(expr, Fold) else expr.children
    return found


def room_for_folds(around: Sequence[Loop], exprs: Iterable[Expr]) -> tuple[int, int]:
    """The elements and axes of a block that the loops `around` should leave to folds in `exprs`."""
    folds = list(_folds_along({loop.variable for loop in around}, exprs))
    eager = [
        x.loops[-1] for x in folds if x.loops and (x.interleaved or x.loops[-1].typical is not None)
    ]
    # A product's rows take the room of its columns, and more if they are longer.
    columns = wanted_length(around[-1]) if around else 1
    factors = ((products.block_of_terms(x) or 0) // columns for x in folds)
    return max([1, *map(wanted_length, eager), *factors]), bool(folds)


def _folds_along(variables: set[Variable], exprs: Iterable[Expr]) -> Iterator[Fold]:
    """The folds, at any depth, that differ along `variables`. A fold's own hide those outside."""
    for fold in outermost_folds(exprs):
        if fold.leaves & variables:
            yield fold
            yield from _folds_along(variables - {x.variable for x in fold.loops}, [fold.body])


def evaluate_all(loops: Loops, exprs: Sequence[Expr]) -> list[Block]:
    """Folds with the same loops run together, so they share what they load."""
    values, pending = loops.evaluator.values, outermost_folds(exprs)
    needs = {fold: set(scalar.walk(fold.children)) for fold in pending}
    while pending := [fold for fold in pending if fold not in values]:
        ready = [fold for fold in pending if needs[fold].isdisjoint(pending)]
        if pair := products.factors(loops, ready[0]):
            total = products.write_dot(loops, ready[0], *pair)
            values[ready[0]] = operate(
                loops.f, "add", loops.evaluator.value(ready[0].initial), total
            )
            continue
        first = _signature(loops, ready[0])
        group = [fold for fold in ready if _signature(loops, fold) == first]
        values.update(zip(group, _run(loops, list(map(_flattened, group))), strict=True))
    return list(map(loops.evaluator.value, exprs))


def _signature(loops: Loops, fold: Fold) -> object:
    scope = loops.f.deepest(loops.evaluator.blocks_of(fold.leaves))
    return _flattened(fold).loops, loops.shape_of(fold.leaves), scope


def _flattened(fold: Fold) -> Fold:
    """A fold of like folds as one, so that the threads meet only once."""
    inner = fold.body
    if not isinstance(inner, Fold) or inner.kind != fold.kind:
        return fold
    if inner.initial is not Const(scalar.neutral(fold.kind, fold.dtype), fold.dtype):
        return fold
    both = (*fold.loops, *inner.loops)
    return _flattened(Fold(fold.kind, both, inner.body, fold.initial, inner.interleaved))


def _run(loops: Loops, folds: list[Fold]) -> list[Block]:
    f, evaluator = loops.f, loops.evaluator
    leaves = frozenset().union(*(fold.leaves for fold in folds))
    scope = f.deepest(evaluator.blocks_of(leaves), evaluator.memory.scope)
    taken, bodies = loops.shape_of(leaves), [fold.body for fold in folds]
    room = room_for_folds(folds[0].loops, bodies)
    levels = plan(folds[0].loops, folds[0].interleaved, taken, *room)
    # Most segments end after one step, so accumulators for all its terms would only fill registers.
    is_ragged = any(loop.typical is not None for loop in folds[0].loops)
    loops.has_segments |= is_ragged
    totals = []
    with loops.enter(scope, levels, taken) as inside:
        own = tuple(inside.axes.get(axis, 1) for axis in range(RANK)) if inside.axes else ()
        terms = evaluate_all(loops, list(map(inside.change.expr, bodies)))
        for fold, term in zip(folds, terms, strict=True):
            neutral = constant(f, scalar.neutral(fold.kind, fold.dtype), fold.dtype)
            if mask := evaluator.mask(inside.variables):
                term = operate(f, "where", mask, term, neutral)
            term = f.spread(term, common_shape([term.shape, own]))
            total = term = reduce(f, fold.kind, term, list(inside.axes) if is_ragged else ())
            if inside.scope is not scope:
                total = f.emit(scope, str(f.spread(neutral, term.shape)), term.dtype, term.shape)
                so_far = f.emit(inside.scope, total.name, total.dtype, total.shape)
                more = operate(f, scalar.COMBINERS[fold.kind], so_far, term)
                inside.scope.lines.append(f"{total} = {more}")
            totals.append(total)
    return [
        operate(
            f,
            scalar.COMBINERS[fold.kind],
            evaluator.value(fold.initial),
            reduce(f, fold.kind, total, () if is_ragged else list(inside.axes)),
        )
        for fold, total in zip(folds, totals, strict=True)
    ]
