"""Runs a program's steps on the current stream, in memory from PyTorch's allocator."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from opweld.backends.contract import Allocate
from opweld.backends.gpu.actions import Launching
from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.frames import STATUS, Frame
from opweld.backends.gpu.legs import Leg, plan_legs
from opweld.backends.gpu.mailbox import Mailbox
from opweld.backends.gpu.numbers import Numbers, picker
from opweld.backends.gpu.toolchain import ALIGNMENT
from opweld.ir import sizes
from opweld.ir.dtypes import UINT8
from opweld.ir.graph import Type
from opweld.ir.loops import Program, ReadSize
from opweld.ir.scalar import Failure
from opweld.ir.sizes import Atom

# The positions of the inputs that are in the host's memory.
OnHost = tuple[int, ...]


class Runner:
    """`results` gives the type of each output that is allocated for the caller, by position."""

    def __init__(self, program: Program, results: Mapping[int, Type], device: Device) -> None:
        self.program, self.results, self.device = program, results, device
        self.failures: list[Failure] = []
        self._positions = {program.outputs[at]: at for at in results}
        given, kept = {*program.inputs, *program.constants}, program.kept
        self.setup = plan_legs(program.setup, given, kept, {}, self.failures)
        shapes = {buffer: results[at].shape for buffer, at in self._positions.items()}
        counts = (x.reads[0] for x in program.steps if isinstance(x, ReadSize))
        placed = {*given, *kept, *shapes}
        self._counts = [x for x in dict.fromkeys(counts) if x not in placed]
        self.legs = plan_legs(
            program.steps, {*given, *kept, *self._counts}, (), shapes, self.failures
        )
        self.actions = [action for leg in self.legs for action in leg.actions]
        written = {buffer for action in self.actions for buffer in action.writes}
        self.written = {at for at, buffer in enumerate(program.inputs) if buffer in written}
        used = written.union(*(step.reads for step in (*program.setup, *program.steps)))
        self.used = {at: buffer for at, buffer in enumerate(program.inputs) if buffer in used}
        self.unused = set(range(len(program.inputs))) - self.used.keys()
        self.settled: dict[Atom, int] = {}
        # The sizes of the last call that has ended.
        self.latest: Mapping[Atom, int] | None = None
        self._used_addresses, self._input_bytes = picker(self.used), Numbers()
        self._byte_keys = {at: self._input_bytes.key(x.bytes) for at, x in self.used.items()}
        self._mailboxes: dict[OnHost, Mailbox] = {}
        self._held = Frame(device, {}, {}, Mailbox(device, {}, (), (), ()))

    def set_up(self, addresses: Sequence[int], on_host: OnHost, known: Mapping[Atom, int]) -> None:
        """Does the work that depends only on constants. It must come before any other call."""
        self._load()
        held = self._held
        held.hold(STATUS, self.device.empty(ALIGNMENT, UINT8))  # for calls that need no mailbox
        for buffer, array in self.program.constants.items():
            if array.size:
                held.hold(buffer, self.device.upload(array))
            else:
                held.provide(buffer)
        frame = self.frame(addresses, on_host, known)
        self.begin(frame, addresses)
        for leg in self.setup:
            frame.words.update(leg.numbers(frame.known))
            self._perform(leg, frame)
        frame.mailbox.receive(frame.words[STATUS])
        # The next call may come on another stream.
        self.device.wait()
        held.words |= {buffer: frame.words[buffer] for buffer in self.program.kept}
        lasting = {*self.program.kept, *self.setup}
        held.owners |= {x: y for x, y in frame.owners.items() if x in lasting}
        self.settled = frame.known

    def run(
        self,
        addresses: Sequence[int],
        on_host: OnHost,
        known: Mapping[Atom, int],
        allocate: Allocate,
    ) -> list[Any]:
        frame = self.frame(addresses, on_host, known)
        self.begin(frame, addresses)
        return self.finish(frame, 0, addresses, allocate)

    def frame(
        self,
        addresses: Sequence[int],
        on_host: OnHost,
        known: Mapping[Atom, int],
        copied: Sequence[int] = (),
    ) -> Frame:
        """Inputs that are empty or not aligned are copied too, so one version of a kernel is enough."""
        if (mailbox := self._mailboxes.get(on_host)) is None:
            hosted, failures = {at: self.used[at] for at in on_host}, self.failures
            mailbox = Mailbox(self.device, hosted, self.written, failures, self._counts)
            self._mailboxes[on_host] = mailbox
        frame = Frame(self.device, dict(self._held.words), {**self.settled, **known}, mailbox)
        words = frame.words
        words.update(zip(self.used.values(), self._used_addresses(addresses), strict=True))
        if mailbox.size:
            frame.hold(STATUS, self.device.empty(mailbox.size, UINT8))
            start = words[STATUS]
            words.update({buffer: start + offset for buffer, offset in mailbox.offsets.items()})
        counts = self._input_bytes(frame.known)
        if (
            copied
            or 0 in counts.values()
            or functools.reduce(operator.or_, words.values()) % ALIGNMENT
        ):
            for at, buffer in self.used.items():
                is_odd = words[buffer] % ALIGNMENT or not counts[self._byte_keys[at]]
                if is_odd or at in copied:
                    frame.copied[at] = buffer
                    frame.provide(buffer)
        return frame

    def begin(self, frame: Frame, addresses: Sequence[int]) -> None:
        for at, buffer in frame.copied.items():
            frame.copy_in(buffer, addresses[at])
        frame.mailbox.send(frame.words[STATUS], addresses)

    def finish(
        self, frame: Frame, done: int, addresses: Sequence[int], allocate: Allocate
    ) -> list[Any]:
        """Runs the legs after those that are `done`. What those have left for the caller is copied."""
        results, words = {}, frame.words
        for leg in self.legs[done:]:
            words.update(leg.numbers(frame.known))
            for buffer, sizes_of in leg.results.items():
                at, shape = self._positions[buffer], sizes_of(words)
                results[at], words[buffer] = allocate(at, shape, self.results[at].dtype)
                if 0 in shape:
                    frame.provide(buffer)
            self._perform(leg, frame)
        for buffer, at in self._positions.items():
            if at not in results:
                type = self.results[at]
                results[at], address = allocate(at, tuple(map(frame.size, type.shape)), type.dtype)
                frame.copy_out(buffer, address)
        for at, buffer in frame.copied.items():
            if at in self.written:
                frame.copy_out(buffer, addresses[at])
        frame.mailbox.receive(words[STATUS], addresses)
        self.latest = frame.known
        return [results[at] for at in self.results]

    def read_sizes(self, leg: Leg, frame: Frame) -> dict[Atom, int]:
        if not leg.sizes:
            return {}
        found = frame.mailbox.counts(frame.words[STATUS])
        for buffer in (x.reads[0] for x in leg.sizes if x.reads[0] not in found):
            found[buffer] = int(self.device.view(frame.words[buffer], buffer.dtype, (), ()))
        return {step.size: found[step.reads[0]] for step in leg.sizes}

    def scratch_bytes(self, known: Mapping[Atom, int]) -> int:
        """The most that temporaries take at once, if each is freed after its last use."""
        program, total, peak = self.program, 0, 0
        lasting = {*program.inputs, *program.outputs, *program.constants, *program.kept}
        last = {x: action for action in self.actions for x in action.touches}
        alive: dict[object, int] = {}
        for action in self.actions:
            for buffer in action.writes:
                if buffer not in alive and buffer not in lasting:
                    alive[buffer] = sizes.estimate(sizes.substitute(buffer.bytes, known))
                    total += alive[buffer]
            peak = max(peak, total)
            total -= sum(alive.pop(x, 0) for x in action.touches if last[x] is action)
        return peak

    def _perform(self, leg: Leg, frame: Frame) -> None:
        if leg.lasting.buffers:
            frame.owners[leg] = leg.lasting.claim(frame)
        scratch = leg.scratch.claim(frame) if leg.scratch.buffers else None
        stream = self.device.stream()
        for action in leg.actions:
            action.perform(frame, stream)
            for buffer in action.frees:
                frame.free(buffer)
        del scratch
        frame.known.update(self.read_sizes(leg, frame))

    def _load(self) -> None:
        actions = (action for leg in (*self.setup, *self.legs) for action in leg.actions)
        launches = [action for action in actions if isinstance(action, Launching)]
        launchers = self.device.load([action.step.source for action in launches])
        for action, launcher in zip(launches, launchers, strict=True):
            action.launcher = launcher
