"""Splits a kernel of one task into strands that share nothing, so that each has its own program.

Such a kernel gathers small work, like the updates of many biases. In one program, every piece of it
would wait for its own loads in turn.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

from opweld.ir.loops import Kernel, Nest, Store
from opweld.ir.scalar import Buffer, Checked, Expr, Fold, Load, Rewriter, walk


def strands_of(kernel: Kernel) -> list[list[Nest]]:
    if kernel.grid or kernel.tiles:
        return [list(kernel.nests)]
    stores = Counter(store.buffer for nest in kernel.nests for store in nest.stores)
    nests = list(_with_numbers_inlined(kernel, stores))
    leaders: dict[Hashable, Hashable] = {}

    def leader(x: Hashable) -> Hashable:
        while (following := leaders.get(x, x)) is not x:
            x = following
        return x

    for nest in nests:
        for store in nest.stores:
            for x in replace(nest, stores=(store,)).exprs:
                if isinstance(x, Load) and x.buffer in stores:
                    leaders[leader(x.buffer)] = leader(store.buffer)
                elif isinstance(x, Fold | Checked):
                    leaders[leader(x)] = leader(store.buffer)
    strands: dict[Hashable, list[Nest]] = {}
    for nest in nests:
        for own in dict.fromkeys(leader(store.buffer) for store in nest.stores):
            kept = tuple(store for store in nest.stores if leader(store.buffer) is own)
            strands.setdefault(own, []).append(replace(nest, stores=kept))
    return list(strands.values())


def _with_numbers_inlined(kernel: Kernel, stores: Counter[Buffer]) -> Iterator[Nest]:
    """A single number, like a learning rate, is computed again by each strand that reads it."""
    numbers: dict[Buffer, Expr] = {}

    def inline(expr: Expr) -> Expr:
        return numbers.get(expr.buffer, expr) if isinstance(expr, Load) else expr

    for nest in kernel.nests:
        change = Rewriter(rule=inline)
        changed = tuple(replace(store, value=change.expr(store.value)) for store in nest.stores)
        for store in changed:
            if not nest.loops and stores[store.buffer] == 1 and _is_repeatable(store, stores):
                numbers[store.buffer] = store.value
        yield replace(nest, stores=changed)


def _is_repeatable(store: Store, written: Collection[Buffer]) -> bool:
    is_number = store.buffer.bytes == store.buffer.dtype.itemsize and not store.combine
    return is_number and not any(
        isinstance(x, Fold | Checked) or isinstance(x, Load) and x.buffer in written
        for x in walk([store.value])
    )
