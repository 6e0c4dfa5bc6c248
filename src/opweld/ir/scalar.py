"""Scalar expressions: how one element of a tensor is computed from elements of buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opweld.errors import Error
from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, INT64, DType, limits
from opweld.ir.interning import Interned, cached, exact
from opweld.ir.sizes import Atom, Shape, Size, Variable
from opweld.ir.source import Source

ChangeExpr = Callable[["Expr"], "Expr"]
ChangeSize = Callable[[Size], Size]
Parts = tuple[tuple["Expr", ...], tuple[Size, ...]]
_NOTHING: frozenset[Atom] = frozenset()
COMPARISONS = ("equal", "not_equal", "less", "less_equal")


@dataclass(eq=False)
class Buffer:
    """Memory for one tensor. `layout` lists its axes from the outermost to the innermost.

    One that `is_sorted` holds indices in rising order.
    """

    name: str
    shape: Shape
    dtype: DType
    layout: tuple[int, ...] = field(default=())
    is_sorted: bool = False

    def __post_init__(self) -> None:
        self.layout = self.layout or tuple(range(len(self.shape)))

    def address(self, index: Shape) -> Size:
        """The offset of an element, counted in elements. An index of one number is an offset."""
        return index[0] if len(index) == 1 else _offset(index, self.shape, self.layout)

    @cached
    def bytes(self) -> Size:
        return sizes.product(self.shape) * self.dtype.itemsize

    @cached
    def likely_bytes(self) -> int:
        return sizes.estimate(self.bytes)

    def __repr__(self) -> str:
        return self.name


@functools.lru_cache(maxsize=1024)
def _offset(index: Shape, shape: Shape, layout: tuple[int, ...]) -> Size:
    return sizes.flatten([index[axis] for axis in layout], [shape[axis] for axis in layout])


@dataclass(frozen=True)
class Loop:
    """`variable` runs over `count` values from `start`. Both may be loaded from memory.

    A loaded count comes with a `typical` value, which guides tuning only.
    """

    variable: Variable
    start: Size
    count: Size
    typical: int | None = None

    @staticmethod
    def over(variable: Variable) -> Loop:
        return Loop(variable, 0, variable.extent)

    def rebuild(self, change: ChangeSize) -> Loop:
        return Loop(self.variable, change(self.start), change(self.count), self.typical)

    def estimate(self) -> int:
        return sizes.estimate(self.count) if self.typical is None else self.typical


@dataclass(frozen=True)
class Failure:
    """What to raise when a check fails. `message` may name {value}, {position} and {bound}."""

    error: type[Error]
    message: str
    source: Source | None

    def exception(self, value: object, position: int, bound: int) -> Error:
        text = self.message
        for name, number in {"value": value, "position": position, "bound": bound}.items():
            text = text.replace(f"{{{name}}}", str(number))
        return self.error(text, self.source)


class Expr(Interned):
    """Base of all expressions. Equal expressions are one object."""

    dtype: DType

    def rebuild(self, expr: ChangeExpr, size: ChangeSize) -> Expr:
        """The same kind of expression with its direct parts changed."""
        return self

    @property
    def parts(self) -> Parts:
        """The expressions and the sizes directly inside this one."""
        return (), ()

    @cached
    def children(self) -> tuple[Expr, ...]:
        """The expressions directly inside this one, those within its sizes included."""
        exprs, inner = self.parts
        return (*exprs, *[x for size in inner for x in computed_in(size)]) if inner else exprs

    @cached
    def leaves(self) -> frozenset[Atom]:
        """The loop variables and symbols that the value depends on."""
        exprs, inner = self.parts
        return _NOTHING.union(*[e.leaves for e in exprs], *map(sizes.leaves, inner))


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: float
    dtype: DType

    @staticmethod
    def identity(*fields: Any) -> Hashable:
        return exact(fields)


@dataclass(frozen=True, eq=False)
class Index(Expr):
    """A size or a position, as a number to compute with."""

    size: Size
    dtype = INT64

    @property
    def parts(self) -> Parts:
        return (), (self.size,)

    def rebuild(self, expr: ChangeExpr, size: ChangeSize) -> Expr:
        return Index(size(self.size))


@dataclass(frozen=True, eq=False)
class Load(Expr):
    buffer: Buffer
    index: Shape

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype

    @cached
    def address(self) -> Size:
        return self.buffer.address(self.index)

    @property
    def parts(self) -> Parts:
        return (), self.index

    def rebuild(self, expr: ChangeExpr, size: ChangeSize) -> Load:
        return Load(self.buffer, tuple(map(size, self.index)))


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A row of the pointwise table, or `cast` or `bitcast` to `dtype`."""

    function: str
    operands: tuple[Expr, ...]
    dtype: DType

    @property
    def parts(self) -> Parts:
        return self.operands, ()

    def rebuild(self, expr: ChangeExpr, size: ChangeSize) -> Expr:
        return Apply(self.function, tuple(map(expr, self.operands)), self.dtype)


