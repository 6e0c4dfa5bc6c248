"""Compares the trace with the graph that PyTorch's own autograd has built beside it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opweld.errors import Unsupported
from opweld.pytorch.capture.operands import Operand


def history_of(tensors: Iterable[Tensor], stop: Any = None) -> Iterator[Any]:
    """The nodes of autograd's graph behind the tensors, and not behind the node `stop`."""
    pending, seen = [x.grad_fn for x in tensors], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)  # type: ignore[arg-type]
            yield node
            pending += () if node is stop else (x for x, _ in node.next_functions)  # type: ignore[union-attr]


def reached_operands(results: Sequence[Tensor], operands: Sequence[Operand]) -> list[Operand]:
    """Those that autograd would give a gradient. It must use no backward that the trace lacks."""
    ends: set[Any] = set()
    for node in history_of(results):
        ends.add(id(getattr(node, "variable", node)))
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        is_custom |= "CppNode" in node.name()
        if is_custom and not getattr(node, "is_accounted_for", False):
            raise Unsupported(
                f"the model uses {node.name()}, a gradient that the trace did not see"
            )
    return [x for x in operands if id(x.traced) in ends or x.history and id(x.history) in ends]


def require_paths(graph: fx.Graph, reached: Sequence[Operand]) -> None:
    """Raises unless the graph's outputs have a way back to each operand that no `detach` cuts."""
    pending, seen = [graph.output_node()], set()
    while pending:
        node = pending.pop()
        if node not in seen and node.target is not torch.ops.aten.detach.default:
            seen.add(node)
            pending += node.all_input_nodes
    for operand in reached:
        if operand.node not in seen:
            name = ".".join(operand.place.names()) or "a tensor"
            raise Unsupported(f"the trace would lose the gradient that autograd gives {name}")
