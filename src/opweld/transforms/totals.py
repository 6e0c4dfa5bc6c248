"""Lets a total, such as a loss, join the kernel of the norm or softmax before it."""

from opweld.ir.graph import Form, Graph, Node, Value
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.views import Broadcast, Reshape, Transpose
from opweld.transforms.rewriting import rewrite


def split_totals(graph: Graph) -> Graph:
    """Reduces a whole tensor first along the axes of the statistics that it was made with.

    Those are the inner loops of the kernel that makes the tensor.
    """
    statistics: set[Value] = set()
    spread_along: dict[Value, tuple[int, ...]] = {}

    def rule(node: Node) -> Value | None:
        op, result = node.op, node.outputs[0]
        known = [spread_along[x] for x in node.inputs if x in spread_along]
        keeps_statistics = op.form is Form.POINTWISE or isinstance(op, Reshape)
        if isinstance(op, Reduce):
            statistics.add(result)
            whole = all(size == 1 for size in result.shape) and op.kind != "deviation"
            if whole and known and (rest := tuple(a for a in op.axes if a not in known[0])):
                return Reduce(op.kind, rest)(Reduce(op.kind, known[0])(node.inputs[0]))
        elif isinstance(op, Broadcast) and node.inputs[0] in statistics:
            pairs = enumerate(zip(node.inputs[0].shape, op.shape, strict=True))
            spread_along[result] = tuple(axis for axis, (old, new) in pairs if old != new)
        elif op.form is Form.POINTWISE and known:
            spread_along[result] = min(known, key=len)
        elif isinstance(op, Transpose) and known:
            spread_along[result] = tuple(sorted(map(op.axes.index, known[0])))
        elif keeps_statistics and not statistics.isdisjoint(node.inputs):
            statistics.add(result)
        return None

    return rewrite(graph, rule)
