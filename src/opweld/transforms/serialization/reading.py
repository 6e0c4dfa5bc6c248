"""Reads a graph from JSON. Every node is built anew, so its types are inferred and not believed."""

import base64
import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from opweld.errors import Error, InternalError, InvalidArgument, Refused, require
from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Node, Op, Type, Value, reject
from opweld.ir.graph_verifier import verify
from opweld.ir.sizes import Poly, Size
from opweld.ir.source import Source, at_source, current_source
from opweld.ir.spec import leaves_of, map_nested
from opweld.ops.control.custom import DEFINITIONS
from opweld.ops.primitives.sources import as_size
from opweld.transforms.serialization import schema
from opweld.transforms.serialization.parsing import parse
from opweld.transforms.serialization.validation import guard

# What Python raises when a field is missing or holds the wrong kind of thing.
_MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    InternalError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
_FAULTS = (Refused, Error, *_MALFORMED)
T = TypeVar("T")


def from_json(text: str | bytes) -> Graph:
    """The graph that `to_json` wrote. Text that is damaged, too large or too new is refused.

    Where it cannot be proved that an index or a size is in range, the graph gains a check.
    """
    if not isinstance(text, str | bytes):
        reject("from_json", "text", type(text).__name__)
    reader = _Reader()
    try:
        limit = schema.MAX_CHARACTERS
        require(len(text) <= limit, f"it is longer than {limit} characters")
        return reader.graph(parse(text))
    except Refused as error:
        problem = str(error)
    except Error as error:
        problem = error.message
    except _MALFORMED as error:
        problem = f"it is malformed ({type(error).__name__}: {error})"
    place = f" at {''.join(reader.path)[:200]}" if reader.path else ""
    raise InvalidArgument(f"cannot load the graph{place}: {problem[:500]}", current_source())


