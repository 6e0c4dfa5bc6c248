"""`cond` and `while_loop`, where data makes the choice."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from opweld.ir.graph import Node, Value
from opweld.ops.control.nested import Choice, TestedLoop
from opweld.ops.primitives.sources import as_size
from opweld.runtime.control.scans import scan
from opweld.runtime.control.subgraphs import Arrays, ControlFlow, placed, reached

# A guess, for the plan of memory.
_TYPICAL_ROUNDS = 16


@dataclass(frozen=True)
class Cond(ControlFlow):
    """Runs the first subgraph on the other inputs if the first input is true, else the second."""

    name = "cond"

    def reference(self, predicate: np.ndarray, *arrays: np.ndarray) -> Arrays:
        return self.subgraphs[0 if predicate else 1].run(arrays, self.extents)

    def nested(self, used: Container[int]) -> tuple[Choice, range]:
        bodies, symbols = tuple(x.graph for x in self.subgraphs), self.subgraphs[0].symbols
        return Choice(bodies, symbols, self.extents, self.types), range(len(self.types))

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        used = [position for position, grad in enumerate(grads) if grad is not None]
        operands, wanted = node.inputs[1:], reached(self.subgraphs, used)
        if not wanted:
            return [None] * len(node.inputs)
        pullbacks = tuple(branch.pullback(used, wanted) for branch in self.subgraphs)
        backward = Cond(pullbacks, self.extents, tuple(operands[i].type for i in wanted))
        results = backward(*node.inputs, *(grad for grad in grads if grad is not None))
        return [None, *placed(results, wanted, len(operands))]


@dataclass(frozen=True)
class WhileLoop(ControlFlow):
    """The subgraphs are a test and a step. Both take the carried inputs, then the fixed ones.

    The last output is the number of rounds.
    """

    name = "while_loop"

    def reference(self, *arrays: np.ndarray) -> Arrays:
        (test, step), count, rounds = self.subgraphs, len(self.types) - 1, 0
        state, fixed = list(arrays[:count]), arrays[count:]
        while test.run([*state, *fixed], self.extents)[0]:
            state, rounds = step.run([*state, *fixed], self.extents), rounds + 1
        return [*state, np.array(rounds)]

    def nested(self, used: Container[int]) -> tuple[TestedLoop, range]:
        bodies, symbols = tuple(x.graph for x in self.subgraphs), self.subgraphs[0].symbols
        return TestedLoop(bodies, symbols, self.extents, self.types), range(len(self.types))

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        """Once its length is known the loop is a scan, which has room to keep each state."""
        count, length = len(grads) - 1, as_size(node.outputs[-1], _TYPICAL_ROUNDS)
        first, fixed = node.inputs[:count], node.inputs[count:]
        again = scan(self.subgraphs[1], self.extents, length, first, (), fixed)
        return list(again.op.gradient(again, *grads[:count], *[None] * count))
