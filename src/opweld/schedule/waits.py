"""Orders a GPU's steps so that the host waits for sizes as seldom, and as late, as it can."""

from collections.abc import Collection, Sequence

from opweld.ir.graph import Form
from opweld.ir.loops import Call, Kernel, ReadSize, Step
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Atom
from opweld.schedule.waves import unknowns_in


def with_few_waits(steps: Sequence[Step], inputs: Collection[Buffer]) -> tuple[Step, ...]:
    """Each step comes after the fewest waits that it needs. Sizes are read together, at a wait."""
    if not any(isinstance(step, ReadSize) for step in steps):
        return tuple(steps)
    # How many waits come before each buffer or size is ready, and before a buffer's last reader.
    ready: dict[Buffer | Atom, int] = {}
    read: dict[Buffer, int] = {}
    places, fallible, on_host = {}, 0, 0
    for step in steps:
        is_host = isinstance(step, Call) and step.node.op.form is Form.HOST
        needs: list[Buffer | Atom] = [*step.reads, *step.writes, *unknowns_in(step)]
        after = [ready.get(x, 0) for x in needs]
        after += [read.get(x, 0) for x in step.writes]
        after += [fallible] * any(x in inputs for x in step.writes) + [on_host] * is_host
        waits = max(after, default=0)
        places[step] = waits, isinstance(step, ReadSize)
        if isinstance(step, ReadSize):
            ready[step.size] = waits = waits + 1
        ready.update(dict.fromkeys(step.writes, waits))
        read.update({x: max(waits, read.get(x, 0)) for x in step.reads})
        on_host = waits if is_host else on_host
        if is_host or isinstance(step, ReadSize) or isinstance(step, Kernel) and step.can_fail:
            fallible = max(fallible, waits)
    return tuple(sorted(steps, key=places.__getitem__))
