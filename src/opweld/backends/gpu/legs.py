"""Cuts a program's actions into legs where the host needs a size, and plans each leg's memory."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from opweld.backends.gpu.actions import Action, Calling, Launching
from opweld.backends.gpu.frames import Frame
from opweld.backends.gpu.kernels import write_kernel
from opweld.backends.gpu.numbers import Numbers, picker
from opweld.ir import sizes
from opweld.ir.dtypes import UINT8
from opweld.ir.loops import Kernel, ReadSize, Slot, Step
from opweld.ir.scalar import Buffer, Failure
from opweld.ir.sizes import Shape
from opweld.schedule.memory import capacity, share_slots

# Starting a kernel from Python takes about as long as copying this much.
BYTES_PER_LAUNCH = 2**23
# cuBLAS chooses its kernel, and so its bits, by the alignment of its operands up to this.
_SLOT_ALIGNMENT = 256


class Arena:
    """One allocation, in each slot of which some buffers take turns."""

    def __init__(self, slots: Sequence[Slot], rooms: Mapping[Buffer, int]) -> None:
        self.buffers = list(itertools.chain(*slots))
        self._rooms = [picker({rooms[buffer] for buffer in slot}) for slot in slots]
        self._starts = picker(at for at, slot in enumerate(slots) for _ in slot)
        self._latest: tuple[object, list[int]] = None, []

    def claim(self, frame: Frame) -> Tensor:
        known, widths = self._latest
        if known != frame.known:
            widths = [max(rooms(frame.words)) for rooms in self._rooms]
            self._latest = dict(frame.known), widths
        memory = frame.device.empty(sum(widths), UINT8)
        starts = list(itertools.accumulate(widths, initial=memory.data_ptr()))
        frame.words.update(zip(self.buffers, self._starts(starts), strict=True))
        return memory


class Leg:
    """After its `actions`, the host waits for the device and reads `sizes`, if there are any."""

    def __init__(self, actions: list[Action], sizes: list[ReadSize], may_record: bool) -> None:
        self.actions, self.sizes, self.may_record = actions, sizes, may_record
        self.numbers = Numbers()
        for action in actions:
            action.look_up(self.numbers)

    def plan_memory(
        self, given: set[Buffer], later: Collection[Buffer], results: Mapping[Buffer, Shape]
    ) -> None:
        """What it is the first to touch joins `given`. Later legs or calls use what is `later`."""
        first: dict[Buffer, Action] = {}
        last: dict[Buffer, Action] = {}
        for action in self.actions:
            for buffer in (x for x in action.touches if x not in given):
                first.setdefault(buffer, action)
                last[buffer] = action
        given.update(first)
        self.results = {x: self.numbers.picker(results[x]) for x in first if x in results}
        self._rooms = {}
        for buffer, action in first.items():
            if buffer in results:
                continue
            if not isinstance(action, Calling) or buffer not in action.writes:
                slots = sizes.ceil_divide(capacity(buffer), _SLOT_ALIGNMENT)
                self._rooms[buffer] = self.numbers.key(slots * _SLOT_ALIGNMENT)
            elif buffer not in later:
                last[buffer].frees.append(buffer)
        self.lasting = Arena([(x,) for x in self._rooms if x in later], self._rooms)
        self.scratch = self.scratch_for([action] for action in self.actions)

    def scratch_for(self, groups: Iterable[Iterable[Action]]) -> Arena:
        """The temporaries, if the actions of each group may run at the same time."""
        own = self._rooms.keys() - self.lasting.buffers
        touched = ((x for action in group for x in action.touches) for group in groups)
        return Arena(share_slots([[x for x in each if x in own] for each in touched]), self._rooms)


def plan_legs(
    steps: Sequence[Step],
    given: Collection[Buffer],
    kept: Collection[Buffer],
    results: Mapping[Buffer, Shape],
    failures: list[Failure],
) -> list[Leg]:
    """The steps' checks are added to `failures`. The last leg reads no size."""
    *early, (actions, _) = _stretches(steps, failures)
    count = _worth_recording(actions, results)
    legs = [Leg(*stretch, True) for stretch in early]
    legs += [Leg(actions[:count], [], True)] if count else []
    legs += [Leg(actions[count:], [], False)] if count < len(actions) or not count else []
    placed, counts = set(given), {step.reads[0] for leg in legs for step in leg.sizes}
    for number, leg in enumerate(legs, start=1):
        later = (x for other in legs[number:] for action in other.actions for x in action.touches)
        leg.plan_memory(placed, {*kept, *counts, *later}, results)
    return legs


def _stretches(
    steps: Sequence[Step], failures: list[Failure]
) -> Iterator[tuple[list[Action], list[ReadSize]]]:
    earlier, actions, waits = len(failures), list[Action](), list[ReadSize]()
    for step in steps:
        if isinstance(step, ReadSize):
            waits.append(step)
            continue
        if waits:
            yield actions, waits
            actions, waits = [], []
        if isinstance(step, Kernel):
            launch = write_kernel(step, len(failures) > earlier)
            writes = (*(b for b in step.writes if b is not step.scratch), *launch.spills)
            actions.append(Launching(launch, step.reads, writes, len(failures) + 1))
            failures += launch.failures
        else:
            actions.append(Calling(step))
    yield actions, waits
    if waits:
        yield [], []


def _worth_recording(actions: Sequence[Action], results: Collection[Buffer]) -> int:
    """A graph's results have to be copied out, so it may stop before the large ones are made."""
    gains, pending = [0], set(results)
    for action in actions:
        made = pending.intersection(action.writes)
        pending -= made
        copied = sum(buffer.likely_bytes for buffer in made)
        gains.append(gains[-1] + action.starts * BYTES_PER_LAUNCH - copied)
    return gains.index(max(gains))
