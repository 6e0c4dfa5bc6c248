"""Runs a plan: native segments, with the host's steps between them."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from opweld.backends.cpu import frame
from opweld.backends.cpu.jit import NativeCode
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.threads import team
from opweld.ir import dtypes, sizes
from opweld.ir.graph import Value, run_reference
from opweld.ir.source import at_source
from opweld.runtime.arena import (
    HUGE_PAGE,
    Allocate,
    Arena,
    aligned_bytes,
    allocate_array,
    prefer_huge_pages,
    view,
)
from opweld.runtime.forks import new_lock
from opweld.runtime.interrupts import uninterrupted
from opweld.runtime.plan import HostCall, Phase, Plan, evaluate

# From the name of a kernel or a host call to a context that is entered while it runs.
Observe = Callable[[str], AbstractContextManager[Any]]
_Callback = ctypes.CFUNCTYPE(None)


class Runner:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self._code = plan, NativeCode(plan.code, target)
        self._setup, self._phases = (
            [(x, self._code.function(x.function) if x.function else None) for x in phases]
            for phases in (plan.setup, plan.phases)
        )
        self._inputs = slice(frame.HEADER, frame.HEADER + plan.input_count)
        self._key_words = (*plan.symbol_words, frame.THREAD_COUNT)
        self._positions = plan.result_positions
        # What every frame starts with: memory that outlives a call, and sizes read during setup.
        self._held = dict(plan.constants)
        self._settled: dict[int, int] = {}
        self._setting_up = new_lock()
        self._idle: list[Arena] = []
        self._latest: Arena | None = None

    def run(
        self,
        addresses: Sequence[int],
        values: tuple[int, ...],
        allocate: Allocate,
        observe: Observe | None = None,
    ) -> list[Any]:
        if self._setup:
            self._set_up(addresses, values)
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = self._new_arena()
        # An exception can leave the arena in any state, so then it is not used again.
        results = self._run(self._phases, arena, addresses, values, allocate, observe)
        self._latest = arena
        self._idle.append(arena)
        return list(map(results.__getitem__, self._positions))

    def scratch_bytes(self) -> int:
        """The scratch memory that the latest call needed."""
        needs: dict[int, int] = {}
        for _, reserved, _ in list(self._latest.prepared.values()) if self._latest else ():
            for word, count in reserved:
                needs[word] = max(count, needs.get(word, 0))
        return sum(needs.values())

    def latest_frame(self) -> list[int]:
        return list(self._latest.frame) if self._latest else []

    def _new_arena(self) -> Arena:
        arena = Arena(self.plan.frame_length)
        for word, array in self._held.items():
            arena.frame[word] = array.ctypes.data
        for word, size in self._settled.items():
            arena.frame[word] = size
        return arena

    def _set_up(self, addresses: Sequence[int], values: tuple[int, ...]) -> None:
        with self._setting_up:
            if self._setup:
                arena = self._new_arena()
                self._run(self._setup, arena, addresses, values, allocate_array, None)
                read = (x.read_size[1] for x in self.plan.setup if x.read_size)
                self._settled, self._setup = {word: arena.frame[word] for word in read}, []

    def _run(
        self,
        phases: Sequence[tuple[Phase, Callable[[int], None] | None]],
        arena: Arena,
        addresses: Sequence[int],
        values: tuple[int, ...],
        allocate: Allocate,
        observe: Observe | None,
    ) -> dict[int, Any]:
        words, threads, results = arena.frame, team(), {}
        key = (*values, threads.size())
        if key != arena.key:
            arena.key, words[frame.PARALLEL] = key, threads.parallel
            for word, value in zip(self._key_words, key, strict=True):
                words[word] = value
        words[self._inputs] = addresses  # type: ignore[call-overload]
        for phase, native in phases:
            prepared = arena.prepared.get(phase)
            if prepared is None or prepared[0] != key:
                prepared = arena.prepared[phase] = (key, *self._prepare(phase, arena))
            for position, word, shape, dtype, count in prepared[2]:
                results[position], words[word] = allocate(position, shape, dtype)
                if count >= 2 * HUGE_PAGE:
                    prefer_huge_pages(words[word], count)
            if native:
                if observe:
                    _run_observed(native, arena, map(observe, phase.kernels))
                else:
                    native(arena.address)
                if number := words[frame.FAILED]:
                    failure = self.plan.failures[number - 1]
                    raise failure.exception(*words[frame.VALUE : frame.BOUND + 1])
            elif phase.read_size:
                source, word = phase.read_size
                words[word] = ctypes.c_int64.from_address(words[source]).value
                key += (words[word],)
            elif phase.call and observe:
                with observe(phase.call.label):
                    _call(phase.call, arena)
            elif phase.call:
                _call(phase.call, arena)
        return results

    def _prepare(self, phase: Phase, arena: Arena) -> tuple[list[tuple[int, int]], list[Any]]:
        """Reserves the phase's memory for the sizes known now, and works out its results' shapes."""
        words = arena.frame
        needs = [(at, max(evaluate(x, words) for x in tenants)) for at, tenants in phase.scratch]
        arena.reserve(needs)
        for word, count in phase.kept:
            self._held[word] = aligned_bytes(evaluate(count, words), word)
            words[word] = self._held[word].ctypes.data
        results = []
        for position, word, formulas, name in phase.results:
            shape, dtype = tuple(evaluate(x, words) for x in formulas), dtypes.BY_NAME[name]
            results.append((position, word, shape, dtype, math.prod(shape) * dtype.itemsize))
        return needs, results


def _run_observed(
    native: Callable[[int], None], arena: Arena, contexts: Iterator[AbstractContextManager[Any]]
) -> None:
    """Native code calls back before and after each kernel."""

    def walk() -> Iterator[None]:
        for context in contexts:
            with context:
                yield
            yield

    callback = _Callback(walk().__next__)
    arena.frame[frame.OBSERVER] = ctypes.cast(callback, ctypes.c_void_p).value or 0
    # A Ctrl-C raised in a callback would be lost.
    with uninterrupted():
        native(arena.address)
    arena.frame[frame.OBSERVER] = 0


def _call(call: HostCall, arena: Arena) -> None:
    node, known = call.node, {size: arena.frame[word] for size, word in call.sizes.items()}

    def array(word: int, value: Value) -> np.ndarray:
        shape = tuple(sizes.evaluate(size, known) for size in value.shape)
        return view(arena.frame[word], shape, value.dtype)

    with at_source(node.source):
        results = run_reference(node, list(map(array, call.reads, node.inputs)), known)
    for word, value, result in zip(call.writes, node.outputs, results, strict=True):
        array(word, value)[...] = result