class _Reader:
    """`path` is the JSON path of what is being read. An error leaves it at the fault."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.classes = schema.op_classes()
        self.path: list[str] = []

    def field(self, record: Any, key: str, read: Callable[[Any], T]) -> T:
        require(key in _object(record), f"it is malformed: it lacks the key {key!r}")
        self.path.append(f".{key}")
        result = read(record[key])
        self.path.pop()
        return result

    def items(self, record: Any, key: str, read: Callable[[Any], T]) -> tuple[T, ...]:
        def each(items: Any) -> Iterator[T]:
            require(isinstance(items, list), "it needs a list")
            require(len(items) <= schema.MAX_NODES, f"it has more than {schema.MAX_NODES} {key}")
            for position, item in enumerate(items):
                self.path.append(f"[{position}]")
                yield read(item)
                self.path.pop()

        return self.field(record, key, lambda items: tuple(each(items)))

    def graph(self, document: Any) -> Graph:
        self.path.append("$")
        self.field(document, "format", _check_format)
        self.field(document, "version", _check_version)
        self.check_nesting(document, 1)
        inputs = self.items(document, "inputs", self.input)
        self.values.extend(inputs)
        nodes = self.items(document, "nodes", self.node)
        outputs = self.items(document, "outputs", self.value)
        structure = self.field(document, "structure", lambda x: _structure(x, len(outputs)))
        graph = Graph(inputs, outputs, structure)
        try:
            return _made_safe(graph)
        except _FAULTS:
            self.path.append(_culprit(graph, nodes))
            raise

    def check_nesting(self, parent: Any, depth: int) -> None:
        require(depth <= schema.MAX_NESTING, f"it is nested more than {schema.MAX_NESTING} deep")
        for key, item in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if isinstance(item, dict | list):
                self.path.append(f".{key}" if isinstance(key, str) else f"[{key}]")
                self.check_nesting(item, depth + 1)
                self.path.pop()

    def input(self, record: Any) -> Value:
        shape = self.field(record, "shape", self.shape)
        dtype = self.field(record, "dtype", lambda name: dtypes.as_dtype(_text(name)))
        return Value(Type(shape, dtype), name=self.field(record, "name", _text))

    def shape(self, encoded: Any) -> tuple[Size, ...]:
        shape = self.attribute(encoded)
        require(isinstance(shape, tuple), "a shape is not a list")
        for size in shape:
            require(isinstance(size, Poly) or _integer(size) >= 0, "a size is negative")
        return shape

    def node(self, record: Any) -> Node:
        kind = self.field(record, "op", self.op_class)
        op = self.field(record, "attributes", lambda attributes: self.op(kind, attributes))
        inputs = self.items(record, "inputs", self.value)
        with at_source(self.field(record, "source", lambda x: x and _source(*x))):
            node = Node(op, inputs)
        schema.check_primitive(node)
        for output in node.outputs:
            schema.check_shape(output.shape)
        self.values.extend(node.outputs)
        return node

    def op_class(self, name: Any) -> type[Op]:
        require(_text(name) in self.classes, f"there is no op {name!r}")
        return self.classes[name]

    def op(self, kind: type[Op], record: Any) -> Op:
        op = kind(**{name: self.field(record, name, self.attribute) for name in _object(record)})
        schema.check_attributes(op)
        return op

    def value(self, number: Any) -> Value:
        require(0 <= _integer(number) < len(self.values), f"the value {number} is not defined yet")
        return self.values[number]

    def attribute(self, encoded: Any) -> Any:
        match encoded:
            case list():
                items = tuple(map(self.attribute, encoded))
                if all(isinstance(item, int | Poly) for item in items):
                    schema.check_shape(items)
                return items
            case {"float": "nan" | "inf" | "-inf" as name}:
                return float(name)
            case {"dtype": str(name)}:
                return dtypes.as_dtype(name)
            case {"size": list(terms)}:
                require(len(terms) <= schema.MAX_TERMS, f"a size has over {schema.MAX_TERMS} terms")
                size = sum(self.term(*term) for term in terms)
                schema.check_shape((size,))
                return size
            case {"array": [str(dtype), list(shape), str(data)]}:
                return _array(dtypes.as_dtype(dtype), tuple(map(_integer, shape)), data)
            case {"definition": str(name)}:
                require(name in DEFINITIONS, f"define the op {name!r} with define_op first")
                return DEFINITIONS[name]
        require(not isinstance(encoded, dict), "an attribute is of no known kind")
        return _integer(encoded) if type(encoded) is int else encoded

    def term(self, scale: Any, *atoms: Any) -> Size:
        limit = schema.MAX_FACTORS
        require(len(atoms) <= limit, f"a term has more than {limit} factors")
        factors = tuple(map(self.atom, atoms))
        schema.check_shape(factors)
        return _integer(scale) * sizes.product(factors)

    def atom(self, encoded: Any) -> Size:
        ((kind, fields),) = encoded.items()
        if kind == "symbol":
            name, *numbers = fields
            require(min(map(_integer, numbers)) >= 0, "a named size is negative")
            return sizes.symbol(_text(name), *numbers)
        if kind == "data":
            return as_size(self.value(fields[0]), _integer(fields[1]))
        left, right = (x if isinstance(x, Poly) else _integer(x) for x in self.attribute(fields))
        if kind == "floordiv":
            return left // right
        return {"min": sizes.minimum, "max": sizes.maximum}[kind](left, right)


def _check_format(name: Any) -> None:
    require(name == schema.FORMAT, f"its format is not {schema.FORMAT!r}")


def _check_version(version: Any) -> None:
    problem = f"it has version {version!r}, and this release reads version {schema.VERSION}"
    require(version == schema.VERSION, problem)


def _structure(encoded: Any, count: int) -> Any:
    structure = map_nested(_integer, encoded)
    require(sorted(leaves_of(structure)) == list(range(count)), "its structure misses an output")
    return structure


def _made_safe(graph: Graph) -> Graph:
    verify(graph)
    return guard(graph)


def _culprit(graph: Graph, listed: Sequence[Node]) -> str:
    """The path of the node from which on a graph fails the checks that need all of it."""

    def fails(count: int) -> bool:
        try:
            _made_safe(
                Graph(graph.inputs, tuple(y for x in graph.nodes[:count] for y in x.outputs))
            )
        except _FAULTS:
            return True
        return False

    count = bisect.bisect_left(range(len(graph.nodes)), True, key=fails)
    if count and (node := graph.nodes[count - 1]) in listed:
        return f".nodes[{listed.index(node)}]"
    return ".nodes" if count else ".inputs"


def _object(record: Any) -> dict[str, Any]:
    require(isinstance(record, dict), "it needs an object")
    return record


def _integer(number: Any) -> int:
    require(type(number) is int and -(2**63) <= number < 2**63, "it needs a 64-bit integer")
    return number


def _text(text: Any) -> str:
    require(isinstance(text, str), "it needs a string")
    return text


def _source(file: Any, line: Any, function: Any) -> Source:
    # A name in angle brackets is never opened, so a graph cannot make an error show a local file.
    return Source(f"<{_text(file)}>", _integer(line), _text(function))


def _array(dtype: dtypes.DType, shape: tuple[int, ...], data: str) -> np.ndarray:
    schema.check_shape(shape)
    content = base64.b64decode(data, validate=True)
    fits = min(shape, default=0) >= 0 and len(content) == math.prod(shape) * dtype.itemsize
    require(fits, f"{len(content)} bytes are not an array of {Type(shape, dtype)}")
    require(dtype != dtypes.BOOL or not content.strip(b"\0\1"), "a bool is neither 0 nor 1")
    return np.frombuffer(content, dtype).reshape(shape)