@dataclass(frozen=True, eq=False)
class Fold(Expr):
    """Combines `body` over `loops`, starting from `initial`.

    `kind` is sum, prod, max or min; `dot` is a sum of products that rounds once for each term.
    Terms are taken in order, unless `interleaved`: then the one loop's terms are dealt out to
    the lanes of four vectors, which are combined at the end.
    """

    kind: str
    loops: tuple[Loop, ...]
    body: Expr
    initial: Expr
    interleaved: bool

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.body.dtype

    @cached
    def leaves(self) -> frozenset[Atom]:
        inside = frozenset().union(self.body.leaves, *map(sizes.leaves, self.parts[1]))
        return inside - {loop.variable for loop in self.loops} | self.initial.leaves

    @property
    def parts(self) -> Parts:
        return (self.body, self.initial), tuple(n for x in self.loops for n in (x.start, x.count))

    def rebuild(self, expr: ChangeExpr, size: ChangeSize) -> Expr:
        loops = tuple(loop.rebuild(size) for loop in self.loops)
        return Fold(self.kind, loops, expr(self.body), expr(self.initial), self.interleaved)


@dataclass(frozen=True, eq=False)
class Checked(Expr):
    """`value` where `valid` holds. Elsewhere it is zero, and the call fails."""

    value: Expr
    valid: Expr
    position: Size
    bound: Size
    failure: Failure

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @property
    def parts(self) -> Parts:
        return (self.value, self.valid), (self.position, self.bound)

    def rebuild(self, expr: ChangeExpr, size: ChangeSize) -> Expr:
        where = size(self.position), size(self.bound)
        return Checked(expr(self.value), expr(self.valid), *where, self.failure)


@dataclass(frozen=True, eq=False)
class Prefetching(Expr):
    """`value`, with a hint that an element will be needed. It may lie past the buffer's end."""

    value: Expr
    buffer: Buffer
    address: Size

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @property
    def parts(self) -> Parts:
        return (self.value,), (self.address,)

    def rebuild(self, expr: ChangeExpr, size: ChangeSize) -> Expr:
        return Prefetching(expr(self.value), self.buffer, size(self.address))


@dataclass(frozen=True, eq=False)
class Computed(Atom):
    """An integer expression inside an address or a loop bound. It is never negative."""

    expr: Expr
    is_opaque = True

    @cached
    def leaves(self) -> frozenset[Atom]:
        return self.expr.leaves

    def bounds(self) -> tuple[Size | None, Size | None]:
        return 0, None

    def estimate(self) -> int:
        return 0


@dataclass(frozen=True)
class Write:
    """For every point of `loops`, puts `value` at `index`, or combines it with what is there."""

    loops: tuple[Loop, ...]
    index: Shape
    value: Expr
    combine: str | None = None


COMBINERS = {"sum": "add", "dot": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def neutral(kind: str, dtype: DType) -> float:
    """The value that a reduction of `kind` starts from."""
    least, greatest = limits(dtype)
    return {"prod": 1, "max": least, "min": greatest}.get(kind, 0)


def apply(function: str, *operands: Expr) -> Expr:
    return Apply(function, operands, BOOL if function in COMPARISONS else operands[-1].dtype)


def cast(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else Apply("cast", (expr,), dtype)


def fold(kind: str, loops: Iterable[Loop], body: Expr, interleaved: bool = False) -> Expr:
    start = Const(neutral(kind, body.dtype), body.dtype)
    return Fold(kind, tuple(loops), body, start, interleaved)


def as_size(expr: Expr) -> Size:
    """An integer expression as a term of an address."""
    if isinstance(expr, Const):
        return int(expr.value)
    return expr.size if isinstance(expr, Index) else Computed(expr).size


def computed_in(size: Size) -> list[Expr]:
    return [] if isinstance(size, int) else [atom.expr for atom in size.opaque]  # type: ignore[attr-defined]


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under `roots` once, each after its parts."""
    seen: dict[Expr, None] = {}
    for root in roots:
        _visit(root, seen)
    return list(seen)


def _visit(expr: Expr, seen: dict[Expr, None]) -> None:
    for child in expr.children:
        if child not in seen:
            _visit(child, seen)
    seen[expr] = None


def outside_folds(exprs: Iterable[Expr]) -> list[Expr]:
    """Like `walk`, but without entering the body of a fold."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for child in [expr.initial] if isinstance(expr, Fold) else expr.children:
                visit(child)
            seen[expr] = None

    for expr in exprs:
        visit(expr)
    return list(seen)


class Rewriter:
    """Replaces variables by `values`, then each expression by what `rule` makes of it."""

    def __init__(
        self, values: Mapping[Any, Size] | None = None, rule: ChangeExpr | None = None
    ) -> None:
        self.values, self.rule = values or {}, rule
        self._done: dict[Expr, Expr] = {}
        self._sizes: dict[Size, Size] = {}

    def expr(self, expr: Expr) -> Expr:
        if self.rule is None and expr.leaves.isdisjoint(self.values):
            return expr
        if (done := self._done.get(expr)) is None:
            inner = self._for_body_of(expr) if isinstance(expr, Fold) else self
            done = expr.rebuild(inner.expr, inner.size)
            self._done[expr] = done = self.rule(done) if self.rule else done
        return done

    def size(self, size: Size) -> Size:
        if isinstance(size, int) or not size.opaque and size.leaves.isdisjoint(self.values):
            return size
        if (done := self._sizes.get(size)) is None:
            done = self._sizes[size] = sizes.map_atoms(size, self._atom)
        return done

    def _for_body_of(self, expr: Fold) -> Rewriter:
        """A fold's own variables hide outer ones of the same name."""
        bound = {loop.variable for loop in expr.loops}
        if bound.isdisjoint(self.values):
            return self
        return Rewriter({k: v for k, v in self.values.items() if k not in bound}, self.rule)

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Computed):
            return as_size(self.expr(atom.expr))
        return self.values[atom] if atom in self.values else atom.rebuild(self.size)
