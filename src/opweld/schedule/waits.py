"""Orders a GPU's steps so that the host waits for sizes as seldom, and as late, as it can."""

from collections.abc import Collection, Sequence

from opweld.ir.graph import Form
from opweld.ir.loops import Call, Kernel, ReadSize, Step
from opweld.ir.scalar import Buffer
from opweld.schedule.conflicts import step_conflicts


def with_few_waits(steps: Sequence[Step], inputs: Collection[Buffer]) -> tuple[Step, ...]:
    """Each step comes after the fewest waits that it needs. Sizes are read together, at a wait."""
    if not any(isinstance(step, ReadSize) for step in steps):
        return tuple(steps)
    ready: list[int] = []  # how many waits come before each step is over
    places, fallible, on_host = {}, 0, 0
    for step, needs in zip(steps, step_conflicts(steps), strict=True):
        is_host = isinstance(step, Call) and step.node.op.form is Form.HOST
        after = [ready[at] for at in needs]
        after += [fallible] * any(x in inputs for x in step.writes) + [on_host] * is_host
        waits = max(after, default=0)
        places[step] = waits, isinstance(step, ReadSize)
        ready.append(waits := waits + isinstance(step, ReadSize))
        on_host = waits if is_host else on_host
        if is_host or isinstance(step, ReadSize) or isinstance(step, Kernel) and step.can_fail:
            fallible = max(fallible, waits)
    return tuple(sorted(steps, key=places.__getitem__))
