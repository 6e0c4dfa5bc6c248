"""The two ways in which a table's few rows become many: by an index, and by repeating axes.

Each can also sum many rows back into few, which is its gradient.
"""

from dataclasses import dataclass

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Value
from opweld.ir.sizes import Shape, Size
from opweld.ops.primitives.indexing import ScatterReduce, Take, count_writers
from opweld.ops.primitives.pointwise import where
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import full
from opweld.ops.primitives.views import Broadcast, Reshape, as_rows, broadcast_to, reshape

_ADD = ScatterReduce("sum", 0)


@dataclass(frozen=True)
class ByIndex:
    index: Value
    count: Size
    add: ScatterReduce = _ADD

    @property
    def excess(self) -> Size:
        """Negative unless each row is named twice or more on average."""
        return self.index.shape[0] - 2 * self.count

    @property
    def pays(self) -> bool:
        return fans_out(self.index, self.count)

    def spread(self, table: Value) -> Value:
        return Take(0)(table, self.index)

    def sums(self, rows: Value) -> Value:
        return self.add(full((self.count, rows.shape[1]), 0, rows.dtype), self.index, rows)

    def times(self) -> Value:
        """How often each row of the table occurs."""
        return count_writers(self.index, 0, self.count)


@dataclass(frozen=True)
class Repeated:
    """The rows lie along the axes `few`, which broadcast to `many`."""

    few: Shape
    many: Shape

    @property
    def excess(self) -> Size:
        return self._copies - 2

    @property
    def pays(self) -> bool:
        return sizes.estimate(self.excess) >= 0

    def spread(self, table: Value) -> Value:
        width = table.shape[1]
        whole = broadcast_to(reshape(table, (*self.few, width)), (*self.many, width))
        return as_rows(whole)

    def sums(self, rows: Value) -> Value:
        whole = reshape(rows, (*self.many, rows.shape[1]))
        return as_rows(reduce(whole, "sum", self._axes, keepdims=True))

    def times(self) -> Value:
        return full((1, 1), self._copies, dtypes.INT64)

    @property
    def _axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.many) if size != self.few[axis]]

    @property
    def _copies(self) -> Size:
        return sizes.product(self.many[axis] for axis in self._axes)


Spread = ByIndex | Repeated


def find_spread(x: Value) -> tuple[Value, Spread] | None:
    """The table behind the matrix `x`, and how it is spread."""
    if isinstance(x.op, Take) and x.op.axis == 0:
        table, index = x.operands
        return table, ByIndex(index, table.shape[0])
    whole = x.operands[0] if isinstance(x.op, Reshape) else x
    if not isinstance(whole.op, Broadcast):
        return None
    # A few columns cost less in the product than a product of their own would.
    (part,), is_wide = whole.operands, sizes.estimate(x.shape[1]) >= SHORTEST_MATRIX_AXIS
    if not is_wide or not part.shape[-1:] == whole.shape[-1:] == x.shape[-1:]:
        return None
    return as_rows(part), Repeated(part.shape[:-1], whole.shape[:-1])


def fans_out(index: Value, rows: Size) -> bool:
    """Whether `index` names whole rows, each twice or more on average."""
    return index.shape[1] == 1 and sizes.estimate(index.shape[0]) >= 2 * sizes.estimate(rows) > 0


def where_named(index: Value, x: Value, axis: int = 0) -> Value:
    return where_used(count_writers(index, axis, x.shape[axis]), x)


def where_used(times: Value, x: Value) -> Value:
    """Zero in the rows that occur no `times`, where infinity times an empty sum would be NaN."""
    return where(times > 0, x, 0)
