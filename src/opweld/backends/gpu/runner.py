"""Runs a program's steps on the current stream, in memory from PyTorch's allocator."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from opweld.backends.contract import Allocate
from opweld.backends.gpu.devices import Device, allows_tf32, torch_dtype
from opweld.backends.gpu.kernels import KernelText, Launch, write_kernel
from opweld.backends.gpu.library_calls import run_routine
from opweld.backends.gpu.mailbox import Mailbox
from opweld.backends.gpu.toolchain import ALIGNMENT, Launcher
from opweld.ir import sizes
from opweld.ir.graph import Form, Type, run_reference
from opweld.ir.loops import Call, Kernel, Program, ReadSize, Step
from opweld.ir.scalar import Buffer, Failure
from opweld.ir.sizes import Atom, Shape, Size
from opweld.ir.source import at_source


@dataclass(eq=False)
class Action:
    """A step, with the number of its first check and the buffers that nothing after it reads."""

    step: Launch | Call | ReadSize
    writes: tuple[Buffer, ...]
    first_check: int
    frees: list[Buffer] = field(default_factory=list)
    # By whether TF32 is allowed.
    launchers: dict[bool, Launcher] = field(default_factory=dict)

    @cached_property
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
    tf32: bool
    evaluated: dict[Size, int] = field(default_factory=dict)

    def size(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self.evaluated:
            self.evaluated[size] = sizes.evaluate(size, self.known)
        return self.evaluated[size]

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def view(self, buffer: Buffer, type: Type) -> Tensor:
        tensor, shape = self.tensors[buffer], self.shape(type.shape)
        return (tensor[:0] if 0 in shape else tensor).view(shape)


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
        self.unused = set(range(len(program.inputs))) - self.used.keys()
        self.scratch_bytes = 0
        # The settings of TF32 for which every kernel is ready.
        self.loaded: set[bool] = set()
        self._launchers: dict[KernelText, Launcher] = {}
        self._positions = {program.outputs[at]: at for at in results}
        self._elements = cache(lambda buffer: sizes.product(buffer.shape))
        self._silent = Mailbox(device, {}, {}, ())
        self._held: dict[Buffer, Tensor] = {}
        self.settled: dict[Atom, int] = {}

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
        frame, results = self.frame(addresses, on_host, known), {}

        def place(buffer: Buffer) -> bool:
            if (at := self._positions.get(buffer)) is not None and at not in results:
                type = self.results[at]
                results[at], address = allocate(at, frame.shape(type.shape), type.dtype)
                frame.tensors[buffer] = self.borrow(frame, buffer, address)
            return at is not None

        frame.mailbox.send(addresses)
        self.execute(self.actions, frame, place)
        frame.mailbox.receive(addresses, self.written)
        for empty in self._positions:
            place(empty)
        return [results[at] for at in self.results]

    def frame(
        self, addresses: Sequence[int], on_host: Collection[int], known: Mapping[Atom, int]
    ) -> Frame:
        if (tf32 := allows_tf32()) not in self.loaded:
            self._load(tf32)
        known, hosted = {**self.settled, **known}, {at: self.used[at] for at in on_host}
        talks = hosted or self.failures
        mailbox = Mailbox(self.device, hosted, known, self.failures) if talks else self._silent
        frame = Frame({**self._held, **mailbox.tensors}, known, mailbox, tf32)
        for at, buffer in self.used.items():
            if at not in hosted:
                frame.tensors[buffer] = self.borrow(frame, buffer, addresses[at])
        return frame

    def borrow(self, frame: Frame, buffer: Buffer, address: int) -> Tensor:
        if count := frame.size(self._elements(buffer)):
            return self.device.borrow(address, count, buffer.dtype)
        return self.new(frame, buffer)

    def new(self, frame: Frame, buffer: Buffer) -> Tensor:
        """Even an empty buffer is read at 0, for an index that has failed its check."""
        count = frame.size(self._elements(buffer))
        count = count or math.prod(n or 1 for n in frame.shape(buffer.shape))
        return self.device.empty(count, buffer.dtype)

    def execute(
        self,
        actions: Sequence[Action],
        frame: Frame,
        place: Callable[[Buffer], bool] = lambda buffer: False,
    ) -> None:
        """`place` may give a buffer its memory before the first step that writes it, and say so.

        Kernels get a copy of an input that is not aligned, so one version of each is enough.
        """
        tensors, alive, peak = frame.tensors, 0, 0
        askew = {at: tensors[b] for at, b in self.used.items() if tensors[b].data_ptr() % ALIGNMENT}
        tensors.update((self.used[at], tensor.clone()) for at, tensor in askew.items())
        for action in actions:
            fresh = [b for b in action.writes if b not in tensors and not place(b)]
            if action.needs_host:
                frame.mailbox.receive()
            match action.step:
                case Launch() as launch:
                    self._launch(action, launch, frame)
                case ReadSize(size, (buffer,)):
                    frame.known[size] = int(tensors[buffer])
                case Call() as call:
                    self._call(call, frame)
            for buffer in fresh:
                alive += tensors[buffer].nbytes
            peak = max(peak, alive)
            for buffer in action.frees:
                alive -= tensors.pop(buffer).nbytes if buffer in tensors else 0
        self.scratch_bytes = peak
        for at in askew.keys() & self.written if actions is self.actions else ():
            askew[at].copy_(tensors[self.used[at]])

    def _load(self, tf32: bool) -> None:
        """Only a kernel with a product is compiled again for the other precision."""
        sources = {
            x: x.step.source.with_tf32() if tf32 else x.step.source
            for x in (*self.setup, *self.actions)
            if isinstance(x.step, Launch)
        }
        new = [x for x in dict.fromkeys(sources.values()) if x not in self._launchers]
        self._launchers.update(zip(new, self.device.load(new), strict=True))
        for action, source in sources.items():
            action.launchers[tf32] = self._launchers[source]
        self.loaded.add(tf32)

    def _plan(self, steps: Sequence[Step], lasting: Collection[Buffer]) -> list[Action]:
        actions, earlier = [], len(self.failures)
        last: dict[Buffer, Action] = {}
        for step in steps:
            first_check = len(self.failures) + 1
            if isinstance(step, Kernel):
                launch = write_kernel(step, len(self.failures) > earlier)
                writes = (*(b for b in step.writes if b is not step.scratch), *launch.spills)
                action = Action(launch, writes, first_check)
                self.failures += launch.failures
            else:
                action = Action(step, step.writes, first_check)
            last.update(dict.fromkeys((*step.reads, *action.writes), action))
            actions.append(action)
        for buffer, action in last.items():
            if buffer not in lasting:
                action.frees.append(buffer)
        return actions

    def _launch(self, action: Action, launch: Launch, frame: Frame) -> None:
        tensors = frame.tensors
        for buffer in (*action.writes, *launch.buffers):
            if buffer not in tensors:
                tensors[buffer] = self.new(frame, buffer)
        if tasks := frame.size(launch.tasks):
            numbers = [action.first_check, *map(frame.known.__getitem__, launch.symbols)]
            pointers = [frame.mailbox.status, *map(tensors.__getitem__, launch.buffers)]
            action.launchers[frame.tf32](tasks, pointers, numbers)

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
        elif any(frame.size(self._elements(buffer)) for buffer in call.writes):
            results = run_routine(node.op.with_sizes(frame.known), inputs)
        else:
            results = [torch.empty(0)] * len(call.writes)
        for buffer, result in zip(call.writes, results, strict=True):
            if buffer in frame.tensors:
                if result.numel():
                    frame.tensors[buffer].view(result.shape).copy_(result)
            elif result.numel():
                frame.tensors[buffer] = result.to(torch_dtype(buffer.dtype)).contiguous().view(-1)
            else:
                frame.tensors[buffer] = self.new(frame, buffer)
