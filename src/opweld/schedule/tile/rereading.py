"""Fetches a tile's inputs while a sum goes over data that are in cache already.

A variance takes two passes, and a batch norm more. The pass that reads an input first waits for
memory, which is idle in the others. So each of those asks for an input, at the point that it is at.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.loops import Nest
from opweld.ir.scalar import Expr, Fold, Load, Loop, Prefetching, Rewriter, outside_folds
from opweld.ir.sizes import Atom, Size
from opweld.schedule.cost import instructions, is_large
from opweld.schedule.machine import Machine
from opweld.schedule.tile.tiling import Tiling


class _Pass(NamedTuple):
    """A fold in the nest at `place`. `loops` lead to its terms, and `inputs` are dense along them."""

    place: int
    fold: Fold
    loops: tuple[Loop, ...]
    inputs: list[Load]
    work: int


def prefetch_during_sums(nests: Sequence[Nest], tiling: Tiling, machine: Machine) -> list[Nest]:
    steps = (*tiling.grid, *tiling.tiles)
    if machine.is_gpu or not steps or tiling.strip:
        return list(nests)
    passes = [x for at, nest in enumerate(nests) for x in _passes(at, nest, machine)]
    # What the kernel writes, what it asks for already, and what another nest has read before.
    known = {x.buffer for nest in nests for x in nest.stores}
    known |= {x.buffer for nest in nests for x in nest.prefetches}
    first: list[tuple[_Pass, Load]] = []
    for at, nest in enumerate(nests):
        for own in (x for x in passes if x.place == at):
            first += ((own, x) for x in own.inputs if x.buffer not in known)
            known.update(x.buffer for x in own.inputs)
        known.update(x.buffer for x in nest.loads)
    # Folds over the same loops run together, unless one needs the other's result.
    idle = [x for x in passes if not any(_run_together(x, reader) for reader, _ in first)]
    asked: dict[int, list[Load]] = {}
    for reader, load in first:
        points = math.prod(loop.estimate() for loop in reader.loops)
        hosts = [passes.index(x) for x in idle if x.loops == reader.loops]
        if hosts and 2 * points * load.dtype.itemsize <= machine.level2_bytes:
            at = max(hosts, key=lambda x: (-_load_on(passes[x], passes, asked), passes[x].work))
            hint = load if at < passes.index(reader) else _next(load, reader, steps[-1])
            # After the last tile, an address that needs a load would read past a buffer's end.
            if not hint.children:
                asked.setdefault(at, []).append(hint)
    return [
        _with_hints(nest, {passes[x].fold: asked[x] for x in asked if passes[x].place == at})
        for at, nest in enumerate(nests)
    ]


def _passes(place: int, nest: Nest, machine: Machine) -> Iterator[_Pass]:
    folds = [x for x in nest.exprs if isinstance(x, Fold) and x.loops]
    loops = (*nest.loops, *(loop for x in reversed(folds) for loop in x.loops))
    for fold in folds:
        last, terms = fold.loops[-1], outside_folds([fold.body])
        is_outer = any(isinstance(x, Fold) and last.variable in x.leaves for x in terms)
        if fold.kind == "dot" or is_outer or last.typical or not (fold.interleaved or nest.lanes):
            continue
        lane = last if fold.interleaved else nest.loops[-1]
        own = _loops_of(fold.body, loops)
        inputs = [
            x
            for x in terms
            if isinstance(x, Load) and not x.children and is_large(x.buffer, machine)
            if sizes.stride(x.address, lane.variable) == 1 and _loops_of(x, loops) == own
        ]
        work = instructions(x for x in terms if last.variable in x.leaves)
        yield _Pass(place, fold, own, inputs, 1 + work)


def _loops_of(expr: Expr, loops: Sequence[Loop]) -> tuple[Loop, ...]:
    """Those that it varies along, by itself or through the start of another."""
    by_variable, leaves = {x.variable: x for x in loops}, set(expr.leaves)
    for loop in reversed(by_variable.values()):
        if loop.variable in leaves:
            leaves |= sizes.leaves(loop.start)
    return tuple(x for x in by_variable.values() if x.variable in leaves)


def _run_together(a: _Pass, b: _Pass) -> bool:
    def needs(x: _Pass) -> set[Expr]:
        return {part for part in outside_folds([x.fold.body]) if isinstance(part, Fold)}

    return a.place == b.place and a.loops == b.loops and needs(a) == needs(b)


def _load_on(host: _Pass, passes: Sequence[_Pass], asked: dict[int, list[Load]]) -> int:
    """How many inputs the host's loop asks for so far."""
    return sum(len(loads) for at, loads in asked.items() if _run_together(host, passes[at]))


def _next(load: Load, reader: _Pass, step: Loop) -> Load:
    """The same point of the tile after this one."""
    moved: dict[Atom, Size] = {step.variable: step.variable.size + 1}
    for loop in reader.loops:
        shift = Rewriter(dict(moved)).size(loop.start) - loop.start
        moved[loop.variable] = loop.variable.size + shift
    return Load(load.buffer, (Rewriter(moved).size(load.address),))


def _with_hints(nest: Nest, hints: dict[Fold, list[Load]]) -> Nest:
    if not hints:
        return nest
    done: dict[Expr, Expr] = {}

    def change(old: Expr) -> Expr:
        if old not in done:
            new = old.rebuild(change, lambda size: size)
            if isinstance(old, Fold) and isinstance(new, Fold):
                body = new.body
                for hint in hints.get(old, ()):
                    body = Prefetching(body, hint.buffer, hint.address)
                new = Fold(new.kind, new.loops, body, new.initial, new.interleaved)
            done[old] = new
        return done[old]

    stores = (dataclasses.replace(x, value=change(x.value)) for x in nest.stores)
    return dataclasses.replace(nest, stores=tuple(stores))
