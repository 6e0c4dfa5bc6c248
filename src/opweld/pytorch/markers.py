"""Calls by which a model tells the compiler something. All of them work in plain PyTorch too."""

from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor

from opweld.errors import InvalidArgument
from opweld.ir.source import current_source
from opweld.pytorch.survey import Survey

T = TypeVar("T")

# The losses marked so far in the trace or the step that is running, if one is.
marked_losses: ContextVar[list[Tensor] | None] = ContextVar("marked_losses", default=None)
# Whether PyTorch's own loss functions mark their results too, as they do in PopTorch.
builtin_losses_count: ContextVar[bool] = ContextVar("builtin_losses_count", default=False)
_OTHER_LOSSES = (
    "cross_entropy",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "kl_div",
)


def note_call(name: str, result: Any) -> None:
    """Sees each call into PyTorch during a trace."""
    is_loss = builtin_losses_count.get() and (name.endswith("_loss") or name in _OTHER_LOSSES)
    if is_loss and getattr(result, "requires_grad", False):
        identity_loss(result)


def identity_loss(x: Tensor, reduction: str = "none") -> Tensor:
    """Marks `x` as the loss to train on, and returns its "sum" or "mean", or with "none" itself."""
    if reduction not in ("sum", "mean", "none"):
        message = f'identity_loss needs "sum", "mean" or "none", got {reduction!r}'
        raise InvalidArgument(message, current_source())
    loss = x if reduction == "none" else getattr(x, reduction)()
    if (marked := marked_losses.get()) is not None:
        marked.append(loss)
    return loss


def declare_constant(x: T) -> T:
    """Declares that a tensor, or each tensor in an object, is the same from call to call.

    Work that depends only on constants, such as sorting a graph's edges, is then done once.
    Passing another tensor, or changing this one in place, is safe but compiles again.
    """
    survey = Survey(x, data=True)
    tensors: list[Any] = [*survey.tensors, *survey.sparse]
    if not tensors:
        message = f"declare_constant needs a tensor or an object with some, got {type(x).__name__}"
        raise InvalidArgument(message, current_source())
    for tensor in tensors:
        if tensor.is_inference():
            message = "declare_constant needs tensors made outside torch.inference_mode"
            raise InvalidArgument(message, current_source())
        tensor._opweld_constant = True
    return x


def is_constant(tensor: Tensor) -> bool:
    return hasattr(tensor, "_opweld_constant") and not tensor.is_inference()
