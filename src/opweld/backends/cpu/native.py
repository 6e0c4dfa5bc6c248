"""Compiles small functions, written in a part of Python, to native code.

They do the bookkeeping of a call. A large step pushes the interpreter out of the caches, and Python
would then wait for memory at each line.

Every value is a signed word of 64 bits. `x[i]` is the word at the address `x + WORD * i`, and to call
a word is to call the C function at that address. A name from outside the function is a constant: a
number, another native function, or a function of Python's C API under `python`.
"""

import ast
import ctypes
import functools
import itertools
import linecache
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from opweld.backends.cpu.jit import helper_code
from opweld.backends.cpu.pools import address_of
from opweld.errors import InternalError
from opweld.ir.interning import cached

Word = Any
WORD = 8

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.BitAnd: "and"}
_ARITHMETIC |= {ast.BitOr: "or", ast.BitXor: "xor", ast.RShift: "ashr"}
_RELATIONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle"}
_RELATIONS |= {ast.Gt: "sgt", ast.GtE: "sge"}


class _Library:
    def __getattr__(self, name: str) -> Word:
        vars(self)[name] = address = address_of(ctypes.pythonapi, name)
        return address


class Instruction:
    """A function that native code has built in. `body` is in LLVM IR, and reads `%a` and `%b`."""

    def __init__(self, body: str) -> None:
        self.body = body


python = _Library()
# A C function that gives an `int` leaves the upper half of the word undefined.
int32: Word = Instruction("%half = trunc i64 %a to i32\n %x = sext i32 %half to i64")
prefetch: Word = Instruction(
    "%at = inttoptr i64 %a to ptr\n call void @llvm.prefetch.p0(ptr %at, i32 0, i32 2, i32 1)\n"
    " %x = add i64 0, 0"
)
increment_int32: Word = Instruction(
    "%at = inttoptr i64 %a to ptr\n atomicrmw add ptr %at, i32 1 monotonic\n %x = add i64 0, 0"
)
_MAX = Instruction("%more = icmp sgt i64 %a, %b\n %x = select i1 %more, i64 %a, i64 %b")


