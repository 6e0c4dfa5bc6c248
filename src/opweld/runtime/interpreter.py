"""Runs a graph op by op through each op's NumPy reference."""

from collections.abc import Mapping, Sequence

import numpy as np

from opweld.ir.graph import DataSize, Graph, Value, run_reference
from opweld.ir.sizes import Atom
from opweld.ir.source import at_source


def run_graph(
    graph: Graph, arrays: Sequence[np.ndarray], sizes: Mapping[Atom, int]
) -> list[np.ndarray]:
    """The graph's outputs. They may share memory with `arrays`."""
    values: dict[Value, np.ndarray] = dict(zip(graph.inputs, arrays, strict=True))
    known = dict(sizes)
    for node in graph.nodes:
        for leaf in node.op.leaves:
            if isinstance(leaf, DataSize):
                known[leaf] = int(values[leaf.value])
        with at_source(node.source):
            results = run_reference(node, [values[x] for x in node.inputs], known)
        values.update(zip(node.outputs, results, strict=True))
    return [values[output] for output in graph.outputs]
