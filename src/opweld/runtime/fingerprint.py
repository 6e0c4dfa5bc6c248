"""A digest of all that compiled code depends on, equal in any process for equal jobs."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweld.backends.contract import Job
from opweld.backends.cpu.target import Target
from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ir.sizes import Poly
from opweld.ir.source import Source
from opweld.runtime import cache
from opweld.transforms.decomposition import decompose
from opweld.transforms.rewriting import rewrite

_AS_WRITTEN = (int, str, float, type(None), np.generic)
_dtype_name = functools.cache(str)


class _NotPlain(Exception):
    """Code from outside the package, such as a callback, whose meaning a digest cannot hold."""


def open_foreign_ops(graph: Graph) -> Graph:
    """The graph with the ops that users define replaced by their parts."""

    def rule(node: Node) -> Value | Sequence[Value] | None:
        return None if _is_plain(node) else decompose(node)

    return graph if all(map(_is_plain, graph.nodes)) else rewrite(graph, rule)


def source_files(graph: Graph) -> list[str]:
    """The cache knows a file by its place here, since PyG's have a new name in each process."""
    nodes = (node for each in _with_bodies(graph) for node in each.nodes)
    return list(dict.fromkeys(x.file for x in map(_own_source, nodes) if x))


def _with_bodies(graph: Graph) -> list[Graph]:
    """The graph, and those of its branches and loops at any depth."""
    bodies = (x for node in graph.nodes for x in node.op.attributes.get("subgraphs", ()))
    return [graph, *(inner for x in bodies for inner in _with_bodies(x.graph))]


def _own_source(node: Node) -> Source | None:
    """A node without inputs is shared with every graph alive, and has the line of any of them."""
    return node.source if node.inputs else None


def fingerprint(job: Job, target: Target) -> str | None:
    """None if the graph holds a callback."""
    graph = job.graph
    graphs = _with_bodies(graph)
    inputs, nodes = [x for g in graphs for x in g.inputs], [x for g in graphs for x in g.nodes]
    values = (*inputs, *(y for node in nodes for y in node.outputs))
    numbers = {value: number for number, value in enumerate(values)}
    settings = [getattr(job, x.name) for x in dataclasses.fields(job) if x.name != "graph"]
    parts = [x.type for x in inputs], graph.inputs, graph.outputs, settings, target
    files = source_files(graph)

    def place(node: Node) -> object:
        source = _own_source(node)
        return source and (files.index(source.file), source.line, source.function, source.module)

    try:
        lines = [
            f"{_describe(node.op, numbers)}{[numbers[x] for x in node.inputs]}{place(node)}"
            for node in nodes
        ]
        lines.append(_describe(parts, numbers))
    except _NotPlain:
        return None
    return cache.key_of(*lines)


def _is_plain(node: Node) -> bool:
    def is_foreign(x: Any) -> bool:
        return any(map(is_foreign, x)) if isinstance(x, tuple) else callable(x)

    return _is_ours(node.op) and not is_foreign(tuple(node.op.attributes.values()))


def _is_ours(x: Any) -> bool:
    return type(x).__module__.startswith("opweld.")


def _describe(x: Any, numbers: Mapping[Value, int]) -> str:
    """Text that differs for any two values that could compile differently."""
    if isinstance(x, _AS_WRITTEN):
        return repr(x)
    if isinstance(x, tuple | list):
        return f"({','.join([_describe(item, numbers) for item in x])})"
    if isinstance(x, Op) and _is_ours(x):
        return f"{type(x)}{_describe(list(x.attributes.values()), numbers)}"
    if isinstance(x, Value) and x in numbers:
        return f"%{numbers[x]}"
    if isinstance(x, np.dtype):
        return _dtype_name(x)
    if isinstance(x, np.ndarray):
        return f"{x.dtype}{x.shape}{hashlib.sha256(x.tobytes()).hexdigest()}"
    if isinstance(x, Poly):
        return _describe(frozenset(_term(*term, numbers) for term in x.terms.items()), numbers)
    if isinstance(x, frozenset):
        return f"{{{','.join(sorted(_describe(item, numbers) for item in x))}}}"
    if isinstance(x, dict):
        return _describe(list(x.items()), numbers)
    if dataclasses.is_dataclass(x) and _is_ours(x):
        fields = [getattr(x, field.name) for field in dataclasses.fields(x)]
        return f"{type(x).__module__}.{type(x).__name__}{_describe(fields, numbers)}"
    raise _NotPlain


def _term(atoms: Sequence[Any], scale: int, numbers: Mapping[Value, int]) -> str:
    return "*".join([str(scale), *sorted(_describe(atom, numbers) for atom in atoms)])
