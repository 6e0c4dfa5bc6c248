"""What a saved graph may hold: its version, its limits, its ops and their attributes."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Iterator
from typing import Any

from opweld import errors
from opweld.errors import require
from opweld.ir import sizes
from opweld.ir.graph import Node, Op
from opweld.ir.sizes import Binary, Poly, Size, Symbol
from opweld.ops.control import ignoring, penalties  # noqa: F401 (no other op loads these)
from opweld.ops.control.ordering import After
from opweld.ops.control.row_major import RowMajor
from opweld.ops.control.within import Within
from opweld.ops.indexing import grouped_scatter  # noqa: F401 (nor this one)
from opweld.ops.nn import winograd, written_attention  # noqa: F401 (nor these)
from opweld.ops.primitives.checks import Check
from opweld.ops.primitives.indexing import ScatterReduce, SetRows, Take
from opweld.ops.primitives.pointwise import TABLE, Cast, Pointwise
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import UFUNCS, Reduce
from opweld.ops.primitives.routines import Argsort, Nonzero, Scan
from opweld.ops.primitives.sources import Constant, Full, Iota
from opweld.ops.primitives.views import Broadcast, Concat, Reshape, Slice, Transpose
from opweld.ops.primitives.windows import Pad, Window

FORMAT, VERSION = "opweld.graph", 1
MAX_CHARACTERS = 64 * 2**20
MAX_NODES = 100_000
MAX_NESTING = 32
MAX_RANK = 32
# These keep the algebra of sizes quick: terms in a shape's product, factors in a term, and uses of
# min, max and floordiv in a size.
MAX_TERMS, MAX_FACTORS, MAX_FUNCTIONS = 256, 8, 16

# A primitive is listed only once `check_primitive` and the guards cover all that it trusts.
_PRIMITIVES = (
    *(Full, Iota, Constant, Broadcast, Reshape, Transpose, Slice, Concat, Window, Pad),
    *(After, RowMajor, SetRows, Within),
    *(Pointwise, Cast, Check, Reduce, Matmul, Take, ScatterReduce, Scan, Argsort, Nonzero),
)
_ARITIES = dict.fromkeys(("erf", "normal_mass", "log1p_exp", "decay", "logistic"), 1)
_ARITIES |= {"quotient": 2, "fma": 3, "where": 3}


def op_classes() -> dict[str, type[Op]]:
    """The ops that can be saved, by the name of their class."""

    def descendants(parent: type[Op]) -> Iterator[type[Op]]:
        for child in parent.__subclasses__():
            yield from (child, *descendants(child))

    return {
        op.__name__: op
        for op in descendants(Op)
        if op in _PRIMITIVES
        or (op.__module__.startswith("opweld.ops.") and op.form is None and hasattr(op, "name"))
    }


def check_attributes(op: Op) -> None:
    """Each attribute must be what its field is annotated as."""
    kind: Any = type(op)
    for name, annotation in _annotations(kind).items():
        fits = _is_instance(op.attributes[name], annotation)
        require(fits, f"the attribute {name} of {kind.__name__} is of the wrong kind")


def check_primitive(node: Node) -> None:
    """Checks what a primitive leaves to the functions that build it."""
    op, fits = node.op, True
    axes = range(node.inputs[0].ndim if node.inputs else 0)
    if isinstance(op, Take | ScatterReduce | Slice | Concat | Window):
        fits = op.axis in axes
    if isinstance(op, Slice):
        fits = fits and op.step != 0
    elif isinstance(op, ScatterReduce):
        fits = fits and op.kind in (*UFUNCS, "set")
    elif isinstance(op, Scan):
        fits = op.kind in UFUNCS
    elif isinstance(op, Reduce):
        fits = list(op.axes) == [axis for axis in axes if axis in op.axes]
    elif isinstance(op, Pointwise):
        arity = getattr(TABLE[op.function].reference, "nin", None) or _ARITIES[op.function]
        fits = len(node.inputs) == arity
    elif isinstance(op, Check):
        error = getattr(errors, op.error, None)
        fits = isinstance(error, type) and issubclass(error, errors.Error)
    require(fits, f"{op.name} has attributes that do not fit its inputs")


def check_shape(shape: tuple[Size, ...]) -> None:
    require(len(shape) <= MAX_RANK, f"a shape has more than {MAX_RANK} axes")
    terms = math.prod(len(sizes.terms(size)) or 1 for size in shape)
    require(terms <= MAX_TERMS, f"a shape has more than {MAX_TERMS} terms")
    for size in shape:
        functions = list(_functions(size))
        require(len(functions) <= MAX_FUNCTIONS, f"a size has over {MAX_FUNCTIONS} functions")
        for divisor in (x.right for x in functions if x.function == "floordiv"):
            (factors, scale), *others = sizes.terms(divisor).items()
            plain = scale > 0 and not others and all(isinstance(x, Symbol) for x in factors)
            require(plain, f"the divisor {divisor} may not be positive")


def _functions(size: Size) -> Iterator[Binary]:
    for atom in size.atoms if isinstance(size, Poly) else ():
        if isinstance(atom, Binary):
            yield from (atom, *_functions(atom.left), *_functions(atom.right))


@functools.cache
def _annotations(op: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(op)
    return {field.name: hints[field.name] for field in dataclasses.fields(op)}


def _is_instance(value: Any, annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_is_instance(value, part) for part in parts)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(parts) == len(value) and all(map(_is_instance, value, parts))
    if origin is typing.Literal:
        return value in parts
    if annotation is float:
        return isinstance(value, int | float)
    return annotation is Any or isinstance(value, origin or annotation)
