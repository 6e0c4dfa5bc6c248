"""Writes LLVM IR as text, placing each instruction in the outermost loop that it can be in."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from opweld.backends.cpu.target import Target

# Without these attributes, LLVM cuts vectors of 512 bits in two.
WIDE_VECTORS = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
# Woven copies of a body use a constant this few lines apart, and share one load of it.
_NEXT_USE = 6


@dataclass(eq=False)
class Scope:
    """The body of a function, loop or branch. `label` names the block now being written."""

    depth: int
    label: str
    lines: list[str] = field(default_factory=list)


class Register:
    """An SSA value or a constant. `lanes` is 1 for a scalar. There are very many, so it is plain."""

    __slots__ = ("element", "lanes", "name", "scope", "type")

    def __init__(self, name: str, element: str, lanes: int, scope: Scope) -> None:
        self.name, self.element, self.lanes, self.scope = name, element, lanes, scope
        self.type = vector_type(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Body = Callable[[Scope, Register, list[Register]], Sequence[Register]]


@functools.cache
def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(element: str, lanes: int) -> str:
    """A type as it is spelled in the name of an intrinsic."""
    name = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return name if lanes == 1 else f"v{lanes}{name}"


class Function:
    """Code for a `target` with few vector registers keeps its constants on the stack."""

    def __init__(self, declarations: dict[str, None], target: Target | None = None) -> None:
        self.features = target.features if target else frozenset()
        self._is_cramped = target is not None and target.machine.registers < 32
        self._can_pin = self._is_cramped and "avx" in self.features
        self._slots: dict[str, Register] = {}
        # For each slot, its latest load, and how many lines its scope had at the last use of that.
        self._held: dict[Register, tuple[Register, int]] = {}
        self.root = Scope(0, "entry")
        self.declarations = declarations
        self._numbers = itertools.count()
        self._known: dict[str, Register] = {}

    def text(self, header: str) -> str:
        return "\n".join([f"{header} {{", "entry:", *self.root.lines, "}"])

    def deepest(self, registers: Iterable[Register]) -> Scope:
        found = self.root
        for register in registers:
            if register.scope.depth > found.depth:
                found = register.scope
        return found

    def constant(self, value: float, element: str = "i64", lanes: int = 1) -> Register:
        if element in ("float", "double"):
            name = "0x" + struct.pack(">d", value).hex()
        else:
            name = str(int(value))
        return Register(
            name if lanes == 1 else f"splat ({element} {name})", element, lanes, self.root
        )

    def sequence(self, values: Sequence[int], element: str) -> Register:
        name = "<" + ", ".join(f"{element} {int(value)}" for value in values) + ">"
        return Register(name, element, len(values), self.root)

    def pure(self, code: str, element: str, lanes: int, *operands: Register) -> Register:
        """An instruction without effects. It is written once, as far out as its operands allow."""
        if code not in self._known:
            self._known[code] = self.emit(self.deepest(operands), code, element, lanes)
        return self._known[code]

    def emit(self, scope: Scope, code: str, element: str, lanes: int = 1) -> Register:
        result = Register(f"%v{next(self._numbers)}", element, lanes, scope)
        scope.lines.append(f"{result.name} = {code}")
        return result

    def call(self, result: str, name: str, *arguments: Register) -> str:
        """The code of a call, whose function is declared on the way."""
        types = ", ".join([x.type for x in arguments])
        self.declarations[f"declare {result} @{name}({types})"] = None
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def splat(self, x: Register, lanes: int) -> Register:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Register(f"splat ({x})", x.element, lanes, self.root)
        code = f"insertelement {vector_type(x.element, lanes)} poison, {x}, i32 0"
        return self.shuffle([0] * lanes, self.pure(code, x.element, lanes, x))

    def hold(self, x: Register, scope: Scope) -> Register:
        """A constant vector for one use in `scope`, from a register or from the stack.

        LLVM would fetch it at each use, through an address of 64 bits that takes a register too.
        """
        if not x.name.startswith("splat") or x.name == self.constant(0, x.element, x.lanes).name:
            return x
        if not self._is_cramped:
            return self.pure(f"freeze {x}", x.element, x.lanes)
        if (slot := self._slots.get(str(x))) is None:
            self._slots[str(x)] = slot = Register(f"%s{len(self._slots)}", "ptr", 1, self.root)
            self.root.lines[:0] = [f"{slot.name} = alloca {x.type}", f"store {x}, {slot}"]
        held, used_at = self._held.get(slot, (slot, 0))
        if held.scope is not scope or held is slot or len(scope.lines) - used_at > _NEXT_USE:
            # Such a load keeps its place among the instructions, so its register is soon free again.
            held = self.emit(scope, f"load volatile {x.type}, {slot}", x.element, x.lanes)
        self._held[slot] = held, len(scope.lines)
        return held

    def pin(self, x: Register) -> Register:
        """Keeps a vector's instruction in its place, or LLVM would undo the weaving of polynomials."""
        if self._can_pin and x.type == "<8 x float>" and x.scope.depth:
            x.scope.lines.append(f'call void asm sideeffect "", "x"({x})')
        return x

    def shuffle(self, lanes: Sequence[int], a: Register, b: Register | None = None) -> Register:
        if list(lanes) == list(range(a.lanes)):
            return a
        if len(lanes) == 1:
            return self.pure(f"extractelement {a}, i32 {lanes[0]}", a.element, 1, a)
        code = f"shufflevector {a}, {b or f'{a.type} poison'}, {self.sequence(lanes, 'i32')}"
        return self.pure(code, a.element, len(lanes), a, b or a)

    def align(self, *operands: Register) -> list[Register]:
        lanes = max([x.lanes for x in operands])
        return [x if x.lanes == lanes else self.splat(x, lanes) for x in operands]

    def binary(self, instruction: str, a: Register, b: Register | int) -> Register:
        a, b = self.align(a, self.constant(b, a.element) if isinstance(b, int) else b)
        element = "i1" if "cmp " in instruction else a.element
        return self.pure(f"{instruction} {a}, {b.name}", element, a.lanes, a, b)

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        condition, a, b = self.align(condition, a, b)
        return self.pure(f"select {condition}, {a}, {b}", a.element, a.lanes, condition, a, b)

    def convert(self, instruction: str, x: Register, element: str) -> Register:
        code = f"{instruction} {x} to {vector_type(element, x.lanes)}"
        return x if x.element == element else self.pure(code, element, x.lanes, x)

    def intrinsic(self, name: str, *operands: Register) -> Register:
        aligned = self.align(*operands)
        first = aligned[0]
        code = self.call(first.type, f"llvm.{name}.{suffix(first.element, first.lanes)}", *aligned)
        return self.pure(code, first.element, first.lanes, *aligned)

    def offset(self, pointer: Register, element: str, index: Register | int) -> Register:
        index = self.constant(index) if isinstance(index, int) else index
        code = f"getelementptr {element}, {pointer}, {index}"
        lanes = max(pointer.lanes, index.lanes)
        return pointer if index.name == "0" else self.pure(code, "ptr", lanes, pointer, index)

    def loop(
        self, scope: Scope, count: Register, body: Body, carried: Sequence[Register] = ()
    ) -> list[Register]:
        """Runs `body` `count` times, which may be none. It maps the carried values to new ones."""
        number = next(self._numbers)
        head, end = f"loop{number}", f"end{number}"
        inner = Scope(scope.depth + 1, head)
        counter = Register(f"%i{number}", "i64", 1, inner)
        current = [
            Register(f"%c{number}.{n}", x.element, x.lanes, inner) for n, x in enumerate(carried)
        ]
        results = body(inner, counter, current)
        following = self.emit(inner, f"add nuw nsw {counter}, 1", "i64")
        # With a test for equality, LLVM can drop the counter and compare an address instead.
        again = self.emit(inner, f"icmp ne {following}, {count.name}", "i1")
        enter = self.emit(scope, f"icmp sgt {count}, 0", "i1")
        edges = [
            f"phi {first.type} [{first.name}, %{scope.label}], [{last.name}, %{inner.label}]"
            for first, last in zip([self.constant(0), *carried], [following, *results], strict=True)
        ]
        scope.lines += [f"br {enter}, label %{head}, label %{end}", f"{head}:"]
        scope.lines += [
            f"{x.name} = {edge}" for x, edge in zip([counter, *current], edges, strict=True)
        ]
        scope.lines += [*inner.lines, f"br {again}, label %{head}, label %{end}", f"{end}:"]
        scope.label = end
        return [
            self.emit(scope, edge, x.element, x.lanes)
            for x, edge in zip(carried, edges[1:], strict=True)
        ]

    def when(self, scope: Scope, condition: Register, body: Callable[[Scope], None]) -> None:
        """A branch that is rarely taken."""
        number = next(self._numbers)
        inner = Scope(scope.depth + 1, f"then{number}")
        body(inner)
        weights = '!prof !{!"branch_weights", i32 1, i32 2000}'
        scope.lines += [f"br {condition}, label %then{number}, label %end{number}, {weights}"]
        scope.lines += [f"then{number}:", *inner.lines, f"br label %end{number}", f"end{number}:"]
        scope.label = f"end{number}"

    def either(self, scope: Scope, condition: Register, usual: list[str], other: list[str]) -> None:
        """Runs one of two lists of instructions without results: the `usual` one if the condition holds."""
        number = next(self._numbers)
        weights = '!prof !{!"branch_weights", i32 2000, i32 1}'
        scope.lines += [f"br {condition}, label %then{number}, label %else{number}, {weights}"]
        for label, code in (("then", usual), ("else", other)):
            scope.lines += [f"{label}{number}:", *code, f"br label %end{number}"]
        scope.lines.append(f"end{number}:")
        scope.label = f"end{number}"

    def rarely(
        self, condition: Register, other: Callable[[Scope], Register], usual: Register
    ) -> Register:
        """`usual`, unless the condition holds. Only then is the other value computed."""
        scope, found = self.deepest((condition, usual)), []
        before = scope.label
        self.when(scope, condition, lambda inner: found.append(other(inner)))
        edges = f"[{usual.name}, %{before}], [{found[0].name}, %{found[0].scope.label}]"
        return self.emit(scope, f"phi {usual.type} {edges}", usual.element, usual.lanes)
