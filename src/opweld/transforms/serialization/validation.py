"""Makes a loaded graph safe to run.

Primitives trust whoever built them: that an index is in range, and that a size read from data
suits its uses. Here each such promise is proved, or else checked at run time. Promises about
named sizes alone are checked on each call, from `size_conditions`.
"""

import functools
from collections.abc import Sequence

import numpy as np

from opweld.errors import require
from opweld.ir import sizes
from opweld.ir.dtypes import INT64
from opweld.ir.graph import DataSize, Graph, Node, Value, nodes_behind
from opweld.ir.sizes import Size
from opweld.ops.control.custom import Custom
from opweld.ops.primitives.checks import Check
from opweld.ops.primitives.indexing import ScatterReduce, Take, check_index
from opweld.ops.primitives.pointwise import Cast, where
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.routines import Argsort, Nonzero
from opweld.ops.primitives.sources import Constant, Full, Iota
from opweld.ops.primitives.views import Reshape, View
from opweld.transforms.decomposition import decompose
from opweld.transforms.rewriting import replay, rewrite
from opweld.transforms.serialization.schema import check_primitive
from opweld.transforms.serialization.size_validation import (
    Opened,
    data_sizes,
    guard_data_sizes,
)


def guard(graph: Graph) -> Graph:
    opened = functools.cache(_primitives_in)
    return guard_data_sizes(rewrite(graph, lambda node: _guard_index(node, opened)), opened)


def _guard_index(node: Node, opened: Opened) -> Value | Sequence[Value] | None:
    if isinstance(node.op, Custom):
        # Its decomposition is the loading program's own code, and not part of the text.
        return None
    if node.op.form is None:
        inside = opened(node)
        for primitive in inside:
            check_primitive(primitive)
        has_own_size = not set(data_sizes(inside)) <= set(data_sizes([node]))
        return decompose(node) if has_own_size or not all(map(_is_safe, inside)) else None
    if _is_safe(node):
        return None
    require(not isinstance(node.op, Nonzero), "the size of a nonzero is not the sum of its mask")
    assert isinstance(node.op, Take | ScatterReduce)
    x, index, *rest = node.inputs
    return node.op(x, check_index(node.op.name, index, x.shape[node.op.axis]), *rest)


def _is_safe(node: Node) -> bool:
    if isinstance(node.op, Take | ScatterReduce):
        return _is_below(node.inputs[1], node.inputs[0].shape[node.op.axis])
    return not isinstance(node.op, Nonzero) or _counts(node.op.count, node.inputs[0])


def _is_below(index: Value, extent: Size) -> bool:
    """Whether every element is proved to lie in [0, extent)."""
    while isinstance(index.op, View | Take):
        index = index.operands[0]
    op = index.op
    if isinstance(op, Iota):
        return sizes.known_at_most(op.length, extent)
    if isinstance(op, Argsort | Nonzero):
        return sizes.known_at_most(index.operands[0].shape[-1], extent)
    if isinstance(op, Full | Constant):
        numbers = np.asarray(op.value if isinstance(op, Full) else op.array)
        fits = index.dtype == numbers.dtype == INT64 and numbers.min(initial=0) >= 0
        return fits and sizes.known_at_most(int(numbers.max(initial=0)) + 1, extent)
    if op and op.name == "where":
        # Nodes are interned, so building the expected form again gives the same value.
        checked = index.operands[2]
        wraps = index is where(checked < 0, checked + extent, checked)
        return wraps and _is_checked(checked, -extent, extent)
    return _is_checked(index, 0, extent)


def _is_checked(index: Value, start: Size, stop: Size) -> bool:
    if not isinstance(index.op, Check) or index.dtype != INT64:
        return False
    x, valid = index.operands
    return valid is (x >= start) & (x < stop)


def _counts(count: Size, mask: Value) -> bool:
    """Whether `count` is the number of elements of `mask` that hold."""
    if not isinstance(atom := sizes.as_atom(count), DataSize):
        return False
    total = _behind(atom.value, Reshape, Check)
    if not isinstance(total.op, Reduce) or total.op.kind != "sum":
        return False
    ones = _behind(total.operands[0], Reshape)
    return isinstance(ones.op, Cast) and _behind(ones.operands[0], Reshape) is _behind(
        mask, Reshape
    )


def _behind(value: Value, *kinds: type) -> Value:
    while isinstance(value.op, kinds):
        value = value.operands[0]
    return value


def _primitives_in(node: Node) -> list[Node]:
    if node.op.form is not None:
        return [node]
    given = [*node.inputs, *(leaf.value for leaf in data_sizes([node]))]
    # A view of a view reads what is behind it, and from there the walk would cover the whole graph.
    for x in given:
        if isinstance(x.op, View):
            given.append(x.operands[0])
    known = {x: x for x in given}
    return nodes_behind(replay(node.outputs, known, [decompose]), known)
