"""Finds the values in which each row is a function of one vector's length."""

from collections.abc import Sequence
from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT32, FLOAT64, FLOATS
from opweld.ir.graph import Node, Value
from opweld.ops.math.formulas import Formula
from opweld.ops.primitives.pointwise import Cast, Pointwise
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.sources import Full
from opweld.ops.primitives.views import Broadcast, Concat, View
from opweld.transforms.indexing.edge_axes import edge_axes, row_length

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
    work: dict[Value, int]
    is_too_wide: bool = False

    def is_costly(self, x: Value) -> bool:
        """Whether looking a row up is quicker than computing it. Views and joins compute nothing."""
        least = _WORK_PER_NUMBER * row_length(x, 0)
        return self.work[x] >= least > 0 and not isinstance(x.op, View | Concat)

    def admit(self, y: Value, rows: Sequence[Value]) -> bool:
        """Adds a value that is made of `rows`, if it can be in a table."""
        is_product, width = isinstance(y.op, Matmul), _width(y)
        changes_precision = y.dtype in FLOATS and y.dtype != self.root.dtype
        if changes_precision or any(x not in self.work for x in rows):
            return False
        if not isinstance(width, int) or width > _LONGEST_ROW:
            self.is_too_wide |= is_product
            return False
        own = row_length(rows[0], 0) * width * is_product
        self.work[y] = own + max(self.work[x] for x in rows)
        return True


def find_branches(nodes: Sequence[Node]) -> list[Branch]:
    """The branches that have a costly value, and no product too wide for a table."""
    values = [node.outputs[0] for node in nodes]
    if not (roots := set(filter(_is_squared_length, values))):
        return []
    owners, alike = dict[Value, Branch](), alike_rows(nodes)
    for y in values:
        rows = [x for x in row_operands(y) if x not in alike]
        mixes_rows = isinstance(y.op, Matmul) and y.operands[1] in owners
        if rows and rows[0] in owners and not mixes_rows and owners[rows[0]].admit(y, rows):
            owners[y] = owners[rows[0]]
        elif y in roots:
            owners[y] = Branch(y, {y: 0})
    branches = (x for y, x in owners.items() if y is x.root and not x.is_too_wide)
    return [x for x in branches if any(map(x.is_costly, x.work))]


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
