"""`torch.cond` and `torch.while_loop` as plain Python, for PyTorch to run and differentiate."""

from collections.abc import Callable, Sequence
from typing import Any

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Body, body: Body, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    while condition(*carried, *fixed):
        carried = body(*carried, *fixed)
    return carried


EAGER_FORMS: dict[str, Body] = {"cond": _cond, "while_loop": _while_loop}
