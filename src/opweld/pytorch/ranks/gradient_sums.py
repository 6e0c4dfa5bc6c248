"""Gradients as tensors, between the compiled parts of a step."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.ir.graph import Value
from opweld.ops.indexing.row_sparse import Rows
from opweld.training.step import Gradient


class RowTensors(NamedTuple):
    """A row-sparse gradient. An id may repeat."""

    ids: Tensor
    values: Tensor

    def added_to(self, table: Tensor) -> Tensor:
        if table.is_cuda:  # where this sorts, and `index_add_` would use atomics
            return table.index_put_((self.ids,), self.values, accumulate=True)
        return table.index_add_(0, self.ids, self.values)


# Contiguous, and float32 or wider. The keys are positions among the optimizer's members.
Gradients = dict[int, Tensor | RowTensors]


def flatten_gradients(grads: Mapping[int, Gradient]) -> list[Value]:
    return [x for grad in grads.values() for x in (grad if isinstance(grad, Rows) else [grad])]


def unflatten_gradients(like: Mapping[int, Gradient], tensors: Iterable[Tensor]) -> Gradients:
    """The tensors for `flatten_gradients(like)`, by member."""
    rest: Iterator[Tensor] = iter(tensors)
    return {
        member: RowTensors(next(rest), next(rest)) if isinstance(grad, Rows) else next(rest)
        for member, grad in like.items()
    }


def join_rows(parts: Iterable[RowTensors]) -> RowTensors:
    return RowTensors(*map(torch.cat, zip(*parts, strict=True)))


class GradientSums:
    """Adds up one update's micro-batches, and remembers what their forwards overwrite."""

    def __init__(self) -> None:
        self.overwritten: dict[int, tuple[Tensor, Tensor]] = {}
        self.restart()

    def restart(self) -> None:
        self._dense: dict[int, Tensor] = {}
        self._rows: dict[int, list[RowTensors]] = {}
        self.loss: Tensor | float = 0.0

    def add(self, grads: Gradients, loss: Tensor | float) -> None:
        """Takes over the tensors."""
        self.loss = loss + self.loss
        for member, grad in grads.items():
            if isinstance(grad, RowTensors):
                self._rows.setdefault(member, []).append(grad)
            elif self._dense.setdefault(member, grad) is not grad:
                self._dense[member].add_(grad)

    def totals(self) -> Gradients:
        found: Gradients = dict(self._dense)
        for member, parts in self._rows.items():
            rows = join_rows(parts)
            found[member] = rows.added_to(self._dense[member]) if member in self._dense else rows
        return dict(sorted(found.items()))

    def remember(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self.overwritten:
                self.overwritten[id(tensor)] = tensor, tensor.detach().clone()

    def undo(self) -> None:
        for tensor, old in reversed(self.overwritten.values()):
            tensor.detach().copy_(old)

    def clear(self) -> None:
        self.overwritten = {}
        self.restart()
