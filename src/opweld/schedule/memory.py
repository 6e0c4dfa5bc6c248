"""Lets buffers that are never alive together share memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opweld.ir import sizes
from opweld.ir.dtypes import UINT8
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Size
from opweld.schedule.machine import THREADS

ALIGNMENT = 64


@dataclass(eq=False)
class Slot:
    buffers: list[Buffer] = field(default_factory=list)
    bytes: Size = 0


def capacity(buffer: Buffer) -> Size:
    """Room for at least one position on each axis: a failed index check falls back to 0."""
    return sizes.product(sizes.maximum(size, 1) for size in buffer.shape) * buffer.dtype.itemsize


def share_slots(uses: Sequence[Sequence[Buffer]]) -> list[Slot]:
    """Gives each buffer a slot from the first step that uses it to the last."""
    last = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    slot_of: dict[Buffer, Slot] = {}
    slots: list[Slot] = []
    free: list[Slot] = []
    for step, buffers in enumerate(uses):
        new = [buffer for buffer in dict.fromkeys(buffers) if buffer not in slot_of]
        for buffer in sorted(new, key=lambda buffer: -sizes.estimate(buffer.bytes)):
            size = sizes.estimate(buffer.bytes)
            # A small buffer must not sit in a large slot that the next large buffer would want.
            near = [slot for slot in free if sizes.estimate(slot.bytes) <= 4 * size + 1024]
            slot = min(near, key=lambda slot: abs(sizes.estimate(slot.bytes) - size), default=None)
            if slot:
                free.remove(slot)
            else:
                slots.append(slot := Slot())
            slot.buffers.append(buffer)
            slot.bytes = sizes.maximum(slot.bytes, capacity(buffer))
            slot_of[buffer] = slot
        free += [slot_of[buffer] for buffer in dict.fromkeys(buffers) if last[buffer] == step]
    return slots


def private_memory(
    uses: Sequence[Sequence[Buffer]], tasks: Size
) -> tuple[dict[Buffer, Size], Buffer | None]:
    """Each buffer's offset in a thread's row of a kernel's scratch, and that scratch."""
    offsets: dict[Buffer, Size] = {}
    end: Size = 0
    for slot in share_slots(uses):
        offsets.update(dict.fromkeys(slot.buffers, end))
        end += (sizes.ceil_divide(slot.bytes, ALIGNMENT) + 1) * ALIGNMENT
    shape = sizes.minimum(THREADS, tasks), end
    return offsets, Buffer("scratch", shape, UINT8) if offsets else None
