"""Writes a graph as JSON. Values are numbered: the inputs first, then each node's outputs."""

import base64
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from opweld.errors import Unsupported
from opweld.ir.graph import DataSize, Graph, Node, Value
from opweld.ir.sizes import Atom, Binary, Poly, Symbol
from opweld.ir.source import current_source
from opweld.ir.spec import structure_of
from opweld.ops.control.custom import OpDefinition
from opweld.transforms.serialization import schema
from opweld.transforms.tracing import require_graph

Numbers = Mapping[Value, int]


def to_json(graph: Graph) -> str:
    """The graph as text that `from_json` reads, in this release and later ones."""
    require_graph("to_json", graph)
    values = (*graph.inputs, *(y for node in graph.nodes for y in node.outputs))
    numbers = {value: number for number, value in enumerate(values)}
    known = schema.op_classes()
    for node in graph.nodes:
        if known.get(type(node.op).__name__) is not type(node.op):
            message = f"{node.op.title} is not an op that a saved graph can hold"
            raise Unsupported(message, node.source)
    document = {
        "format": schema.FORMAT,
        "version": schema.VERSION,
        "inputs": [
            {"name": x.name, "shape": _encode(x.shape, numbers), "dtype": x.dtype.name}
            for x in graph.inputs
        ],
        "nodes": [_node(node, numbers) for node in graph.nodes],
        "outputs": [numbers[output] for output in graph.outputs],
        "structure": _checked_structure(structure_of(graph)),
    }
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    if len(text) > schema.MAX_CHARACTERS or len(graph.nodes) > schema.MAX_NODES:
        limits = f"{schema.MAX_NODES} nodes and {schema.MAX_CHARACTERS} characters"
        message = f"a saved graph is limited to {limits}; pass large arrays as inputs"
        raise Unsupported(message, current_source())
    return text


def _checked_structure(structure: Any) -> Any:
    if isinstance(structure, dict):
        if keys := [key for key in structure if not isinstance(key, str)]:
            message = f"to_json needs results that are named by strings, got {keys[0]!r}"
            raise Unsupported(message, current_source())
        return {key: _checked_structure(item) for key, item in structure.items()}
    return list(map(_checked_structure, structure)) if isinstance(structure, tuple) else structure


def _node(node: Node, numbers: Numbers) -> dict[str, Any]:
    source = node.source
    return {
        "op": type(node.op).__name__,
        "inputs": [numbers[x] for x in node.inputs],
        "attributes": {name: _encode(x, numbers) for name, x in node.op.attributes.items()},
        "source": source
        and [os.path.basename(source.file).strip("<>"), source.line, source.function],
    }


def _encode(attribute: Any, numbers: Numbers) -> Any:
    """Plain JSON where there is such a value, else an object whose one key gives the kind."""
    if isinstance(attribute, np.generic):
        attribute = attribute.item()
    if isinstance(attribute, float) and not math.isfinite(attribute):
        return {"float": str(attribute)}
    if isinstance(attribute, bool | int | float | str | None):
        return attribute
    if isinstance(attribute, tuple):
        return [_encode(item, numbers) for item in attribute]
    if isinstance(attribute, np.dtype):
        return {"dtype": attribute.name}
    if isinstance(attribute, Poly):
        terms = attribute.terms.items()
        return {"size": [[scale, *(_atom(x, numbers) for x in atoms)] for atoms, scale in terms]}
    if isinstance(attribute, np.ndarray):
        data = base64.b64encode(attribute.tobytes()).decode()
        return {"array": [attribute.dtype.name, attribute.shape, data]}
    if isinstance(attribute, OpDefinition):
        return {"definition": attribute.name}
    raise Unsupported(f"to_json cannot save a {type(attribute).__name__}", current_source())


def _atom(atom: Atom, numbers: Numbers) -> dict[str, Any]:
    if isinstance(atom, Symbol):
        return {"symbol": [atom.name, atom.typical, atom.least]}
    if isinstance(atom, DataSize):
        return {"data": [numbers[atom.value], atom.typical]}
    assert isinstance(atom, Binary), "loop variables never appear in a graph"
    return {atom.function: _encode((atom.left, atom.right), numbers)}
