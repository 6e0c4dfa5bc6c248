"""Cuts a call into micro-batches along axis 0, and joins their results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.ir.graph import reject
from opweld.pytorch.rebuilding import rebuild
from opweld.pytorch.survey import Call, Survey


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
    return [rebuild(call, whole | {x: own[i] for x, own in pieces.items()}) for i in range(count)]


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
