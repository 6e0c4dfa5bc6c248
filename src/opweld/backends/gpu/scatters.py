"""Rewrites scatters so that no two threads write different values to one place.

Then none needs an atomic or a serial loop, and each gives the same bits on every run.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.dtypes import INT32, INT64
from opweld.ir.graph import Form, Graph, Node, Op, Type, Value
from opweld.ops.primitives.indexing import ScatterReduce, SetRows, Take, along_axis
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.sources import iota
from opweld.ops.primitives.views import inverse_order, reshape, transpose
from opweld.transforms.costs import Costs
from opweld.transforms.indexing.edge_order import as_int32
from opweld.transforms.indexing.segments import sort_scatters
from opweld.transforms.rewriting import rewrite_nodes


@dataclass(frozen=True)
class LastEqual(Op):
    """For each of a flat list of keys, the position of the last key that equals it."""

    name = "last_equal"
    form = Form.ROUTINE

    def infer(self, keys: Type) -> Type:
        return Type(keys.shape, INT32)


def parallelize_scatters(graph: Graph, costs: Costs, updates: Mapping[int, int]) -> Graph:
    graph = rewrite_nodes(graph, {x for x in graph.nodes if _may_collide(x)}, _by_rows)
    in_place = {
        y.node
        for at, target in updates.items()
        if (y := graph.outputs[at]).operands[:1] == (graph.inputs[target],)
    }
    direct = {
        node
        for node in graph.nodes
        if _may_collide(node) and (node in in_place or node.op.attributes["kind"] == "set")
    }
    return sort_scatters(rewrite_nodes(graph, direct, _agreeing), costs, None, for_gpu=True)


def _may_collide(node: Node) -> bool:
    if not isinstance(node.op, ScatterReduce) or isinstance(node.op, SetRows):
        return False
    base, index, source = node.inputs
    return index.shape[node.op.axis] != 1 and 0 not in (*base.shape, *source.shape)


def _by_rows(node: Node) -> Value:
    """The axes that the index varies along become one, so that it picks whole rows."""
    assert isinstance(node.op, ScatterReduce)
    (base, index, source), axis = node.inputs, node.op.axis
    varying = [at for at, size in enumerate(index.shape) if size != 1]
    if varying == [axis]:
        return node.outputs[0]
    rest = [at for at in range(base.ndim) if at not in varying]
    keys: Value | int = 0
    for at in varying:
        own = index if at == axis else along_axis(iota(base.shape[at]), at, base.ndim)
        keys = cast(own, INT64) + keys * base.shape[at]
    assert isinstance(keys, Value)

    def rows(x: Value) -> Value:
        shape = (sizes.product(x.shape[at] for at in part) for part in (varying, rest))
        return reshape(transpose(x, varying + rest), tuple(shape))

    result = ScatterReduce(node.op.kind, 0)(rows(base), rows(keys), rows(source))
    result = reshape(result, tuple(base.shape[at] for at in varying + rest))
    return transpose(result, inverse_order(varying + rest))


def _agreeing(node: Node) -> Value:
    """All who name a row write its final value. The cost does not grow with the rows left alone."""
    assert isinstance(node.op, ScatterReduce)
    (base, index, source), axis = node.inputs, node.op.axis
    last = along_axis(LastEqual()(as_int32(index, base.shape[axis])), axis, base.ndim)
    if node.op.kind != "set":
        source = node.op(Take(axis)(base, index), last, source)
    return ScatterReduce("set", axis)(base, index, Take(axis)(source, last))
