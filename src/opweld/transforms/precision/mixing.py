"""Mixed precision: runs part of a float32 graph in float16 or bfloat16.

Every value keeps its type. An op that moves to low precision gets its inputs cast down and its
results cast up, and the pair of casts between two such ops is left out. So the float32 inputs are
the master weights, and autodiff after this pass gives float32 gradients for them.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from opweld.ir import dtypes
from opweld.ir.dtypes import FLOAT32, DType
from opweld.ir.graph import Form, Graph, Node, Value, as_tuple, nodes_behind
from opweld.ir.sizes import Poly
from opweld.ir.source import at_source
from opweld.ops.nn.normalization import Normalize, NormalizeByStatistics
from opweld.ops.primitives.pointwise import Cast, cast
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.sources import Full
from opweld.ops.primitives.views import Broadcast, Concat
from opweld.ops.primitives.windows import Pad
from opweld.transforms.decomposition import decompose
from opweld.transforms.rewriting import remake, replay


def mix_precision(graph: Graph, precision: str | None, level: str) -> Graph:
    return Graph(graph.inputs, mixed_values(graph.outputs, precision, level), graph.structure)


def mixed_values(outputs: Iterable[Value], precision: str | None, level: str) -> tuple[Value, ...]:
    """`outputs`, computed with products (O1) or all but statistics (O2) in `precision`."""
    if precision in (None, "float32"):
        return tuple(outputs)
    outputs = replay(outputs, rules=[_expose_products])
    mixer = _Mixer(dtypes.as_dtype(precision), everywhere=level == "O2")
    for node in nodes_behind(outputs):
        with at_source(node.source):
            mixer.visit(node)
    return tuple(mixer.new.get(output, output) for output in outputs)


class _Mixer:
    """Moves nodes to low precision, in order. A `narrow` value is a low one cast up. A `precise`
    one, such as a statistic, stays in float32 along with whatever is computed from it, up to the
    next product or norm."""

    def __init__(self, low: DType, everywhere: bool) -> None:
        self.low, self.everywhere = low, everywhere
        self.new: dict[Value, Value] = {}
        self.narrow: dict[Value, Value] = {}
        self.precise: set[Value] = set()

    def visit(self, old: Node) -> None:
        node = remake(old, self.new, {})
        results = node.outputs
        if _holds_product(node):
            results = self._in_low(node, len(node.inputs))
        elif self.everywhere and isinstance(node.op, Normalize | NormalizeByStatistics):
            results = self._in_low(node, 1)
        elif self._needs_precision(node):
            self.precise.update(x for x in results if x.dtype == FLOAT32)
        elif self.everywhere and self._reads_low(node):
            results = self._in_low(node, len(node.inputs))
        self.new.update(zip(old.outputs, results, strict=True))

    def _reads_low(self, node: Node) -> bool:
        """Whether the node reads low values, and beside them only constants and repeated ones
        such as a bias. So a master weight's update stays in float32."""
        floats = [x for x in node.inputs if x.dtype == FLOAT32]
        others = [x for x in floats if x not in self.narrow]
        return others != floats and all(isinstance(x.op, Full | Broadcast) for x in others)

    def _needs_precision(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, Full):
            return op.dtype == FLOAT32 and not self._fits(op.value)
        if not self.precise.isdisjoint(node.inputs):
            return True
        if op.form is None:
            # A composite whose result has another shape may add up many elements.
            return bool(node.inputs) and node.outputs[0].shape != node.inputs[0].shape
        keeps_range = op.form in (Form.VIEW, Form.POINTWISE) or isinstance(op, Concat | Pad)
        return bool(node.inputs) and (isinstance(op, Cast) or not keeps_range)

    def _fits(self, number: float | Poly) -> bool:
        if isinstance(number, Poly):
            return False
        held = dtypes.convert(number, self.low)
        return math.isnan(number) or math.isclose(held, number, rel_tol=2**-8)

    def _in_low(self, node: Node, count: int) -> tuple[Value, ...]:
        """The node's results when its first `count` inputs are cast down."""
        inputs = [*map(self._cast_down, node.inputs[:count]), *node.inputs[count:]]
        results = []
        for result, wanted in zip(as_tuple(node.op(*inputs)), node.outputs, strict=True):
            results.append(cast(result, wanted.dtype))
            if result.dtype == self.low and wanted.dtype == FLOAT32:
                self.narrow[results[-1]] = result
            elif wanted.dtype == FLOAT32:
                self.precise.add(results[-1])
        return tuple(results)

    def _cast_down(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return x
        if isinstance(x.op, Full):
            return dataclasses.replace(x.op, dtype=self.low)()
        return self.narrow[x] if x in self.narrow else cast(x, self.low)


def _holds_product(node: Node) -> bool:
    if node.op.form is not None:
        return isinstance(node.op, Matmul)
    inside = nodes_behind(as_tuple(node.op.decompose(*node.inputs)), set(node.needs))
    return any(map(_holds_product, inside))


def _expose_products(node: Node) -> Value | Sequence[Value] | None:
    """Opens a composite around a product, unless that would lose its own gradient."""
    opens = node.op.form is None and not node.op.defines("gradient") and _holds_product(node)
    return decompose(node) if opens else None
