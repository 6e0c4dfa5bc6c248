"""Finds the loss in what a model returns."""

from collections.abc import Mapping, Sized
from typing import Any

from torch import Tensor

from opweld.errors import InvalidArgument
from opweld.ir.source import current_source
from opweld.pytorch.capture.gradient_check import history_of


class NoLoss(InvalidArgument):
    """PyTorch would find no loss either, so it is not asked."""


def pick_loss(result: Any, marked: list[Tensor]) -> Tensor:
    """What `identity_loss` marks, else the only output, else its `loss`, else its last element."""
    loss, name = marked[-1] if marked else result, "result"
    others: dict[str, Any] = {}
    while not isinstance(loss, Tensor):
        if isinstance(loss, Mapping) and "loss" in loss:
            loss, others = loss["loss"], {}
        elif hasattr(loss, "loss"):
            loss, others = loss.loss, {}
        elif isinstance(loss, Mapping | list | tuple) and loss:
            items = loss.items() if isinstance(loss, Mapping) else enumerate(loss)
            *before, (name, loss) = ((f"{name}[{key!r}]", item) for key, item in items)
            others.update(before)
        else:
            break
    if (
        not isinstance(loss, Tensor)
        or not loss.is_floating_point()
        or not (marked or _is_scalar(loss))
    ):
        got = type(loss).__name__
        if isinstance(loss, Tensor):
            got = f"{str(loss.dtype).removeprefix('torch.')}{list(loss.shape)}"
        raise NoLoss(
            f"training_model needs a floating scalar as the loss, got {got}; "
            "pass loss_fn, or mark the loss with opweld.identity_loss",
            current_source(),
        )
    for other, total in others.items():
        if isinstance(total, Tensor) and _is_scalar(total) and _is_part_of(loss, total):
            raise NoLoss(
                f"the loss is taken to be the last element, {name}, but that is only a part of "
                f"{other}; mark the one to train on with opweld.identity_loss",
                current_source(),
            )
    return loss


def _is_scalar(x: Tensor) -> bool:
    return all(type(size) is int and size == 1 for size in x.shape)


def _is_part_of(part: Tensor, total: Tensor) -> bool:
    """A mere function of the loss, such as a perplexity, has no other way to a leaf."""
    nodes = list(history_of([total], stop=part.grad_fn))
    return part.grad_fn in nodes and any(hasattr(node, "variable") for node in nodes)


def require_gradients(grads: Sized) -> None:
    if not grads:
        message = "the loss needs to depend on a parameter of the optimizer, and it does not"
        raise NoLoss(message, current_source())
