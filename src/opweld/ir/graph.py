"""The graph IR: typed values, the op record, nodes and graphs.

Nodes are immutable and interned, and a graph is whatever its outputs reach. So a common
subexpression is one node from the start, and dead code is never part of a graph.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np

from opweld.errors import InternalError, InvalidArgument
from opweld.ir import sizes
from opweld.ir.dtypes import DType
from opweld.ir.graph_text import format_graph
from opweld.ir.interning import Interned, cached, exact
from opweld.ir.scalar import Expr, Loop, Write
from opweld.ir.sizes import Atom, Poly, Shape, Size, Variable
from opweld.ir.source import Source, current_source

Reader = Callable[[Shape], Expr]

# Python's operators on values, and `reduce` for the gradient of the broadcast that it is built on.
# `opweld.ops` fills this in, since it owns what they mean.
OPERATORS: dict[str, Callable[..., Value]] = {}


@dataclass(frozen=True)
class Type:
    shape: Shape
    dtype: DType

    @property
    def leaves(self) -> frozenset[Atom]:
        """The unknown sizes in the shape."""
        return frozenset().union(*map(sizes.leaves, self.shape))

    def with_sizes(self, values: Mapping[Atom, Size]) -> Type:
        return Type(tuple(sizes.substitute(size, values) for size in self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class SizeCondition:
    """Something that a graph assumes of its sizes. It holds when `excess` is at most 0."""

    excess: Size
    message: str
    source: Source | None


def _operator(name: str, reflected: bool = False) -> Callable[..., Value]:
    def method(*operands: Any) -> Value:
        return OPERATORS[name](*(operands[::-1] if reflected else operands))

    return method


class Value:
    """A tensor in a graph: an input if `node` is None, else an output of `node`.

    `==` is identity, so that values can be keys; `ops.equal` compares elements.
    """

    __array_ufunc__ = None

    def __init__(self, type: Type, node: Node | None = None, name: str = "") -> None:
        self.type, self.node, self.name = type, node, name
        self.shape, self.dtype, self.ndim = type.shape, type.dtype, len(type.shape)

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else self.name or 'input'}: {self.type}>"

    def __bool__(self) -> bool:
        return reject(
            "`if`", "a Python value", "a tensor whose elements are unknown; use ops.where"
        )

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")
    __getitem__ = _operator("getitem")


@dataclass(frozen=True, eq=False, repr=False)
class DataSize(Atom):
    """A size that depends on data: the content of an int64 scalar, which is never negative."""

    value: Value
    typical: int

    @staticmethod
    def identity(*fields: Any) -> Hashable:
        return fields[0]

    def estimate(self) -> int:
        return self.typical

    def __repr__(self) -> str:
        return f"u{self.serial}"


class Form(enum.Enum):
    """How a primitive runs."""

    VIEW = enum.auto()  # only changes which element is read, so it is always inlined
    POINTWISE = enum.auto()  # inlined or stored, whichever is cheaper
    STORED = enum.auto()  # has loops of its own
    ROUTINE = enum.auto()  # an algorithm that each back end supplies, such as a sort
    HOST = enum.auto()  # its reference runs in Python, between native phases
    CONTROL = enum.auto()  # a branch or a loop, whose bodies are scheduled as programs


@dataclass(frozen=True)
class Op:
    """All that the compiler knows of one operation. A subclass's fields are its attributes.

    A composite defines `decompose`. A primitive defines `form`, `infer`, and a loop form:
    `element` or `writes`. Both define `reference`. Calling an op on values makes a node.
    """

    name: ClassVar[str]
    form: ClassVar[Form | None] = None

    def __call__(self, *inputs: Value) -> Any:
        outputs = Node(self, inputs).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def infer(self, *inputs: Any, **_: Any) -> Type | Sequence[Type]:
        """The output types for the input types. Bad input raises an `Error`."""
        return [value.type for value in as_tuple(self.decompose(*map(Value, inputs)))]

    def reference(self, *arrays: Any, **_: Any) -> Any:
        """The outputs in plain NumPy. The caller rounds them to the output dtypes."""
        raise NotImplementedError

    def gradient(self, *node_and_gradients: Any, **_: Any) -> Sequence[Value | None]:
        """Takes the node, then a gradient or None for each output; gives one for each input.

        A composite without this method is differentiated through its decomposition.
        """
        raise NotImplementedError

    def decompose(self, *inputs: Any, **_: Any) -> Value | Sequence[Value]:
        """The outputs, computed from simpler ops."""
        raise NotImplementedError

    def simplify(self, *inputs: Any, **_: Any) -> Value | None:
        """A cheaper value with the same elements, if these inputs allow one."""
        return None

    def element(self, *node_index_and_readers: Any, **_: Any) -> Expr:
        """Takes the node, an index, then a `Reader` for each input; gives the output there."""
        raise NotImplementedError

    def writes(self, node: Node, *readers: Reader) -> list[Write]:
        """The loops that fill the output, in order."""
        loops, index = loops_over(node.outputs[0].shape)
        return [Write(loops, index, self.element(node, index, *readers))]

    def rereads(self, node: Node, position: int) -> bool:
        """Whether the loop form may read one element of an input many times."""
        return False

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Op, method)

    @property
    def title(self) -> str:
        """What a message calls the op: its `label` attribute, if it has one."""
        return self.attributes.get("label", self.name)

    @cached
    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _field_names(self.__class__)}  # type: ignore[arg-type]

    @cached
    def key(self) -> Hashable:
        return exact((type(self), *self.attributes.values()))

    @cached
    def leaves(self) -> tuple[Atom, ...]:
        """The unknown sizes in the attributes."""
        found = {leaf for size in _polys(tuple(self.attributes.values())) for leaf in size.leaves}
        return tuple(sorted(found, key=lambda atom: atom.serial))

    def with_sizes(self, values: Mapping[Atom, Size]) -> Op:
        """The op with some unknown sizes in its attributes replaced."""
        if not any(leaf in values for leaf in self.leaves):
            return self
        changed = {name: _substitute(x, values) for name, x in self.attributes.items()}
        return dataclasses.replace(self, **changed)


class Node(Interned):
    def __init__(self, op: Op, inputs: tuple[Value, ...]) -> None:
        self.op, self.inputs, self.source = op, inputs, current_source()
        types = as_tuple(op.infer(*(value.type for value in inputs)))
        self.outputs = tuple([Value(type, self) for type in types])
        # The inputs, and the values that give data-dependent sizes in the attributes.
        self.needs = (*inputs, *[x.value for x in op.leaves if isinstance(x, DataSize)])
        # The lists of rules that are known to leave it as it is.
        self.passed: tuple[object, ...] = ()

    @staticmethod
    def identity(*fields: Any) -> Hashable:
        op, inputs = fields
        # A key that held the inputs would keep a dead graph alive, one layer per collection.
        return op.key, *map(id, inputs)


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function from `inputs` to `outputs`.

    `structure` is how a call returns the outputs: their positions, nested in tuples and dicts.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    structure: Any = None

    @cached
    def nodes(self) -> list[Node]:
        return nodes_behind(self.outputs)

    def uses(self) -> Counter[Value]:
        """How often each value is an operand or an output."""
        return Counter([*self.outputs, *(x for node in self.nodes for x in node.needs)])

    def with_new(self, new: Mapping[Value, Value]) -> Graph:
        """The graph with each output replaced by its entry in `new`, if it has one."""
        outputs = tuple(new.get(y, y) for y in self.outputs)
        return self if outputs == self.outputs else Graph(self.inputs, outputs, self.structure)

    def op_names(self) -> list[str]:
        """The name of each node's op, in order."""
        return [node.op.name for node in self.nodes]

    def __str__(self) -> str:
        return format_graph(self.inputs, self.nodes, self.outputs)


