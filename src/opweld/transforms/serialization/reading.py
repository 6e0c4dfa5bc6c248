"""Reads a graph from JSON. Every node is built anew, so its types are inferred and not believed."""

import base64
import json
import math
from typing import Any

import numpy as np

from opweld.errors import Error, InternalError, InvalidArgument
from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Node, Type, Value, reject
from opweld.ir.graph_verifier import verify
from opweld.ir.sizes import Poly, Size
from opweld.ir.source import Source, at_source, current_source
from opweld.ir.spec import leaves_of, map_nested
from opweld.ops.control.custom import DEFINITIONS
from opweld.ops.primitives.sources import as_size
from opweld.transforms.serialization import schema
from opweld.transforms.serialization.schema import Refused, require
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
        # Given bytes, the parser skips the byte order mark that some editors add.
        return reader.graph(json.loads(text.encode() if isinstance(text, str) else text))
    except Refused as error:
        problem = str(error)
    except Error as error:
        problem = error.message
    except _MALFORMED as error:
        problem = f"it is malformed ({type(error).__name__}: {error})"
    message = f"cannot load the graph{reader.place}: {problem[:500]}"
    raise InvalidArgument(message, current_source())


class _Reader:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.classes = schema.op_classes()
        self.place = ""

    def graph(self, document: Any) -> Graph:
        is_ours = isinstance(document, dict) and document.get("format") == schema.FORMAT
        require(is_ours, f"its format is not {schema.FORMAT!r}")
        version = document["version"]
        require(
            version == schema.VERSION,
            f"it has version {version!r}, and this release reads version {schema.VERSION}",
        )
        for part in ("inputs", "nodes", "outputs"):
            limit = schema.MAX_NODES
            require(len(document[part]) <= limit, f"it has more than {limit} {part}")
        _check_nesting(document)

        inputs = tuple(map(self.input, document["inputs"]))
        self.values.extend(inputs)
        for number, record in enumerate(document["nodes"]):
            self.place = f" at node {number}"
            self.values.extend(self.node(record).outputs)
        self.place = ""
        outputs = tuple(map(self.value, document["outputs"]))
        structure = map_nested(_integer, document["structure"])
        positions = list(range(len(outputs)))
        require(sorted(leaves_of(structure)) == positions, "its structure misses an output")
        graph = Graph(inputs, outputs, structure)
        verify(graph)
        return guard(graph)

    def input(self, record: Any) -> Value:
        shape = self.attribute(record["shape"])
        require(isinstance(shape, tuple), "a shape is not a list")
        for size in shape:
            require(isinstance(size, Poly) or _integer(size) >= 0, "a size is negative")
        return Value(
            Type(shape, dtypes.as_dtype(_text(record["dtype"]))), name=_text(record["name"])
        )

    def node(self, record: Any) -> Node:
        require(record["op"] in self.classes, f"there is no op {record['op']!r}")
        attributes = {name: self.attribute(x) for name, x in record["attributes"].items()}
        op = self.classes[record["op"]](**attributes)
        schema.check_attributes(op)
        with at_source(record["source"] and _source(*record["source"])):
            node = Node(op, tuple(map(self.value, record["inputs"])))
        schema.check_primitive(node)
        for output in node.outputs:
            schema.check_shape(output.shape)
        return node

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


def _check_nesting(document: Any) -> None:
    level = [document]
    for _ in range(schema.MAX_NESTING):
        inside = (x.values() if isinstance(x, dict) else x for x in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    require(not level, f"it is nested more than {schema.MAX_NESTING} deep")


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
