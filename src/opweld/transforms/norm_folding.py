"""Folds a batch norm whose statistics are frozen into the convolution in front of it."""

from collections.abc import Collection

from opweld.ir.dtypes import HALVES
from opweld.ir.graph import Form, Graph, Node, Value
from opweld.ops.nn.convolutions import Convolution
from opweld.ops.nn.normalization import NormalizeByStatistics
from opweld.ops.nn.sliding import channels_first
from opweld.ops.primitives.pointwise import Pointwise, cast
from opweld.ops.primitives.views import Broadcast, reshape
from opweld.transforms.log import RewriteLog
from opweld.transforms.rewriting import rewrite_nodes


def fold_batch_norms(graph: Graph, constants: Collection[int], log: RewriteLog) -> Graph:
    """`constants` lists the inputs that never change. The new weights depend only on those, so
    the scheduler computes them once."""
    if not constants:
        return graph
    frozen = {graph.inputs[at] for at in constants}
    uses = graph.uses()
    chosen = set()
    for node in graph.nodes:
        if node.op.form is not Form.HOST and frozen.issuperset(node.needs):
            frozen.update(node.outputs)
        elif (chain := _chain(node)) and all(uses[x] == 1 for x in chain):
            weight = chain[-1].operands[_weight_position(chain[-1])]
            if frozen.issuperset([weight, *node.inputs[1:]]):
                chosen.add(node)
                log.note("fold_batch_norm", node.source)
    return rewrite_nodes(graph, chosen, _folded) if chosen else graph


def _chain(node: Node) -> list[Value]:
    """The values from a norm's input back to a convolution, if only a bias stands between."""
    if not isinstance(node.op, NormalizeByStatistics):
        return []
    x, mean = node.inputs[:2]
    # Scaled weights would be rounded to half precision a second time.
    if x.dtype in HALVES or x.ndim < 3 or len(x.operands) != 1:
        return []
    chain = [x, x.operands[0]]
    by_channel = (1,) * (x.ndim - mean.ndim) + mean.shape == (1, x.shape[1], *[1] * (x.ndim - 2))
    if not by_channel or chain[1].ndim != x.ndim or channels_first(chain[1]) is not x:
        return []
    if _bias(chain[1]) is not None:
        chain.append(chain[1].operands[0])
    op = chain[-1].op
    return chain if isinstance(op, Convolution) and op.result != "weight" else []


def _bias(x: Value) -> Value | None:
    if x.op == Pointwise("add") and isinstance(x.operands[1].op, Broadcast):
        return x.operands[1].operands[0]
    return None


def _weight_position(convolved: Value) -> int:
    assert isinstance(convolved.op, Convolution)
    return convolved.op.given.index("weight")


def _folded(node: Node) -> Value:
    norm, chain = node.op, _chain(node)
    op, operands = chain[-1].op, list(chain[-1].operands)
    assert isinstance(norm, NormalizeByStatistics) and isinstance(op, Convolution)
    mean, scale, *affine = (reshape(cast(x, chain[0].dtype), [-1]) for x in node.inputs[1:])
    scale = scale * affine[0] if norm.has_weight else scale
    bias = _bias(chain[1])
    shift = (-mean if bias is None else bias - mean) * scale
    at = _weight_position(chain[-1])
    operands[at] = op.scale_channels(operands[at], scale)
    return channels_first(op(*operands) + (shift + affine[-1] if norm.has_bias else shift))
