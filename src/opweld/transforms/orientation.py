"""Computes a product the other way round where its result is wanted transposed, or fills more lanes."""

from opweld.ir import sizes
from opweld.ir.graph import Graph, Node, Value
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.views import Transpose, swap_axes
from opweld.transforms.costs import Costs
from opweld.transforms.rewriting import rewrite_nodes

# A turned gradient must take less than this share of the time, since its update reads it across.
_CLEAR_GAIN = 0.85


def turn_products(graph: Graph, costs: Costs) -> Graph:
    """Transposes the operands instead of an output, if that is faster. The bits stay the same."""
    uses = graph.uses()
    chosen = {
        y.node
        for y in graph.outputs
        if y.node and _pays_to_turn(y, costs) and uses[y.operands[0]] == 1
    }
    graph = rewrite_nodes(graph, chosen, lambda x: _turned(*x.inputs)) if chosen else graph
    chosen = {node for node in graph.nodes if _wastes_lanes(node, costs)}
    return (
        rewrite_nodes(graph, chosen, lambda x: swap_axes(_turned(*x.outputs))) if chosen else graph
    )


def _wastes_lanes(node: Node, costs: Costs) -> bool:
    """Whether it is a weight's gradient, whose operands serve either side, with the worse in the lanes.

    The layout of a result sets the order of later sums, so only fixed sizes may decide.
    """
    if type(node.op) is not Matmul or node.outputs[0].ndim != 2:
        return False
    (a, b), (rows, columns) = node.inputs, node.outputs[0].shape
    if not isinstance(a.op, Transpose) or isinstance(b.op, Transpose):
        return False
    if not isinstance(rows, int) or not isinstance(columns, int):
        return False
    return costs.product(columns, 1, rows) < _CLEAR_GAIN * costs.product(rows, 1, columns)


def _pays_to_turn(result: Value, costs: Costs) -> bool:
    if not isinstance(result.op, Transpose):
        return False
    (product,) = result.operands
    if not isinstance(product.op, Matmul) or result is not swap_axes(product):
        return False
    rows, columns = map(sizes.estimate, product.shape[-2:])
    terms = sizes.estimate(product.operands[0].shape[-1])
    as_written = costs.product(rows, terms, columns) + costs.transpose(rows * columns)
    return (
        costs.product(columns, terms, rows) + costs.transpose(terms * (rows + columns)) < as_written
    )


def _turned(product: Value) -> Value:
    """The transpose of a product."""
    assert product.op is not None
    a, b = product.operands
    turned: Value = product.op(swap_axes(b), swap_axes(a))
    return turned
