"""Result shapes for the ops whose own rules fail in a trace, where a size depends on data."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from opweld.pytorch.private import call_parts, check


def _class_loss(mode: Any, op: Any, scores: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own shape rule branches on the batch size, which may depend on data."""
    original = functools.partial(call_parts, op)
    with mode:
        if scores.ndim < 2 or not target.ndim:
            return original(scores, target, *args, **kwargs)
        check(scores.shape[0] == target.shape[0], lambda: "the batch sizes differ")
        small = (x.new_empty(2, *x.shape[1:]) for x in (scores, target))
        result = original(*small, *args, **kwargs)
        return result.new_empty(scores.shape[0], *result.shape[1:]) if result.ndim else result


def _ctc_loss(mode: Any, op: Any, scores: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own shape rule fails on a table inside the op, whose size depends on data."""
    reduction = args[4] if len(args) > 4 else kwargs.get("reduction", 1)
    with mode:
        return scores.new_empty(() if reduction else scores.shape[1:-1])


def _attention(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own shape rule chooses a kernel by the lengths, which may depend on data."""
    queries, keys, values = operands = args[:3]
    with mode:
        check(keys.shape[-2] == values.shape[-2], lambda: "attention needs a value for each key")
        check(keys.shape[-1] == queries.shape[-1], lambda: "queries and keys need one width")
        if not any(map(free_unbacked_symbols, operands)):
            return call_parts(op, *args, **kwargs)
        batch = queries.shape[:-2]
        if not kwargs.get("enable_gqa"):
            batch = torch.broadcast_shapes(*(x.shape[:-2] for x in operands))
        return queries.new_empty(*batch, queries.shape[-2], values.shape[-1])


_aten = torch.ops.aten
SHAPE_RULES: dict[Any, Callable[..., Any]] = {
    _aten.cross_entropy_loss.default: _class_loss,
    _aten.nll_loss_nd.default: _class_loss,
    _aten.nll_loss.default: _class_loss,
    _aten.ctc_loss.IntList: _ctc_loss,
    _aten.ctc_loss.Tensor: _ctc_loss,
    _aten.scaled_dot_product_attention.default: _attention,
}
