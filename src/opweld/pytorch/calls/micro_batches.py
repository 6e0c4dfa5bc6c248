"""Cuts a call into micro-batches along axis 0, and joins their results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.ir.graph import reject
from opweld.pytorch.private import tree_leaves
from opweld.pytorch.rebuilding import rebuild
from opweld.pytorch.survey import Call, Survey

# For a class that cannot be copied with other tensors in it: from an instance and a function that
# changes a tensor to another instance.
REBUILDERS: dict[type, Callable[[Any, Callable[[Tensor], Tensor]], Any]] = {}


class MicroBatches:
    """`count` calls on equal parts of each tensor. A tensor with no axes goes whole to each."""

    def __init__(self, call: Call, count: int) -> None:
        self._call, self.count, self.has_own_parsers = call, count, False
        if count == 1:
            return
        survey, op = Survey(call, data=True), f"a call of {count} micro-batches"
        self._tensors = [x for x in survey.tensors if x.ndim]
        if survey.sparse or not self._tensors:
            reject(op, "dense tensors to cut", "a sparse one" if survey.sparse else "none")
        for tensor in self._tensors:
            if len(tensor) % count:
                needed = f"a multiple of {count} along axis 0 of each tensor"
                reject(op, needed, tuple(tensor.shape))
        self._whole = {id(x): x for x in (*survey.opaque, *survey.tensors)}
        self._special = [x for x in tree_leaves(call) if type(x) in REBUILDERS]
        self.has_own_parsers = bool(self._special)

    def part(self, number: int) -> Call:
        return self._call if self.count == 1 else self.cut(number)[0]

    def cut(self, number: int) -> tuple[Call, dict[int, Tensor]]:
        """One of several calls, and by the id of each part in it the tensor that it is from."""

        def piece(x: Tensor) -> Tensor:
            return x.narrow(0, number * (rows := len(x) // self.count), rows) if x.ndim else x

        pieces = {id(x): piece(x) for x in self._tensors}
        made = {id(x): REBUILDERS[type(x)](x, piece) for x in self._special}
        wholes = {id(pieces[id(x)]): x for x in self._tensors}
        return rebuild(self._call, self._whole | pieces | made), wholes


def split_call(call: Call, count: int) -> list[Call]:
    return list(map(MicroBatches(call, count).part, range(count)))


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_1d(x) for x in tensors])


def join_results(
    results: Sequence[Any], combine: Callable[[Sequence[Tensor]], Tensor] = concatenate
) -> Any:
    """The last result, with each of its tensors combined with those in its place in the others."""
    surveys = [Survey(result, data=True) for result in results]
    parts = {id(x): x for x in surveys[-1].opaque}
    for alike in zip(*(survey.tensors for survey in surveys), strict=True):
        parts[id(alike[-1])] = combine(alike)
    return rebuild(results[-1], parts)
