"""Upper limits on the sizes that data decides, so that scratch memory can be set aside beforehand."""

from opweld.ir import sizes
from opweld.ir.dtypes import BOOL
from opweld.ir.graph import DataSize, Value
from opweld.ir.sizes import Size
from opweld.ops.primitives.checks import Check
from opweld.ops.primitives.pointwise import Cast
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.views import View

# Stands for a limit that only the caller knows, such as the number of graphs in a batch.
UNKNOWN = sizes.symbol("#most")


def limit_of(size: DataSize) -> Size:
    """A count of the true places in a mask is at most the mask's size."""
    count = _origin(size.value)
    if isinstance(count.op, Reduce) and count.op.kind == "sum":
        counted = count.operands[0]
        if _origin(counted).dtype == BOOL:
            return sizes.product(counted.shape)
        # A long sum is taken in chunks.
        if isinstance(_origin(counted).op, Reduce):
            return limit_of(DataSize(counted, size.typical))
    return UNKNOWN


def _origin(x: Value) -> Value:
    while isinstance(x.op, View | Cast | Check):
        x = x.operands[0]
    return x
