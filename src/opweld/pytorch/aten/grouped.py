"""Products with one weight for each group of rows."""

from typing import Any

import torch
from torch import Tensor

from opweld.ir.graph import Value
from opweld.ops.indexing.grouped_matmul import grouped_matmul
from opweld.pytorch.aten.table import lowers
from opweld.pytorch.private import check

_library = torch.library.Library("opweld", "FRAGMENT")
_library.define("segment_matmul(Tensor x, Tensor offsets, Tensor weights) -> Tensor")
_library.impl(
    "segment_matmul", lambda x, _, weights: x.new_empty(x.shape[0], weights.shape[2]), "Meta"
)


@lowers("opweld::segment_matmul", "pyg::segment_matmul")
def _segment_matmul(x: Value, offsets: Value, weights: Value) -> Value:
    return grouped_matmul(x, weights, offsets)


def _grouped_mm(
    x: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """PyTorch's own shape rule takes only bfloat16, though its kernels take every float."""
    is_plain = offs is not None and bias is None and out_dtype in (None, x.dtype)
    if (x.ndim, weights.ndim) != (2, 3) or not is_plain or x.dtype != weights.dtype:
        return torch._grouped_mm(x, weights, offs, bias, out_dtype)
    check(x.shape[1] == weights.shape[1], lambda: "grouped_mm needs as many terms in both operands")
    check(offs.shape[0] == weights.shape[0], lambda: "grouped_mm needs an offset for each weight")
    return torch.ops.opweld.segment_matmul(x, torch.cat([offs.new_zeros(1), offs]), weights)


SUBSTITUTES = {torch._grouped_mm: _grouped_mm}
