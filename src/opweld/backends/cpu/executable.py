"""Runs a plan: native phases, with the host's steps between them."""

import ctypes
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from opweld.backends.contract import Allocate, Observe
from opweld.backends.cpu import frame
from opweld.backends.cpu.addresses import (
    HUGE_PAGE,
    aligned_bytes,
    allocate_array,
    prefer_huge_pages,
    view,
)
from opweld.backends.cpu.arena import Arena, idle_arenas
from opweld.backends.cpu.calling import long_function
from opweld.backends.cpu.formulas import evaluator
from opweld.backends.cpu.jit import NativeCode
from opweld.backends.cpu.pacing import Pace
from opweld.backends.cpu.plan import HostCall, Phase, Plan
from opweld.backends.cpu.polling import STOPPED, Poll
from opweld.backends.cpu.series import Series
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.threads import team
from opweld.backends.kernel_reports import is_collective
from opweld.ir import dtypes, sizes
from opweld.ir.graph import Value, run_reference
from opweld.ir.source import at_source
from opweld.process.forks import new_lock
from opweld.process.interrupts import uninterrupted

_Callback = ctypes.CFUNCTYPE(None)
_OfFrame = Callable[[int], object]
# A result's place in the list, its position among the outputs, its word, shape, dtype and bytes.
_Result = tuple[int, int, int, tuple[int, ...], dtypes.DType, int]


class _Loaded(NamedTuple):
    """A phase with the functions that run it, find its sizes, and place each region's slots."""

    phase: Phase
    native: _OfFrame | None
    measure: _OfFrame
    regions: Sequence[tuple[int, int, _OfFrame]]


class Frame:
    """The words of one running call. They stay for the next, which is likely to need the same."""

    def __init__(self, length: int) -> None:
        memory = array("q", bytes(8 * length))
        self.words, self.address = memoryview(memory), memory.buffer_info()[0]
        self.key: tuple[int, ...] = ()
        self.results: dict[Phase, list[_Result]] = {}
        self.poll: Poll | None = None
        self.pace: Pace | None = None


