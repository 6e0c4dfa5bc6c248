"""Lets buffers that are never alive together share memory."""

import bisect
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence

from opweld.ir import sizes
from opweld.ir.dtypes import UINT8
from opweld.ir.loops import Call, Kernel, ReadSize, Region, Slot, Step, waves_of
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Atom, Size
from opweld.schedule.machine import ALIGNMENT, THREADS, Machine

# Any thread's stack has room for this much.
_STACK_BYTES = 24 << 10


def capacity(buffer: Buffer) -> Size:
    """Room for at least one position on each axis: a failed index check falls back to 0."""
    return sizes.product(sizes.maximum(size, 1) for size in buffer.shape) * buffer.dtype.itemsize


def slot_bytes(slot: Slot) -> Size:
    return functools.reduce(sizes.maximum, dict.fromkeys(map(capacity, slot)))


def share_slots(uses: Sequence[Sequence[Buffer]]) -> list[Slot]:
    """Gives each buffer a slot from the first step that uses it to the last."""
    last = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    slots: list[list[Buffer]] = []
    held: dict[Buffer, tuple[int, int]] = {}
    # Each free slot's likely bytes and number, in order.
    free: list[tuple[int, int]] = []
    for step, buffers in enumerate(uses):
        new = {b: sizes.estimate(b.bytes) for b in buffers if b not in held}
        for buffer, size in sorted(new.items(), key=lambda pair: -pair[1]):
            at = bisect.bisect_left(free, (size, 0))
            # A small buffer must not sit in a large slot that the next large buffer would want.
            near = [x for x in free[max(0, at - 1) : at + 1] if x[0] <= 4 * size + 1024]
            room, number = min(near, key=lambda x: abs(x[0] - size), default=(0, len(slots)))
            if near:
                del free[bisect.bisect_left(free, (room, number))]
            else:
                slots.append([])
            slots[number].append(buffer)
            held[buffer] = max(room, size), number
        for buffer in dict.fromkeys(buffers):
            if last[buffer] == step:
                bisect.insort(free, held[buffer])
    return list(map(tuple, slots))


def plan_regions(steps: Sequence[Step], owned: Collection[Buffer]) -> list[Region]:
    """The temporaries, grouped by the first and the last native phase that need their memory.

    Buffers share a slot only if they wait for the same data-dependent size.
    """
    turns: dict[Atom, int] = {x.size: at for at, x in enumerate(steps) if isinstance(x, ReadSize)}
    uses: dict[int, dict[int, list[Buffer]]] = defaultdict(lambda: defaultdict(list))
    waves = list(waves_of(steps))
    for at, step in ((at, x) for at, wave in enumerate(waves) for x in wave):
        for buffer in (b for b in (*step.reads, *step.writes) if b not in owned):
            leaves = (leaf for size in buffer.shape for leaf in sizes.leaves(size))
            uses[max((turns.get(leaf, -1) for leaf in leaves), default=-1)][at].append(buffer)
    phases = list(itertools.accumulate(isinstance(x[0], ReadSize | Call) for x in waves))
    regions: dict[tuple[int, int], list[Slot]] = defaultdict(list)
    for own in uses.values():
        regions[phases[min(own)], phases[max(own)]] += share_slots(list(own.values()))
    return list(map(tuple, regions.values()))


def private_memory(
    uses: Sequence[Sequence[Buffer]], tasks: Size
) -> tuple[dict[Buffer, Size], Buffer | None]:
    """Each buffer's offset in a thread's row of a kernel's scratch, and that scratch."""
    offsets: dict[Buffer, Size] = {}
    end: Size = 0
    for slot in share_slots(uses):
        offsets.update(dict.fromkeys(slot, end))
        end += (sizes.ceil_divide(slot_bytes(slot), ALIGNMENT) + 1) * ALIGNMENT
    shape = sizes.minimum(THREADS, tasks), end
    return offsets, Buffer("scratch", shape, UINT8) if offsets else None


def share_scratch(steps: Sequence[Step], machine: Machine) -> list[Step]:
    """The small tiles of all kernels take the same memory, which then stays in its thread's cache.

    The smallest go on the stack, so a short call needs no arena.
    """
    widths = {x: x.scratch.shape[1] for x in steps if isinstance(x, Kernel) and x.scratch}
    small = {x: n for x, n in widths.items() if isinstance(n, int) and n <= machine.level2_bytes}
    common = Buffer("scratch", (THREADS, max(small.values(), default=0)), UINT8)
    changed: dict[Step, Step] = {}
    for kernel, width in small.items():
        if width <= _STACK_BYTES:
            changed[kernel] = dataclasses.replace(kernel, scratch=None, stack_bytes=width)
        else:
            fills = kernel.fills | {common}
            changed[kernel] = dataclasses.replace(kernel, scratch=common, fills=fills)
    return [changed.get(step, step) for step in steps]
