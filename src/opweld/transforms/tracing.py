"""What users do to graphs: trace them from functions, decompose and differentiate them."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from opweld.errors import Unsupported
from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import DataSize, Graph, Value, nodes_behind, reject
from opweld.ir.source import current_source
from opweld.ir.spec import map_nested, type_of
from opweld.ops.primitives.pointwise import StopGradient, as_value
from opweld.ops.primitives.sources import full_like, zeros_like
from opweld.transforms import decomposition
from opweld.transforms.autodiff.backpropagation import backpropagate


def trace(function: Callable[..., Any], *examples: Any) -> Graph:
    """The graph of what `function` computes from arguments like `examples`: arrays or `Spec`s.

    It may return a value, or tuples and dicts of values. Inputs are named after its parameters.
    """
    names = _parameter_names(function, len(examples))
    inputs = [Value(type_of(x), name=name) for x, name in zip(examples, names, strict=True)]
    return graph_of(inputs, function(*inputs))


def graph_of(inputs: Sequence[Value], results: Any) -> Graph:
    """The graph from `inputs` to nested `results`."""
    outputs: list[Value] = []

    def add(result: Any) -> int:
        outputs.append(as_value(result))
        return len(outputs) - 1

    structure = map_nested(add, results)
    if not outputs:
        reject("a graph", "at least one result", results)
    if strangers := [x for x in free_values(outputs) if x not in inputs]:
        reject("a graph", "values made from its own inputs", f"{strangers[0]} from another one")
    return Graph(tuple(inputs), tuple(outputs), structure)


def free_values(outputs: Sequence[Value]) -> list[Value]:
    """The inputs that `outputs` are computed from."""
    read = [x for node in nodes_behind(outputs) for x in node.needs]
    return list(dict.fromkeys(x for x in (*read, *outputs) if x.node is None))


def to_prim(
    graph: Graph, *, only: Collection[str] | None = None, keep: Collection[str] = ()
) -> Graph:
    """Decomposes every composite op, or `only` the named ones, but none named in `keep`.

    `stop_gradient` stays, so that the result can still be differentiated.
    """
    require_graph("to_prim", graph)
    for names in (() if only is None else only, keep):
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            reject("to_prim", "a set of op names", repr(names))
    return decomposition.to_prim(graph, only=only, keep={*keep, StopGradient.name})


def vjp(graph: Graph) -> Graph:
    """The graph from the inputs, then a gradient for each output, to a tuple that holds a
    gradient for each floating input."""
    require_graph("vjp", graph)
    for output in graph.outputs:
        if any(isinstance(x, DataSize) for x in output.type.leaves):
            message = f"vjp cannot take a gradient of {output.type}, whose size depends on data"
            raise Unsupported(f"{message}; reduce that output first", current_source())
    names = _fresh_names("grad", len(graph.outputs), (x.name for x in graph.inputs))
    seeds = [Value(y.type, name=name) for y, name in zip(graph.outputs, names, strict=True)]
    targets = [x for x in graph.inputs if x.dtype in FLOATS]
    gradients = _gradients("vjp", zip(graph.outputs, seeds, strict=True), targets)
    return graph_of((*graph.inputs, *seeds), gradients)


def grad(graph: Graph, wrt: int | str | Sequence[int | str] | None = None) -> Graph:
    """The graph from the same inputs to the gradients of the one scalar output.

    `wrt` gives the inputs by position or name: one for an array, a sequence for a tuple. By
    default it is the only floating input, or else all of them.
    """
    require_graph("grad", graph)
    if [(y.shape, y.dtype in FLOATS) for y in graph.outputs] != [((), True)]:
        got = ", ".join(str(y.type) for y in graph.outputs)
        reject("grad", "a graph with one floating scalar output (vjp takes any)", got)
    if wrt is None:
        floating = [position for position, x in enumerate(graph.inputs) if x.dtype in FLOATS]
        wrt = floating[0] if len(floating) == 1 else floating
    alone = isinstance(wrt, int | str)
    keys: Any = [wrt] if alone else wrt
    seeds = [(y, full_like(y, 1)) for y in graph.outputs]
    gradients = _gradients("grad", seeds, [_floating_input(graph, key) for key in keys])
    return graph_of(graph.inputs, gradients[0] if alone else gradients)


def require_graph(caller: str, graph: Any) -> None:
    if not isinstance(graph, Graph):
        reject(caller, "a graph, such as opweld.trace returns", type(graph).__name__)


def _gradients(
    caller: str, seeds: Iterable[tuple[Value, Value]], targets: Sequence[Value]
) -> tuple[Value, ...]:
    if not targets:
        reject(caller, "a floating-point input", "none")
    pairs = zip(backpropagate(seeds, targets), targets, strict=True)
    return tuple(zeros_like(x) if gradient is None else gradient for gradient, x in pairs)


def _floating_input(graph: Graph, key: int | str) -> Value:
    floating = {at: x for at, x in enumerate(graph.inputs) if x.dtype in FLOATS}
    for position, x in floating.items():
        if key in (position, x.name):
            return x
    choices = ", ".join(f"{position} ({x.name})" for position, x in floating.items())
    reject("grad", f"one of the floating inputs {choices}", repr(key))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    if not callable(function):
        reject("trace", "a function", type(function).__name__)
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError:
        reject("trace", f"an example for each parameter in {signature}", f"{count} examples")
    named = [name for name, position in bound.items() if isinstance(position, int)]
    return named + _fresh_names("in", count - len(named), named)


def _fresh_names(stem: str, count: int, taken: Iterable[str]) -> list[str]:
    taken = set(taken)
    candidates = (f"{stem}{number}" for number in range(count + len(taken)))
    return [name for name in candidates if name not in taken][:count]
