"""Lets a convolution take Winograd's transform where a norm over whole images follows it.

The transform's terms cancel. So an infinity becomes NaN, and the element under a tap of zero still
moves a result's last bits. Such a norm hides both: it makes NaN of an infinity itself, and each of
its results, and of its gradients, depends on the whole image anyway.
"""

from collections.abc import Sequence

from opweld.ir.dtypes import FLOAT32, FLOAT64
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.sizes import Size
from opweld.ops.nn.convolutions import Convolution
from opweld.ops.nn.normalization import Normalize, NormalizeGradient
from opweld.ops.nn.winograd import WinogradConvolution
from opweld.ops.primitives.pointwise import Pointwise
from opweld.ops.primitives.views import Reshape, Transpose
from opweld.transforms.rewriting import rewrite_nodes

_Axes = frozenset[int]
_NONE: _Axes = frozenset()


def allow_winograd(outputs: Sequence[Value]) -> tuple[Value, ...]:
    """This comes before differentiation, and the gradients of a convolution then follow it.

    A backward that the model runs itself is there already.
    """
    graph = Graph((), tuple(outputs))
    convolutions = [x for x in graph.nodes if type(x.op) is Convolution]
    if not convolutions:
        return graph.outputs
    before, after = _normalized_later(graph), _normalized_gradients(graph)

    def is_hidden(node: Node) -> bool:
        op, result = node.op, node.outputs[0]
        assert isinstance(op, Convolution)
        roles = zip(op.given, node.inputs, strict=True)
        found = [after.get(x, _NONE) for role, x in roles if role != "weight"]
        found += [before[result]] if op.result != "weight" else []
        is_normalized = any(axes.issuperset(range(1, op.rank + 1)) for axes in found)
        return is_normalized and result.dtype in (FLOAT32, FLOAT64) and bool(_choices(node))

    chosen = set(filter(is_hidden, convolutions))
    return rewrite_nodes(graph, chosen, lambda x: _allowed(x)(*x.inputs)).outputs


def winograd_choices(graph: Graph) -> list[Size]:
    """The sizes whose signs decide which convolutions take it."""
    return [
        x for node in graph.nodes if type(node.op) is WinogradConvolution for x in _choices(node)
    ]


def _allowed(node: Node) -> WinogradConvolution:
    return WinogradConvolution(**node.op.attributes)


def _choices(node: Node) -> list[Size]:
    return _allowed(node).choices(*node.inputs)


def _normalized_later(graph: Graph) -> dict[Value, _Axes]:
    """The axes of each value that norms take statistics over, whichever way it goes."""
    found = dict.fromkeys(graph.outputs, _NONE)
    for node in reversed(graph.nodes):
        op, result = node.op, node.outputs[0]
        for position, x in enumerate(node.needs):
            is_normalized = isinstance(op, Normalize) and position == 0
            if is_normalized or isinstance(op, NormalizeGradient) and position == 1:
                axes = frozenset(op.attributes["axes"])
            else:
                later = found.get(result, _NONE)
                axes = frozenset(a for a, b in _same_axes(node, x) if b in later)
            found[x] = found.get(x, axes) & axes
    return found


def _normalized_gradients(graph: Graph) -> dict[Value, _Axes]:
    """The same for values that are sums of what norms pass back."""
    found: dict[Value, _Axes] = {}
    for node in graph.nodes:
        if isinstance(node.op, NormalizeGradient):
            found[node.outputs[0]] = frozenset(node.op.axes)
        elif node.inputs and all(x in found for x in node.inputs):
            each = (
                frozenset(b for a, b in _same_axes(node, x) if a in found[x]) for x in node.inputs
            )
            found[node.outputs[0]] = frozenset.intersection(*each)
    return found


def _same_axes(node: Node, x: Value) -> list[tuple[int, int]]:
    """Pairs of an axis of the input `x` and one of the result, if the node only adds or rearranges."""
    op, result = node.op, node.outputs[0]
    if x not in node.inputs:
        return []
    if op == Pointwise("add"):
        return [(axis, axis) for axis in range(x.ndim)]
    if isinstance(op, Transpose):
        return [(axis, at) for at, axis in enumerate(op.axes)]
    counts = range(1, min(x.ndim, result.ndim) + 1) if isinstance(op, Reshape) else ()
    return [(x.ndim - n, result.ndim - n) for n in counts if x.shape[-n:] == result.shape[-n:]]
