"""Checks what a node cannot check alone when it is made."""

from collections.abc import Collection

from opweld.errors import InternalError
from opweld.ir import sizes
from opweld.ir.dtypes import INT64
from opweld.ir.graph import DataSize, Graph, Type, leaves_in


def verify(graph: Graph, *, primitive: bool = False, given: Collection[sizes.Symbol] = ()) -> None:
    """Raises unless every value and size is defined, and with `primitive`, no composite is left."""
    if len(set(graph.inputs)) != len(graph.inputs) or any(x.node for x in graph.inputs):
        raise InternalError("a graph's inputs must be distinct values that no node computes")
    defined = set(graph.inputs)
    symbols = leaves_in(graph.inputs).union(given)
    for node in graph.nodes:
        for value in node.needs:
            if value not in defined:
                raise InternalError(f"{node.op.name} reads {value}, which is not in the graph")
        for leaf in node.op.leaves:
            if isinstance(leaf, DataSize):
                if leaf.value.type != Type((), INT64):
                    raise InternalError(f"{node.op.name} takes a size from {leaf.value}")
            elif leaf not in symbols:
                raise InternalError(f"{node.op.name} uses the size {leaf}, which no input has")
        if primitive and node.op.form is None:
            raise InternalError(f"{node.op.name} is not a primitive")
        defined.update(node.outputs)
    if missing := [value for value in graph.outputs if value not in defined]:
        raise InternalError(f"the graph returns {missing[0]}, which it does not compute")
