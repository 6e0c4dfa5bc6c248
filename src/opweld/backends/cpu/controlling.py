"""Writes a branch or a loop as a function of the frame, whose words are all its variables."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opweld.backends.cpu import frame
from opweld.backends.cpu.expressions import Environment, Evaluator
from opweld.backends.cpu.frame import FrameLayout
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.writer import Function, Register, Scope
from opweld.ir.control import ROUND, Block, Branch, Control, Place, Repeat
from opweld.ir.loops import Kernel

# The keys of two words: the address of a function that a long loop calls now and then, or 0, and
# the cycles of work since the last time. That function stops the phase by writing to `FAILED`.
POLL, _WORK = "poll", "work"
# Some hundredths of a second, and about what starting a kernel costs.
_BETWEEN_POLLS, _START = 2**26, 100

# From steps to the name of a function of the frame that runs them.
AddPhase = Callable[[Sequence[Kernel | Control]], str]


class ControlWriter:
    def __init__(self, f: Function, target: Target, layout: FrameLayout, add: AddPhase) -> None:
        self._f, self._target, self._layout, self._add_phase = f, target, layout, add
        self.frame = Register("%frame", "ptr", 1, f.root)
        self._numbers = itertools.count()

    def write(self, control: Control) -> None:
        """Sizes get their old values back, since a loop around this one counts in the same words."""
        root, given = self._f.root, {**control.sizes, ROUND: 0}
        old = {x: self._read(root, x) for x in given}
        new = {x: self._evaluator(root).index(size) for x, size in given.items()}
        for size, value in new.items():
            self._store(root, size, value)
        self._block(root, control.block)
        for size, value in old.items():
            self._store(root, size, value)
        root.lines.append("ret void")

    def _block(self, scope: Scope, block: Block) -> None:
        for is_work, run in itertools.groupby(block, lambda x: isinstance(x, Kernel | Control)):
            statements: list[Any] = list(run)
            if is_work:
                self._run(scope, statements)
                continue
            for statement in statements:
                writers = {Place: self._place, Branch: self._branch, Repeat: self._repeat}
                writers[type(statement)](scope, statement)  # type: ignore[operator]

    def _run(self, scope: Scope, steps: Sequence[Kernel | Control]) -> None:
        scope.lines.append(f"call void @{self._add_phase(steps)}({self.frame})")
        self._leave_if_failed(scope)
        cycles = sum(x.cycles + _START for x in steps if isinstance(x, Kernel))
        self._add(scope, _WORK, self._evaluator(scope).index(cycles))

    def _place(self, scope: Scope, place: Place) -> None:
        start = self._read(scope, place.within, "ptr")
        offset = self._evaluator(scope).index(place.offset)
        self._store(scope, place.buffer, self._f.offset(start, "i8", offset))

    def _branch(self, scope: Scope, branch: Branch) -> None:
        f, holds = self._f, self._evaluator(scope).value(branch.condition)
        f.when(scope, holds, lambda inner: self._block(inner, branch.then))
        if branch.otherwise:
            fails = f.binary("xor", holds, 1)
            f.when(scope, fails, lambda inner: self._block(inner, branch.otherwise))

    def _repeat(self, scope: Scope, repeat: Repeat) -> None:
        f, number = self._f, next(self._numbers)
        top, after = f"round{number}", f"after{number}"
        inner = Scope(scope.depth + 1, top)
        self._block(inner, repeat.head)
        is_over = f.binary("xor", self._evaluator(inner).value(repeat.condition), 1)
        f.when(inner, is_over, lambda last: last.lines.append(f"br label %{after}"))
        self._block(inner, repeat.body)
        self._add(inner, ROUND, 1)
        is_due = f.binary("icmp uge", self._add(inner, _WORK, _START), _BETWEEN_POLLS)
        f.when(inner, is_due, self._poll)
        scope.lines += [f"br label %{top}", f"{top}:", *inner.lines]
        scope.lines += [f"br label %{top}", f"{after}:"]
        scope.label = after

    def _poll(self, scope: Scope) -> None:
        f, poll = self._f, self._read(scope, POLL, "ptr")
        self._store(scope, _WORK, f.constant(0))
        is_set = f.emit(scope, f"icmp ne {poll}, null", "i1")
        f.when(scope, is_set, lambda inner: inner.lines.append(f"call void {poll.name}()"))
        self._leave_if_failed(scope)

    def _leave_if_failed(self, scope: Scope) -> None:
        f = self._f
        number = f.emit(scope, f"load i64, {f.offset(self.frame, 'i64', frame.FAILED)}", "i64")
        f.when(scope, f.binary("icmp ne", number, 0), lambda inner: inner.lines.append("ret void"))

    def _evaluator(self, scope: Scope) -> Evaluator:
        """One for each use, as words change from one statement to the next."""

        def pointer(buffer: Hashable) -> Register:
            return self._read(scope, buffer, "ptr")

        def size(atom: Hashable) -> Register:
            return self._read(scope, atom)

        return Evaluator(Environment(self._f, self._target, pointer, size, {}, self.frame), scope)

    def _word(self, key: Hashable) -> Register:
        return self._f.offset(self.frame, "i64", self._layout.word(key))

    def _read(self, scope: Scope, key: Hashable, element: str = "i64") -> Register:
        return self._f.emit(scope, f"load {element}, {self._word(key)}", element)

    def _store(self, scope: Scope, key: Hashable, value: Register) -> None:
        scope.lines.append(f"store {value}, {self._word(key)}")

    def _add(self, scope: Scope, key: Hashable, amount: Register | int) -> Register:
        total = self._f.binary("add", self._read(scope, key), amount)
        self._store(scope, key, total)
        return total
