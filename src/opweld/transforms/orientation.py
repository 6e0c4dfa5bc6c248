"""Computes a product the other way round where its result is wanted transposed."""

from opweld.ir import sizes
from opweld.ir.graph import Graph, Node, Value
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.views import Transpose, swap_axes
from opweld.transforms.costs import Costs
from opweld.transforms.rewriting import rewrite_nodes


def turn_products(graph: Graph, costs: Costs) -> Graph:
    """Transposes the operands instead of an output, if that is faster. The bits stay the same."""
    uses = graph.uses()
    chosen = {
        y.node
        for y in graph.outputs
        if y.node and _pays_to_turn(y, costs) and uses[y.operands[0]] == 1
    }
    return rewrite_nodes(graph, chosen, _turned) if chosen else graph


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


def _turned(transpose: Node) -> Value:
    (product,) = transpose.inputs
    assert product.op is not None
    a, b = product.operands
    turned: Value = product.op(swap_axes(b), swap_axes(a))
    return turned