class CpuExecutable:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self._code = plan, NativeCode(plan.code, target)
        self.kernels, self.rewrites, self.scratch_bytes = plan.kernels, plan.rewrites, 0
        calls = (phase.call.node for phase in plan.phases if phase.call)
        self.host_nodes = tuple(node for node in calls if not is_collective(node))
        self._setup, self._phases = (list(map(self._load, x)) for x in (plan.setup, plan.phases))
        self._inputs = slice(frame.HEADER, frame.HEADER + plan.input_count)
        self._places = {position: at for at, position in enumerate(plan.result_positions)}
        self._key_words = (*plan.symbol_words, frame.THREAD_COUNT)
        # What every frame starts with: memory that outlives a call, and sizes read during setup.
        self.held = dict(plan.constants)
        self.settled: dict[int, int] = {}
        self._setting_up = new_lock()
        self._frames: list[Frame] = []
        self._arenas = idle_arenas()

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...],
        allocate: Allocate | None = None,
        observe: Observe | None = None,
    ) -> list[Any]:
        if self._setup:
            self.set_up(addresses, symbol_values)
        return self._run(
            self._phases, addresses, symbol_values, allocate or allocate_array, observe
        )

    @property
    def is_one_phase(self) -> bool:
        """Whether a run is by now a single call of native code."""
        return not self._setup and [bool(x.native) for x in self._phases] == [True]

    def run_series(
        self, series: Series, addresses: Sequence[int], values: tuple[int, ...], allocate: Allocate
    ) -> None:
        """For code that `is_one_phase`. `allocate` is asked once for each result of all runs."""
        (loaded,) = self._phases

        def run_all(address: int) -> None:
            assert loaded.phase.function
            steps = {frame.HEADER + at: step for at, step in series.input_steps.items()}
            steps |= {word: series.result_steps[at] for at, word, *_ in loaded.phase.results}
            series.run(self._code.address(loaded.phase.function), steps, address)

        self._run([loaded._replace(native=run_all)], addresses, values, allocate, None)

    def latest_frame(self) -> list[int]:
        return list(self._frames[-1].words)

    def _load(self, phase: Phase) -> _Loaded:
        native = long_function(self._code.address(phase.function)) if phase.function else None
        regions = [(word, count, evaluator(rows)) for word, count, rows in phase.regions]
        return _Loaded(phase, native, evaluator(phase.formulas), regions)

    def _new_frame(self) -> Frame:
        own = Frame(self.plan.frame_length)
        for word, block in self.held.items():
            own.words[word] = block.ctypes.data
        for word, size in self.settled.items():
            own.words[word] = size
        if self.plan.poll_word is not None:
            own.poll = Poll(own.words)
            own.words[self.plan.poll_word] = own.poll.address
        # Only such a run does about the same work each time.
        elif len(self._phases) == 1 and not self.plan.symbol_words:
            own.pace = Pace()
        return own

    def set_up(self, addresses: Sequence[int], values: tuple[int, ...]) -> None:
        with self._setting_up:
            if self._setup:
                self._run(self._setup, addresses, values, allocate_array, None)
                words = self._frames.pop().words
                read = (word for x in self.plan.setup for _, word in x.read_sizes)
                self.settled, self._setup = {word: words[word] for word in read}, []

    def _run(
        self,
        phases: Sequence[_Loaded],
        addresses: Sequence[int],
        values: tuple[int, ...],
        allocate: Allocate,
        observe: Observe | None,
    ) -> list[Any]:
        try:
            own = self._frames.pop()
        except IndexError:
            own = self._new_frame()
        words, threads, results = own.words, team(), [None] * len(self._places)
        pace = None if observe else own.pace
        key = (*values, 1 if pace and pace.is_alone else threads.size())
        if is_new := key != own.key:
            own.key, words[frame.PARALLEL] = key, threads.parallel
            words[frame.THREAD_NUMBER] = threads.number
            for word, value in zip(self._key_words, key, strict=True):
                words[word] = value
        words[self._inputs] = addresses if type(addresses) is array else array("q", addresses)
        arena = None
        try:
            for phase, native, measure, regions in phases:
                if is_new := is_new or bool(phase.read_sizes):
                    measure(own.address)
                    if phase.kept or phase.results:
                        own.results[phase] = self._lay_out(phase, words)
                for word, count, place in regions:
                    arena = arena or self._find_arena()
                    if (start := arena.take(words[count])) != words[word] or is_new:
                        words[word] = start
                        place(own.address)
                for at, position, word, shape, dtype, count in own.results.get(phase, ()):
                    results[at], words[word] = allocate(position, shape, dtype)
                    if count >= 2 * HUGE_PAGE:
                        prefer_huge_pages(words[word], count)
                if native:
                    if observe:
                        _run_observed(native, own, map(observe, phase.kernels))
                    elif pace:
                        pace.run(native, own.address)
                        own.pace = None if pace.is_settled else pace
                    else:
                        native(own.address)
                    if number := words[frame.FAILED]:
                        if own.poll and number == STOPPED:
                            raise own.poll.raised.pop()
                        failure = self.plan.failures[number - 1]
                        raise failure.exception(*words[frame.VALUE : frame.BOUND + 1])
                elif phase.call and observe:
                    with observe(phase.call.label):
                        _call(phase.call, own)
                elif phase.call:
                    _call(phase.call, own)
                for word in phase.frees:
                    assert arena
                    arena.give_back(words[word])
        finally:
            if arena:
                self.scratch_bytes = arena.end_call()
                self._arenas.append(arena)
        # An exception can leave the frame in any state, so then it is not used again.
        self._frames.append(own)
        return results

    def _find_arena(self) -> Arena:
        try:
            return self._arenas.pop()
        except IndexError:
            return Arena()

    def _lay_out(self, phase: Phase, words: memoryview) -> list[_Result]:
        for word, count in phase.kept:
            self.held[word] = aligned_bytes(words[count], word)
            words[word] = self.held[word].ctypes.data
        results = []
        for position, word, name, extents in phase.results:
            shape, dtype = tuple(map(words.__getitem__, extents)), dtypes.BY_NAME[name]
            count = math.prod(shape) * dtype.itemsize
            results.append((self._places[position], position, word, shape, dtype, count))
        return results


def _run_observed(
    native: _OfFrame, own: Frame, contexts: Iterator[AbstractContextManager[Any]]
) -> None:
    """Native code calls back before and after each kernel."""

    def walk() -> Iterator[None]:
        for context in contexts:
            with context:
                yield
            yield

    callback = _Callback(walk().__next__)
    own.words[frame.OBSERVER] = ctypes.cast(callback, ctypes.c_void_p).value or 0
    # A Ctrl-C raised in a callback would be lost.
    with uninterrupted():
        native(own.address)
    own.words[frame.OBSERVER] = 0


def _call(call: HostCall, own: Frame) -> None:
    node, known = call.node, {size: own.words[word] for size, word in call.sizes.items()}

    def array_at(word: int, value: Value) -> np.ndarray:
        shape = tuple(sizes.evaluate(size, known) for size in value.shape)
        return view(own.words[word], shape, value.dtype)

    with at_source(node.source):
        results = run_reference(node, list(map(array_at, call.reads, node.inputs)), known)
    for word, value, result in zip(call.writes, node.outputs, results, strict=True):
        array_at(word, value)[...] = result
