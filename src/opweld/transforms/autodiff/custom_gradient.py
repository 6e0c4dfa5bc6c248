"""A gradient rule that is given as a graph, and the stand-in for a gradient not yet known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opweld.ir.graph import Form, Node, Op, Type, Value
from opweld.ops.primitives.sources import zeros_like
from opweld.transforms.rewriting import replay


@dataclass(frozen=True)
class Incoming(Op):
    """Stands for the gradient of an output. It is replaced before anything runs.

    It is an op, not an input, so that its shape follows sizes that depend on data.
    """

    label: str
    type: Type
    name = "incoming"
    form = Form.VIEW

    def infer(self) -> Type:
        return self.type


@dataclass(frozen=True)
class CustomGradient(Op):
    """Passes on `count` results, and takes their gradient from the graph.

    The operands are the results, an `Incoming` for each, the sources that get a gradient, and
    those gradients, computed from the `Incoming` values.
    """

    count: int
    name = "custom_gradient"

    def reference(self, *arrays: Any) -> Sequence[Any]:
        return arrays[: self.count]

    def decompose(self, *operands: Value) -> Sequence[Value]:
        return operands[: self.count]

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        slots, rest = node.inputs[self.count : 2 * self.count], node.inputs[2 * self.count :]
        pairs = zip(slots, grads, strict=True)
        given = {slot: zeros_like(slot) if grad is None else grad for slot, grad in pairs}
        # A gradient that reads a result has its own gradient go through this op again.
        given.update(zip(node.inputs, node.outputs, strict=False))
        found = replay(rest[len(rest) // 2 :], given)
        return [*[None] * (2 * self.count), *found, *[None] * len(found)]


@dataclass(frozen=True)
class NoGradient(Op):
    """Passes on its first operand, which depends on the others in a way that has no gradient."""

    label: str
    name = "no_gradient"

    def reference(self, *arrays: Any) -> Any:
        return arrays[0]

    def decompose(self, *operands: Value) -> Value:
        return operands[0]

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        raise NotImplementedError
