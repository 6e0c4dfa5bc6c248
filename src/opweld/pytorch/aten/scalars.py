"""The Python numbers of a traced program: sizes, `item()` results, and assertions about them.

A number is a Python constant, a `Size`, or a `Value` with no axes (bool, int64 or float64).
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, FLOAT64, FLOATS, INT64
from opweld.ir.graph import DataSize, Value
from opweld.ir.sizes import Poly, Size
from opweld.ir.source import current_source
from opweld.ops.math import arithmetic, elementary, statistics
from opweld.ops.primitives import pointwise
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.indexing import Take, along_axis, check_index
from opweld.ops.primitives.pointwise import cast, maximum, where
from opweld.ops.primitives.sources import as_size, iota
from opweld.ops.primitives.views import narrow

SCALAR_DTYPES = {
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
    torch.SymBool: torch.bool,
}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _on_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: function(*(cast(x, FLOAT64) for x in operands))


def _to_integer(rounding: str) -> Callable[[Value], Value]:
    return lambda x: cast(pointwise.pointwise(rounding, x) if x.dtype in FLOATS else x, INT64)


def _round(x: Value, digits: Value | None = None) -> Value:
    if digits is None:
        return _to_integer("round")(x)
    unit = arithmetic.power(10.0, cast(digits, FLOAT64))
    return cast(pointwise.pointwise("round", x * unit) / unit, x.dtype)


# Keyed by the names of the functions in an fx graph, and of PyTorch's SymPy classes.
_SYNONYMS: dict[str, Callable[..., Value]] = {
    "add Add": operator.add,
    "sub": operator.sub,
    "mul Mul": operator.mul,
    "neg": operator.neg,
    "abs Abs": abs,
    "pos Identity": lambda x: x,
    "truediv FloatTrueDiv IntTrueDiv": _on_floats(operator.truediv),
    "floordiv FloorDiv CleanDiv": arithmetic.floor_divide,
    "mod Mod PythonMod": arithmetic.remainder,
    "pow Pow PowByNatural FloatPow": arithmetic.power,
    "sym_max max Max": maximum,
    "sym_min min Min": pointwise.minimum,
    "eq Equality": pointwise.equal,
    "ne Unequality": pointwise.not_equal,
    "lt StrictLessThan": operator.lt,
    "le LessThan": operator.le,
    "gt StrictGreaterThan": operator.gt,
    "ge GreaterThan": operator.ge,
    "and_ And": operator.and_,
    "or_ Or": operator.or_,
    "xor": operator.xor,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "sym_not not_ Not": lambda x: ~cast(x, BOOL),
    "sym_ite": where,
    "cast_symbool_to_symint_guardless": lambda x: cast(x, INT64),
    "sym_float ToFloat": lambda x: cast(x, FLOAT64),
    "sym_int trunc TruncToInt": _to_integer("trunc"),
    "floor FloorToInt": _to_integer("floor"),
    "ceil ceiling CeilToInt": _to_integer("ceil"),
    "round RoundToInt RoundDecimal": _round,
}
_ON_VALUES = {name: function for names, function in _SYNONYMS.items() for name in names.split()}
_ON_VALUES |= {
    prefix + function.__name__: _on_floats(function)
    for prefix in ("sym_", "_sym_", "OpaqueUnaryFn_")
    for function in (
        *(pointwise.sqrt, pointwise.exp, pointwise.log, pointwise.sin, pointwise.cos),
        *(pointwise.tanh, elementary.tan, elementary.log2, elementary.sinh, elementary.cosh),
        *(elementary.asin, elementary.acos, elementary.atan),
    )
}


def _on_sizes(function: Callable[..., Any], a: Size, b: Size = 0) -> Size | bool | None:
    """The result where the algebra of sizes can give it."""
    if function in (operator.add, operator.sub, operator.mul):
        return function(a, b)
    if function is operator.neg:
        return -a
    if function in (maximum, pointwise.minimum):
        return sizes.maximum(a, b) if function is maximum else sizes.minimum(a, b)
    if function in (arithmetic.floor_divide, arithmetic.remainder) and sizes.known_at_most(0, b):
        return a // b if function is arithmetic.floor_divide else a % b
    if function is arithmetic.power and isinstance(b, int) and b >= 0:
        return sizes.product([a] * b)
    gaps: dict[Any, Size] = {
        operator.le: b - a,
        operator.lt: b - a - 1,
        operator.ge: a - b,
        operator.gt: a - b - 1,
    }
    if function in gaps and sizes.known_at_most(0, gaps[function]):
        return True
    return True if function is pointwise.equal and a == b else None


def as_scalar(number: Any) -> Value:
    """A number as a value, at Python's precision."""
    if isinstance(number, Value):
        return cast(number, FLOAT64 if number.dtype in FLOATS else _integer_or_bool(number))
    if isinstance(number, Poly) and depends_on_data(number):
        return _computed(number)
    return cast(number, FLOAT64) if isinstance(number, float) else pointwise.as_value(number)


def _integer_or_bool(number: Value) -> Any:
    return BOOL if number.dtype == BOOL else INT64


def calculate(name: str, operands: Sequence[Any]) -> Any:
    """Applies one of Python's or PyTorch's functions on numbers."""
    if name == "sym_sum":
        name, operands = "add", [0, *(operands[0] if isinstance(operands[0], list) else operands)]
    if name not in _ON_VALUES:
        message = f"{name} cannot be applied to a size or an item(); apply it to a tensor"
        raise Unsupported(message, current_source())
    if len(operands) > 2 and name != "sym_ite":
        return functools.reduce(lambda a, b: calculate(name, (a, b)), operands)
    function = _ON_VALUES[name]
    all_sizes = all(type(x) in (int, Poly) for x in operands)
    if all_sizes and (result := _on_sizes(function, *operands)) is not None:
        return result
    values = [as_scalar(x) for x in operands]
    if function in (operator.add, operator.sub, operator.mul, operator.neg):
        values = [cast(x, INT64) if x.dtype == BOOL else x for x in values]
    return function(*values)


