"""What a trace assumed of its arguments' sizes, such as `s0 % 2 == 0 and s0 <= 512`.

It is written as Python, but only the few forms here are understood, and Python never runs it.
"""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweld.ir.sizes import ON_NUMBERS

MAX_CHARACTERS, MAX_DEPTH = 20_000, 32
Formula = Callable[[Sequence[Any]], Any]

_OPERATORS: dict[Any, Callable[..., Any]] = {
    int: int,
    "min": min,
    "max": max,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: ON_NUMBERS["floordiv"],
    ast.Mod: lambda a, b: b and a % b,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: lambda *parts: all(parts),
    ast.Or: lambda *parts: any(parts),
}


def parse_condition(
    text: str, names: Sequence[str], operators: Mapping[Any, Callable[..., Any]] = _OPERATORS
) -> Formula:
    """A function of the values of the sizes in `names`. Other text raises a ValueError.

    With other `operators`, the values can be other things than numbers.
    """

    def convert(node: ast.AST, depth: int) -> Formula:
        def apply(function: Callable[..., Any], *operands: ast.AST) -> Formula:
            parts = [convert(operand, depth + 1) for operand in operands]
            return lambda values: function(*(part(values) for part in parts))

        if depth > MAX_DEPTH:
            raise ValueError(f"a condition on sizes is nested more than {MAX_DEPTH} deep")
        match node:
            case ast.Constant(int(number)):
                return lambda _: operators[int](number)
            case ast.Name(name) if name in names:
                return operator.itemgetter(names.index(name))
            case ast.BinOp(left, op, right) if type(op) in operators:
                return apply(operators[type(op)], left, right)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in operators:
                return apply(operators[type(comparison)], left, right)
            case ast.Compare(left, [first, *others], [middle, *rest]) if others:
                pair = ast.Compare(left, [first], [middle]), ast.Compare(middle, others, rest)
                return apply(operators[ast.And], *pair)
            case ast.UnaryOp(sign, operand) if type(sign) in operators:
                return apply(operators[type(sign)], operand)
            case ast.BoolOp(joint, operands):
                return apply(operators[type(joint)], *operands)
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as operands, []):
                return apply(operators[name], *operands)
        raise ValueError(f"a condition on sizes cannot hold `{ast.unparse(node)[:80]}`")

    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"a condition on sizes is longer than {MAX_CHARACTERS} characters")
    try:
        return convert(ast.parse(text, mode="eval").body, 0)
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError("a condition on sizes is malformed") from None
