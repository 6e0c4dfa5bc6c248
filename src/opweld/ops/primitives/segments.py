"""What a scatter of rows becomes: a sort by destination, and a reduction of each segment."""

from dataclasses import dataclass

import numpy as np

from opweld.ir import dtypes, scalar
from opweld.ir.dtypes import INT32, INTEGERS
from opweld.ir.graph import Form, Node, Op, Reader, Type, Value, loops_over
from opweld.ir.scalar import Expr, Fold, Loop
from opweld.ir.sizes import Shape, Size, estimate
from opweld.ops.primitives.indexing import ScatterReduce, Take
from opweld.ops.primitives.reductions import UFUNCS
from opweld.ops.primitives.views import Reshape, replace_axis


@dataclass(frozen=True)
class GroupBy(Op):
    """A stable counting sort of keys in [0, count).

    Gives the keys' positions in sorted order, and where each key's run starts, then the total.
    """

    count: Size
    name = "group_by"
    form = Form.ROUTINE

    def infer(self, keys: Type) -> tuple[Type, Type]:
        return Type(keys.shape, INT32), Type((self.count + 1,), INT32)

    def reference(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(keys, stable=True)
        return order, np.searchsorted(keys[order], np.arange(estimate(self.count) + 1))


@dataclass(frozen=True)
class Again(Op):
    """The same elements. What is computed from them is apart from that of another `number`."""

    number: int
    name = "again"
    form = Form.VIEW

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        return x(index)

    def rereads(self, node: Node, position: int) -> bool:
        """Rows that one sweep keeps for another are computed in the first. An order is no such row."""
        return node.inputs[0].dtype not in INTEGERS


def is_sorted(x: Value) -> bool:
    """Whether it is keys in the order of their own sort."""
    if not isinstance(x.op, Take):
        return isinstance(x.op, Again | Reshape) and is_sorted(x.operands[0])
    keys, order = x.operands
    return isinstance(order.op, GroupBy) and order.operands[0] is keys


@dataclass(frozen=True)
class ScatterChunks(ScatterReduce):
    """A scatter whose index names no row in two of its chunks, so threads can share those."""

    chunk: Size = 1


@dataclass(frozen=True)
class SegmentReduce(Op):
    """Position `i` of `axis` is `initial` combined with `source[starts[i]:stops[i]]`, in order.

    `typical` is the likely length of a segment.
    """

    kind: str
    axis: int
    typical: int
    name = "segment_reduce"
    form = Form.STORED

    def infer(self, initial: Type, source: Type, starts: Type, stops: Type) -> Type:
        return initial

    def reference(
        self, initial: np.ndarray, source: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        wide = np.float64 if source.dtype in dtypes.FLOATS else source.dtype
        result, terms = (np.moveaxis(x, self.axis, 0).astype(wide) for x in (initial, source))
        for row, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            result[row] = UFUNCS[self.kind].reduce([result[row], *terms[start:stop]], 0, wide)
        return np.moveaxis(result, 0, self.axis)

    def element(self, node: Node, index: Shape, *inputs: Reader) -> Expr:
        initial, source, *ends = inputs
        start, stop = (scalar.as_size(end((index[self.axis],))) for end in ends)
        (whole,), (term,) = loops_over([node.inputs[1].shape[self.axis]])
        loop = Loop(whole.variable, start, stop - start, self.typical)
        body = source(replace_axis(index, self.axis, term))
        return Fold(self.kind, (loop,), body, initial(index), False)
