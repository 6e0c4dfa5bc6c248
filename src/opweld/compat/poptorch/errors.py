"""PopTorch's errors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from opweld.errors import Error
from opweld.ir.source import current_source


class RecoverableError(Error, RuntimeError):
    """An IPU needs a reset. Nothing raises it here, so a handler for it never runs."""

    recovery_action = ""


class UnrecoverableError(Error, RuntimeError):
    """A call cannot go on."""


def require_numbers(results: Iterable[Tensor]) -> None:
    """A negative infinity may be a mask's, and no fault."""
    if any(x.is_floating_point() and not (x < torch.inf).all() for x in results):
        message = "floating point exception: a result holds a NaN or an infinity"
        raise UnrecoverableError(message, current_source())
