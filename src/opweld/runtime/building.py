"""`build` and `interpret`."""

from typing import Any

from opweld.ir.graph import Graph, reject
from opweld.options import Options
from opweld.runtime.backends import CPU, device_name
from opweld.runtime.functions import CompiledGraph, InterpretedGraph
from opweld.runtime.gpu_functions import GpuGraph
from opweld.transforms.tracing import require_graph


def build(graph: Graph, *, options: Options | None = None, device: Any = CPU) -> CompiledGraph:
    """Compiles a graph into a function on arrays: NumPy's, or on a GPU any with DLPack."""
    require_graph("build", graph)
    if not isinstance(options, Options | None):
        reject("build", "an opweld.Options", type(options).__name__)
    kind = CompiledGraph if (name := device_name(device)) == CPU else GpuGraph
    return kind(graph, options or Options(), name)


def interpret(graph: Graph) -> InterpretedGraph:
    """A function on arrays that runs each op of a graph through its NumPy reference."""
    require_graph("interpret", graph)
    return InterpretedGraph(graph)
