"""Calls on sparse matrices in a trace: on CSR inputs, and on those that the code builds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.pytorch import private
from opweld.pytorch.capture.sparse_matrices import REDUCTIONS, Matrix
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.rebuilding import map_tensors
from opweld.pytorch.sparse_inputs import PARTS, is_csr, parts_of

_PRODUCTS = ("_sparse_mm", "mm", "spmm", "matmul", "__matmul__")
_COO, _CSR = torch.sparse_coo, torch.sparse_csr
_ADVICE = "prepare the matrix outside the model, or pass an edge list"


class SparseCalls:
    """The code holds a matrix that it has built by a token: an empty tensor that no graph takes."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], ledger: Ledger) -> None:
        self._stand_in, self._ledger = stand_in, ledger
        self._built: dict[int, tuple[Tensor, Matrix]] = {}

    def takes_part(self, func: Any, args: Sequence[Any]) -> bool:
        is_maker = func is torch.sparse_csr_tensor or func is torch.sparse_coo_tensor
        return is_maker or bool(args) and self._is_sparse(args[0])

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.sparse_csr_tensor or func is torch.sparse_coo_tensor:
            make = _make_csr if func is torch.sparse_csr_tensor else _make_coo
            args, kwargs = map_tensors(self._stand_in, (args, kwargs))
            return self._token(make(*args, **kwargs))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        matrix, rest = self._matrix(args[0]), args[1:]
        if name in _PRODUCTS:
            return self._multiply(matrix, *rest, **kwargs)
        found = _answer(matrix, name, *map_tensors(self._stand_in, (rest, kwargs)))
        return self._token(found) if isinstance(found, Matrix) else found

    def _is_sparse(self, x: Any) -> bool:
        if type(x) is not Tensor or not (id(x) in self._built or self._ledger.place_of(x)):
            return False
        with private.NoTorchFunction():
            return id(x) in self._built or is_csr(x)

    def _token(self, matrix: Matrix) -> Tensor:
        with private.real_tensors():
            token = torch.empty(0, 0).to_sparse()
        self._built[id(token)] = token, matrix
        return token

    def _matrix(self, x: Tensor) -> Matrix:
        if id(x) in self._built:
            return self._built[id(x)][1]
        with private.real_tensors():
            found = self._ledger.read(x, _description)
        self._ledger.whole(found)
        self._ledger.deep(found["kind"])
        if x.requires_grad or x.ndim != 2:
            refuse("a sparse matrix needs two axes and no gradient; pass an edge list")
        starts, columns, values = (self._stand_in(found[name]) for name in PARTS)
        return Matrix.from_csr(starts, columns, values, found["columns"])

    def _multiply(self, matrix: Matrix, other: Tensor, reduce: str = "sum") -> Tensor:
        right = self._matrix(other) if self._is_sparse(other) else self._stand_in(other)
        if len(right.shape) not in (1, 2):
            refuse(f"a sparse product needs one or two dense axes, got {len(right.shape)}")
        torch._check(
            right.shape[0] == matrix.shape[1],
            lambda: f"cannot multiply {matrix.shape} by {right.shape}",
        )
        if not isinstance(right, Matrix):
            if reduce in (REDUCTIONS if matrix.layout == _CSR else ["sum"]):
                return matrix.times_dense(right, reduce)
        elif matrix.layout == right.layout == _CSR and reduce == "sum":
            return self._token(matrix.times(right))
        refuse(f"this product of a sparse matrix cannot be compiled; {_ADVICE}")


def _answer(matrix: Matrix, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_coo, is_csr = matrix.layout == _COO, matrix.layout == _CSR
    question: list[Any] = [name, *args, *kwargs.values()]
    match question:
        case ["layout"]:
            return matrix.layout
        case ["shape" | "size", *axis]:
            return matrix.shape[axis[0]] if axis else matrix.shape
        case ["ndim" | "dim"]:
            return 2
        case ["dtype" | "device" | "requires_grad" | "is_cuda" | "is_cpu" | "is_nested"]:
            return getattr(matrix.values, name)
        case ["is_floating_point"]:
            return matrix.values.is_floating_point()
        case ["is_sparse" | "is_sparse_csr"]:
            return is_coo if name == "is_sparse" else is_csr
        case ["_nnz"] if is_csr or matrix.is_coalesced:
            return matrix.columns.shape[0]
        case ["crow_indices" | "col_indices"] if is_csr:
            return matrix.row_starts() if name == "crow_indices" else matrix.columns
        case ["values"] if matrix.is_coalesced:
            return matrix.values
        case ["indices"] if is_coo and matrix.is_coalesced:
            return torch.stack([matrix.rows, matrix.columns])
        case ["coalesce"] if is_coo:
            return matrix.coalesced()
        case ["_coalesced_", True] if is_coo and matrix.is_coalesced:
            return matrix
        case ["to_sparse_csr"]:
            return matrix.in_layout(_CSR)
        case ["to_sparse" | "to_sparse_coo"] if is_csr or is_coo:
            return matrix.in_layout(_COO)
        case ["t"] if is_csr or is_coo:
            return matrix.transposed()
        case ["index_select", 0 | -2, index] if is_coo:
            return matrix.with_rows(index)
        case ["index_select", 1 | -1, index] if is_coo:
            return matrix.transposed().with_rows(index).transposed()
    refuse(f"{name} cannot be compiled on this sparse matrix; {_ADVICE}")


def _make_csr(
    crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any
) -> Matrix:
    _require_plain((crow_indices, col_indices, values), size, options)
    torch._check(crow_indices.shape[0] == size[0] + 1)
    return Matrix.from_csr(crow_indices, col_indices, values, size[1])


def _make_coo(
    indices: Any, values: Any, size: Any = None, is_coalesced: Any = None, **options: Any
) -> Matrix:
    _require_plain((indices, values), size, options)
    rows, columns = indices.long()
    return Matrix(rows, columns, values, torch.Size(size), _COO, bool(is_coalesced))


def _require_plain(parts: Sequence[Any], size: Any, options: dict[str, Any]) -> None:
    values = parts[-1]
    is_matrix = all(isinstance(x, Tensor) for x in parts) and values.ndim == 1
    if not is_matrix or size is None or len(size) != 2:
        refuse(f"a sparse tensor needs tensors of parts, and the size of its two axes; {_ADVICE}")
    for name, given in options.items():
        if given and given != getattr(values, name, None) or name == "requires_grad" and given:
            refuse(f"a sparse matrix cannot be built with {name}={given}; {_ADVICE}")


def _description(matrix: Tensor) -> dict[str, Any]:
    kind = matrix.layout, matrix.ndim, matrix.requires_grad
    return dict(zip(PARTS, parts_of(matrix), strict=True), columns=matrix.shape[-1], kind=str(kind))
