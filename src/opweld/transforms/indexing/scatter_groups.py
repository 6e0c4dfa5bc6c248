"""Makes one op of like scatters."""

from collections import defaultdict

from opweld.ir.graph import Graph, Node, Value
from opweld.ir.source import at_source
from opweld.ops.indexing.grouped_scatter import GroupedScatter
from opweld.ops.primitives.indexing import ScatterReduce
from opweld.transforms.log import RewriteLog
from opweld.transforms.rewriting import remake


def group_scatters(graph: Graph, log: RewriteLog) -> Graph:
    """Makes one op of scatters that have the same reduction, axis and types, and are independent.

    Scatters are independent if equally many others stand on the longest way to each of them.
    """
    depth: dict[Node, int] = {}
    like: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        before = (x.node for x in node.needs if x.node)
        depth[node] = max((depth[n] + _is_scatter(n) for n in before), default=0)
        if _is_scatter(node):
            like[depth[node], node.op, *(x.type for x in node.inputs)].append(node)
    groups = {node: group for group in like.values() if len(group) > 1 for node in group}
    if not groups:
        return graph

    new: dict[Value, Value] = {}
    for node in sorted(graph.nodes, key=lambda node: (depth[node], _is_scatter(node))):
        if node.outputs[0] in new:
            continue
        with at_source(node.source):
            if node in groups:
                op = GroupedScatter(**node.op.attributes, group=len(groups[node]))
                results = op(*(new.get(x, x) for member in groups[node] for x in member.inputs))
                new.update(
                    zip((member.outputs[0] for member in groups[node]), results, strict=True)
                )
                log.note("group_scatters", node.source)
            else:
                new.update(zip(node.outputs, remake(node, new, {}).outputs, strict=True))
    return graph.with_new(new)


def _is_scatter(node: Node) -> bool:
    return type(node.op) is ScatterReduce
