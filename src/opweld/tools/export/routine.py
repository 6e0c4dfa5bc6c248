"""Writes a function in LLVM IR that computes with sizes, and leaves with a status and a message."""

import ast
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweld.backends.cpu.writer import Function, Register, Scope
from opweld.ir import sizes
from opweld.ir.sizes import Atom, Binary, Size
from opweld.runtime.archives.conditions import parse_condition
from opweld.tools.export.interface import MESSAGE, MESSAGE_BYTES, Status

# The least and the greatest value of each unknown. They are one register where it is known.
Ranges = Mapping[Atom, tuple[Register, Register]]
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
}


class Routine:
    """`parameters` gives the type of each by name. Arithmetic saturates, so nothing wraps round."""

    def __init__(self, definitions: dict[str, None], parameters: Mapping[str, str]) -> None:
        self.f = f = Function(definitions)
        self.given = {name: Register(f"%{name}", x, 1, f.root) for name, x in parameters.items()}

    def text(self, result: str, name: str) -> str:
        listed = ", ".join(map(str, self.given.values()))
        return self.f.text(f"define {result} @{name}({listed}) noinline nounwind optnone")

    def do(self, line: str) -> None:
        self.f.root.lines.append(line)

    def emit(self, code: str, element: str) -> Register:
        return self.f.emit(self.f.root, code, element)

    def return_if(self, condition: Register, result: str, name: str, *given: Register) -> None:
        """Makes a call only if the condition holds, and then returns its result."""

        def call(scope: Scope) -> None:
            value = self.f.emit(scope, self.f.call(result, name, *given), result)
            scope.lines.append(f"ret {value}")

        self.f.when(self.f.root, condition, call)

    def fail_if(self, condition: Register, status: Status, text: str, **numbers: Register) -> None:
        """`text` names each of `numbers` in braces. The rest of it is written as it is."""
        f, message = self.f, self.given[MESSAGE]
        parts = re.split(f"{{({'|'.join(numbers)})}}", text) if numbers else [text]
        template = "%lld".join(part.replace("%", "%%") for part in parts[::2])
        room = f.select(self.is_null(message), f.constant(0), f.constant(MESSAGE_BYTES))
        given = message, room, self._string(template), *map(numbers.__getitem__, parts[1::2])
        f.declarations["declare i32 @snprintf(ptr, i64, ptr, ...)"] = None

        def report(scope: Scope) -> None:
            f.emit(
                scope,
                f"call i32 (ptr, i64, ptr, ...) @snprintf({', '.join(map(str, given))})",
                "i32",
            )
            scope.lines.append(f"ret i32 {status.value}")

        f.when(f.root, condition, report)

    def address(self, parameter: str) -> Register:
        return self.f.convert("ptrtoint", self.given[parameter], "i64")

    def is_null(self, pointer: Register) -> Register:
        return self.f.binary("icmp eq", pointer, Register("null", "ptr", 1, self.f.root))

    def add(self, a: Register, b: Register) -> Register:
        return self.f.intrinsic("sadd.sat", a, b)

    def multiply(self, a: Register, b: Register) -> Register:
        code = self.f.call("i64", "llvm.smul.fix.sat.i64", a, b, self.f.constant(0, "i32"))
        return self.f.pure(code, "i64", 1, a, b)

    def round_up(self, count: Register, unit: int) -> Register:
        """`unit` is a power of two."""
        return self.f.binary("and", self.add(count, self.f.constant(unit - 1)), -unit)

    def size(self, size: Size, known: Ranges, is_greatest: bool = True) -> Register:
        """The greatest value that `size` can have, or the least."""
        total = self.f.constant(0)
        for monomial, factor in sizes.terms(size).items():
            parts = (self._atom(x, known, is_greatest == (factor > 0)) for x in monomial)
            total = self.add(total, functools.reduce(self.multiply, parts, self._number(factor)))
        return total

    def holds(self, condition: str, values: Mapping[str, Register]) -> Register:
        """Whether an archive's condition holds for the named sizes."""
        f = self.f

        def compare(relation: str, a: Register, b: Register | int = 0) -> Register:
            return f.convert("zext", f.binary(f"icmp {relation}", a, b), "i64")

        def fold(function: Callable[[Register, Register], Register]) -> Callable[..., Register]:
            return lambda *parts: functools.reduce(function, parts)

        def join(joint: str) -> Callable[..., Register]:
            return fold(lambda a, b: f.binary(joint, compare("ne", a), compare("ne", b)))

        def remainder(a: Register, b: Register) -> Register:
            rest = f.binary("sub", a, f.binary("mul", b, self._divide(a, b)))
            return f.select(f.binary("icmp eq", b, 0), b, rest)

        operators: dict[Any, Callable[..., Register]] = {
            int: self._number,
            ast.Add: self.add,
            ast.Sub: functools.partial(f.intrinsic, "ssub.sat"),
            ast.USub: functools.partial(f.intrinsic, "ssub.sat", f.constant(0)),
            ast.Mult: self.multiply,
            ast.FloorDiv: self._divide,
            ast.Mod: remainder,
            ast.Not: functools.partial(compare, "eq"),
            ast.And: join("and"),
            ast.Or: join("or"),
            **{x: fold(functools.partial(f.intrinsic, f"s{x}")) for x in ("min", "max")},
            **{x: functools.partial(compare, name) for x, name in _COMPARISONS.items()},
        }
        formula = parse_condition(condition, list(values), operators)
        return f.binary("icmp ne", formula(list(values.values())), 0)

    def _number(self, number: int) -> Register:
        return self.f.constant(max(-(2**63), min(number, 2**63 - 1)))

    def _atom(self, atom: Atom, known: Ranges, is_greatest: bool) -> Register:
        if not isinstance(atom, Binary):
            return known[atom][is_greatest]
        left, right = (self.size(x, known, is_greatest) for x in (atom.left, atom.right))
        if atom.function != "floordiv":
            return self.f.intrinsic(f"s{atom.function}", left, right)
        divisor = self.size(atom.right, known, not is_greatest)
        is_known = divisor == right
        return self._divide(
            left, divisor if is_known else self.f.intrinsic("smax", divisor, self._number(1))
        )

    def _divide(self, a: Register, b: Register) -> Register:
        """Rounds down, and gives 0 for a divisor of 0."""
        f, is_zero = self.f, self.f.binary("icmp eq", b, 0)
        # The hardware also traps on the least integer over -1.
        a, divisor = (
            f.intrinsic("smax", a, f.constant(1 - 2**63)),
            f.select(is_zero, f.constant(1), b),
        )
        is_inexact = f.binary("icmp ne", f.binary("srem", a, divisor), 0)
        is_negative = f.binary("icmp slt", f.binary("xor", a, divisor), 0)
        too_high = f.convert("zext", f.binary("and", is_inexact, is_negative), "i64")
        return f.select(is_zero, b, f.binary("sub", f.binary("sdiv", a, divisor), too_high))

    def _string(self, text: str) -> Register:
        content = text.replace("\0", " ").encode(errors="replace") + b"\0"
        name = f"@text{len(self.f.declarations)}"
        self.f.declarations[f"{name} = private constant {byte_array(content)}"] = None
        return Register(name, "ptr", 1, self.f.root)


def byte_array(content: Sequence[int]) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in content)
    return f'[{len(content)} x i8] c"{escaped}"'
