"""Results that share memory with an operand, or with each other.

Compiled code gives each result memory of its own. These are made by PyTorch instead, as the same
views of one tensor, so that a write to one shows in the others.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from opweld.errors import Unsupported


@dataclass(frozen=True)
class Size:
    """An argument of a view that is the output at `position`."""

    position: int


@dataclass(frozen=True)
class View:
    """`steps` lead to the result from the input or the output at `position`."""

    of_input: bool
    position: int
    steps: tuple[tuple[Any, Any, Any], ...]

    def make(self, base: Tensor, outputs: Sequence[Any]) -> Tensor:
        for op, args, kwargs in self.steps:
            filled = fx.node.map_aggregate(
                args, lambda x: outputs[x.position] if type(x) is Size else x
            )
            base = op(base, *filled, **kwargs)
        return base


class Sharing:
    """`operands` are the positions of those whose memory a result has."""

    def __init__(self, results: Sequence[Any], operands: Sequence[Tensor]) -> None:
        owners = {x.untyped_storage(): position for position, x in enumerate(operands)}
        memories = {
            at: x.untyped_storage() for at, x in enumerate(results) if isinstance(x, Tensor)
        }
        counts = Counter(memories.values())
        # From a result's position to that of the operand whose memory it has, or else to None.
        self._owners = {
            at: owners.get(x) for at, x in memories.items() if x in owners or counts[x] > 1
        }
        self.operands = list({at: 0 for at in self._owners.values() if at is not None})

    def views(
        self, outputs: list[fx.Node], operands: Sequence[fx.Node], differentiable: list[bool]
    ) -> dict[int, View]:
        """Adds the tensors and sizes that they are made of to `outputs`, and to `differentiable`."""
        count, owners = len(outputs), dict(zip(self.operands, operands, strict=True))

        def add_output(node: fx.Node) -> int:
            if node not in outputs[count:]:
                outputs.append(node)
                differentiable.append(False)
            return outputs.index(node, count)

        views = {}
        for position, owner in self._owners.items():
            chain = _view_chain(outputs[position])
            chain = chain if owner is None else _from_view(chain, owners[owner])
            steps = _steps_along(chain, add_output)
            base = add_output(chain[-1]) if owner is None else owner
            if owner is None:
                differentiable[base] |= differentiable[position]
            views[position] = View(owner is not None, base, steps)
        return views


def _view_chain(node: Any) -> list[fx.Node]:
    """The node, what it is a view of, and so on to the owner of the memory."""
    chain = [node]
    while _is_view(node):
        chain.append(node := node.args[0])
    return chain


def _from_view(chain: list[fx.Node], operand: fx.Node) -> list[fx.Node]:
    """The part of a chain that starts from an operand, which may be a view itself."""
    own = _view_chain(operand)
    first = len(chain) - len(own)
    if (
        first < 0
        or chain[-1] is not own[-1]
        or [x.target for x in chain[first:]] != [x.target for x in own]
    ):
        raise Unsupported("a result shares an operand's memory in an unknown way; return a clone")
    return chain[: first + 1]


def _is_view(node: Any) -> bool:
    is_piece = node.target is operator.getitem and _is_view(node.args[0])
    return is_piece or getattr(node.target, "is_view", False)


def _steps_along(chain: Sequence[fx.Node], add_output: Any) -> tuple[tuple[Any, Any, Any], ...]:
    """`add_output` makes an output of a node, and gives its position."""

    def as_argument(x: Any) -> Any:
        return Size(add_output(x)) if isinstance(x, fx.Node) else x

    steps = []
    for node in reversed(chain[:-1]):
        if any(isinstance(x.meta.get("val"), Tensor) for x in node.all_input_nodes[1:]):
            raise Unsupported(f"a result shares memory through {node.target}; return a clone")
        args = fx.node.map_aggregate(node.args[1:], as_argument)
        # The trace saw a dense copy of a tensor with gaps, which allows more views.
        op = torch.ops.aten.reshape.default if node.target is torch.ops.aten.view.default else None
        steps.append((op or node.target, args, dict(node.kwargs)))
    return tuple(steps)
