"""Gives zeros to the operands that PyTorch's autograd reaches, and that our graph has dropped.

Building a graph drops an empty tensor, or a piece of a join that is sliced away. With no gradient at
all, an optimizer would skip such a weight's decay and momentum.
"""

from collections.abc import Sequence
from typing import Any

from opweld.ir.graph import Value, nodes_behind
from opweld.ops.control.ignoring import Ignoring
from opweld.pytorch.capture.gradient_check import reached_operands
from opweld.pytorch.capture.operands import Operand


def with_zero_gradients(
    traced: Sequence[Any], values: Sequence[Value], operands: dict[Value, Operand]
) -> list[Value]:
    """`values` are those of the `traced` results that will be differentiated."""
    behind = {*values, *(x for node in nodes_behind(values) for x in node.inputs)}
    unread = {id(y): x for x, y in operands.items() if x not in behind}
    dropped = reached_operands(traced, [operands[x] for x in unread.values()]) if unread else []
    if not dropped:
        return list(values)
    ignored = ([unread[id(x)] for x in reached_operands([y], dropped)] for y in traced)
    return [Ignoring()(y, *own) if own else y for y, own in zip(values, ignored, strict=True)]
