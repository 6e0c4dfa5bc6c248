"""Runs a plan: native phases, with the host's steps between them."""

import ctypes
import functools
import itertools
import math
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
    staggered,
    view,
)
from opweld.backends.cpu.arena import Arena, idle_arenas
from opweld.backends.cpu.jit import NativeCode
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

# Batches that differ a little give many slots the same bytes.
_staggered = functools.lru_cache(maxsize=4096)(staggered)
_Callback = ctypes.CFUNCTYPE(None)
# A phase with its native function, and the function that gives its sizes.
_Loaded = tuple[Phase, Callable[[int], None] | None, Callable[[Any], Any] | None]


class _Memory(NamedTuple):
    """What a phase needs while the run-time sizes are `key`."""

    key: tuple[int, ...]
    regions: list[tuple[int, list[int], int]]  # the first slot's word, the offsets, and the bytes
    results: list[tuple[int, int, tuple[int, ...], dtypes.DType, bool]]


class Frame:
    """The words of one running call. They stay for the next, which is likely to need the same."""

    def __init__(self, length: int) -> None:
        self.words = (ctypes.c_int64 * length)()
        self.address = ctypes.addressof(self.words)
        self.key: tuple[int, ...] = ()
        self.memory: dict[Phase, _Memory] = {}
        self.poll: Poll | None = None


class CpuExecutable:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self._code = plan, NativeCode(plan.code, target)
        self._target = target
        self.kernels, self.rewrites, self.scratch_bytes = plan.kernels, plan.rewrites, 0
        calls = (phase.call.node for phase in plan.phases if phase.call)
        self.host_nodes = tuple(node for node in calls if not is_collective(node))
        self._setup, self._phases = (list(map(self._load, x)) for x in (plan.setup, plan.phases))
        self._inputs = slice(frame.HEADER, frame.HEADER + plan.input_count)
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
        try:
            own = self._frames.pop()
        except IndexError:
            own = self._new_frame()
        # An exception can leave the frame in any state, so then it is not used again.
        allocate = allocate or allocate_array
        results = self._run(self._phases, own, addresses, symbol_values, allocate, observe)
        self._frames.append(own)
        return list(map(results.__getitem__, self.plan.result_positions))

    @property
    def is_one_phase(self) -> bool:
        """Whether a run is by now a single call of native code."""
        return not self._setup and [bool(native) for _, native, _ in self._phases] == [True]

    def run_series(
        self, series: Series, addresses: Sequence[int], values: tuple[int, ...], allocate: Allocate
    ) -> None:
        """For code that `is_one_phase`. `allocate` is asked once for each result of all runs."""
        ((phase, native, find_sizes),) = self._phases

        def run_all(address: int) -> None:
            assert native
            steps = {frame.HEADER + at: step for at, step in series.input_steps.items()}
            steps |= {word: series.result_steps[at] for at, word, _ in phase.results}
            series.run(self._target, native, steps, address)

        try:
            own = self._frames.pop()
        except IndexError:
            own = self._new_frame()
        self._run([(phase, run_all, find_sizes)], own, addresses, values, allocate, None)
        self._frames.append(own)

    def latest_frame(self) -> list[int]:
        return list(self._frames[-1].words)

    def _load(self, phase: Phase) -> _Loaded:
        native = self._code.function(phase.function) if phase.function else None
        # The text holds only numbers of ours.
        return phase, native, eval(phase.sizes, {}) if phase.sizes else None

    def _new_frame(self) -> Frame:
        own = Frame(self.plan.frame_length)
        for word, array in self.held.items():
            own.words[word] = array.ctypes.data
        for word, size in self.settled.items():
            own.words[word] = size
        if self.plan.poll_word is not None:
            own.poll = Poll(own.words)
            own.words[self.plan.poll_word] = own.poll.address
        return own

    def set_up(self, addresses: Sequence[int], values: tuple[int, ...]) -> None:
        with self._setting_up:
            if self._setup:
                own = self._new_frame()
                self._run(self._setup, own, addresses, values, allocate_array, None)
                read = (x.read_size[1] for x in self.plan.setup if x.read_size)
                self.settled, self._setup = {word: own.words[word] for word in read}, []

    def _run(
        self,
        phases: Sequence[_Loaded],
        own: Frame,
        addresses: Sequence[int],
        values: tuple[int, ...],
        allocate: Allocate,
        observe: Observe | None,
    ) -> dict[int, Any]:
        words, threads, results = own.words, team(), {}
        key = (*values, threads.size())
        if key != own.key:
            own.key, words[frame.PARALLEL] = key, threads.parallel
            words[frame.THREAD_NUMBER] = threads.number
            for word, value in zip(self._key_words, key, strict=True):
                words[word] = value
        words[self._inputs] = addresses  # type: ignore[call-overload]
        arena = None
        try:
            for phase, native, find_sizes in phases:
                if find_sizes:
                    memory = own.memory.get(phase)
                    if memory is None or memory.key != key:
                        memory = own.memory[phase] = self._lay_out(phase, find_sizes, key, words)
                    for word, offsets, count in memory.regions:
                        arena = arena or self._find_arena()
                        if (start := arena.take(count)) != words[word]:
                            words[word : word + len(offsets)] = [start + x for x in offsets]  # type: ignore[call-overload]
                    for position, word, shape, dtype, is_huge in memory.results:
                        results[position], words[word] = allocate(position, shape, dtype)
                        if is_huge:
                            prefer_huge_pages(words[word], math.prod(shape) * dtype.itemsize)
                if native:
                    if observe:
                        _run_observed(native, own, map(observe, phase.kernels))
                    else:
                        native(own.address)
                    if number := words[frame.FAILED]:
                        if own.poll and number == STOPPED:
                            raise own.poll.raised.pop()
                        failure = self.plan.failures[number - 1]
                        raise failure.exception(*words[frame.VALUE : frame.BOUND + 1])
                elif phase.read_size:
                    source, word = phase.read_size
                    words[word] = ctypes.c_int64.from_address(words[source]).value
                    key += (words[word],)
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
        return results

    def _find_arena(self) -> Arena:
        try:
            return self._arenas.pop()
        except IndexError:
            return Arena()

    def _lay_out(
        self, phase: Phase, find_sizes: Callable[[Any], Any], key: tuple[int, ...], words: Any
    ) -> _Memory:
        slots, kept, shapes = find_sizes(words)
        memory = _Memory(key, [], [])
        for word, counts in zip(phase.regions, slots, strict=True):
            *offsets, count = itertools.accumulate(map(_staggered, counts), initial=0)
            memory.regions.append((word, offsets, count))
            words[word] = 0  # The slots have moved, even if the region has not.
        for word, count in zip(phase.kept, kept, strict=True):
            self.held[word] = aligned_bytes(count, word)
            words[word] = self.held[word].ctypes.data
        for (position, word, name), shape in zip(phase.results, shapes, strict=True):
            dtype = dtypes.BY_NAME[name]
            is_huge = math.prod(shape) * dtype.itemsize >= 2 * HUGE_PAGE
            memory.results.append((position, word, shape, dtype, is_huge))
        return memory


def _run_observed(
    native: Callable[[int], None], own: Frame, contexts: Iterator[AbstractContextManager[Any]]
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

    def array(word: int, value: Value) -> np.ndarray:
        shape = tuple(sizes.evaluate(size, known) for size in value.shape)
        return view(own.words[word], shape, value.dtype)

    with at_source(node.source):
        results = run_reference(node, list(map(array, call.reads, node.inputs)), known)
    for word, value, result in zip(call.writes, node.outputs, results, strict=True):
        array(word, value)[...] = result
