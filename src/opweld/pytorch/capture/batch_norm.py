"""Batch norm for a momentum or a number of rows that is known only at run time."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from opweld.pytorch.private import check

_BATCH_NORM_SETTINGS = "weight", "bias", "training", "momentum", "eps"


def batch_norm(x: Tensor, mean: Any, variance: Any, **settings: Any) -> Tensor:
    """`F.batch_norm` for a momentum that may be symbolic, as with `momentum=None`."""
    momentum = settings["momentum"]
    if not isinstance(momentum, torch.SymFloat) or mean is None:
        return _on_any_rows(x, mean, variance, **settings)
    latest = mean.clone(), variance.clone()
    result = _on_any_rows(x, *latest, **{**settings, "momentum": 1.0})
    for running, batch in zip((mean, variance), latest, strict=True):
        running.add_((batch.detach() - running) * momentum)
    return result


def _on_any_rows(x: Tensor, mean: Any, variance: Any, **settings: Any) -> Tensor:
    """PyTorch asks whether the batch is empty, which a trace cannot tell if data decides it."""
    if not free_unbacked_symbols(x):
        return torch.nn.functional.batch_norm(x, mean, variance, **settings)
    weight, bias, training, momentum, eps = map(settings.get, _BATCH_NORM_SETTINGS)
    if training:
        check(x.numel() != x.shape[1])
    return torch.ops.aten.native_batch_norm(
        x, weight, bias, mean, variance, training, momentum, eps
    )[0]
