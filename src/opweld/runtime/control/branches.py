"""Branches and loops. The host makes each choice, and compiled subgraphs do the work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opweld.ir.dtypes import FLOAT32, HALVES
from opweld.ir.graph import Form, Node, Op, Type, Value, as_tuple
from opweld.ir.sizes import Shape, evaluate
from opweld.runtime.control.subgraphs import Subgraph

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class ControlFlow(Op):
    """`extents` gives the value of each symbol of the subgraphs."""

    subgraphs: tuple[Subgraph, ...]
    extents: Shape
    types: tuple[Type, ...]
    form = Form.HOST

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return self.types


@dataclass(frozen=True)
class Cond(ControlFlow):
    """Runs the first subgraph on the other inputs if the first input is true, else the second."""

    name = "cond"

    def reference(self, predicate: np.ndarray, *arrays: np.ndarray) -> Arrays:
        return self.subgraphs[0 if predicate else 1].run(arrays, self.extents)

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        used = [position for position, grad in enumerate(grads) if grad is not None]
        operands, wanted = node.inputs[1:], _reached(self.subgraphs, used)
        if not wanted:
            return [None] * len(node.inputs)
        pullbacks = tuple(branch.pullback(used, wanted) for branch in self.subgraphs)
        backward = Cond(pullbacks, self.extents, tuple(operands[i].type for i in wanted))
        results = backward(*node.inputs, *(grad for grad in grads if grad is not None))
        return [None, *_placed(results, wanted, len(operands))]


@dataclass(frozen=True)
class WhileLoop(ControlFlow):
    """The subgraphs are a test and a step. Both take the carried inputs, then the fixed ones."""

    name = "while_loop"

    def reference(self, *arrays: np.ndarray) -> Arrays:
        for state in _states(self, arrays):
            last = state
        return last[: len(self.types)]

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        step = self.subgraphs[1]
        # Whatever an output depends on in one step has a gradient in the step before.
        used: list[int] = []
        wanted = [position for position, grad in enumerate(grads) if grad is not None]
        while (carried := [i for i in wanted if i < len(grads)]) != used:
            used, wanted = carried, sorted({*carried, *_reached([step], carried)})
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        backward = WhileLoopGradient(
            (*self.subgraphs, step.pullback(used, wanted)),
            self.extents,
            tuple(node.inputs[i].type for i in wanted),
            tuple(i in given for i in used),
        )
        return _placed(backward(*node.inputs, *given.values()), wanted, len(node.inputs))


@dataclass(frozen=True)
class WhileLoopGradient(ControlFlow):
    """Runs the loop again, then the step's pullback on each state from the last.

    The inputs are the loop's, then the gradient of each carried value that has `arrives` set.
    """

    arrives: tuple[bool, ...]
    name = "the gradient of while_loop"

    def reference(self, *arrays: np.ndarray) -> Arrays:
        _, step, pullback = self.subgraphs
        count, carried = len(step.graph.inputs), len(self.arrives)
        incoming = iter(arrays[count:])
        zeros = [np.zeros([evaluate(n, {}) for n in x.shape], x.dtype) for x in self.types]
        grads = [next(incoming) if x else zeros[i] for i, x in enumerate(self.arrives)]
        totals = [x.astype(FLOAT32) if x.dtype in HALVES else x for x in zeros[carried:]]
        for state in reversed(list(_states(self, arrays[:count]))[:-1]):
            found = pullback.run([*state, *grads], self.extents)
            grads = found[:carried]
            for total, part in zip(totals, found[carried:], strict=True):
                total += part
        return [*grads, *totals]


def _states(loop: ControlFlow, state: Arrays) -> Iterator[Arrays]:
    """The inputs of each test, including the last one, which fails."""
    test, step, *_ = loop.subgraphs
    yield state
    while test.run(state, loop.extents)[0]:
        carried = step.run(state, loop.extents)
        state = [*carried, *state[len(carried) :]]
        yield state


def _reached(subgraphs: Sequence[Subgraph], used: Sequence[int]) -> list[int]:
    """The inputs that get a gradient from the `used` outputs of any of the subgraphs."""

    found = (enumerate(subgraph.gradients(used)[1]) for subgraph in subgraphs)
    return sorted({position for grads in found for position, grad in grads if grad is not None})


def _placed(results: Value | Sequence[Value], at: Sequence[int], count: int) -> list[Value | None]:
    found = dict(zip(at, as_tuple(results), strict=True))
    return [found.get(position) for position in range(count)]
