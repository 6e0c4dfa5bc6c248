"""Replays a step as CUDA graphs for the sizes that recur, which spares Python its launches."""

import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from opweld.backends.contract import Allocate
from opweld.backends.gpu.frames import Frame
from opweld.backends.gpu.runner import OnHost, Runner
from opweld.backends.gpu.slots import Slot
from opweld.ir.sizes import Atom

# Each graph keeps its own scratch memory. With run-time sizes, a step's graphs stay within both.
MOST_GRAPHS, MOST_BYTES = 8, 2**30
# A size recurs if it comes again before this many others have.
REMEMBERED_SIZES = 64
# A graph gives way only after so many calls without it, or sizes in turn would evict each other.
IDLE_CALLS = 1024


class Replay:
    """Each call replays its first legs, as far as they have graphs, and launches the rest plainly."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.recordings = 0
        self._lock = threading.Lock()
        # The one that was used last comes last.
        self._slots: dict[Hashable, Slot] = {}
        self._calls = 0
        self._has_failed = False

    @property
    def recorded(self) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.graph]

    def run(
        self,
        addresses: Sequence[int],
        on_host: OnHost,
        known: Mapping[Atom, int],
        allocate: Allocate,
    ) -> list[Any]:
        runner = self.runner
        with self._lock:
            self._calls += 1
            slot = self._slot(known, None)
            if not slot.fits(addresses, on_host):
                self._discard(slot)
            if self._has_graph(slot, addresses):
                return self._replay(slot, addresses, allocate)
        results = runner.run(addresses, on_host, known, allocate)
        slot.threads.has_run = True
        return results

    def _replay(self, slot: Slot, addresses: Sequence[int], allocate: Allocate) -> list[Any]:
        runner = self.runner
        while True:
            assert slot.graph
            frame: Frame = slot.graph.frame
            slot.follow()
            if not slot.parent:
                runner.begin(frame, addresses)
            slot.graph.replay()
            if (done := slot.number + 1) == len(runner.legs):
                return runner.finish(frame, done, addresses, allocate)
            if not slot.leg.sizes:
                return runner.finish(frame.fork({}), done, addresses, allocate)
            slot = self._slot({**slot.known, **runner.read_sizes(slot.leg, frame)}, slot)
            if not self._has_graph(slot, addresses):
                results = runner.finish(frame.fork(slot.known), slot.number, addresses, allocate)
                slot.threads.has_run = True
                return results

    def _slot(self, known: Mapping[Atom, int], parent: Slot | None) -> Slot:
        key: Hashable = *known.values(), parent or _precisions()
        old = self._slots.pop(key, None)
        slot = self._slots[key] = old or Slot(self.runner, known, parent)
        slot.last_call = self._calls
        if len(self._slots) > REMEMBERED_SIZES:
            del self._slots[next(key for key, x in self._slots.items() if not x.graph)]
        return slot

    def _has_graph(self, slot: Slot, addresses: Sequence[int]) -> bool:
        if not slot.graph and not self._has_failed and slot.wants_graph() and self._admit(slot):
            self._record(slot, addresses)
        return bool(slot.graph)

    def _admit(self, slot: Slot) -> bool:
        """Whether there is room for its graph, once idle ones have made way."""

        def fits(others: Sequence[Slot]) -> bool:
            held = sum(x.held_bytes for x in (slot, *others))
            return len(others) < MOST_GRAPHS and (held <= MOST_BYTES or not slot.known)

        if not fits([x for x in self.recorded if self._calls - x.last_call < IDLE_CALLS]):
            return False
        while not fits(others := self.recorded):
            self._discard(others[0])
        return True

    def _discard(self, slot: Slot) -> None:
        if slot.graph:
            for other in self.recorded:
                if other.parent is slot:
                    self._discard(other)
            slot.discard()

    def _record(self, slot: Slot, addresses: Sequence[int]) -> None:
        """A recording runs nothing, so after one that fails, the step can still run plainly."""
        try:
            slot.record(addresses)
            self.recordings += 1
        except RuntimeError as error:
            self._has_failed = True
            reason = str(error).strip().partition("\n")[0]
            message = "opweld launches a step's kernels one by one: its CUDA graph failed with"
            warnings.warn(f"{message} {reason}", RuntimeWarning, stacklevel=2)


def _precisions() -> tuple[str, str]:
    """A graph holds the kernels that these chose. They also follow `allow_tf32` and its like."""
    get = torch._C._get_fp32_precision_getter
    return get("cuda", "matmul"), get("cuda", "conv")