def nodes_behind(values: Iterable[Value], known: Container[Value] = ()) -> list[Node]:
    """The nodes that compute `values` from inputs and `known` ones, each after those it needs."""
    order: dict[Node, None] = {}
    stack: list[Value | Node] = [*values]
    stack.reverse()
    while stack:
        if type(top := stack.pop()) is Node:
            order[top] = None
        elif (node := top.node) is not None and node not in order and top not in known:  # type: ignore[union-attr]
            stack.append(node)
            stack += node.needs[::-1]
    return list(order)


def leaves_in(values: Iterable[Value]) -> set[Atom]:
    """The unknown sizes in the values' shapes."""
    return {leaf for value in values for leaf in value.type.leaves}


_loop_numbers: ContextVar[Iterator[int]] = ContextVar("loop_numbers")


def restart_loop_names() -> None:
    """Loops need distinct names only within a stage. Like stages then have the very same indices."""
    _loop_numbers.set(itertools.count())


def loops_over(shape: Sequence[Size]) -> tuple[tuple[Loop, ...], Shape]:
    """New loops over `shape`, and the index that they make. An axis of size 1 needs no loop."""
    numbers = _loop_numbers.get()
    variables = [None if n == 1 else Variable(f"v{next(numbers)}", n) for n in shape]
    loops = tuple(Loop.over(variable) for variable in variables if variable)
    return loops, tuple(variable.size if variable else 0 for variable in variables)


def reject(op: str, needed: str, got: object) -> NoReturn:
    """Raises the error for bad input: the op, what it needed, what it got, the user's line."""
    raise InvalidArgument(f"{op} needs {needed}, got {got}", current_source())


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def run_reference(node: Node, arrays: Sequence[Any], known: Mapping[Atom, int]) -> list[np.ndarray]:
    """The node's outputs from its op's NumPy reference, in the node's dtypes."""
    with np.errstate(all="ignore"):
        results = as_tuple(node.op.with_sizes(known).reference(*arrays))
        pairs = list(zip(results, node.outputs, strict=True))
        for result, value in pairs:
            if np.shape(result) != tuple(sizes.evaluate(size, known) for size in value.shape):
                raise InternalError(f"{node.op.name} gave {np.shape(result)} for {value.type}")
        return [np.asarray(result).astype(value.dtype, copy=False) for result, value in pairs]


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _polys(attribute: Any) -> Iterator[Poly]:
    if isinstance(attribute, Poly):
        yield attribute
    elif isinstance(attribute, Type):
        yield from _polys(attribute.shape)
    elif isinstance(attribute, tuple):
        for item in attribute:
            yield from _polys(item)


def _substitute(attribute: Any, values: Mapping[Atom, Size]) -> Any:
    if isinstance(attribute, Poly):
        return sizes.substitute(attribute, values)
    if isinstance(attribute, Type):
        return attribute.with_sizes(values)
    if isinstance(attribute, tuple):
        return tuple(_substitute(item, values) for item in attribute)
    return attribute
