"""Evaluates folds. Each element of a block has an accumulator, and those are combined last."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opweld.backends.gpu.instructions import constant, operate, reduce
from opweld.backends.gpu.stepping import Loops, plan, wanted_length
from opweld.backends.gpu.writer import RANK, Block, Function, Scope, common_shape
from opweld.ir import scalar
from opweld.ir.loops import Kernel, Store
from opweld.ir.scalar import Apply, Buffer, Const, Expr, Fold, Load, Loop
from opweld.ir.sizes import Variable


class RunningSum(NamedTuple):
    """A fold's accumulators, which are still to be combined along `axes`."""

    kind: str
    parts: Block
    axes: tuple[int, ...]

    def result(self, f: Function) -> Block:
        return reduce(f, self.kind, self.parts, self.axes)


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
    return max([1, *map(wanted_length, eager)]), bool(folds)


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
    f, totals = loops.f, _accumulate(loops, folds)
    return [
        operate(f, scalar.COMBINERS[x.kind], loops.evaluator.value(x.initial), total.result(f))
        for x, total in zip(folds, totals, strict=True)
    ]


def _accumulate(loops: Loops, folds: list[Fold]) -> list[RunningSum]:
    f, evaluator = loops.f, loops.evaluator
    leaves = frozenset().union(*(fold.leaves for fold in folds))
    scope = f.deepest(evaluator.blocks_of(leaves), evaluator.memory.scope)
    taken, bodies = loops.shape_of(leaves), [fold.body for fold in folds]
    room = room_for_folds(folds[0].loops, bodies)
    levels = plan(folds[0].loops, folds[0].interleaved, taken, *room)
    # Most segments end after one step, so accumulators for all its terms would only fill registers.
    is_ragged = any(loop.typical is not None for loop in folds[0].loops)
    totals = []
    with loops.enter(scope, levels, taken) as inside:
        own = tuple(inside.axes.get(axis, 1) for axis in range(RANK)) if inside.axes else ()
        terms = evaluate_all(loops, list(map(inside.change.expr, bodies)))
        for fold, term in zip(folds, terms, strict=True):
            if mask := evaluator.mask(inside.variables):
                term = operate(f, "where", mask, term, scalar.neutral(fold.kind, fold.dtype))
            term = f.spread(term, common_shape([term.shape, own]))
            term = reduce(f, fold.kind, term, list(inside.axes) if is_ragged else ())
            total = _over_steps(f, fold.kind, term, scope, inside.scope)
            totals.append(RunningSum(fold.kind, total, () if is_ragged else tuple(inside.axes)))
    return totals


def _over_steps(f: Function, kind: str, term: Block, outer: Scope, inner: Scope) -> Block:
    """Combines what `term` is in each step of the loops between two scopes."""
    if inner is outer:
        return term
    neutral = constant(f, scalar.neutral(kind, term.dtype), term.dtype)
    total = f.emit(outer, str(f.spread(neutral, term.shape)), term.dtype, term.shape)
    so_far = f.emit(inner, total.name, total.dtype, total.shape)
    inner.lines.append(f"{total} = {operate(f, scalar.COMBINERS[kind], so_far, term)}")
    return total


def running_sums(kernel: Kernel) -> set[Buffer]:
    """The partial sums of a chunk, which each tile adds to and nothing else in the kernel reads."""
    found = {x.buffer: x for nest in kernel.nests for x in nest.stores if _is_resumed(x)}
    exprs = (
        x.value.body if isinstance(x.value, Fold) and found.get(x.buffer) is x else x.new_value
        for nest in kernel.nests
        for x in nest.stores
    )
    read = {x.buffer for x in scalar.walk(exprs) if isinstance(x, Load)}
    return found.keys() - read - kernel.private.keys()


def _is_resumed(store: Store) -> bool:
    match store.value:
        case Fold(initial=Apply("where", (_, first, target))) as fold if target is store.target:
            return first is Const(scalar.neutral(fold.kind, fold.dtype), fold.dtype)
    return False


def keep_running(loops: Loops, fold: Expr) -> RunningSum:
    """The accumulators of one of `running_sums` last through all tiles, so threads meet only once."""
    assert isinstance(fold, Fold)
    (total,) = _accumulate(loops, [_flattened(fold)])
    scopes = loops.f.root, loops.evaluator.memory.scope
    return total._replace(parts=_over_steps(loops.f, fold.kind, total.parts, *scopes))
