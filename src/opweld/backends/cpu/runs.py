"""The state of one running call, and the parts of a run that native code asks Python for."""

import ctypes
import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opweld.backends.contract import Observe
from opweld.backends.cpu import actions, frame
from opweld.backends.cpu.addresses import aligned_bytes, view
from opweld.backends.cpu.arena import PART_WORDS
from opweld.backends.cpu.calling import ASKED, OBJECT, long_function, object_function
from opweld.backends.cpu.formulas import evaluator_address, packed
from opweld.backends.cpu.native import WORD
from opweld.backends.cpu.pacing import Pace
from opweld.backends.cpu.plan import Phase, Plan
from opweld.backends.cpu.polling import STOPPED, Poll
from opweld.backends.cpu.series import Series
from opweld.ir import dtypes, sizes
from opweld.ir.graph import Value, run_reference
from opweld.ir.source import at_source
from opweld.process.interrupts import uninterrupted

_Callback = ctypes.CFUNCTYPE(None)


class Run:
    """A frame's `words`, and the `table` of actions for some phases. They stay for the next call,
    which is likely to need the same.

    `start` takes an `Allocate`, and gives what `actions.run` does. `functions` has the address of
    each phase's code, and `held` gets the memory that outlives the call.
    """

    def __init__(
        self,
        plan: Plan,
        phases: Sequence[Phase],
        functions: Mapping[Phase, int],
        held: dict[int, np.ndarray],
        header: Mapping[int, int],
    ) -> None:
        self._plan, self._phases, self._functions, self._held = plan, phases, functions, held
        memory = array("q", bytes(WORD * plan.frame_length))
        self.words, self._address = memoryview(memory), memory.buffer_info()[0]
        self.key: tuple[int, ...] = ()
        self.pace: Pace | None = None
        self.observe: Observe | None = None
        self.series: Series | None = None
        self._poll: Poll | None = None
        if plan.poll_word is not None:
            self._poll = Poll(self.words)
            self.words[plan.poll_word] = self._poll.address

        self._formulas: list[array[int]] = []
        # For each result: the position of its action's operands, and its record in the plan.
        self._results: list[tuple[int, tuple[int, int, str, list[int]]]] = []
        self._requests: dict[int, tuple[Any, ...]] = {}
        table = self._list_actions()
        own = {
            OBJECT: id(self),
            actions.FRAME: self._address,
            actions.RESULT_COUNT: len(self._results),
        }
        self.table = table.finish({**header, **own, actions.FRAME_BYTES: self.words.nbytes})
        self.start = object_function(actions.run_for_python.address, self.table)

    def watch(self, observe: Observe | None, series: Series | None) -> None:
        """Until the next call of this, Python starts each phase, if either is given."""
        self.observe, self.series = observe, series
        self.table[actions.INSTEAD] = id(Run._launch) if observe or series else 0

    def _list_actions(self) -> actions.Table:
        table, taken = actions.Table(), {}
        places = {position: at for at, position in enumerate(self._plan.result_positions)}
        for number, phase in enumerate(self._phases):
            table.add(actions.measure, *self._evaluating(phase.formulas), bool(phase.read_sizes))
            if phase.kept:
                table.add(actions.call, id(Run._keep), number)
            for word, count, rows in phase.regions:
                part = [0] * PART_WORDS
                taken[word] = table.add(actions.take, *self._evaluating(rows), word, count, *part)
            for result in phase.results:
                position, word, _, extents = result
                asking = id(Run._describe), len(self._results), 0, 0
                shape = len(extents), *(x for extent in extents for x in (extent, 0))
                at = table.add(actions.allocate, places[position], word, *asking, *shape)
                self._results.append((at, result))
            if phase.function:
                table.add(actions.launch, self._functions[phase], number, id(Run._fail))
            elif phase.call:
                table.add(actions.call, id(Run._call), number)
            for word in phase.frees:
                table.add(actions.give_back, taken[word])
        return table

    def _evaluating(self, rows: Sequence[int]) -> tuple[int, int]:
        self._formulas.append(packed(rows))
        return evaluator_address(), self._formulas[-1].buffer_info()[0]

    def _keep(self) -> None:
        for word, count in self._phases[self.table[ASKED]].kept:
            self._held[word] = aligned_bytes(self.words[count], word)
            self.words[word] = self._held[word].ctypes.data

    def _describe(self) -> None:
        at, (position, _, name, extents) = self._results[self.table[ASKED]]
        shape, dtype = tuple(map(self.words.__getitem__, extents)), dtypes.BY_NAME[name]
        self._requests[at] = request = position, shape, dtype
        self.table[at + actions.REQUEST] = id(request)
        self.table[at + actions.BYTES] = min(math.prod(shape) * dtype.itemsize, 2**63 - 1)

    def _fail(self) -> None:
        if self._poll and self.words[frame.FAILED] == STOPPED:
            raise self._poll.raised.pop()
        failure = self._plan.failures[self.words[frame.FAILED] - 1]
        raise failure.exception(*self.words[frame.VALUE : frame.BOUND + 1])

    def _launch(self) -> None:
        phase = self._phases[self.table[ASKED]]
        if series := self.series:
            steps = {frame.HEADER + at: step for at, step in series.input_steps.items()}
            steps |= {word: series.result_steps[at] for at, word, *_ in phase.results}
            series.run(self._functions[phase], steps, self._address)
        elif self.observe:
            code = long_function(self._functions[phase])
            self._launch_observed(code, map(self.observe, phase.kernels))

    def _launch_observed(
        self, code: Callable[[int], object], contexts: Iterator[AbstractContextManager[Any]]
    ) -> None:
        """Native code calls back before and after each kernel."""

        def walk() -> Iterator[None]:
            for context in contexts:
                with context:
                    yield
                yield

        callback = _Callback(walk().__next__)
        self.words[frame.OBSERVER] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        # A Ctrl-C raised in a callback would be lost.
        with uninterrupted():
            code(self._address)
        self.words[frame.OBSERVER] = 0

    def _call(self) -> None:
        call = self._phases[self.table[ASKED]].call
        assert call
        node, known = call.node, {size: self.words[word] for size, word in call.sizes.items()}

        def array_at(word: int, value: Value) -> np.ndarray:
            shape = tuple(sizes.evaluate(size, known) for size in value.shape)
            return view(self.words[word], shape, value.dtype)

        with self.observe(call.label) if self.observe else nullcontext():
            with at_source(node.source):
                results = run_reference(node, list(map(array_at, call.reads, node.inputs)), known)
            for word, value, result in zip(call.writes, node.outputs, results, strict=True):
                array_at(word, value)[...] = result
