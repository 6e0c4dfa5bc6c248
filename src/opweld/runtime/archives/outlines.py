"""What a call needs to know of a saved graph.

Reading and checking a graph takes the whole compiler, and longer than many calls. So the outcome is
cached, and a later process gets to its first result without either.
"""

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opweld.errors import require
from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, SizeCondition, Type, Value
from opweld.ir.sizes import Size, Symbol
from opweld.ir.source import Source
from opweld.runtime.signature import Signature


@dataclass(frozen=True)
class Outline:
    """`signature` takes the arguments, and `others` are the inputs after those."""

    signature: Signature
    others: Sequence[Value]
    structure: Any
    output_count: int


def outline_of(graph: Graph, count: int) -> Outline:
    signature, others = (
        Signature.of(Graph(graph.inputs[:count], graph.outputs)),
        graph.inputs[count:],
    )
    require(graph.structure.keys() == {"result", "state"}, "a graph is not that of a step")
    require(not any(x.type.leaves for x in others), "the shape of some state is not fixed")
    types = {x.name: x.type for x in others}
    for name, output in graph.structure["state"].items():
        fits = graph.outputs[output].type == types[name]
        require(fits, f"the new {name} is of another type than the old")
    return Outline(signature, others, graph.structure, len(graph.outputs))


def to_bytes(outline: Outline) -> bytes:
    symbols = outline.signature.symbols

    def size(x: Size) -> str:
        return sizes.to_text(x, lambda symbol: f"symbols[{symbols.index(symbol)}]")

    def values(some: Sequence[Value]) -> object:
        return [(x.name, x.dtype.name, list(map(size, x.shape))) for x in some]

    conditions = [
        (size(x.excess), x.message, x.source and dataclasses.astuple(x.source))
        for x in outline.signature.conditions
    ]
    inputs = values(outline.signature.inputs), values(outline.others)
    named = [(x.name, x.typical, x.least) for x in symbols]
    return ascii((named, inputs, conditions, outline.structure, outline.output_count)).encode()


def from_bytes(content: bytes) -> Outline:
    named, inputs, conditions, structure, output_count = ast.literal_eval(content.decode())
    known = {"symbols": [Symbol(*x).size for x in named], **sizes.ON_SIZES}

    def size(text: str) -> Size:
        # The text is of our own writing, and holds only numbers.
        return int(text) if text.isdecimal() else eval(text, known)

    arguments, others = (
        [
            Value(Type(tuple(map(size, shape)), dtypes.BY_NAME[x]), name=name)
            for name, x, shape in some
        ]
        for some in inputs
    )
    needs = [
        SizeCondition(size(x), text, source and Source(*source)) for x, text, source in conditions
    ]
    return Outline(Signature(arguments, needs), others, structure, output_count)
