"""Lets independent kernels run side by side, where each alone would leave cores idle.

The kernels of a wave share one start of the threads. A thread that finds no task left in one goes
on to the next, without waiting for the others.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from opweld.ir import sizes
from opweld.ir.loops import Call, Kernel, ReadSize, Step
from opweld.ir.scalar import Buffer
from opweld.schedule.conflicts import step_conflicts
from opweld.schedule.machine import Machine

# A kernel with this many tasks, and as many starts' worth of work, for each core keeps them all busy.
_BUSY = 16
# The operands of a wave's kernels are all on the stack at once.
_MOST_KERNELS = 64


def in_waves(
    steps: Sequence[Step], inputs: Collection[Buffer], machine: Machine
) -> tuple[Step, ...]:
    """A small kernel moves up to the first wave that it may join. The others keep their order."""
    numbers: list[int] = []
    begun: set[Buffer] = set()
    room, filled = machine.level3_bytes // 2, Counter[int]()
    last_large = last_fallible = -1
    conflicts = list(step_conflicts(steps))
    for step, needs in zip(steps, conflicts, strict=True):
        after = [numbers[at] for at in needs]
        after += [last_fallible] * any(x in inputs for x in step.writes)
        wave, pieces = 1 + max(after, default=-1), step.fills if isinstance(step, Kernel) else ()
        made = sum(x.likely_bytes for x in step.writes if x not in pieces or x not in begun)
        begun.update(pieces)
        if (
            isinstance(step, Call)
            or made > room // 4
            or isinstance(step, Kernel)
            and _is_busy(step, machine)
        ):
            wave = last_large = max(wave, last_large + 1)
        # What a wave makes waits in the cache for its readers.
        while wave <= last_large and filled[wave] + made > room >= 4 * made:
            wave += 1
        filled[wave] += made
        numbers.append(wave)
        if not isinstance(step, Kernel) or step.can_fail:
            last_fallible = max(last_fallible, wave)
    moved, waves = _reads_together(steps, conflicts, numbers), defaultdict[int, list[Step]](list)
    for at, step in enumerate(steps):
        waves[moved.get(at, numbers[at])].append(step)
    return tuple(step for _, wave in sorted(waves.items()) for step in _side_by_side(wave))


def _reads_together(
    steps: Sequence[Step], conflicts: Sequence[set[int]], numbers: Sequence[int]
) -> dict[int, int]:
    """Reading a size ends a phase, so it waits for others where it can. Gives its new wave."""
    reads = [at for at, step in enumerate(steps) if isinstance(step, ReadSize)]
    # None passes the last, which is ahead of every write to an input.
    latest = dict.fromkeys(reads, max((numbers[at] for at in reads), default=0))
    for needs, wave in zip(conflicts, numbers, strict=True):
        latest.update((at, min(latest[at], wave - 1)) for at in needs if at in latest)
    moved, stop = {}, -1
    for at in sorted(latest, key=latest.__getitem__):
        moved[at] = stop = stop if numbers[at] <= stop else latest[at]
    return moved


def _side_by_side(wave: Sequence[Step]) -> Iterator[Step]:
    """The longest tasks start first."""
    kernels = [step for step in wave if isinstance(step, Kernel)]
    kernels.sort(key=lambda x: -sizes.estimate(x.cycles) / _tasks(x))
    for at, kernel in enumerate(kernels):
        yield dataclasses.replace(kernel, is_beside=True) if at % _MOST_KERNELS else kernel
    yield from (step for step in wave if not isinstance(step, Kernel))


def _tasks(kernel: Kernel) -> int:
    return max(1, sizes.estimate(sizes.product(loop.count for loop in kernel.grid)))


def _is_busy(kernel: Kernel, machine: Machine) -> bool:
    least = _BUSY * machine.cores
    return _tasks(kernel) >= least and sizes.estimate(kernel.cycles) >= least * machine.grain
