"""Gives zeros to the operands that PyTorch's autograd reaches, and that our graph has dropped.

Building a graph drops an empty tensor, or a piece of a join that is sliced away. With no gradient at
all, an optimizer would skip such a weight's decay and momentum.

A set of operands is the bits of an integer, so one walk of each graph serves all results.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Value, nodes_behind
from opweld.ir.source import at_source
from opweld.ops.control.ignoring import Ignoring
from opweld.ops.primitives.pointwise import StopGradient
from opweld.pytorch.capture.operands import Operand
from opweld.transforms.rewriting import remake


def with_zero_gradients(
    traced: Sequence[Tensor], values: Sequence[Value], operands: dict[Value, Operand]
) -> list[Value]:
    """`values` are those of the `traced` results that will be differentiated."""
    reached, feeding = _reached_by_autograd(traced, list(operands.values()))
    dropped = [
        [x for at, x in enumerate(operands) if bits >> at & 1] if (bits := wanted & ~own) else []
        for wanted, own in zip(reached, _reached_in_graph(values, list(operands)), strict=True)
    ]
    # A result that feeds another has to lie on the other's way back, for its hooks and `.grad`.
    inner = {values[at]: dropped[at] for at in feeding if dropped[at]}
    new: dict[Value, Value] = {}
    for old in nodes_behind(values) if inner else ():
        with at_source(old.source):
            for before, after in zip(old.outputs, remake(old, new, {}).outputs, strict=True):
                new[before] = _ignoring(after, inner.get(before, ()))
    return [
        new[y] if y in new and inner.get(y) == own else _ignoring(new.get(y, y), own)
        for y, own in zip(values, dropped, strict=True)
    ]


def _ignoring(y: Value, operands: Sequence[Value]) -> Value:
    return Ignoring()(y, *operands) if operands else y


def _reached_in_graph(values: Sequence[Value], operands: Sequence[Value]) -> list[int]:
    behind = {x: 1 << at for at, x in enumerate(operands)}
    for node in nodes_behind(values):
        if not isinstance(node.op, StopGradient):
            bits = _union(behind.get(x, 0) for x in node.inputs)
            behind.update((y, bits) for y in node.outputs if y.dtype in FLOATS)
    return [behind.get(y, 0) for y in values]


def _reached_by_autograd(
    results: Sequence[Tensor], operands: Sequence[Operand]
) -> tuple[list[int], list[int]]:
    """The operands behind each result, and the positions of the results that another one reads."""
    ends = {id(x.history or x.traced): 1 << at for at, x in enumerate(operands)}
    behind: dict[Any, int] = {None: 0}
    pending, read = [x.grad_fn for x in results], set[Any]()
    while pending:
        if (node := pending[-1]) in behind:
            pending.pop()
        elif unseen := [x for x, _ in node.next_functions if x not in behind]:  # type: ignore[union-attr]
            pending += unseen
        else:
            read.update(edges := node.next_functions)  # type: ignore[union-attr]
            own = ends.get(id(getattr(node, "variable", node)), 0)
            behind[node] = own | _union(behind[x] for x, _ in edges)
    feeding = [at for at, x in enumerate(results) if (x.grad_fn, x.output_nr) in read]
    return [behind[x.grad_fn] for x in results], feeding


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
