"""Loss functions."""

from typing import Any

from opweld.ir.graph import Value
from opweld.ops.nn import losses
from opweld.ops.primitives.pointwise import cast
from opweld.pytorch.aten.table import Decline, Site, lowers

REDUCTIONS = ("none", "mean", "sum")


@lowers("mse_loss")
def _mse(x: Value, target: Value, reduction: int, *, site: Site) -> Value:
    return cast(losses.mse_loss(x, target, reduction=REDUCTIONS[reduction]), site.dtype)


@lowers("huber_loss")
def _huber(x: Value, target: Value, reduction: int, delta: float, *, site: Site) -> Value:
    found = losses.huber_loss(x, target, reduction=REDUCTIONS[reduction], delta=delta)
    return cast(found, site.dtype)


@lowers("smooth_l1_loss")
def _smooth_l1(x: Value, target: Value, reduction: int, beta: float, *, site: Site) -> Value:
    how = REDUCTIONS[reduction]
    if beta == 0:
        return cast(losses.l1_loss(x, target, reduction=how), site.dtype)
    return cast(losses.huber_loss(x, target, reduction=how, delta=beta, scale=1 / beta), site.dtype)


@lowers("binary_cross_entropy")
def _binary_cross_entropy(x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    return losses.binary_cross_entropy(x, target, weight, reduction=REDUCTIONS[reduction])


@lowers("binary_cross_entropy_with_logits")
def _with_logits(
    x: Value, target: Value, weight: Any, pos_weight: Any, reduction: int, *, site: Site
) -> Value:
    how = REDUCTIONS[reduction]
    found = losses.binary_cross_entropy_with_logits(x, target, weight, pos_weight, reduction=how)
    return cast(found, site.dtype)


@lowers("nll_loss", "nll_loss_nd", "nll_loss2d")
def _nll(x: Value, labels: Value, weight: Value | None, reduction: int, ignored: Any) -> Value:
    return losses.nll_loss(x, labels, weight, reduction=REDUCTIONS[reduction], ignore_index=ignored)


@lowers("cross_entropy_loss")
def _cross_entropy(
    x: Value,
    target: Value,
    weight: Any,
    reduction: int,
    ignored: Any,
    smoothing: Any,
    *,
    site: Site,
) -> Value:
    if not isinstance(smoothing, int | float):
        raise Decline
    options = {"reduction": REDUCTIONS[reduction], "ignore_index": ignored}
    found = losses.cross_entropy(x, target, weight, label_smoothing=smoothing, **options)
    return cast(found, site.dtype)
