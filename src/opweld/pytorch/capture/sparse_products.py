"""Calls on sparse matrices in a trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.pytorch import private
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.sparse_inputs import PARTS, is_csr, parts_of

_PRODUCTS = ("_sparse_mm", "mm", "spmm", "matmul", "__matmul__")
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "amax", "amin": "amin"}
_REDUCTIONS |= {"max": "amax", "min": "amin"}


class SparseInputs:
    """Answers calls on the sparse matrices of one trace. Products become gather and scatter."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], ledger: Ledger) -> None:
        self._stand_in, self._ledger = stand_in, ledger

    def takes_part(self, args: Sequence[Any]) -> bool:
        if not args or type(args[0]) is not Tensor or not self._ledger.place_of(args[0]):
            return False
        with private.NoTorchFunction():
            return is_csr(args[0])

    def _parts(self, matrix: Tensor) -> tuple[Sequence[Tensor], Any]:
        """Its three dense tensors, and its number of columns, which may be symbolic."""
        with private.real_tensors():
            found = self._ledger.read(matrix, _description)
        self._ledger.whole(found)
        self._ledger.deep(found["kind"])
        return [found[name] for name in PARTS], found["columns"]

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        matrix, *rest = args
        parts, columns = self._parts(matrix)
        starts, sources, weights = map(self._stand_in, parts)
        shape = torch.Size([starts.shape[0] - 1, columns])
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if (
            name in ("layout", "dtype", "device", "requires_grad", "ndim", "dim")
            or name[:3] == "is_"
        ):
            return func(*args)
        if name in ("shape", "size"):
            axis = kwargs.get("dim", rest[0] if rest else slice(None))
            return shape[axis]
        if name in PARTS:
            return (starts, sources, weights)[PARTS.index(name)]
        if name == "_nnz":
            return sources.shape[0]
        how = kwargs.get("reduce", rest[1] if len(rest) > 1 else "sum")
        if name not in _PRODUCTS or how not in _REDUCTIONS or rest[0].layout != torch.strided:
            refuse(
                f"{name} cannot be compiled on a sparse matrix, only its product with a dense "
                "tensor; prepare the matrix outside the model, or pass an edge list"
            )
        if matrix.requires_grad or matrix.ndim != 2:
            refuse("a sparse matrix needs two axes and no gradient; pass an edge list")
        dense = self._stand_in(rest[0])
        if dense.ndim not in (1, 2):
            refuse(f"a sparse product needs one or two dense axes, got {dense.ndim}")
        torch._check(dense.shape[0] == columns, lambda: f"cannot multiply {shape} by {dense.shape}")
        along = (-1, *[1] * (dense.ndim - 1))
        degrees = (starts[1:] - starts[:-1]).long()
        rows = torch.repeat_interleave(degrees, output_size=sources.shape[0]).view(along)
        messages = dense.index_select(0, sources) * weights.view(along)
        zeros = dense.new_zeros(shape[0], *dense.shape[1:])
        index = rows.expand_as(messages)
        if how == "sum":
            return zeros.scatter_add(0, index, messages)
        return zeros.scatter_reduce(0, index, messages, _REDUCTIONS[how], include_self=False)


def _description(matrix: Tensor) -> dict[str, Any]:
    kind = matrix.layout, matrix.ndim, matrix.requires_grad
    return dict(zip(PARTS, parts_of(matrix), strict=True), columns=matrix.shape[-1], kind=str(kind))
