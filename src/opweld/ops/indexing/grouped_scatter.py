"""Several independent scatters as one op."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.ir.graph import Op, Value, reject
from opweld.ops.primitives.indexing import ScatterReduce


@dataclass(frozen=True)
class GroupedScatter(Op):
    """`group` like scatters. The inputs are the base, index and source of each in turn."""

    kind: str
    axis: int
    group: int
    memory_share: float | None = None
    name = "scatter_reduce"

    @property
    def single(self) -> ScatterReduce:
        return ScatterReduce(self.kind, self.axis, self.memory_share)

    def _members(self, inputs: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        if len(inputs) != 3 * self.group:
            reject("scatter_reduce", f"{3 * self.group} inputs for its group", len(inputs))
        return [inputs[start : start + 3] for start in range(0, len(inputs), 3)]

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return [self.single.reference(*member) for member in self._members(arrays)]

    def decompose(self, *inputs: Value) -> list[Value]:
        return [self.single(*member) for member in self._members(inputs)]
