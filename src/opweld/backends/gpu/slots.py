"""The calls that reach one leg with one set of sizes, and their CUDA graph if they have one."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from opweld.backends.gpu.cuda_graphs import Lanes
from opweld.backends.gpu.frames import Frame
from opweld.backends.gpu.kernels import Launch
from opweld.backends.gpu.lanes import Turn, plan_turns
from opweld.backends.gpu.legs import BYTES_PER_LAUNCH
from opweld.backends.gpu.runner import OnHost, Runner
from opweld.ir import sizes
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Atom

# A step whose state moves more often than this is not recorded again.
MOST_RECORDINGS = 8


class Recorded(NamedTuple):
    """`frame` has what the leg leaves behind, in the same memory after each `replay`."""

    frame: Frame
    replay: Callable[[], None]


class Slot:
    """A later leg's graph works on the memory of its `parent`, which is the leg before.

    A graph holds addresses. Inputs that stay put, like weights, are used where they are. One that
    is seen to move is from then on copied into the graph's own memory, and results are copied out
    of it. A thread's first call runs plainly, because cuBLAS and cuDNN set themselves up for each
    thread and size, and cannot do so while a stream is recorded.
    """

    def __init__(self, runner: Runner, known: Mapping[Atom, int], parent: "Slot | None") -> None:
        self.runner, self.known, self.parent = runner, known, parent
        self.number: int = parent.number + 1 if parent else 0
        self.leg = runner.legs[self.number]
        self._is_worth_it: bool | None = None
        self.graph: Recorded | None = None
        self.threads = threading.local()
        self.last_call = self._recordings = 0
        self._seen: list[int] | None = None
        self._on_host: OnHost = ()
        self._copied: list[int] = []
        self._stream: Any = None

    @property
    def held_bytes(self) -> int:
        return self._scratch_bytes + self._own_bytes()

    def fits(self, addresses: Sequence[int], on_host: OnHost) -> bool:
        """Whether a graph made for the last call suits this one. It learns which inputs move."""
        seen, self._seen = self._seen, list(addresses)
        if seen is None or on_host != self._on_host:
            self._on_host, self._copied, self._is_worth_it = on_host, [], None
            return False
        for at in (*on_host, *self._copied, *self.runner.unused):
            seen[at] = addresses[at]
        if seen == self._seen:
            return True
        moved = (at for at, address in enumerate(addresses) if address != seen[at])
        self._copied += [at for at in moved if at not in self.runner.written]
        self._is_worth_it = None
        return False

    def wants_graph(self) -> bool:
        if self._recordings >= MOST_RECORDINGS or not hasattr(self.threads, "has_run"):
            return False
        if 0 in self.known.values() or not self.leg.actions:  # It may launch nothing at all.
            return False
        if self.parent:
            return self.leg.may_record
        if self._is_worth_it is None:
            saved = _saved_starts(self.runner, len(self._copied)) * BYTES_PER_LAUNCH
            self._is_worth_it = self._own_bytes() < saved
        return self._is_worth_it

    def discard(self) -> None:
        if self.graph:
            # Its memory goes back to the allocator, so its last replay must have ended.
            self._stream = self.runner.device.follow(self._stream)
            self.runner.device.wait()
        self.graph = None

    def record(self, addresses: Sequence[int]) -> None:
        runner = self.runner
        self._recordings += 1
        # Later calls, which may not be in inference mode, write to this memory.
        with torch.inference_mode(False):
            if self.parent and self.parent.graph:
                frame = self.parent.graph.frame.fork(self.known)
            else:
                frame = runner.frame(addresses, self._on_host, self.known, self._copied)
            leg = self.leg
            frame.words.update(leg.numbers(frame.known))
            plan = list(plan_turns(leg.actions, lambda buffer: frame.size(buffer.bytes)))
            arenas = leg.lasting, leg.scratch_for((x.action for x in turns) for turns in plan)
            frame.owners.update({arena: arena.claim(frame) for arena in arenas})
            # Lanes keep more temporaries at once than a run in turn does.
            claimed = sum(frame.owners[arena].nbytes for arena in arenas)
            self._scratch_bytes = max(self._scratch_bytes, claimed)
            for buffer in leg.results:
                frame.provide(buffer)
            replay = runner.device.record(
                lambda lanes: self._work(plan, frame, lanes),
                {x.lane for turns in plan for x in turns if not isinstance(x.action.step, Launch)},
            )
        self.graph = Recorded(frame, replay)

    def follow(self) -> None:
        """Makes the current stream the one on which the graph's memory is used."""
        assert self.graph
        owners = self.graph.frame.owners.values()
        self._stream = self.runner.device.follow(self._stream, owners)

    def _work(self, plan: Sequence[list[Turn]], frame: Frame, lanes: Lanes) -> None:
        for turns in plan:
            for action, lane, after in turns:
                with lanes.turn(lane, after, not isinstance(action.step, Launch)) as stream:
                    action.perform(frame, stream)
            lanes.meet()
            for turn in turns:
                for buffer in turn.action.frees:
                    frame.free(buffer)

    @cached_property
    def _scratch_bytes(self) -> int:
        return self.runner.scratch_bytes({**self.runner.settled, **self.known})

    def _own_bytes(self) -> int:
        runner, known = self.runner, {**self.runner.settled, **self.known}
        own = *(runner.program.inputs[at] for at in self._copied), *_recorded_results(runner)
        return sum(sizes.estimate(sizes.substitute(x.bytes, known)) for x in own)


def can_gain(runner: Runner) -> bool:
    return runner.legs[0].may_record and _saved_starts(runner, 0) > 0


def _saved_starts(runner: Runner, moving_inputs: int) -> int:
    """A replay and each copy take a start of their own."""
    starts = sum(action.starts for leg in runner.legs if leg.may_record for action in leg.actions)
    return starts - moving_inputs - len(_recorded_results(runner)) - 1


def _recorded_results(runner: Runner) -> list[Buffer]:
    return [buffer for leg in runner.legs if leg.may_record for buffer in leg.results]
