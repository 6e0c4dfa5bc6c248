"""Ops that compute nothing, and show where a regularizer's penalty and its gradient are."""

from dataclasses import dataclass

import numpy as np

from opweld.ir.graph import Node, Op, Value


@dataclass(frozen=True)
class Penalty(Op):
    """Passes on the penalty of a regularizer of the given `kind`."""

    kind: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_penalty"

    def reference(self, penalty: np.ndarray) -> np.ndarray:
        return penalty

    def decompose(self, penalty: Value) -> Value:
        return penalty

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [PenaltyGradient(self.kind)(grad, *node.outputs)]


@dataclass(frozen=True)
class PenaltyGradient(Op):
    """Passes on a penalty's gradient. The penalty is an operand, so each has a node of its own."""

    kind: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_penalty_grad"

    def reference(self, grad: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        return grad

    def decompose(self, grad: Value, penalty: Value) -> Value:
        return grad
