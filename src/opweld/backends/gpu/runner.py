"""Runs a program's steps on the current stream, in memory from PyTorch's allocator."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opweld.backends.gpu.devices import Device, torch_dtype
from opweld.backends.gpu.kernels import Launch, write_kernel
from opweld.backends.gpu.mailbox import ALIGNMENT, Mailbox
from opweld.backends.gpu.routines import run_routine
from opweld.ir import sizes
from opweld.ir.dtypes import DType
from opweld.ir.graph import Form, Type, run_reference
from opweld.ir.loops import Call, Kernel, Program, ReadSize, Step
from opweld.ir.scalar import Buffer, Failure
from opweld.ir.sizes import Atom, Shape
from opweld.ir.source import at_source
from opweld.schedule.memory import capacity

# From an output's position, shape and dtype to a new row-major array and its address.
Allocate = Callable[[int, tuple[int, ...], DType], tuple[Any, int]]


@dataclass(eq=False)
class Action:
    """A step, with the number of its first check and the buffers that nothing after it reads."""

    step: Launch | Call | ReadSize
    writes: tuple[Buffer, ...]
    first_check: int
    frees: list[Buffer] = field(default_factory=list)

    @property
    def needs_host(self) -> bool:
        if isinstance(self.step, Call):
            return self.step.node.op.form is Form.HOST
        return isinstance(self.step, ReadSize)


@dataclass
class Frame:
    """What one running call has: flat tensors, run-time sizes, and its line to the host."""

    tensors: dict[Buffer, Tensor]
    known: dict[Atom, int]
    mailbox: Mailbox

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, self.known) for size in shape)

    def count(self, buffer: Buffer) -> int:
        return math.prod(self.shape(buffer.shape))

    def view(self, buffer: Buffer, type: Type) -> Tensor:
        return self.tensors[buffer][: self.count(buffer)].view(self.shape(type.shape))


class Runner:
    """`results` gives the type of each output that is allocated for the caller, by position."""

    def __init__(self, program: Program, results: Mapping[int, Type], device: Device) -> None:
        self.program, self.results, self.device = program, results, device
        self.failures: list[Failure] = []
        lasting = {*program.inputs, *program.outputs, *program.constants, *program.kept}
        self.setup = self._plan(program.setup, lasting)
        self.actions = self._plan(program.steps, lasting)
        written = {buffer for action in self.actions for buffer in action.writes}
        self.written = {at for at, buffer in enumerate(program.inputs) if buffer in written}
        used = written.union(*(step.reads for step in (*program.setup, *program.steps)))
        self.used = {at: buffer for at, buffer in enumerate(program.inputs) if buffer in used}
        self.scratch_bytes = 0
        self._positions = {program.outputs[at]: at for at in results}
        self._held: dict[Buffer, Tensor] = {}
        self._settled: dict[Atom, int] = {}

    def set_up(
        self, addresses: Sequence[int], on_host: Collection[int], known: Mapping[Atom, int]
    ) -> None:
        """Does the work that depends only on constants. It must come before any other call."""
        constants = self.program.constants.items()
        self._held = {buffer: self.device.upload(array) for buffer, array in constants}
        frame = self.frame(addresses, on_host, known)
        frame.mailbox.send(addresses)
        self.execute(self.setup, frame)
        frame.mailbox.receive()
        # The next call may come on another stream.
        frame.mailbox.status.cpu()
        self._held |= {buffer: frame.tensors[buffer] for buffer in self.program.kept}
        self._settled = frame.known

    def run(
        self,
        addresses: Sequence[int],
        on_host: Collection[int],
        known: Mapping[Atom, int],
        allocate: Allocate,
    ) -> list[Any]:
        frame, results = self.frame(addresses, on_host, known), {}

        def place(buffer: Buffer) -> None:
            if (at := self._positions.get(buffer)) is not None and at not in results:
                type = self.results[at]
                results[at], address = allocate(at, frame.shape(type.shape), type.dtype)
                frame.tensors[buffer] = self.borrow(frame, buffer, address)

        frame.mailbox.send(addresses)
        self.execute(self.actions, frame, place)
        frame.mailbox.receive(addresses, self.written)
        for empty in self._positions:
            place(empty)
        return [results[at] for at in self.results]

    def frame(
        self, addresses: Sequence[int], on_host: Collection[int], known: Mapping[Atom, int]
    ) -> Frame:
        known, hosted = {**self._settled, **known}, {at: self.used[at] for at in on_host}
        mailbox = Mailbox(self.device, hosted, known, self.failures)
        frame = Frame({**self._held, **mailbox.tensors}, known, mailbox)
        for at, buffer in self.used.items():
            if at not in hosted:
                frame.tensors[buffer] = self.borrow(frame, buffer, addresses[at])
        return frame

    def borrow(self, frame: Frame, buffer: Buffer, address: int) -> Tensor:
        count = frame.count(buffer)
        return (
            self.device.borrow(address, count, buffer.dtype) if count else self.new(frame, buffer)
        )

    def new(self, frame: Frame, buffer: Buffer) -> Tensor:
        count = sizes.evaluate(capacity(buffer), frame.known) // buffer.dtype.itemsize
        return self.device.empty(count, buffer.dtype)

    def execute(
        self, actions: Sequence[Action], frame: Frame, place: Callable[[Buffer], None] | None = None
    ) -> None:
        """`place` may give a buffer its memory before the first step that writes it."""
        tensors, alive, peak = frame.tensors, {}, 0
        for at, buffer in self.used.items():
            if at not in self.written and tensors[buffer].data_ptr() % ALIGNMENT:
                tensors[buffer] = tensors[buffer].clone()
        for action in actions:
            for buffer in action.writes if place else ():
                place(buffer)  # type: ignore[misc]
            fresh = [buffer for buffer in action.writes if buffer not in tensors]
            if action.needs_host:
                frame.mailbox.receive()
            match action.step:
                case Launch() as launch:
                    tensors.update((buffer, self.new(frame, buffer)) for buffer in fresh)
                    self._launch(launch, action.first_check, frame)
                case ReadSize(size, (buffer,)):
                    frame.known[size] = int(tensors[buffer][0])
                case Call() as call:
                    self._call(call, frame)
            alive.update((buffer, tensors[buffer].nbytes) for buffer in fresh)
            peak = max(peak, sum(alive.values())) if fresh else peak
            for buffer in action.frees:
                tensors.pop(buffer, None)
                alive.pop(buffer, None)
        self.scratch_bytes = peak

    def _plan(self, steps: Sequence[Step], lasting: Collection[Buffer]) -> list[Action]:
        actions, earlier = [], len(self.failures)
        last: dict[Buffer, Action] = {}
        for step in steps:
            action = Action(step, step.writes, len(self.failures) + 1)  # type: ignore[arg-type]
            if isinstance(step, Kernel):
                action.step = launch = write_kernel(step, len(self.failures) > earlier)
                action.writes = (*(b for b in step.writes if b is not step.scratch), *launch.spills)
                self.failures += launch.failures
            last.update(dict.fromkeys((*step.reads, *action.writes), action))
            actions.append(action)
        for buffer, action in last.items():
            if buffer not in lasting:
                action.frees.append(buffer)
        return actions

    def _launch(self, launch: Launch, first_check: int, frame: Frame) -> None:
        if not (tasks := sizes.evaluate(launch.tasks, frame.known)):
            return
        arguments: list[Any] = [frame.mailbox.status]
        for buffer, dtype in zip(launch.buffers, launch.source.pointers[1:], strict=True):
            # Even an empty tensor is read at 0, for an index that has failed its check.
            tensor = frame.tensors[buffer]
            tensor = tensor if tensor.numel() else self.new(frame, buffer)
            arguments.append(tensor if dtype == buffer.dtype else tensor.view(torch_dtype(dtype)))
        arguments += [first_check, *(frame.known[symbol] for symbol in launch.symbols)]
        self.device.launcher(launch.source)(tasks, arguments)

    def _call(self, call: Call, frame: Frame) -> None:
        node, device = call.node, self.device
        for buffer in call.reads:
            if buffer not in frame.tensors:  # empty, so that nothing wrote it
                frame.tensors[buffer] = self.new(frame, buffer)
        inputs = [frame.view(b, x.type) for b, x in zip(call.reads, node.inputs, strict=True)]
        if node.op.form is Form.HOST:
            with at_source(node.source):
                arrays = run_reference(node, list(map(device.download, inputs)), frame.known)
            results: Sequence[Tensor] = list(map(device.upload, arrays))
        elif any(map(frame.count, call.writes)):
            results = run_routine(node.op.with_sizes(frame.known), inputs)
        else:
            results = [torch.empty(0, device=device.place)] * len(call.writes)
        for buffer, result in zip(call.writes, results, strict=True):
            if buffer not in frame.tensors:
                frame.tensors[buffer] = result.to(torch_dtype(buffer.dtype)).contiguous().view(-1)
            elif result.numel():
                frame.tensors[buffer].view(result.shape).copy_(result)
