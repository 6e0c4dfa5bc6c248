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


def split_call(call: Call, count: int) -> list[Call]:
    """`count` calls on equal parts of each tensor. A tensor with no axes goes whole to each."""
    if count == 1:
        return [call]
    survey, op = Survey(call, data=True), f"a call of {count} micro-batches"
    tensors = [x for x in survey.tensors if x.ndim]
    if survey.sparse or not tensors:
        reject(op, "dense tensors to cut", "a sparse one" if survey.sparse else "none")
    for tensor in tensors:
        if len(tensor) % count:
            reject(op, f"a multiple of {count} along axis 0 of each tensor", tuple(tensor.shape))
    whole = {id(x): x for x in (*survey.opaque, *survey.tensors)}
    pieces = {id(x): x.tensor_split(count) for x in tensors}
    special = [x for x in tree_leaves(call) if type(x) in REBUILDERS]

    def part(number: int) -> Call:
        def cut(x: Tensor) -> Tensor:
            return x.tensor_split(count)[number] if x.ndim else x

        made = {id(x): REBUILDERS[type(x)](x, cut) for x in special}
        return rebuild(call, whole | {x: own[number] for x, own in pieces.items()} | made)

    return list(map(part, range(count)))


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
