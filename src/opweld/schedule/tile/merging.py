"""Merges the nests of one kernel that have the same loops."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from opweld.ir import sizes
from opweld.ir.loops import Nest, Store
from opweld.ir.scalar import Buffer, Expr, Fold, Load, Rewriter
from opweld.ir.sizes import Atom, Size
from opweld.schedule.cost import instructions, is_far
from opweld.schedule.machine import Machine

# Past this many instructions a nest runs out of registers. A matmul's tail is copied many times, and
# with 16 registers, its sums leave none for the constants of a polynomial.
LARGEST, LARGEST_TAIL, CRAMPED_TAIL = 160, 64, 18
# A nest tries this many others.
_WINDOW = 8


def merge_nests(
    nests: Sequence[Nest], exported: Collection[Buffer], machine: Machine
) -> list[Nest]:
    """Each nest has one store. It joins the first nest that it may, and shares data with."""
    merged: list[Nest] = []
    tail = LARGEST_TAIL if machine.registers >= 32 or machine.is_gpu else CRAMPED_TAIL
    # For each buffer, the places of the nests that read it, and of the last that writes it.
    readers: dict[Buffer, list[int]] = defaultdict(list)
    writer: dict[Buffer, int] = {}
    for nest in nests:
        reads, (store,) = _reads(nest), nest.stores
        conflicts = [writer[b] for b in (*reads, store.buffer) if b in writer]
        conflicts += readers[store.buffer]
        first = max(conflicts, default=0)
        related = {*conflicts, *(at for b in reads for at in readers[b][-_WINDOW:])}
        # A product's tail would take a far row a panel at a time, and wait for each part.
        gathers = not machine.is_gpu and any(
            x.children and is_far(x.buffer, machine) for x in nest.loads
        )
        for at in sorted(at for at in related if at >= first)[:_WINDOW]:
            is_tail = not machine.is_gpu and _is_light_tail(merged[at], nest, machine)
            alike = _in_loops_of(merged[at], nest) if is_tail else nest
            if both := _merge(merged[at], alike, 0 if gathers else tail):
                merged[at] = both
                break
        else:
            at = len(merged)
            merged.append(nest)
        writer[store.buffer] = at
        for buffer in reads:
            readers[buffer] += [at] * (at not in readers[buffer][-1:])

    live: set[Buffer] = set()
    kept = []
    for nest in reversed(merged):
        stores = tuple(s for s in nest.stores if s.buffer in live or s.buffer in exported)
        if stores:
            kept.append(nest if stores == nest.stores else Nest(nest.loops, stores, nest.lanes))
            live |= _reads(kept[-1])
    return kept[::-1]


def _is_light_tail(first: Nest, second: Nest, machine: Machine) -> bool:
    """A register tile would take far rows in short pieces, and wait for each."""
    sources = _reads(second) - _writes(first)
    is_tail = _has_folds(first) and not _has_folds(second) and sources != _reads(second)
    return is_tail and not any(is_far(buffer, machine) for buffer in sources)


def _in_loops_of(first: Nest, second: Nest) -> Nest:
    """A convolution keeps the rows of an image apart, which the pointwise nest after it has joined.

    Split again, that nest can take each result from its register.
    """
    if len(first.loops) <= len(second.loops):
        return second
    rest, values = list(first.loops), dict[Atom, Size]()
    for loop in second.loops:
        run = rest[:1]
        while (count := sizes.product(x.count for x in run)) != loop.count and run != rest:
            run = rest[: len(run) + 1]
        if count != loop.count or not run:
            return second
        steps = [x.variable.size - x.start for x in run]
        start = sizes.substitute(loop.start, values)
        values[loop.variable] = start + sizes.flatten(steps, [x.count for x in run])
        rest = rest[len(run) :]
    change, (store,) = Rewriter(values), second.stores
    split = replace(
        store, index=tuple(map(change.size, store.index)), value=change.expr(store.value)
    )
    return second if rest else Nest(first.loops, (split,), second.lanes)


def _has_folds(nest: Nest) -> bool:
    return any(isinstance(expr, Fold) and expr.loops for expr in nest.exprs)


def _merge(first: Nest, second: Nest, largest_tail: int) -> Nest | None:
    (store,) = second.stores
    if first.loops != second.loops or first.loops and first.lanes != second.lanes:
        return None
    if store.combine or first.stores[0].combine:
        return _merge_scatters(first, second)
    # Within a nest, a buffer that is stored may be touched only at the element being stored.
    ready = {(s.buffer, s.target.address): s.value for s in first.stores}
    written = _writes(first)
    if any(x.buffer in written and (x.buffer, x.address) not in ready for x in second.loads):
        return None
    if any(x.buffer is store.buffer and x.address != store.target.address for x in first.loads):
        return None

    def forward(expr: Expr) -> Expr:
        return ready.get((expr.buffer, expr.address), expr) if isinstance(expr, Load) else expr

    joined = Store(store.buffer, store.index, Rewriter(rule=forward).expr(store.value))
    both = Nest(first.loops, (*first.stores, joined), first.lanes)
    folds = [expr for expr in both.exprs if isinstance(expr, Fold) and expr.loops]
    products = sum(fold.kind == "dot" for fold in folds)
    if (
        products
        and len(folds) > 1
        or instructions(both.exprs) > (largest_tail if products else LARGEST)
    ):
        return None
    return both


def _merge_scatters(first: Nest, second: Nest) -> Nest | None:
    """Independent scatters go through their index together."""
    both = Nest(first.loops, (*first.stores, *second.stores), first.lanes)
    are_apart = _writes(first).isdisjoint(_reads(second)) and _writes(second).isdisjoint(
        _reads(first)
    )
    is_short = instructions(both.exprs) <= LARGEST
    return both if are_apart and is_short and all(store.combine for store in both.stores) else None


def _reads(nest: Nest) -> set[Buffer]:
    return {load.buffer for load in nest.loads} | {s.buffer for s in nest.stores if s.combine}


def _writes(nest: Nest) -> set[Buffer]:
    return {store.buffer for store in nest.stores}
