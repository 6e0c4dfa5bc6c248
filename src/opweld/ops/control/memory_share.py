"""The hint that limits an op's scratch memory."""

import dataclasses
from dataclasses import dataclass
from numbers import Real

import numpy as np

from opweld.ir.graph import Form, Node, Op, Value, reject

# How many views and pointwise ops may stand between the hint and the op that it is meant for.
_REACH = 8


@dataclass(frozen=True)
class AvailableMemory(Op):
    """Passes its input on. Decomposing it moves the share onto the primitives behind it."""

    share: float
    name = "set_available_memory"

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [grad]

    def decompose(self, x: Value) -> Value:
        return self._limited(x, _REACH)

    def _limited(self, x: Value, reach: int) -> Value:
        if x.op is not None and "memory_share" in x.op.attributes:
            return dataclasses.replace(x.op, memory_share=self.share)(*x.operands)  # type: ignore[call-arg]
        if x.op is None or x.op.form not in (Form.VIEW, Form.POINTWISE) or reach == 0:
            return x
        return x.op(*(self._limited(operand, reach - 1) for operand in x.operands))


def checked_share(share: float) -> float:
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1:
        reject("set_available_memory", "a share in (0, 1]", repr(share))
    return float(share)


def set_available_memory(x: Value, share: float) -> Value:
    """`x`, with the scatter, gather or matmul behind it held to `share` of the scratch memory."""
    return AvailableMemory(checked_share(share))(x)
