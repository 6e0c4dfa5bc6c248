"""Graphs that an op runs for itself, such as the branches of a `cond`."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.errors import Unsupported
from opweld.ir import sizes
from opweld.ir.dtypes import INT64
from opweld.ir.graph import DataSize, Form, Graph, Type, Value, as_tuple, leaves_in, nodes_behind
from opweld.ir.interning import cached
from opweld.ir.sizes import Atom, Shape, Size, Symbol
from opweld.ir.source import current_source
from opweld.ops.control.nested import Nesting
from opweld.ops.primitives.sources import full, zeros_like
from opweld.runtime.driver import Driver
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.rewriting import replay

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Subgraph:
    """A graph that is compiled by itself if Python has to run it."""

    graph: Graph
    symbols: tuple[Symbol, ...]

    def __repr__(self) -> str:
        return f"<{len(self.graph.nodes)} ops>"

    @cached
    def driver(self) -> Driver:
        return Driver(self.graph, symbols=self.symbols)

    def run(self, arrays: Sequence[np.ndarray], extents: Sequence[Size]) -> list[np.ndarray]:
        dense = [np.asarray(x, order="C") for x in arrays]
        values = tuple(map(sizes.estimate, extents))
        return self.driver.run([x.ctypes.data for x in dense], values)

    def giving(self, positions: Sequence[int]) -> Graph:
        return Graph(self.graph.inputs, tuple(self.graph.outputs[at] for at in positions))

    def gradients(self, used: Sequence[int]) -> tuple[tuple[Value, ...], list[Value | None]]:
        """The inputs and one more for the gradient of each `used` output; each input's gradient."""
        outputs = [self.graph.outputs[position] for position in used]
        grads = [Value(y.type) for y in outputs]
        found = backpropagate(zip(outputs, grads, strict=True), self.graph.inputs)
        return (*self.graph.inputs, *grads), found

    def pullback(self, used: Sequence[int], wanted: Sequence[int]) -> "Subgraph":
        """From the inputs, then the gradients of `used` outputs, to those of `wanted` inputs."""
        inputs, found = self.gradients(used)
        outputs = (zeros_like(inputs[i]) if (g := found[i]) is None else g for i in wanted)
        return Subgraph(Graph(inputs, tuple(outputs)), self.symbols)


@dataclass(frozen=True)
class ControlFlow(Nesting):
    """`extents` gives the value of each symbol of the subgraphs."""

    subgraphs: tuple[Subgraph, ...]
    extents: Shape
    types: tuple[Type, ...]
    form = Form.HOST

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return self.types


@dataclass(frozen=True)
class SequenceLoop(ControlFlow):
    """Its inputs are the first values of the `states`, the `sequences`, and what all rounds share."""

    states: int
    sequences: int

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        count, end = self.states, self.states + self.sequences
        return inputs[:count], inputs[count:end], inputs[end:]


def reached(subgraphs: Sequence[Subgraph], used: Sequence[int]) -> list[int]:
    """The inputs that get a gradient from the `used` outputs of any of the subgraphs."""
    found = (enumerate(subgraph.gradients(used)[1]) for subgraph in subgraphs)
    return sorted({position for grads in found for position, grad in grads if grad is not None})


def placed(results: Value | Sequence[Value], at: Sequence[int], count: int) -> list[Value | None]:
    found = dict(zip(at, as_tuple(results), strict=True))
    return [found.get(position) for position in range(count)]


@dataclass(frozen=True)
class Closure:
    """Subgraphs that take some parameters and then `captured`, with `extents` as their symbols."""

    subgraphs: list[Subgraph]
    captured: list[Value]
    extents: tuple[Size, ...]


def close_over(
    results: Sequence[Sequence[Value]],
    parameters: Sequence[Value],
    outside: Collection[Value],
    outer_sizes: Collection[Atom],
) -> Closure:
    """A subgraph for each list of results. It holds all the work that is not `outside`."""
    outputs = list(itertools.chain(*results))
    counts = {leaf.value for leaf in outer_sizes if isinstance(leaf, DataSize)}
    known = {*parameters, *outside, *counts}
    nodes = nodes_behind(outputs, known)
    read = dict.fromkeys([*(x for node in nodes for x in node.inputs), *outputs])
    captured = [x for x in read if (x in known or not x.node) and x not in parameters]

    given = [*parameters, *captured]
    leaves = {leaf for node in nodes for leaf in node.op.leaves} | leaves_in(given)
    passed = [x for x in leaves if not isinstance(x, DataSize) or x in outer_sizes]
    passed.sort(key=lambda leaf: leaf.serial)
    if not leaves_in(outputs) <= set(passed):
        message = "a branch or loop cannot return a size that depends on its own data; use a mask"
        raise Unsupported(message, current_source())
    symbols = tuple(map(_symbol_for, passed))
    renamed: dict[Atom, Size] = {x: y.size for x, y in zip(passed, symbols, strict=True)}
    inputs = tuple(Value(x.type.with_sizes(renamed)) for x in given)
    new = {x.value: full((), renamed[x], INT64) for x in passed if isinstance(x, DataSize)}
    new.update(zip(given, inputs, strict=True))
    graphs = (Graph(inputs, replay(values, new, sizes=renamed)) for values in results)
    return Closure([Subgraph(x, symbols) for x in graphs], captured, tuple(x.size for x in passed))


def _symbol_for(leaf: Atom) -> Symbol:
    return leaf if isinstance(leaf, Symbol) else Symbol(f"n{leaf.serial}", leaf.estimate(), 0)
