"""Pointwise composites that have a gradient of their own. Each is one `formula` call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.ir.graph import Node, Op, Type, Value
from opweld.ops.primitives.pointwise import Operand, as_value, cast, result_dtype, widen
from opweld.ops.primitives.views import broadcast_shapes, broadcast_to

Function = Callable[..., Value]


@dataclass(frozen=True)
class Rules:
    """Each takes the inputs, then the constants. `gradient` first takes `grad` and the output."""

    reference: Callable[..., Any]
    forward: Function
    gradient: Callable[..., Value | Sequence[Value]]


FORMULAS: dict[str, Rules] = {}


@dataclass(frozen=True)
class Formula(Op):
    """A row of `FORMULAS` on floats of one shape and dtype. Halves are computed in float32."""

    function: str
    constants: tuple[float, ...] = ()

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function

    def infer(self, *inputs: Type) -> Type:
        return inputs[0]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        wide = (x.astype(np.float64) for x in arrays)
        return FORMULAS[self.function].reference(*wide, *self.constants)

    def decompose(self, *inputs: Value) -> Value:
        result = FORMULAS[self.function].forward(*map(widen, inputs), *self.constants)
        return cast(result, inputs[0].dtype)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        operands = map(widen, (grad, *node.outputs, *node.inputs))
        found = FORMULAS[self.function].gradient(*operands, *self.constants)
        return [cast(x, grad.dtype) for x in ([found] if isinstance(found, Value) else found)]


def formula(
    name: str,
    reference: Callable[..., Any],
    forward: Function,
    gradient: Callable[..., Value | Sequence[Value]],
    inputs: int = 1,
) -> Function:
    """Defines an op. The function returned takes `inputs` tensors, then the constants."""
    FORMULAS[name] = Rules(reference, forward, gradient)

    def function(*arguments: Any) -> Value:
        operands = as_floats(name, *arguments[:inputs])
        return Formula(name, tuple(map(float, arguments[inputs:])))(*operands)

    function.__name__ = function.__qualname__ = name
    return function


def as_floats(op: str, *operands: Operand) -> list[Value]:
    """The operands in their common shape and floating dtype."""
    dtype = result_dtype(*operands, 0.0)
    shape = broadcast_shapes(op, *(as_value(x).shape for x in operands))
    return [broadcast_to(cast(x, dtype), shape) for x in operands]
