"""Replays a step as one CUDA graph for each size that recurs, which spares Python its launches."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from opweld.backends.contract import Allocate
from opweld.backends.gpu.devices import allows_tf32
from opweld.backends.gpu.runner import Frame, Runner
from opweld.ir import sizes
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Atom

# A launch from Python takes about as long as copying this much.
BYTES_PER_LAUNCH = 2**24
# A step whose state moves more often than this is not recorded again.
MOST_RECORDINGS = 8
# Each graph keeps its own scratch memory. With run-time sizes, a step's graphs stay within both.
MOST_GRAPHS, MOST_BYTES = 8, 2**30
# A size recurs if it comes again before this many others have.
REMEMBERED_SIZES = 64
# A graph gives way only after so many calls without it, or sizes in turn would evict each other.
IDLE_CALLS = 1024


class Replay:
    """Chooses between a graph and plain launches, for each call of one program."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.recordings = 0
        self._lock = threading.Lock()
        # The one that was used last comes last.
        self._slots: dict[Hashable, Slot] = {}
        self._calls = 0
        self._has_failed = False

    @property
    def recorded(self) -> list["Slot"]:
        return [slot for slot in self._slots.values() if slot.graph]

    def run(
        self,
        addresses: Sequence[int],
        on_host: Sequence[int],
        known: Mapping[Atom, int],
        allocate: Allocate,
    ) -> list[Any]:
        # An empty batch may launch nothing at all.
        if self.runner.device.is_recording() or 0 in known.values():
            return self.runner.run(addresses, on_host, known, allocate)
        with self._lock:
            slot = self._slot(known)
            if slot.wants_graph(addresses, on_host) and not self._has_failed and self._admit(slot):
                self._record(slot, addresses)
            if slot.graph:
                return slot.replay(addresses, allocate)
        results = self.runner.run(addresses, on_host, known, allocate)
        slot.threads.has_run, slot.scratch_bytes = True, self.runner.scratch_bytes
        return results

    def _slot(self, known: Mapping[Atom, int]) -> "Slot":
        # A graph holds the kernels that the precision chose.
        cudnn: Any = torch.backends.cudnn
        key: Hashable = *known.values(), allows_tf32(), cudnn.conv.fp32_precision
        old = self._slots.pop(key, None)
        slot = self._slots[key] = old or Slot(self.runner, known)
        slot.last_call = self._calls = self._calls + 1
        if len(self._slots) > REMEMBERED_SIZES:
            del self._slots[next(key for key, x in self._slots.items() if not x.graph)]
        return slot

    def _admit(self, slot: "Slot") -> bool:
        """Whether there is room for its graph, once idle ones have made way."""

        def fits(others: Sequence[Slot]) -> bool:
            held = sum(x.held_bytes for x in (slot, *others))
            return len(others) < MOST_GRAPHS and (held <= MOST_BYTES or not slot.known)

        if not fits([x for x in self.recorded if self._calls - x.last_call < IDLE_CALLS]):
            return False
        while not fits(others := self.recorded):
            others[0].discard()
        return True

    def _record(self, slot: "Slot", addresses: Sequence[int]) -> None:
        """A recording runs nothing, so after one that fails, the step can still run plainly."""
        try:
            slot.record(addresses)
            self.recordings += 1
        except RuntimeError as error:
            self._has_failed = True
            reason = str(error).strip().partition("\n")[0]
            message = "opweld launches a step's kernels one by one: its CUDA graph failed with"
            warnings.warn(f"{message} {reason}", RuntimeWarning, stacklevel=2)


class Slot:
    """The calls with one set of sizes, and their graph if they have one.

    A graph holds addresses. Inputs that stay put, like weights, are used where they are. One that
    is seen to move is from then on copied into the graph's own memory, and results are copied out
    of it. A thread's first call runs plainly, because cuBLAS and cuDNN set themselves up for each
    thread and size, and cannot do so while a stream is recorded.
    """

    def __init__(self, runner: Runner, known: Mapping[Atom, int]) -> None:
        self.runner, self.known = runner, known
        self.graph: tuple[Frame, Callable[[], None]] | None = None
        self.threads = threading.local()
        self.last_call = self.scratch_bytes = 0
        self._recordings = 0
        self._seen: list[int] | None = None
        self._on_host: Sequence[int] = ()
        self._copied: list[int] = []
        self._stream: Any = None

    @property
    def held_bytes(self) -> int:
        return self.scratch_bytes + self._own_bytes()

    def wants_graph(self, addresses: Sequence[int], on_host: Sequence[int]) -> bool:
        """Also discards a graph that does not fit these addresses."""
        seen, self._seen = self._seen, list(addresses)
        if seen is None or on_host != self._on_host:
            self._on_host, self._copied = on_host, []
            self.discard()
            return False
        for at in (*on_host, *self._copied, *self.runner.unused):
            seen[at] = addresses[at]
        if seen != self._seen:
            moved = (at for at, address in enumerate(addresses) if address != seen[at])
            self._copied += [at for at in moved if at not in self.runner.written]
            self.discard()
        may_record = self._recordings < MOST_RECORDINGS and hasattr(self.threads, "has_run")
        return not self.graph and may_record and self._pays()

    def discard(self) -> None:
        if self.graph:
            # Its memory goes back to the allocator, so its last replay must have ended.
            self._stream = self.runner.device.follow(self._stream)
            self.runner.device.wait()
        self.graph = None

    def record(self, addresses: Sequence[int]) -> None:
        runner = self.runner
        self._recordings += 1

        def work() -> None:
            runner.execute(runner.actions, dataclasses.replace(frame, tensors=dict(frame.tensors)))

        # Later calls, which may not be in inference mode, write to this memory and to what a
        # recording adds to PyTorch's random number generator.
        with torch.inference_mode(False):
            frame = runner.frame(addresses, self._on_host, self.known)
            frame.tensors.update((buffer, runner.new(frame, buffer)) for buffer in self._own())
            self.graph = frame, runner.device.record(work)

    def replay(self, addresses: Sequence[int], allocate: Allocate) -> list[Any]:
        assert self.graph
        (frame, replay), runner, program = self.graph, self.runner, self.runner.program
        self._stream = runner.device.follow(
            self._stream, (frame.mailbox.status, *frame.tensors.values())
        )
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
        runner.scratch_bytes = self.scratch_bytes
        frame.mailbox.receive(addresses, runner.written)
        return [result for result, _ in fresh.values()]

    def _own(self) -> list[Buffer]:
        program = self.runner.program
        results = (program.outputs[at] for at in self.runner.results)
        return [*(program.inputs[at] for at in self._copied), *results]

    def _own_bytes(self) -> int:
        known = {**self.runner.settled, **self.known}
        return sum(sizes.evaluate(buffer.bytes, known) for buffer in self._own())

    def _pays(self) -> bool:
        saved = (len(self.runner.actions) - len(self._own()) - 1) * BYTES_PER_LAUNCH
        return saved > 0 and self._own_bytes() < saved
