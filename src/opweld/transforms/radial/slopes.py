"""Forward-mode differentiation of a branch.

A length's gradient is then a dot product of a value's gradient with its slope. The slope depends on
the length alone, so it goes into a table beside the value, which no product of a gradient could.
"""

import functools
import operator
from collections.abc import Container, Sequence
from typing import NamedTuple

from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Graph, Node, Type, Value
from opweld.ir.source import at_source
from opweld.ops.math.formulas import Formula
from opweld.ops.primitives.pointwise import Pointwise
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import filled_with, full, full_like, zeros_like
from opweld.ops.primitives.views import reshape
from opweld.transforms.decomposition import to_prim
from opweld.transforms.radial.branches import Branch, find_branches, row_operands
from opweld.transforms.simplification import simplify


class Slope(NamedTuple):
    """The derivative of each row of a value by its element of `length`."""

    length: Value
    rows: Value

    def pull(self, grad: Value) -> Value:
        """What the length's gradient gets of the value's."""
        terms = grad * self.rows
        total = reduce(terms, "sum", range(1, terms.ndim)) if terms.ndim > 1 else terms
        return reshape(total, self.length.shape)


def find_slopes(nodes: Sequence[Node], active: Container[Value]) -> dict[Value, Slope]:
    """The slopes of all branches whose lengths are `active`, so that they need a gradient."""
    found: dict[Value, Slope] = {}
    for branch in find_branches(nodes):
        if (length := _last_length(branch)) in active:
            found |= _slopes(branch, length)
    return found


def _last_length(branch: Branch) -> Value:
    """The last column that all of a branch passes through, so after any root or clamp."""
    length = branch.root
    while True:
        users = [y for y in branch.work if length in y.operands and y.dtype in FLOATS]
        if len(users) != 1 or any(size != 1 for size in users[0].shape[1:]):
            return length
        (length,) = users


def _slopes(branch: Branch, length: Value) -> dict[Value, Slope]:
    """There are none if the two modes could differ in which gradients are finite.

    A mask drops an infinite slope that comes after it in reverse mode, and one before it in forward
    mode. A product in between spreads the infinity past the mask in both.
    """
    rows = {length: full_like(length, 1)}
    masked, steep = set[Value](), set[Value]()
    for y in branch.work:
        moving = [x for x in row_operands(y) if x in rows]
        if not moving or y.dtype not in FLOATS:
            continue
        assert y.node
        masks, is_steep = _kinks_and_poles(y.node, rows)
        after_mask, after_pole = not masked.isdisjoint(moving), not steep.isdisjoint(moving)
        if masks and after_pole or is_steep and after_mask:
            return {}
        if masks or after_mask:
            masked.add(y)
        if is_steep or after_pole and not isinstance(y.op, Matmul):
            steep.add(y)
        with at_source(y.node.source):
            rows[y] = _slope(y.node, rows)
    return {y: Slope(length, slope) for y, slope in rows.items() if y is not length}


def _slope(node: Node, known: dict[Value, Value]) -> Value:
    if isinstance(node.op, Matmul):
        return node.op(known[node.inputs[0]], node.inputs[1])
    if not isinstance(node.op, Pointwise | Formula):
        return node.op(*(known[x] if x in known else zeros_like(x) for x in node.inputs))
    # The Jacobian is diagonal, so the rule for gradients serves slopes too.
    terms = (node.op.gradient(node, known[x])[at] for at, x in enumerate(node.inputs) if x in known)
    return functools.reduce(operator.add, [x for x in terms if x is not None])


def _kinks_and_poles(node: Node, moving: Container[Value]) -> tuple[bool, bool]:
    """Whether an op's slope is chosen by a mask, and whether it can be infinite."""
    if not isinstance(node.op, Pointwise | Formula):
        return False, False
    free = {
        x: Value(Type((), x.dtype)) for x in node.inputs if x in moving or x.dtype not in FLOATS
    }
    numbers = tuple(free[x] if x in free else full((), _example(x), x.dtype) for x in node.inputs)
    known = {number: Value(number.type) for x, number in free.items() if x in moving}
    slope = _slope(Node(node.op, numbers), known)
    steps = simplify(to_prim(Graph((*free.values(), *known.values()), (slope,)))).nodes
    divisions = (x for x in steps if x.op.name == "divide" and filled_with(x.inputs[1]) is None)
    is_steep = any(divisions) or any(x.op.name == "power" for x in steps)
    return any(x.op.name == "where" for x in steps), is_steep


def _example(x: Value) -> float:
    """A number that stands for an operand which does not move with the length."""
    return number if isinstance(number := filled_with(x), float) else 0.3
