"""Says why each version of a model was compiled, and warns when that keeps happening."""

import inspect
import logging
import reprlib
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opweld.ir.source import current_source
from opweld.pytorch.calls.form import CallForm
from opweld.pytorch.layouts import axis_order
from opweld.pytorch.survey import Survey

WARN_AFTER = 16
_ABSENT = "absent"
_UNNAMED = (
    "an object that the model holds, the contents of a constant, or the optimizer's settings "
    "changed"
)

logger = logging.getLogger("opweld")


class History:
    """`causes` has a sentence for each of the latest compilations."""

    def __init__(self) -> None:
        self.causes: deque[str] = deque(maxlen=100)
        self._earlier: deque[dict[str, str]] = deque(maxlen=8)

    def note(
        self,
        model: Callable[..., Any],
        form: CallForm,
        arguments: Survey,
        state: Survey,
        gradients: bool,
    ) -> None:
        now = dict(_facts(model, form, arguments, state))
        now["gradient mode"] = "on" if gradients else "off"
        # The cause is what sets this call apart from the most alike of the earlier ones.
        found = [_differences(before, now) for before in reversed(self._earlier)]
        changes = min(filter(None, found), key=len, default=[]) if found and found[0] else []
        more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
        cause = "; ".join(changes[:3]) + more or (_UNNAMED if found else "the first call")
        self._earlier.append(now)
        self.causes.append(cause)
        logger.info("compiled a version: %s", cause)
        if len(self.causes) == WARN_AFTER:
            source = current_source()
            warnings.warn_explicit(
                f"opweld has compiled this model {WARN_AFTER} times, last because {cause}. "
                "Pass a number that keeps changing as a tensor.",
                RuntimeWarning,
                *((source.file, source.line) if source else ("opweld", 0)),
            )


def _differences(before: dict[str, str], now: dict[str, str]) -> list[str]:
    pairs = {name: (before.get(name, _ABSENT), now.get(name, _ABSENT)) for name in now | before}
    return [
        f"{name} changed from {old} to {new}" for name, (old, new) in pairs.items() if old != new
    ]


def _facts(
    model: Callable[..., Any], form: CallForm, arguments: Survey, state: Survey
) -> Iterator[tuple[str, str]]:
    for name, value in form.values.items():
        yield f"the argument {name}", reprlib.repr(value)
    for name, tensor in zip(form.names, arguments.tensors, strict=True):
        yield from _tensor_facts(name, tensor)
    for paths in form.tensors:
        yield from ((f"the argument {x}", f"the same tensor as {paths[0]}") for x in paths[1:])
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    yield "autocast", str(autocast or "off")
    yield "the default dtype", str(torch.get_default_dtype())

    variables: dict[str, Any] = {}
    if inspect.isfunction(model):
        cells = zip(model.__code__.co_freevars, next(iter(state.bindings), ()), strict=False)
        used = {name: model.__globals__.get(name) for name in model.__code__.co_names}
        variables = {f"the variable {name}": x for name, x in (used | dict(cells)).items()}
    for prefix, module in model.named_modules() if isinstance(model, nn.Module) else ():
        attributes = ((f"{prefix}.{name}".lstrip("."), x) for name, x in vars(module).items())
        variables |= {f"the attribute {name}": x for name, x in attributes}
    for name, value in variables.items():
        if isinstance(value, int | float | str | None):
            yield name, reprlib.repr(value)
    for name, tensor in zip(state.names, state.tensors, strict=True):
        if not nn.parameter.is_lazy(tensor):
            yield from _tensor_facts(f"the model's {name or 'tensor'}", tensor)


def _tensor_facts(name: str, tensor: Tensor) -> Iterator[tuple[str, str]]:
    yield f"the shape of {name}", str(list(tensor.shape))
    yield f"the dtype of {name}", str(tensor.dtype)
    yield f"the device of {name}", str(tensor.device)
    yield f"requires_grad of {name}", str(tensor.requires_grad)
    if tensor.layout == torch.strided:
        order = f"axes {list(axis_order(tensor.shape, tensor.stride()))}, not contiguous"
        yield f"the layout of {name}", "contiguous" if tensor.is_contiguous() else order
