"""Finds which steps must wait for which, from what they read and write."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.loops import Call, Kernel, ReadSize, Step
from opweld.ir.sizes import Atom, Size


class Use(NamedTuple):
    """Among its `writes`, it only `fills` its own part of some, which others may do meanwhile."""

    reads: Iterable[Hashable]
    writes: Collection[Hashable]
    fills: Collection[Hashable] = ()


def conflicts(uses: Iterable[Use]) -> Iterator[set[int]]:
    """For each use, the positions of earlier ones that it must follow."""
    writer: dict[Hashable, list[int]] = defaultdict(list)
    fillers: dict[Hashable, list[int]] = defaultdict(list)
    readers: dict[Hashable, list[int]] = defaultdict(list)
    for at, (reads, writes, fills) in enumerate(uses):
        needs: set[int] = set()
        for x in reads:
            needs.update(writer[x], fillers[x])
            readers[x].append(at)
        for x in writes:
            needs.update(writer[x], readers[x])
            if x in fills:
                fillers[x].append(at)
            else:
                needs.update(fillers.pop(x, ()))
                writer[x], readers[x] = [at], []
        yield needs - {at}


def step_conflicts(steps: Sequence[Step]) -> Iterator[set[int]]:
    """A size that depends on data counts as written by the step that reads it from memory."""
    has_sizes = any(isinstance(step, ReadSize) for step in steps)
    return conflicts(
        Use(
            (*step.reads, *(_unknowns_in(step) if has_sizes else ())),
            [step.size] if isinstance(step, ReadSize) else step.writes,
            step.fills if isinstance(step, Kernel) else (),
        )
        for step in steps
    )


def _unknowns_in(step: Step) -> set[Atom]:
    found: list[Size] = [x.bytes for x in (*step.reads, *step.writes)]
    own: list[Atom] = list(step.node.op.leaves) if isinstance(step, Call) else []
    if isinstance(step, Kernel):
        loops = (*step.grid, *step.tiles, *(x for nest in step.nests for x in nest.loops))
        found += [step.cycles, *(n for x in loops for n in (x.start, x.count, x.variable.extent))]
        own += (
            x for nest in step.nests for s in nest.stores for x in s.value.leaves | s.target.leaves
        )
    return set(own).union(*map(sizes.leaves, found))
