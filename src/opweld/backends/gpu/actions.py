"""A program's steps as a GPU takes them: launches of our kernels, and calls of other code."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.backends.gpu.cuda_driver import Launcher
from opweld.backends.gpu.devices import torch_dtype
from opweld.backends.gpu.frames import STATUS, Frame
from opweld.backends.gpu.kernels import Launch
from opweld.backends.gpu.library_calls import Site, run_routine
from opweld.backends.gpu.library_ops import Library
from opweld.backends.gpu.numbers import Numbers, Pick, picker
from opweld.ir import sizes
from opweld.ir.graph import Form, run_reference
from opweld.ir.loops import Call
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Shape
from opweld.ir.source import at_source

# A call of the library takes as long as starting this many kernels, on the host and on the card.
_LIBRARY_STARTS = 3


class Action:
    """`frees` are the results of calls that nothing after it reads."""

    starts = 1
    needs_host = False

    def __init__(self, step: Launch | Call, reads: Sequence[Buffer], writes: Sequence[Buffer]):
        self.step, self.reads, self.writes = step, reads, writes
        self.touches = *reads, *writes
        self.frees: list[Buffer] = []

    def look_up(self, numbers: Numbers) -> None:
        """Asks for the sizes that it needs."""
        raise NotImplementedError

    def perform(self, frame: Frame, stream: int) -> None:
        """A kernel is launched on `stream`, and the library works on the current one."""
        raise NotImplementedError


class Launching(Action):
    step: Launch
    launcher: Launcher

    def __init__(self, step: Launch, reads: Sequence[Buffer], writes: Sequence[Buffer], check: int):
        super().__init__(step, reads, writes)
        self._first_check = check

    def look_up(self, numbers: Numbers) -> None:
        given = map(numbers.key, (self._first_check, *self.step.sizes))
        self._tasks = numbers.key(self.step.tasks)
        self._parameters = picker([STATUS, *self.step.buffers, *given])

    def perform(self, frame: Frame, stream: int) -> None:
        if tasks := frame.words[self._tasks]:
            self.launcher(stream, tasks, self._parameters(frame.words))


class _View(NamedTuple):
    buffer: Buffer
    shape: Pick
    strides: Pick

    def of(self, frame: Frame) -> Tensor:
        buffer, shape, strides = self
        words = frame.words
        return frame.device.view(words[buffer], buffer.dtype, shape(words), strides(words))


class Calling(Action):
    """A result that has no memory yet keeps the memory that it comes in."""

    step: Call
    starts = _LIBRARY_STARTS

    def __init__(self, call: Call) -> None:
        super().__init__(call, call.reads, call.writes)
        self.needs_host = call.node.op.form is Form.HOST

    def look_up(self, numbers: Numbers) -> None:
        node = self.step.node
        forms = [(x.shape, _row_major(x.shape)) for x in node.inputs]
        if isinstance(op := node.op, Library):
            forms = [
                (to.shape, tuple(0 if shape[at] == 1 else strides[at] for at in order))
                for (shape, strides), order, to in zip(forms, op.orders, op.operands, strict=True)
            ]
        forms += [(y.shape, _row_major(y.shape)) for y in node.outputs]
        views = [
            _View(buffer, *map(numbers.picker, form))
            for buffer, form in zip(self.touches, forms, strict=True)
        ]
        self._operands, self._results = views[: len(self.reads)], views[len(self.reads) :]

    def perform(self, frame: Frame, stream: int) -> None:
        node, device, words = self.step.node, frame.device, frame.words
        operands = [x.of(frame) for x in self._operands]
        shapes = [y.shape(words) for y in self._results]
        if self.needs_host:
            frame.mailbox.receive(words[STATUS])
            with at_source(node.source):
                arrays = run_reference(node, list(map(device.download, operands)), frame.known)
            results: Sequence[Tensor] = list(map(device.upload, arrays))
        elif all(0 in shape for shape in shapes):
            results = [torch.empty(0)] * len(shapes)
        else:
            results = run_routine(node.op, Site(device, shapes), operands)
        for view, shape, result in zip(self._results, shapes, results, strict=True):
            buffer = view.buffer
            if buffer in words:
                if 0 not in shape:
                    view.of(frame).view(result.shape).copy_(result)
            elif 0 in shape:
                frame.provide(buffer)
            else:
                frame.hold(buffer, result.to(torch_dtype(buffer.dtype)).contiguous())


def _row_major(shape: Shape) -> Shape:
    return tuple(sizes.product(shape[at + 1 :]) for at in range(len(shape)))
