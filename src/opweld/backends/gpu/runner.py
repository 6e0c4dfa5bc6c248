"""Runs a program's steps on the current stream, in memory from PyTorch's allocator."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.backends.contract import Allocate
from opweld.backends.gpu.actions import Action, Leg, plan_legs
from opweld.backends.gpu.devices import Device, allows_tf32, torch_dtype
from opweld.backends.gpu.frames import Frame
from opweld.backends.gpu.kernels import Launch
from opweld.backends.gpu.library_calls import run_routine
from opweld.backends.gpu.mailbox import Mailbox
from opweld.backends.gpu.toolchain import ALIGNMENT
from opweld.ir import sizes
from opweld.ir.graph import Type, run_reference
from opweld.ir.loops import Call, Program
from opweld.ir.scalar import Buffer, Failure
from opweld.ir.sizes import Atom
from opweld.ir.source import at_source


class Runner:
    """`results` gives the type of each output that is allocated for the caller, by position."""

    def __init__(self, program: Program, results: Mapping[int, Type], device: Device) -> None:
        self.program, self.results, self.device = program, results, device
        self.failures: list[Failure] = []
        self._lasting = {*program.inputs, *program.outputs, *program.constants, *program.kept}
        self.setup = plan_legs(program.setup, self._lasting, self.failures)
        self.legs = plan_legs(program.steps, self._lasting, self.failures)
        self.actions = [action for leg in self.legs for action in leg.actions]
        written = {buffer for action in self.actions for buffer in action.writes}
        self.written = {at for at, buffer in enumerate(program.inputs) if buffer in written}
        used = written.union(*(step.reads for step in (*program.setup, *program.steps)))
        self.used = {at: buffer for at, buffer in enumerate(program.inputs) if buffer in used}
        self.unused = set(range(len(program.inputs))) - self.used.keys()
        # The settings of TF32 for which every kernel is ready.
        self.loaded: set[bool] = set()
        self.settled: dict[Atom, int] = {}
        # The sizes of the last call that has ended.
        self.latest: Mapping[Atom, int] | None = None
        counts = dict.fromkeys(step.reads[0] for leg in self.legs for step in leg.sizes)
        self._counts = [buffer for buffer in counts if buffer not in self._lasting]
        self._positions = {program.outputs[at]: at for at in results}
        self._silent = Mailbox(device, {}, {}, (), ())
        self._held: dict[Buffer, Tensor] = {}

    def set_up(
        self, addresses: Sequence[int], on_host: Collection[int], known: Mapping[Atom, int]
    ) -> None:
        """Does the work that depends only on constants. It must come before any other call."""
        constants = self.program.constants.items()
        self._held = {buffer: self.device.upload(array) for buffer, array in constants}
        frame = self.frame(addresses, on_host, known)
        self.begin(frame, addresses)
        self._execute(self.setup, frame, lambda buffer: None)
        frame.mailbox.receive()
        # The next call may come on another stream.
        self.device.wait()
        self._held |= {buffer: frame.tensors[buffer] for buffer in self.program.kept}
        self.settled = frame.known

    def run(
        self,
        addresses: Sequence[int],
        on_host: Collection[int],
        known: Mapping[Atom, int],
        allocate: Allocate,
    ) -> list[Any]:
        frame = self.frame(addresses, on_host, known)
        self.begin(frame, addresses)
        return self.finish(frame, 0, addresses, allocate)

    def frame(
        self,
        addresses: Sequence[int],
        on_host: Collection[int],
        known: Mapping[Atom, int],
        copied: Collection[int] = (),
    ) -> Frame:
        """Inputs that are not aligned are copied too, so one version of each kernel is enough."""
        if (tf32 := allows_tf32()) not in self.loaded:
            self._load(tf32)
        known, hosted = {**self.settled, **known}, {at: self.used[at] for at in on_host}
        mailbox = self._silent
        if hosted or self.failures or self._counts:
            mailbox = Mailbox(self.device, hosted, known, self.failures, self._counts)
        frame = Frame(self.device, {**self._held, **mailbox.tensors}, known, mailbox, tf32)
        for at, buffer in self.used.items():
            if at in hosted:
                continue
            if at in copied or addresses[at] % ALIGNMENT:
                frame.copied[at], frame.tensors[buffer] = buffer, frame.new(buffer)
            else:
                frame.tensors[buffer] = frame.borrow(buffer, addresses[at])
        return frame

    def begin(self, frame: Frame, addresses: Sequence[int]) -> None:
        for at, buffer in frame.copied.items():
            frame.copy_in(buffer, addresses[at])
        frame.mailbox.send(addresses)

    def finish(
        self, frame: Frame, done: int, addresses: Sequence[int], allocate: Allocate
    ) -> list[Any]:
        """Runs the legs after those that are `done`. What those have left for the caller is copied."""
        results = {}

        def new_result(at: int) -> int:
            type = self.results[at]
            results[at], address = allocate(at, frame.shape(type.shape), type.dtype)
            return address

        def place(buffer: Buffer) -> Tensor | None:
            at = self._positions.get(buffer)
            return None if at is None else frame.borrow(buffer, new_result(at))

        self._execute(self.legs[done:], frame, place)
        for buffer, at in self._positions.items():
            if at not in results:
                frame.copy_out(buffer, new_result(at))
        for at, buffer in frame.copied.items():
            if at in self.written:
                frame.copy_out(buffer, addresses[at])
        frame.mailbox.receive(addresses, self.written)
        self.latest = frame.known
        return [results[at] for at in self.results]

    def read_sizes(self, leg: Leg, frame: Frame) -> dict[Atom, int]:
        if not leg.sizes:
            return {}
        found, pairs = frame.mailbox.counts(), ((x.size, x.reads[0]) for x in leg.sizes)
        return {size: found[b] if b in found else int(frame.tensors[b]) for size, b in pairs}

    def perform(self, action: Action, frame: Frame, stream: int) -> None:
        """A kernel is launched on `stream`, and the library works on the current one."""
        if not isinstance(launch := action.step, Launch):
            return self._call(action, launch, frame)
        tensors = frame.tensors
        for buffer in launch.buffers:
            if buffer not in tensors:
                tensors[buffer] = frame.new(buffer)
        if tasks := frame.size(launch.tasks):
            numbers = [action.first_check, *map(frame.size, launch.sizes)]
            pointers = [frame.mailbox.status, *map(tensors.__getitem__, launch.buffers)]
            action.launchers[frame.tf32](stream, tasks, pointers, numbers)

    def scratch_bytes(self, known: Mapping[Atom, int]) -> int:
        """The most that temporaries take at once, if each is freed after its last use."""
        alive: dict[Buffer, int] = {}
        total = peak = 0
        for action in self.actions:
            for buffer in action.writes:
                if buffer not in alive and buffer not in self._lasting:
                    alive[buffer] = sizes.estimate(sizes.substitute(buffer.bytes, known))
                    total += alive[buffer]
            peak = max(peak, total)
            total -= sum(alive.pop(buffer, 0) for buffer in action.frees)
        return peak

    def _execute(
        self, legs: Sequence[Leg], frame: Frame, place: Callable[[Buffer], Tensor | None]
    ) -> None:
        """`place` may give a buffer its memory, before the first step that writes it."""
        tensors, stream = frame.tensors, self.device.stream() if legs else 0
        for leg in legs:
            for action in leg.actions:
                for buffer in action.writes:
                    if buffer not in tensors and (placed := place(buffer)) is not None:
                        tensors[buffer] = placed
                self.perform(action, frame, stream)
                for buffer in action.frees:
                    tensors.pop(buffer, None)
            frame.known.update(self.read_sizes(leg, frame))

    def _load(self, tf32: bool) -> None:
        """Only a kernel with a product is compiled again for the other precision."""
        sources = {
            x: x.step.source.with_tf32() if tf32 else x.step.source
            for leg in (*self.setup, *self.legs)
            for x in leg.actions
            if isinstance(x.step, Launch)
        }
        distinct = list(dict.fromkeys(sources.values()))
        launchers = dict(zip(distinct, self.device.load(distinct), strict=True))
        for action, source in sources.items():
            action.launchers[tf32] = launchers[source]
        self.loaded.add(tf32)

    def _call(self, action: Action, call: Call, frame: Frame) -> None:
        node, device = call.node, self.device
        for buffer in call.reads:
            if buffer not in frame.tensors:  # empty, so that nothing wrote it
                frame.tensors[buffer] = frame.new(buffer)
        inputs = [frame.view(b, x.type) for b, x in zip(call.reads, node.inputs, strict=True)]
        if action.needs_host:
            frame.mailbox.receive()
            with at_source(node.source):
                arrays = run_reference(node, list(map(device.download, inputs)), frame.known)
            results: Sequence[Tensor] = list(map(device.upload, arrays))
        elif any(map(frame.count, call.writes)):
            results = run_routine(node.op, inputs, frame.shape)
        else:
            results = [torch.empty(0)] * len(call.writes)
        for buffer, result in zip(call.writes, results, strict=True):
            if buffer in frame.tensors:
                if result.numel():
                    frame.tensors[buffer].view(result.shape).copy_(result)
            elif result.numel():
                frame.tensors[buffer] = result.to(torch_dtype(buffer.dtype)).contiguous().view(-1)
            else:
                frame.tensors[buffer] = frame.new(buffer)
