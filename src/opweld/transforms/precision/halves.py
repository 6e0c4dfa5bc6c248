"""Does the arithmetic of float16 and bfloat16 in float32.

A chain of ops keeps its float32 result instead of rounding after each one. Rounding stays wherever
it can be seen: at explicit casts, at outputs, before a matmul, and before an op that is not
continuous.
"""

import dataclasses

from opweld.ir.dtypes import FLOAT32, FLOATS, HALVES
from opweld.ir.graph import Form, Graph, Node, Value
from opweld.ir.source import at_source
from opweld.ops.math.formulas import Formula
from opweld.ops.nn.normalization import Normalize, NormalizeByStatistics
from opweld.ops.primitives.indexing import ScatterReduce
from opweld.ops.primitives.pointwise import Cast, cast, widen
from opweld.ops.primitives.sources import Full
from opweld.ops.primitives.views import Concat
from opweld.ops.primitives.windows import Pad
from opweld.transforms.rewriting import moved_op, rewrite

_JUMPS = ("floor", "ceil", "trunc", "round", "fmod")
# Rounded operands let a product use bfloat16 instructions.
_ROUNDS_FIRST = (*_JUMPS, "matmul")


@dataclasses.dataclass(frozen=True)
class _Narrow(Cast):
    """A cast that nobody asked for, so it need not round. `widen_halves` leaves none."""


def widen_composites(graph: Graph) -> Graph:
    """Lets chains pass through activations and norms, whose decompositions end in a cast."""

    def rule(node: Node) -> list[Value] | None:
        is_known = isinstance(node.op, Formula | Normalize | NormalizeByStatistics)
        if not is_known or (dtype := node.outputs[0].dtype) not in HALVES:
            return None
        result, *statistics = Node(node.op, tuple(map(widen, node.inputs))).outputs
        return [_Narrow(dtype)(result), *statistics]

    return rewrite(graph, rule) if _has_halves(graph) else graph


def widen_halves(graph: Graph) -> Graph:
    if not _has_halves(graph):
        return graph
    new: dict[Value, Value] = {x: x for x in graph.inputs}
    unrounded: dict[Value, Value] = {}
    # A backward pass that recomputes from saved outputs must get the bits of the forward pass.
    returned = set(graph.outputs)

    def wide(x: Value, rounded: bool) -> Value:
        if x.dtype not in HALVES:
            return new[x]
        return unrounded[x] if x in unrounded and not rounded else cast(new[x], FLOAT32)

    for node in graph.nodes:
        op, first = moved_op(node, new, {}), node.outputs[0]
        with at_source(node.source):
            if isinstance(op, Full) and op.dtype in HALVES:
                unrounded[first], new[first] = dataclasses.replace(op, dtype=FLOAT32)(), op()
            elif isinstance(op, _Narrow):
                new[first] = cast(new[node.inputs[0]], op.dtype)
                if first not in returned:
                    unrounded[first] = new[node.inputs[0]]
            elif _computes(node) or _moves(node) and not unrounded.keys().isdisjoint(node.inputs):
                rounded = first.dtype not in FLOATS or op.name in _ROUNDS_FIRST
                result = op(*(wide(x, rounded) for x in node.inputs))
                new[first] = cast(result, first.dtype)
                if first.dtype in HALVES and first not in returned and not isinstance(op, Cast):
                    unrounded[first] = result
            else:
                results = Node(op, tuple(new[x] for x in node.inputs)).outputs
                new.update(zip(node.outputs, results, strict=True))
    return graph.with_new(new)


def _has_halves(graph: Graph) -> bool:
    return any(x.dtype in HALVES for node in graph.nodes for x in (*node.inputs, *node.outputs))


def _moves(node: Node) -> bool:
    only_sets = isinstance(node.op, ScatterReduce) and node.op.kind == "set"
    return only_sets or node.op.form is Form.VIEW or isinstance(node.op, Concat | Pad)


def _computes(node: Node) -> bool:
    has_loops = node.op.form in (Form.POINTWISE, Form.STORED) and not _moves(node)
    return has_loops and any(x.dtype in HALVES for x in node.inputs)
