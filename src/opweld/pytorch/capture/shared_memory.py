"""Results that share memory with an operand, or with each other.

Compiled code gives each result memory of its own. These are made by PyTorch instead, as the same
views of one tensor, so that a write to one shows in the others.
"""

import operator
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


def view_chain(node: Any) -> list[fx.Node]:
    """The node, what it is a view of, and so on to the owner of the memory."""
    chain = [node]
    while _is_view(node):
        chain.append(node := node.args[0])
    return chain


def from_view(chain: list[fx.Node], operand: fx.Node) -> list[fx.Node]:
    """The part of a chain that starts from an operand, which may be a view itself."""
    own = view_chain(operand)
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


def steps_along(chain: Sequence[fx.Node], add_output: Any) -> tuple[tuple[Any, Any, Any], ...]:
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
