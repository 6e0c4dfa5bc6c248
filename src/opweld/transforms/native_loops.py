"""Takes branches and loops away from Python, unless their bodies need it."""

from collections.abc import Callable, Container
from dataclasses import replace

from opweld.ir import sizes
from opweld.ir.graph import DataSize, Form, Graph, Node, Type, Value, as_tuple
from opweld.ops.control.nested import Nesting
from opweld.ops.control.steps import FEWEST_ROWS, Repeating, Steps
from opweld.ops.primitives.sources import Constant, Full
from opweld.ops.primitives.views import Concat, Slice, expand_dims, narrow
from opweld.transforms.rewriting import rewrite_nodes, specialise

# With this many rows, a thread's share of them hides its reading of any weights.
_MANY_ROWS = 64
# From a body to the primitives that the scheduler takes.
Prepare = Callable[[Graph], Graph]


def compile_loops(graph: Graph, prepare: Prepare, cache_bytes: int | None) -> Graph:
    """A recurrent layer becomes one kernel, in which a thread keeps its rows to the end.

    With few rows, and weights that outgrow a core's `cache_bytes`, it is a loop like any other, whose
    threads share each step. Either way the bits are the same. A GPU gives None, since it has only the
    first way.
    """

    def rule(node: Node) -> list[Value]:
        if node.op == Concat(0):
            return [_delayed(node)]
        wanted, found = next(used), None
        repeats = isinstance(node.op, Repeating)
        if cache_bytes is None:
            found = _as_steps(node, wanted, prepare, 1) if repeats else None
        else:
            if repeats and not _needs_all_threads(node, cache_bytes):
                # All steps use a weight, so laying it out pays as it does for many rows.
                found = _as_steps(node, wanted, prepare, _MANY_ROWS)
            found = found or _as_nested(node, wanted, prepare)
        return [(found or {}).get(at, y) for at, y in enumerate(node.outputs)]

    chosen = [node for node in graph.nodes if isinstance(node.op, Nesting)]
    if not chosen:
        return graph
    uses = graph.uses()
    # The rule meets the nodes in this order, but anew: their inputs and sizes may have changed.
    used = ({at for at, y in enumerate(node.outputs) if uses[y]} for node in chosen)
    joins = (node for node in graph.nodes if node.op == Concat(0) and len(node.inputs) == 2)
    return rewrite_nodes(graph, {*chosen, *joins}, rule)


def _needs_all_threads(node: Node, cache_bytes: int) -> bool:
    op = node.op
    assert isinstance(op, Repeating)
    shared, count = (
        node.inputs[op.states + op.sequences :],
        sizes.estimate(node.outputs[0].shape[1]),
    )
    weights = sum(sizes.estimate(sizes.product(x.shape)) * x.dtype.itemsize for x in shared)
    crowds_one_core = count <= FEWEST_ROWS and weights >= cache_bytes
    return crowds_one_core or count < _MANY_ROWS and weights > 4 * cache_bytes


def _as_steps(
    node: Node, used: Container[int], prepare: Prepare, likely_rows: int
) -> dict[int, Value] | None:
    op, results = node.op, node.outputs
    assert isinstance(op, Repeating)
    (step, rows), shared = op.step(), node.inputs[op.states + op.sequences :]
    kept = [at for at in range(len(results)) if at < op.states or at in used]
    many = sizes.Symbol("step rows", likely_rows, 1)
    step = Graph(step.inputs, tuple(step.outputs[at] for at in kept))
    step = prepare(specialise(step, {rows: many.size}))
    whole = Form.HOST, Form.ROUTINE, Form.CONTROL
    if any(x.op.form in whole or isinstance(x.op, Constant) for x in step.nodes):
        return None
    stacks = (results[at] for at in kept)
    types = tuple(Type((y.shape[0] + 1, *y.shape[1:]), y.dtype) for y in stacks)
    walked = list(map(_walk, node.inputs[op.states :][: op.sequences]))
    loop = Steps(step, many, op.states, tuple(x[1:] for x in walked), types)
    found = as_tuple(loop(*node.inputs[: op.states], *(x[0] for x in walked), *shared))
    return {at: narrow(y, 0, 1, y.shape[0] - 1) for at, y in zip(kept, found, strict=True)}


def _walk(x: Value) -> tuple[Value, sizes.Size, int]:
    """What a sequence is cut from, where it starts there and its pace. So it needs no copy."""
    if isinstance(x.op, Full):
        return narrow(x, 0, 0, 1), 0, 0
    if isinstance(x.op, Slice) and x.op.axis == 0:
        if 2 * sizes.estimate(x.shape[0]) < sizes.estimate(x.operands[0].shape[0]):
            return x, 0, 1  # The whole would take longer to compute than the part to copy.
        whole, start, pace = _walk(x.operands[0])
        return whole, start + pace * x.op.start, pace * x.op.step
    return x, 0, 1


def _delayed(node: Node) -> Value:
    """The states before each step need no joining, since a loop's stack starts with the first."""
    (first, later), (whole,) = node.inputs, node.outputs
    stack, *walk = _walk(later)
    if stack.node and isinstance(stack.op, Steps) and walk == [1, 1]:
        at = stack.node.outputs.index(stack)
        if at < stack.op.states and first is expand_dims(stack.operands[at], 0):
            return narrow(stack, 0, 0, whole.shape[0])
    return whole


def _as_nested(node: Node, used: Container[int], prepare: Prepare) -> dict[int, Value] | None:
    assert isinstance(node.op, Nesting)
    op, positions = node.op.nested(used)
    pairs = zip(op.symbols, op.extents, strict=True)
    fixed: dict[sizes.Atom, sizes.Size] = {x: n for x, n in pairs if isinstance(n, int)}
    bodies = tuple(prepare(specialise(body, fixed)) for body in op.bodies)
    if any(_needs_python(x) for body in bodies for x in body.nodes):
        return None
    found = zip(positions, as_tuple(replace(op, bodies=bodies)(*node.inputs)), strict=True)
    return {at: y for at, y in found if at is not None}


def _needs_python(node: Node) -> bool:
    """Only Python can allocate for a size that depends on data."""
    return node.op.form is Form.HOST or any(isinstance(x, DataSize) for x in node.op.leaves)
