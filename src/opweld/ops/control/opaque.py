"""An op that opweld lacks, run by a Python callback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opweld.ir.graph import Form, Node, Op, Type, Value


@dataclass(frozen=True)
class Opaque(Op):
    """`run` maps arrays to arrays, and must neither keep nor change its arguments.

    `backward` is a gradient rule as in `Op.gradient`. `label` is what the report lists.
    """

    label: str
    types: tuple[Type, ...]
    run: Callable[..., Sequence[np.ndarray]]
    backward: Callable[..., Sequence[Value | None]] | None = None
    name = "opaque"
    form = Form.HOST

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return self.types

    def reference(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        return self.run(*arrays)

    def gradient(self, node: Node, *grads: Value | None) -> Sequence[Value | None]:
        if self.backward is None:
            raise NotImplementedError
        return self.backward(node, *grads)
