"""Replays a step of fixed sizes as one CUDA graph, which spares Python its launches."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opweld.backends.contract import Allocate
from opweld.backends.gpu.runner import Frame, Runner
from opweld.ir import sizes
from opweld.ir.scalar import Buffer

# A launch from Python takes about as long as copying this much.
BYTES_PER_LAUNCH = 2**24
# A step whose state moves more often than this is not recorded again.
MOST_RECORDINGS = 8


class Replay:
    """A graph holds addresses. Inputs that stay put, like weights, are used where they are.

    One that is seen to move is from then on copied into the graph's own memory, and results are
    copied out of it. A thread's first call runs plainly, because cuBLAS and cuDNN set themselves
    up for each thread, and cannot do so while a stream is recorded.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.recordings = 0
        self._lock = threading.Lock()
        self._threads = threading.local()
        self._seen: list[int] | None = None
        self._on_host: Sequence[int] = ()
        self._copied: list[int] = []
        self._unused = set(range(len(runner.program.inputs))) - runner.used.keys()
        self._recorded: tuple[Frame, Callable[[], None]] | None = None
        self._stream: Any = None

    def run(
        self, addresses: Sequence[int], on_host: Sequence[int], allocate: Allocate
    ) -> list[Any]:
        with self._lock:
            if not self.runner.device.is_recording() and self._prepare(addresses, on_host):
                return self._replay(addresses, allocate)
        results = self.runner.run(addresses, on_host, {}, allocate)
        self._threads.has_run = True
        return results

    def _prepare(self, addresses: Sequence[int], on_host: Sequence[int]) -> bool:
        """Whether there is now a recording for these addresses."""
        seen, self._seen = self._seen, list(addresses)
        if seen is None or on_host != self._on_host:
            self._on_host, self._copied = on_host, []
            self._discard()
            return False
        for at in (*on_host, *self._copied, *self._unused):
            seen[at] = addresses[at]
        if seen != self._seen:
            moved = (at for at, address in enumerate(addresses) if address != seen[at])
            self._copied += [at for at in moved if at not in self.runner.written]
            self._discard()
        may_record = self.recordings < MOST_RECORDINGS and hasattr(self._threads, "has_run")
        if not self._recorded and may_record and self._pays():
            self._record(addresses)
        return self._recorded is not None

    def _discard(self) -> None:
        if self._recorded:
            # Its memory goes back to the allocator, so its last replay must have ended.
            self._stream = self.runner.device.follow(self._stream)
            self.runner.device.wait()
        self._recorded = None

    def _own(self) -> list[Buffer]:
        program = self.runner.program
        results = (program.outputs[at] for at in self.runner.results)
        return [*(program.inputs[at] for at in self._copied), *results]

    def _pays(self) -> bool:
        copied = self._own()
        saved = (len(self.runner.actions) - len(copied) - 1) * BYTES_PER_LAUNCH
        return saved > 0 and sum(sizes.estimate(buffer.bytes) for buffer in copied) < saved

    def _record(self, addresses: Sequence[int]) -> None:
        runner = self.runner
        self.recordings += 1

        def work() -> None:
            runner.execute(runner.actions, dataclasses.replace(frame, tensors=dict(frame.tensors)))

        # Later calls, which may not be in inference mode, write to this memory and to what a
        # recording adds to PyTorch's random number generator.
        with torch.inference_mode(False):
            frame = runner.frame(addresses, self._on_host, {})
            frame.tensors.update((buffer, runner.new(frame, buffer)) for buffer in self._own())
            self._recorded = frame, runner.device.record(work)

    def _replay(self, addresses: Sequence[int], allocate: Allocate) -> list[Any]:
        assert self._recorded
        (frame, replay), runner, program = self._recorded, self.runner, self.runner.program
        self._stream = runner.device.follow(self._stream)
        fresh = {
            program.outputs[at]: allocate(at, frame.shape(type.shape), type.dtype)
            for at, type in runner.results.items()
        }
        for at in self._copied:
            buffer = program.inputs[at]
            frame.tensors[buffer].copy_(runner.borrow(frame, buffer, addresses[at]))
        frame.mailbox.send(addresses)
        replay()
        for buffer, (_, address) in fresh.items():
            runner.borrow(frame, buffer, address).copy_(frame.tensors[buffer])
        frame.mailbox.receive(addresses, runner.written)
        return [result for result, _ in fresh.values()]
