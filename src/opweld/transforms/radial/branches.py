"""Finds the values in which each row is a function of one vector's length."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT32, FLOAT64, FLOATS
from opweld.ir.graph import Node, Value
from opweld.ops.math.formulas import Formula
from opweld.ops.primitives.pointwise import Cast, Pointwise
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.sources import Full
from opweld.ops.primitives.views import Broadcast, Concat, View
from opweld.transforms.indexing.edge_axes import edge_axes

# Storing a number and fetching it again takes about as long as half this many multiply-adds.
_WORK_PER_NUMBER = 48
# Tables of longer rows, such as a tensor product's weights, would outgrow all other temporaries.
_LONGEST_ROW = 256


@dataclass
class Branch:
    """The values that follow from the squared lengths in `root`, which is a column.

    `work` has them in order, each with the multiply-adds on the longest way to one of its rows.
    """

    root: Value
    work: dict[Value, int] = field(default_factory=dict)
    is_too_wide: bool = False

    def is_costly(self, x: Value) -> bool:
        """Whether looking a row up is quicker than computing it."""
        return x in self.work and self.work[x] >= _WORK_PER_NUMBER * sizes.estimate(_width(x)) > 0


def find_branches(nodes: Sequence[Node]) -> list[Branch]:
    """The branches that have a costly value, and no product too wide for a table."""
    branches = [Branch(y, {y: 0}) for x in nodes if _is_squared_length(y := x.outputs[0])]
    if not branches:
        return []
    owners, alike = {branch.root: branch for branch in branches}, alike_rows(nodes)
    for y in (node.outputs[0] for node in nodes):
        rows = [x for x in row_operands(y) if x not in alike]
        if not rows or y in owners or not (branch := owners.get(rows[0])):
            continue
        is_product = isinstance(y.op, Matmul)
        if any(x not in branch.work for x in rows) or is_product and y.operands[1] in owners:
            continue
        if not isinstance(width := _width(y), int) or width > _LONGEST_ROW:
            branch.is_too_wide |= is_product
        elif y.dtype == branch.root.dtype or y.dtype not in FLOATS:
            own = sizes.estimate(_width(rows[0])) * width * is_product
            owners[y], branch.work[y] = branch, own + max(branch.work[x] for x in rows)
    return [x for x in branches if not x.is_too_wide and any(map(x.is_costly, x.work))]


def row_operands(y: Value) -> Sequence[Value]:
    """The operands whose row `i` alone makes row `i` of `y`. They come first among its operands.

    There are none for an op that mixes rows, or whose gradient may be the user's own.
    """
    op, operands = y.op, y.operands
    if not y.ndim or y.shape[0] == 1:
        return ()
    if isinstance(op, Pointwise | Formula | Cast):
        return operands
    if isinstance(op, Matmul):
        return operands[:1] if y.ndim == 2 else ()
    if isinstance(op, View | Concat) or isinstance(op, Reduce) and op.kind == "sum":
        keeps_rows = edge_axes(y, 0) == [0] * len(operands) and operands[0].shape[0] == y.shape[0]
        return operands if keeps_rows else ()
    return ()


def alike_rows(nodes: Sequence[Node]) -> set[Value]:
    """The values whose rows are all the same."""
    alike: set[Value] = set()
    for y in (node.outputs[0] for node in nodes):
        is_repeated = isinstance(y.op, Broadcast) and y.operands[0].shape[:1] == (1,)
        is_source = is_repeated or isinstance(y.op, Full) and y.ndim > 0
        if is_source or (rows := row_operands(y)) and alike.issuperset(rows):
            alike.add(y)
    return alike


def _width(x: Value) -> sizes.Size:
    return sizes.product(x.shape[1:])


def _is_squared_length(y: Value) -> bool:
    if not isinstance(y.op, Reduce) or not row_operands(y) or y.dtype not in (FLOAT32, FLOAT64):
        return False
    (terms,) = y.operands
    is_square = terms.op and terms.op.name in ("square", "multiply") and len({*terms.operands}) == 1
    return bool(is_square) and _width(y) == 1
