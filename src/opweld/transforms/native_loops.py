"""Takes a recurrent layer's loop away from Python, where a thread can keep its rows to the end."""

from collections.abc import Callable

from opweld.ir import sizes
from opweld.ir.graph import Form, Graph, Node, Type, Value, as_tuple
from opweld.ops.control.steps import Repeating, Steps
from opweld.ops.primitives.sources import Constant
from opweld.ops.primitives.views import narrow
from opweld.transforms.rewriting import rewrite_nodes, specialise

# With this many rows, a thread's share of them hides its reading of any weights.
_MANY_ROWS = 64


def compile_loops(graph: Graph, prepare: Callable[[Graph], Graph], most_bytes: int) -> Graph:
    """A loop with few rows and over `most_bytes` of weights stays: its threads share each step.

    Either way the bits are the same.
    """

    def as_steps(node: Node) -> list[Value]:
        op, results = node.op, list(node.outputs)
        assert isinstance(op, Repeating)
        (step, rows), shared = op.step(), node.inputs[op.states + op.sequences :]
        kept = [at for at in range(len(results)) if at < op.states or (op, at) in used]
        weights = sum(sizes.estimate(sizes.product(x.shape)) * x.dtype.itemsize for x in shared)
        if weights > most_bytes and sizes.estimate(results[0].shape[1]) < _MANY_ROWS:
            return results
        # All steps use a weight, so laying it out pays as it does for many rows.
        many = sizes.Symbol("step rows", _MANY_ROWS, 1)
        step = Graph(step.inputs, tuple(step.outputs[at] for at in kept))
        step = prepare(specialise(step, {rows: many.size}))
        if any(
            x.op.form in (Form.HOST, Form.ROUTINE) or isinstance(x.op, Constant) for x in step.nodes
        ):
            return results
        stacks = (results[at] for at in kept)
        types = tuple(Type((y.shape[0] + 1, *y.shape[1:]), y.dtype) for y in stacks)
        found = as_tuple(Steps(step, many, op.states, op.sequences, types)(*node.inputs))
        for at, y in zip(kept, found, strict=True):
            results[at] = narrow(y, 0, 1, y.shape[0] - 1)
        return results

    chosen = {node for node in graph.nodes if isinstance(node.op, Repeating)}
    if not chosen:
        return graph
    uses = graph.uses()
    used = {(node.op, at) for node in chosen for at, y in enumerate(node.outputs) if uses[y]}
    return rewrite_nodes(graph, chosen, as_steps)
