"""Lets a convolution take Winograd's transform where nothing shows the difference.

The transform's terms cancel. So an infinity becomes NaN, and the element under a tap of zero still
moves a result's last bits. Two things hide that:

- A norm over whole images makes NaN of an infinity itself, and each of its results, and of its
  gradients, depends on the whole image anyway.
- A frozen weight can be seen to have no tap of zero. If its input comes from another layer, an
  infinity arrives in many channels at once, and their terms cancel in the plain sum too.
"""

from collections.abc import Callable, Container, Mapping, Sequence

from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT32, FLOAT64
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.sizes import Size
from opweld.ops.nn.convolutions import Convolution, kernel_first
from opweld.ops.nn.normalization import Normalize, NormalizeGradient
from opweld.ops.nn.winograd import WinogradConvolution
from opweld.ops.primitives.pointwise import Pointwise
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS, Matmul
from opweld.ops.primitives.views import Reshape, Transpose, behind_views
from opweld.transforms.rewriting import replace_values

_Axes = frozenset[int]
_NONE: _Axes = frozenset()


def allow_winograd(
    outputs: Sequence[Value], frozen: Mapping[Value, Callable[[], bool]]
) -> tuple[Value, ...]:
    """This comes before differentiation, and the gradients of a convolution then follow it. A
    backward that the model runs itself is there already.

    `frozen` has the inputs that never change, each with a test that none of its taps is all zeros.
    """
    graph = Graph((), tuple(outputs))
    convolutions = [x for x in graph.nodes if type(x.op) is Convolution]
    if not convolutions:
        return graph.outputs
    before, after = _normalized_later(graph), _normalized_gradients(graph)
    unmixed = _unmixed(graph, {behind_views(x)[0] for x in frozen}) if frozen else set()
    weights = {behind_views(kernel_first(x)): test for x, test in frozen.items() if x.ndim > 2}
    chosen = {}
    for node in convolutions:
        op, result = node.op, node.outputs[0]
        assert isinstance(op, Convolution)
        operands = dict(zip(op.given, node.inputs, strict=True))
        has_all_taps = weights.get(behind_views(operands.pop("weight", result)))
        allowed = WinogradConvolution(**op.attributes, is_frozen=has_all_taps is not None)
        if result.dtype not in (FLOAT32, FLOAT64) or not allowed.choices(*node.inputs):
            continue
        found = [after.get(x, _NONE) for x in operands.values()]
        found += [before[result]] if op.result != "weight" else []
        is_normalized = any(axes.issuperset(range(1, op.rank + 1)) for axes in found)
        if is_normalized or has_all_taps and unmixed.isdisjoint(node.inputs) and has_all_taps():
            chosen[result] = allowed(*node.inputs)
    return replace_values(graph, chosen).outputs


def winograd_choices(graph: Graph) -> list[Size]:
    """The sizes whose signs decide which convolutions take it."""
    found = (x.op.choices(*x.inputs) for x in graph.nodes if isinstance(x.op, WinogradConvolution))
    return [size for each in found for size in each]


def _unmixed(graph: Graph, frozen: Container[Value]) -> set[Value]:
    """The values that an element of an argument reaches without a layer that spreads it."""
    found: set[Value] = set()
    for node in graph.nodes:
        found.update(x for x in node.inputs if not x.node and x not in frozen)
        is_dense = isinstance(node.op, Convolution) and node.op.groups == 1
        is_layer = is_dense or isinstance(node.op, Matmul)
        spreads = is_layer and sizes.known_at_most(SHORTEST_MATRIX_AXIS, node.outputs[0].shape[-1])
        if not spreads and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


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