def evaluate(expression: sympy.Basic, meaning: Callable[[sympy.Symbol], Any]) -> Any:
    """One of PyTorch's expressions, given the number that each symbol stands for."""
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression.is_Piecewise:
        *cases, (result, _) = [[evaluate(x, meaning) for x in case] for case in expression.args]
        for value, condition in reversed(cases):
            result = calculate("sym_ite", (condition, value, result))
        return result
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    if expression.is_Symbol:
        return meaning(expression)
    return calculate(type(expression).__name__, [evaluate(x, meaning) for x in expression.args])


def depends_on_data(size: Size) -> bool:
    return any(isinstance(leaf, DataSize) for leaf in sizes.leaves(size))


def named(size: Size, typical: Size) -> Size:
    """One unknown in place of a formula with `min` or `max`, which would slow all algebra on it.

    The size must never be negative.
    """
    is_plain = not any(isinstance(x, sizes.Binary) for atoms in sizes.terms(size) for x in atoms)
    return size if is_plain else as_size(_computed(size), typical)


def _computed(size: Size) -> Value:
    """From the values behind its unknowns, so that nothing waits for Python to read those."""

    def factor(atom: sizes.Atom) -> Value:
        if isinstance(atom, sizes.Binary):
            return _ON_VALUES[atom.function](_computed(atom.left), _computed(atom.right))
        return atom.value if isinstance(atom, DataSize) else as_scalar(atom.size)

    terms = [
        functools.reduce(operator.mul, map(factor, atoms), as_scalar(scale))
        for atoms, scale in sizes.terms(size).items()
    ]
    return functools.reduce(operator.add, terms, as_scalar(0))


class Symbols:
    """What PyTorch's symbols stand for in our graph, and what the program asserts of them."""

    def __init__(self, given: Mapping[sympy.Symbol, Size]) -> None:
        self.sizes = dict(given)
        self.items: dict[sympy.Symbol, Value] = {}
        self.passed: Value | None = None

    def require(self, condition: Any, message: str) -> None:
        """Fails the call unless the condition holds for every element."""
        if condition is not True:
            holds = statistics.all(condition)
            self.keep(check(cast(holds, INT64), holds, InvalidArgument, message) > 0)

    def keep(self, done: Value) -> None:
        """Makes sure that a bool scalar, which is true unless the call fails, gets computed."""
        self.passed = done if self.passed is None else self.passed & done

    def after_assertions(self, x: Value) -> Value:
        """`x`, made to depend on each assertion so far: a check runs only if it is used."""
        return x if self.passed is None else where(self.passed, x, False)

    def is_new(self, traced: Any) -> bool:
        """Whether a traced number has a symbol that stands for nothing yet."""
        symbols = traced.node.expr.free_symbols if isinstance(traced, SYMBOLIC) else ()
        return any(x not in self.sizes and x not in self.items for x in symbols)

    def bind(self, traced: Any, number: Size | Value) -> None:
        """Records what the new symbol of a traced number stands for."""
        expression = traced.node.expr
        if isinstance(traced, torch.SymBool):
            (expression,), number = expression.free_symbols, cast(number, INT64)
        if expression.is_Symbol and isinstance(number, Value):
            self.items[expression] = number
        elif expression.is_Symbol and not isinstance(number, Value):
            self.sizes[expression] = number

    def size(self, traced: int | torch.SymInt) -> Size:
        """Our size for one of PyTorch's. Equal expressions give equal sizes."""
        if not isinstance(traced, torch.SymInt):
            return traced
        found = self._evaluate(traced.node.expr, traced.node.shape_env.var_to_range)
        return self._size_of(cast(found, INT64), None) if isinstance(found, Value) else found

    def resize(self, x: Value, axis: int, size: Size) -> Value:
        """`x` with an axis's size restated as another that PyTorch holds to be equal."""
        if not depends_on_data(x.shape[axis] - size):
            return narrow(x, axis, 0, size)
        message = f"two sizes that depend on the data must be equal along axis {axis}"
        self.require(calculate("eq", (x.shape[axis], size)), message)
        index = check_index("an op", self.after_assertions(iota(size)), x.shape[axis])
        return Take(axis)(x, along_axis(index, axis, x.ndim))

    def _evaluate(self, expression: sympy.Basic, ranges: Mapping[sympy.Symbol, Any]) -> Any:
        return evaluate(expression, lambda symbol: self._meaning(symbol, ranges))

    def _meaning(self, expression: sympy.Symbol, ranges: Mapping[sympy.Symbol, Any]) -> Any:
        if expression not in self.sizes:
            if expression not in self.items:
                message = f"the size {expression} comes from no tensor's shape or item()"
                raise Unsupported(message, current_source())
            item = self.items[expression]
            if item.dtype in FLOATS:
                return item
            least = ranges[expression].lower if expression in ranges else None
            bounded = isinstance(least, sympy.Integer) and abs(least) < 2**31
            self.sizes[expression] = self._size_of(item, int(least) if bounded else None)  # type: ignore[arg-type]
        return self.sizes[expression]

    def _size_of(self, number: Value, least: int | None) -> Size:
        number = self.after_assertions(number)
        if least is None:
            return as_size(maximum(number, 0)) - as_size(maximum(-number, 0), 0)
        message = f"a size from item() must be at least {least}, got {{value}}"
        checked = check(number, number >= least, InvalidArgument, message)
        return as_size(maximum(checked - least, 0) if least else maximum(checked, 0)) + least
