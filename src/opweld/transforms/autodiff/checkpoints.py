"""Values that a backward pass computes again, and values that stay apart from equal ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opweld.ir.graph import Node, Op, Value
from opweld.ops.control.ordering import after
from opweld.ops.primitives.pointwise import cast
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.rewriting import replay


@dataclass(frozen=True)
class Distinct(Op):
    """Its input as a value of its own, so that a gradient can be taken with respect to it alone."""

    label: str
    name = "distinct"

    def reference(self, x: Any) -> Any:
        return x

    def decompose(self, x: Value) -> Value:
        return x

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [grad]


@dataclass(frozen=True)
class Checkpoint(Op):
    """Passes on `count` results. Their gradient keeps nothing between the sources and them.

    The operands are the results, then the sources, which cut every path by which a gradient
    leaves. The first `activations` sources wait for the gradient, so the work is really repeated.
    """

    count: int
    activations: int
    name = "checkpoint"

    def reference(self, *arrays: Any) -> Sequence[Any]:
        return arrays[: self.count]

    def decompose(self, *operands: Value) -> Sequence[Value]:
        return operands[: self.count]

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        results = [node.inputs[i] for i, grad in enumerate(grads) if grad is not None]
        seeds = [grad for grad in grads if grad is not None]
        sources = node.inputs[self.count :]
        stand_ins = {x: Value(x.type) for x in sources}
        pairs = zip(replay(results, stand_ins), seeds, strict=True)
        found = dict(zip(stand_ins, backpropagate(pairs, list(stand_ins.values())), strict=True))

        late = {x: x for x in seeds} | {stand_in: x for x, stand_in in stand_ins.items()}
        if 0 not in seeds[0].shape:
            signal = seeds[0][(0,) * seeds[0].ndim]
            late.update(
                {stand_ins[x]: after(x, cast(signal, x.dtype)) for x in sources[: self.activations]}
            )
        ordered = [found.pop(x, None) for x in sources]
        computed = iter(replay((g for g in ordered if g is not None), late))
        return [*[None] * self.count, *(None if g is None else next(computed) for g in ordered)]


def drop_checkpoint(node: Node) -> Sequence[Value] | None:
    return node.inputs[: node.op.count] if isinstance(node.op, Checkpoint) else None
