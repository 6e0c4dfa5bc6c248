"""A value that depends on others in name only."""

from dataclasses import dataclass

import numpy as np

from opweld.ir.graph import Node, Op, Value
from opweld.ops.primitives.sources import zeros_like


@dataclass(frozen=True)
class Ignoring(Op):
    """Its first input. The others get a gradient of zeros, and not None."""

    name = "ignoring"

    def reference(self, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
        return x

    def decompose(self, x: Value, *_: Value) -> Value:
        return x

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [grad, *map(zeros_like, node.inputs[1:])]
