"""Merges the nests of one kernel that have the same loops."""

from collections.abc import Collection, Sequence

from opweld.ir.loops import Nest, Store
from opweld.ir.scalar import Buffer, Expr, Fold, Load, Rewriter
from opweld.schedule.stages import cost

# Past this many instructions a nest runs out of registers. A matmul's tail is copied many times.
LARGEST, LARGEST_TAIL = 160, 64


def merge_nests(nests: Sequence[Nest], exported: Collection[Buffer]) -> list[Nest]:
    """Each nest has one store. It joins the first nest that it may, and shares data with."""
    merged: list[Nest] = []
    for nest in nests:
        reads, writes = _reads(nest), _writes(nest)
        conflicts = [
            at
            for at, other in enumerate(merged)
            if not _writes(other).isdisjoint(reads | writes) or not writes.isdisjoint(_reads(other))
        ]
        for at in range(max(conflicts, default=0), len(merged)):
            related = at in conflicts or not reads.isdisjoint(_reads(merged[at]))
            if related and (both := _merge(merged[at], nest)):
                merged[at] = both
                break
        else:
            merged.append(nest)

    live, kept = set(exported), []
    for nest in reversed(merged):
        stores = tuple(s for s in nest.stores if s.buffer in live)
        if stores:
            kept.append(Nest(nest.loops, stores, nest.lanes))
            live |= _reads(kept[-1])
    return kept[::-1]


def _merge(first: Nest, second: Nest) -> Nest | None:
    (store,) = second.stores
    if first.loops != second.loops or first.loops and first.lanes != second.lanes:
        return None
    if any(s.combine for s in (*first.stores, store)):
        return None
    # Within a nest, a buffer that is stored may be touched only at the element being stored.
    ready = {(s.buffer, s.target.address): s.value for s in first.stores}
    written = _writes(first)
    if any(x.buffer in written and (x.buffer, x.address) not in ready for x in _loads(second)):
        return None
    if any(x.buffer is store.buffer and x.address != store.target.address for x in _loads(first)):
        return None

    def forward(expr: Expr) -> Expr:
        return ready.get((expr.buffer, expr.address), expr) if isinstance(expr, Load) else expr

    joined = Store(store.buffer, store.index, Rewriter(rule=forward).expr(store.value))
    both = Nest(first.loops, (*first.stores, joined), first.lanes)
    folds = [expr for expr in both.exprs if isinstance(expr, Fold) and expr.loops]
    products = sum(fold.kind == "dot" for fold in folds)
    if products and len(folds) > 1 or cost(both.exprs) > (LARGEST_TAIL if products else LARGEST):
        return None
    return both


def _loads(nest: Nest) -> list[Load]:
    return [expr for expr in nest.exprs if isinstance(expr, Load)]


def _reads(nest: Nest) -> set[Buffer]:
    return {load.buffer for load in _loads(nest)} | {s.buffer for s in nest.stores if s.combine}


def _writes(nest: Nest) -> set[Buffer]:
    return {store.buffer for store in nest.stores}
