"""Replaces composite ops by primitives."""

from collections.abc import Collection, Sequence

from opweld.ir.graph import Graph, Node, Value
from opweld.transforms.rewriting import rewrite


def decompose(node: Node) -> Value | Sequence[Value] | None:
    return node.op.decompose(*node.inputs) if node.op.form is None else None


def to_prim(
    graph: Graph, *, only: Collection[str] | None = None, keep: Collection[str] = ()
) -> Graph:
    """Decomposes every composite, or `only` the named ones, but none named in `keep`."""

    def chosen(node: Node) -> Value | Sequence[Value] | None:
        wanted = node.op.name not in keep and (only is None or node.op.name in only)
        return decompose(node) if wanted else None

    return graph if all(node.op.form for node in graph.nodes) else rewrite(graph, chosen)
