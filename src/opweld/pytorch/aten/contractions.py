"""Einsum and its relatives."""

from collections.abc import Sequence
from typing import Any

from opweld.ir.graph import Value
from opweld.ops.indexing.grouped_matmul import grouped_matmul
from opweld.ops.math import contractions
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.views import pad_axis
from opweld.pytorch.aten.table import Decline, Site, lowers


@lowers("einsum")
def _einsum(equation: str, operands: Sequence[Value], *, site: Site, **_: Any) -> Value:
    # PyTorch's dtype is wider than the operands' where it sums integers outside a product.
    return contractions.einsum(equation, *(cast(x, site.dtype) for x in operands))


@lowers("tensordot")
def _tensordot(
    a: Value, b: Value, of_a: Sequence[int], of_b: Sequence[int], *, site: Site
) -> Value:
    return contractions.tensordot(cast(a, site.dtype), cast(b, site.dtype), (of_a, of_b))


@lowers("_grouped_mm")
def _grouped_mm(x: Value, weights: Value, stops: Any, bias: Any, *_: Any, site: Site) -> Value:
    if (x.ndim, weights.ndim) != (2, 3) or bias is not None or site.dtype != x.dtype:
        raise Decline
    return grouped_matmul(x, weights, pad_axis(stops, 0, 1, 0))


lowers("pyg::segment_matmul")(lambda x, offsets, weights: grouped_matmul(x, weights, offsets))


@lowers("meshgrid")
def _meshgrid(lines: Sequence[Value], *, indexing: str = "ij") -> tuple[Value, ...]:
    return contractions.meshgrid(*lines, indexing=indexing)
