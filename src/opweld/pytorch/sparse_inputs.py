"""Sparse CSR matrices, such as a graph's adjacency, as three dense tensors."""

from typing import Any

import torch
from torch import Tensor

PARTS = ("crow_indices", "col_indices", "values")


def is_csr(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.sparse_csr


def parts_of(matrix: Tensor) -> list[Tensor]:
    parts = [getattr(matrix.detach(), name)() for name in PARTS]
    for part in parts:
        vars(part).update(vars(matrix))  # a declaration that the matrix is constant
    return parts
