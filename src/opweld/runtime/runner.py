"""Runs a program: native segments, with the host's steps between them."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opweld.backends.cpu import frame
from opweld.backends.cpu.frame import FrameLayout
from opweld.backends.cpu.jit import NativeCode
from opweld.backends.cpu.module import Module
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.threads import team
from opweld.ir import sizes
from opweld.ir.graph import Type, Value, run_reference
from opweld.ir.loops import Call, Kernel, Program, ReadSize, Step
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Atom, Size, Symbol
from opweld.ir.source import at_source
from opweld.runtime.arena import Allocate, Arena, aligned_bytes, view
from opweld.schedule.machine import THREADS
from opweld.schedule.memory import capacity


@dataclass(eq=False)
class Phase:
    """A run of kernels or one host step, and the buffers that come into being for it."""

    steps: Sequence[Step]
    native: Callable[[int], None] | None = None
    scratch: dict[int, set[Size]] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)
    kept: list[Buffer] = field(default_factory=list)


class Runner:
    """`results` gives the type of each output that is allocated for the caller, by position."""

    def __init__(
        self,
        program: Program,
        symbols: Sequence[Symbol],
        results: Mapping[int, Type],
        target: Target,
    ) -> None:
        self.program, self.results = program, results
        self.symbols = (*symbols, *THREADS.atoms)
        self.layout = layout = FrameLayout()
        for buffer in (*program.inputs, *program.outputs, *program.constants, *program.kept):
            layout.word(buffer)
        for slot in program.slots:
            layout.word(*slot)
        for step in (*program.setup, *program.steps):
            if isinstance(step, ReadSize):
                layout.word(step.size)
        for symbol in symbols:
            layout.word(symbol)
        self._inputs = slice(frame.HEADER, frame.HEADER + len(program.inputs))

        self._setup, self._phases = _phases(program.setup), _phases(program.steps)
        self._place_buffers()
        module = Module(target, layout)
        native = [
            x for x in (*self._setup, *self._phases) if x.steps and isinstance(x.steps[0], Kernel)
        ]
        names = [module.add_segment(phase.steps) for phase in native]  # type: ignore[arg-type]
        self.text = module.text()
        self._code = NativeCode(self.text, target)
        for phase, name in zip(native, names, strict=True):
            phase.native = self._code.function(name)

        self._held: dict[Buffer, np.ndarray] = dict(program.constants)
        self._settled: dict[Atom, int] = {}
        self._setting_up = threading.Lock()
        self._idle: list[Arena] = []
        self._latest: Arena | None = None

    def run(
        self, addresses: Sequence[int], values: tuple[int, ...], allocate: Allocate
    ) -> list[Any]:
        if self._setup:
            self._set_up(addresses, values)
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = self._new_arena()
        try:
            return self._run(self._phases, arena, addresses, values, allocate)
        finally:
            self._latest = arena
            self._idle.append(arena)

    def scratch_bytes(self) -> int:
        """The scratch memory that the latest call needed."""
        needs: dict[int, int] = {}
        for _, reserved, _ in self._latest.prepared.values() if self._latest else ():
            for word, count in reserved:
                needs[word] = max(count, needs.get(word, 0))
        return sum(needs.values())

    def _place_buffers(self) -> None:
        """Each buffer is allocated for the first phase that uses it, when its size is known."""
        program = self.program
        slotted, kept = set(itertools.chain(*program.slots)), set(program.kept)
        positions = {program.outputs[at]: at for at in self.results}
        for phase in (*self._setup, *self._phases):
            for buffer in (b for step in phase.steps for b in step.writes):
                if buffer in slotted:
                    slotted.remove(buffer)
                    phase.scratch.setdefault(self.layout.words[buffer], set()).add(capacity(buffer))
                elif buffer in kept:
                    kept.remove(buffer)
                    phase.kept.append(buffer)
                elif buffer in positions:
                    phase.results.append(positions.pop(buffer))
        if positions:
            self._phases.append(Phase((), results=list(positions.values())))

    def _new_arena(self) -> Arena:
        arena = Arena(self.layout.length)
        for buffer, array in self._held.items():
            arena.frame[self.layout.words[buffer]] = array.ctypes.data
        for size, value in self._settled.items():
            self._learn(arena, size, value)
        return arena

    def _set_up(self, addresses: Sequence[int], values: tuple[int, ...]) -> None:
        with self._setting_up:
            if self._setup:
                arena = self._new_arena()
                self._run(self._setup, arena, addresses, values, None)  # type: ignore[arg-type]
                self._settled, self._setup = arena.sizes, []

    def _learn(self, arena: Arena, size: Atom, value: int) -> None:
        arena.sizes[size] = arena.frame[self.layout.words[size]] = value

    def _run(
        self,
        phases: list[Phase],
        arena: Arena,
        addresses: Sequence[int],
        values: tuple[int, ...],
        allocate: Allocate,
    ) -> list[Any]:
        words, threads, results = arena.frame, team(), {}
        key = (*values, threads.size())
        if key != arena.key:
            arena.key, words[frame.PARALLEL] = key, threads.parallel
            for symbol, value in zip(self.symbols, key, strict=True):
                self._learn(arena, symbol, value)
        words[self._inputs] = addresses  # type: ignore[call-overload]
        for phase in phases:
            prepared = arena.prepared.get(phase)
            if prepared is None or prepared[0] != key:
                prepared = arena.prepared[phase] = (key, *self._prepare(phase, arena))
            for position, word, shape, dtype in prepared[2]:
                results[position], words[word] = allocate(position, shape, dtype)
            if phase.native:
                phase.native(arena.address)
                if number := words[frame.FAILED]:
                    words[frame.FAILED] = 0
                    failure = list(self.layout.failures)[number - 1]
                    raise failure.exception(*words[frame.VALUE : frame.BOUND + 1])
            elif phase.steps and isinstance(step := phase.steps[0], ReadSize):
                value = int(self._view(arena, step.reads[0], step.size.value))
                self._learn(arena, step.size, value)
                key += (value,)
            elif phase.steps:
                self._call(arena, phase.steps[0])  # type: ignore[arg-type]
        return [results[position] for position in self.results] if results else []

    def _prepare(self, phase: Phase, arena: Arena) -> tuple[list[tuple[int, int]], list[Any]]:
        """Reserves the phase's memory for the sizes known now, and works out its results' shapes."""
        words, known = self.layout.words, arena.sizes
        needs = [
            (word, max(sizes.evaluate(size, known) for size in tenants))
            for word, tenants in phase.scratch.items()
        ]
        arena.reserve(needs)
        for buffer in phase.kept:
            self._held[buffer] = aligned_bytes(
                sizes.evaluate(capacity(buffer), known), words[buffer]
            )
            arena.frame[words[buffer]] = self._held[buffer].ctypes.data
        return needs, [
            (
                at,
                words[self.program.outputs[at]],
                _shape(self.results[at], known),
                self.results[at].dtype,
            )
            for at in phase.results
        ]

    def _view(self, arena: Arena, buffer: Buffer, value: Value) -> np.ndarray:
        address = arena.frame[self.layout.words[buffer]]
        return view(address, _shape(value.type, arena.sizes), value.dtype)

    def _call(self, arena: Arena, call: Call) -> None:
        node = call.node
        arrays = [self._view(arena, *pair) for pair in zip(call.reads, node.inputs, strict=True)]
        with at_source(node.source):
            results = run_reference(node, arrays, arena.sizes)
        for buffer, value, result in zip(call.writes, node.outputs, results, strict=True):
            self._view(arena, buffer, value)[...] = result


def _shape(type: Type, known: Mapping[Atom, int]) -> tuple[int, ...]:
    return tuple(sizes.evaluate(size, known) for size in type.shape)


def _phases(steps: Sequence[Step]) -> list[Phase]:
    runs = itertools.groupby(steps, lambda step: None if isinstance(step, Kernel) else step)
    return [Phase(list(run)) for _, run in runs]
