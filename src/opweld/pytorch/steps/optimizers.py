"""Reads a torch.optim optimizer: the rule that it follows, and its state."""

import inspect
import os
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, optim

from opweld.errors import InvalidArgument
from opweld.ir.graph import reject
from opweld.pytorch.capture.forward import describe
from opweld.pytorch.layouts import layout_of
from opweld.pytorch.optim import LAMB, RowWiseAdagrad
from opweld.training import update_rules as rules
from opweld.training.update_rules import Group, UpdateRule

_TORCH = os.path.dirname(torch.__file__) + os.sep
RULES: dict[type[optim.Optimizer], type[UpdateRule]] = {
    optim.SGD: rules.Sgd,
    optim.Adam: rules.Adam,
    optim.AdamW: rules.Adam,
    optim.SparseAdam: rules.SparseAdam,
    optim.Adagrad: rules.Adagrad,
    optim.RMSprop: rules.RmsProp,
    optim.Adadelta: rules.Adadelta,
    LAMB: rules.Lamb,
    RowWiseAdagrad: rules.RowWiseAdagrad,
}


def find_rule(optimizer: optim.Optimizer) -> type[UpdateRule]:
    """The rule of a known optimizer, or of a subclass, whose `step` nobody has replaced or wrapped;
    else `Unchanged`."""
    if not isinstance(optimizer, optim.Optimizer):
        got = type(optimizer).__name__
        raise InvalidArgument(f"training_model needs a torch.optim.Optimizer, got {got}")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return rules.Unchanged
    step = inspect.unwrap(optimizer.step, stop=lambda x: not _is_pytorchs_wrapper(x))
    step = getattr(step, "__func__", step)
    return next((rule for kind, rule in RULES.items() if _is_own_step(step, kind)), rules.Unchanged)


def _is_pytorchs_wrapper(function: Any) -> bool:
    """Schedulers, hooks and `no_grad` wrap `step`, and a fused step does their work too."""
    return getattr(getattr(function, "__code__", None), "co_filename", "").startswith(_TORCH)


def _is_own_step(step: Any, kind: type) -> bool:
    owner = next(x for x in kind.__mro__ if "step" in vars(x))
    code = getattr(step, "__code__", None)
    is_there = code is not None and code.co_filename == inspect.getfile(owner)
    return is_there and code.co_qualname == f"{owner.__name__}.step"  # type: ignore[union-attr]


def needs_closure(optimizer: optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def stored_state(optimizer: optim.Optimizer, parameter: Tensor, name: str) -> Tensor | None:
    state = optimizer.state.get(parameter, {})
    if not isinstance(state.get(name), Tensor | None):
        reject(f"the optimizer's {name}", "a tensor", repr(state[name]))
    # PyTorch's SGD keeps the momentum of sparse gradients sparse, and can go on with it dense.
    if getattr(state.get(name), "is_sparse", False):
        state[name] = state[name].to_dense()
    return state.get(name)


def new_state(parameter: Tensor, name: str, rule: UpdateRule, group: Group) -> Tensor:
    """The tensor with which torch.optim starts."""
    with torch.inference_mode(False):
        if name == "step":
            wide = torch.get_default_dtype() == torch.float64
            place = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            return torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=place)
        shape: Any = rule.state_shape(name, tuple(parameter.shape))
        like = (
            torch.empty_like(parameter) if shape == parameter.shape else parameter.new_empty(shape)
        )
        return like.fill_(rule.first_state(name, group))


def state_or_like(
    optimizer: optim.Optimizer, parameter: Tensor, name: str, rule: UpdateRule, group: Group
) -> Tensor:
    """A state tensor, or before the first step one of its kind, which allocates no whole table."""
    if (tensor := stored_state(optimizer, parameter, name)) is not None:
        return tensor
    is_alike = name != "step" and rule.state_shape(name, tuple(parameter.shape)) == parameter.shape
    return parameter if is_alike else new_state(parameter, name, rule, group)


def tensor_kind(tensor: Tensor) -> Hashable:
    """What a graph knows of a parameter or a state tensor."""
    shape, _, (dtype, device, *_) = describe(tensor)
    return shape, layout_of(tensor), dtype, device
