"""Runs a plan: native phases, with the host's steps between them."""

from array import array
from collections.abc import Sequence
from typing import Any

from opweld.backends.contract import Allocate, Observe
from opweld.backends.cpu import actions, frame
from opweld.backends.cpu.addresses import allocate_array
from opweld.backends.cpu.arena import shared_arenas
from opweld.backends.cpu.jit import NativeCode
from opweld.backends.cpu.loans import Loan, take_idle
from opweld.backends.cpu.pacing import Pace
from opweld.backends.cpu.plan import Phase, Plan
from opweld.backends.cpu.runs import Run
from opweld.backends.cpu.series import Series
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.threads import team
from opweld.backends.kernel_reports import is_collective
from opweld.process.forks import new_lock

_FOR_EVER = 2**62


class CpuExecutable:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self._code = plan, NativeCode(plan.code, target)
        self.kernels, self.rewrites = plan.kernels, plan.rewrites
        calls = (phase.call.node for phase in plan.phases if phase.call)
        self.host_nodes = tuple(node for node in calls if not is_collective(node))
        every = (*plan.setup, *plan.phases)
        self._functions = {x: self._code.address(x.function) for x in every if x.function}
        self._inputs = slice(frame.HEADER, frame.HEADER + plan.input_count)
        self._key_words = (*plan.symbol_words, frame.THREAD_COUNT)
        # What every frame starts with: memory that outlives a call, and sizes read during setup.
        self.held = dict(plan.constants)
        self.settled: dict[int, int] = {}
        self._needs_setup, self._setting_up = bool(plan.setup), new_lock()
        self._idle: list[Run] = []
        self._arenas, self._scratch = shared_arenas(), array("q", [0])

    @property
    def scratch_bytes(self) -> int:
        return self._scratch[0]

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...],
        allocate: Allocate | None = None,
        observe: Observe | None = None,
        *,
        loan: Loan | None = None,
        series: Series | None = None,
    ) -> list[Any]:
        """With a `series`, the code `is_one_phase`, and `allocate` is asked once for each result
        of all its runs."""
        if self._needs_setup:
            self.set_up(addresses, symbol_values)
        own = take_idle(self._idle) or self._new_run(self.plan.phases)
        if is_watched := observe or series:
            own.watch(observe, series)
        pace = None if observe else own.pace
        results = self._start(own, addresses, symbol_values, allocate or allocate_array, pace, loan)
        if is_watched:
            own.watch(None, None)
        # An exception can leave the frame in any state, so then it is not used again.
        self._idle.append(own)
        return results

    @property
    def is_one_phase(self) -> bool:
        """Whether a run is by now a single call of native code."""
        return not self._needs_setup and [bool(x.function) for x in self.plan.phases] == [True]

    def latest_frame(self) -> list[int]:
        return list(self._idle[-1].words)

    def set_up(self, addresses: Sequence[int], values: tuple[int, ...]) -> None:
        with self._setting_up:
            if self._needs_setup:
                own = self._new_run(self.plan.setup)
                self._start(own, addresses, values, allocate_array, None, None)
                read = (word for x in self.plan.setup for _, word in x.read_sizes)
                self.settled, self._needs_setup = {word: own.words[word] for word in read}, False

    def _new_run(self, phases: Sequence[Phase]) -> Run:
        plan, scratch = self.plan, self._scratch.buffer_info()[0]
        header = {actions.ARENAS: self._arenas.address, actions.SCRATCH: scratch}
        own = Run(plan, phases, self._functions, self.held, header)
        for word, block in self.held.items():
            own.words[word] = block.ctypes.data
        for word, size in self.settled.items():
            own.words[word] = size
        # Only such a run does about the same work each time.
        if plan.poll_word is None and len(phases) == 1 and not plan.symbol_words:
            own.pace = Pace()
        return own

    def _start(
        self,
        own: Run,
        addresses: Sequence[int],
        values: tuple[int, ...],
        allocate: Allocate,
        pace: Pace | None,
        loan: Loan | None,
    ) -> list[Any]:
        words, threads = own.words, team()
        size, is_alone = threads.size(), pace and pace.is_alone
        if (key := (*values, 1 if is_alone else size)) != own.key:
            own.key, own.table[actions.HAS_NEW_SIZES] = key, True
            words[frame.PARALLEL], words[frame.THREAD_NUMBER] = threads.parallel, threads.number
            for word, value in zip(self._key_words, key, strict=True):
                words[word] = value
        words[self._inputs] = addresses if type(addresses) is array else array("q", addresses)
        results = pace.run(own.start, allocate) if pace else own.start(allocate)
        if type(results) is not list:
            try:
                raise results
            finally:
                del results  # It would keep this frame, and the caller's tensors, in a cycle.
        if pace and pace.is_settled:
            own.pace = None
        if loan:
            count = (pace.skip() if pace.is_alone == is_alone else 0) if pace else _FOR_EVER
            loan.grant(own, count, threads, size)
        return results