class Native:
    """All native functions of a file are compiled together, when the first address is needed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name, self.scope, self.file = (
            function.__name__,
            function.__globals__,
            function.__code__.co_filename,
        )
        # The text is read at once, since the file may be replaced while the process runs.
        self._lines = linecache.getlines(self.file, self.scope)
        self._start = function.__code__.co_firstlineno
        if not self._lines:
            raise ImportError(f"opweld needs its source files beside it, and lacks {self.file}")
        _in_file[self.file][self.name] = self

    @cached
    def address(self) -> int:
        return helper_code(_module_text(tuple(_in_file[self.file].values()))).address(self.name)

    def tree(self) -> Any:
        header, *rest = self._lines[self._start :]
        body = itertools.takewhile(lambda line: line[0] in " )\n", rest)
        return ast.parse("".join([header, *body])).body[0]


_in_file: dict[str, dict[str, Native]] = defaultdict(dict)
native: Callable[[Callable[..., Any]], Word] = Native


@functools.cache
def _module_text(functions: Sequence[Native]) -> str:
    declaration = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
    return "\n\n".join([declaration, *(_Writer(x).text() for x in functions)])


class _Writer:
    """Each variable has a word on the stack. An expression gives the text of its operand."""

    def __init__(self, function: Native) -> None:
        self._function, self._tree = function, function.tree()
        self._parameters = [x.arg for x in self._tree.args.args]
        names = (x for x in ast.walk(self._tree) if isinstance(x, ast.Name))
        assigned = (x.id for x in names if isinstance(x.ctx, ast.Store))
        self._variables = dict.fromkeys([*self._parameters, *assigned])
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def text(self) -> str:
        self._lines += (f"store i64 %{x}.given, ptr %{x}.at" for x in self._parameters)
        self._block(self._tree.body[bool(ast.get_docstring(self._tree)) :])
        listed = ", ".join(f"i64 %{x}.given" for x in self._parameters)
        places = (f"%{x}.at = alloca i64" for x in self._variables)
        header = f"define i64 @{self._function.name}({listed}) {{"
        return "\n".join([header, *places, *self._lines, "ret i64 0", "}"])

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, found in zip(targets, list(map(self._value, values)), strict=True):
                    self._store(target, found)
            case ast.Assign([target], value):
                self._store(target, self._value(value))
            case ast.AugAssign(target, op, value):
                self._store(target, self._value(ast.BinOp(target, op, value)))
            case ast.Return(value):
                self._lines.append(f"ret i64 {self._value(value) if value else 0}")
                self._lines.append(f"{self._label()}:")
            case ast.If(test, body, other):
                self._branch(
                    self._value(test), lambda: self._block(body), lambda: self._block(other)
                )
            case ast.While(test, body, []):
                head, inside, end = self._label(), self._label(), self._label()
                self._lines += f"br label %{head}", f"{head}:"
                self._jump(self._value(test), inside, end)
                self._block(body)
                self._lines += f"br label %{head}", f"{end}:"
            case _:
                self._refuse(node)

    def _value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return f"{number:d}"
            case ast.Name(name) if name in self._variables:
                return self._emit(f"load i64, ptr {self._place(node)}")
            case ast.Name() | ast.Attribute():
                found = self._outside(node)
                if isinstance(found, Native) and found.file == self._function.file:
                    return f"ptrtoint (ptr @{found.name} to i64)"
                return f"{found.address if isinstance(found, Native) else found:d}"
            case ast.Subscript():
                return self._emit(f"load i64, ptr {self._place(node)}")
            case ast.NamedExpr(target, value):
                self._store(target, found := self._value(value))
                return found
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                a, b = self._value(left), self._value(right)
                return self._emit(f"{_ARITHMETIC[type(op)]} i64 {a}, {b}")
            case ast.Compare(left, [op], [right]) if type(op) in _RELATIONS:
                return self._compare(_RELATIONS[type(op)], self._value(left), self._value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return self._compare("eq", self._value(operand), "0")
            case ast.UnaryOp(ast.USub(), operand):
                return self._emit(f"sub i64 0, {self._value(operand)}")
            case ast.BoolOp(op, [first, *rest]):
                found, other = self._value(first), ast.BoolOp(op, rest) if rest[1:] else rest[0]
                ways = (lambda: self._value(other)), (lambda: found)
                return self._choose(found, *(ways if isinstance(op, ast.And) else ways[::-1]))
            case ast.IfExp(test, body, other):
                ways = (lambda: self._value(body)), (lambda: self._value(other))
                return self._choose(self._value(test), *ways)
            case ast.Call(function, arguments, []):
                return self._call(function, list(map(self._value, arguments)))
        return self._refuse(node)

    def _call(self, function: ast.expr, arguments: list[str]) -> str:
        is_outside = isinstance(function, ast.Name) and function.id not in self._variables
        found = self._outside(function) if is_outside else None
        if isinstance(found := _MAX if found is max else found, Instruction):
            prefix = f"%{self._label()}."
            given = zip("ab", arguments, strict=False)
            self._lines += (f"{prefix}{name} = add i64 {x}, 0" for name, x in given)
            self._lines.append(found.body.replace("%", prefix))
            return f"{prefix}x"
        code = self._emit(f"inttoptr i64 {self._value(function)} to ptr")
        return self._emit(f"call i64 {code}({', '.join(f'i64 {x}' for x in arguments)})")

    def _outside(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._outside(node.value), node.attr)
        if not isinstance(node, ast.Name) or node.id in self._variables:
            return self._refuse(node)
        return max if node.id == "max" else self._function.scope[node.id]

    def _place(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return f"%{name}.at"
            case ast.Subscript(words, position):
                start = self._emit(f"inttoptr i64 {self._value(words)} to ptr")
                return self._emit(f"getelementptr i64, ptr {start}, i64 {self._value(position)}")
        return self._refuse(node)

    def _store(self, target: ast.expr, value: str) -> None:
        place = self._place(target)
        self._lines.append(f"store i64 {value}, ptr {place}")

    def _compare(self, relation: str, a: str, b: str) -> str:
        return self._emit(f"zext i1 {self._emit(f'icmp {relation} i64 {a}, {b}')} to i64")

    def _choose(self, test: str, first: Callable[[], str], second: Callable[[], str]) -> str:
        self._variables[name := self._label()] = None
        result = ast.Name(name)
        self._branch(
            test, lambda: self._store(result, first()), lambda: self._store(result, second())
        )
        return self._value(result)

    def _branch(self, test: str, first: Callable[[], None], second: Callable[[], None]) -> None:
        taken, other, end = self._label(), self._label(), self._label()
        self._jump(test, taken, other)
        first()
        self._lines += f"br label %{end}", f"{other}:"
        second()
        self._lines += f"br label %{end}", f"{end}:"

    def _jump(self, test: str, taken: str, other: str) -> None:
        """The block `taken` follows."""
        holds = self._emit(f"icmp ne i64 {test}, 0")
        self._lines += f"br i1 {holds}, label %{taken}, label %{other}", f"{taken}:"

    def _emit(self, code: str) -> str:
        self._lines.append(f"%{(name := self._label())} = {code}")
        return f"%{name}"

    def _label(self) -> str:
        return f"n.{next(self._numbers)}"

    def _refuse(self, node: ast.AST) -> str:
        raise InternalError(f"{self._function.name} is native, and cannot hold {ast.unparse(node)}")
