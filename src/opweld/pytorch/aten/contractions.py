"""Einsum and its relatives."""

from collections.abc import Sequence
from typing import Any

from opweld.ir.graph import Value
from opweld.ops.math import contractions
from opweld.ops.primitives.pointwise import cast
from opweld.pytorch.aten.table import Site, lowers


@lowers("einsum")
def _einsum(equation: str, operands: Sequence[Value], *, site: Site, **_: Any) -> Value:
    # PyTorch's dtype is wider than the operands' where it sums integers outside a product.
    return contractions.einsum(equation, *(cast(x, site.dtype) for x in operands))


@lowers("tensordot")
def _tensordot(
    a: Value, b: Value, of_a: Sequence[int], of_b: Sequence[int], *, site: Site
) -> Value:
    return contractions.tensordot(cast(a, site.dtype), cast(b, site.dtype), (of_a, of_b))


@lowers("linalg_cross")
def _cross(a: Value, b: Value, *, dim: int = -1) -> Value:
    return contractions.cross(a, b, dim)


@lowers("meshgrid")
def _meshgrid(lines: Sequence[Value], *, indexing: str = "ij") -> tuple[Value, ...]:
    return contractions.meshgrid(*lines, indexing=indexing)
