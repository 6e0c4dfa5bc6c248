"""Reads a torch.optim optimizer: its rule for each group, its hyperparameters and its state."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, optim

from opweld.errors import Unsupported
from opweld.pytorch.capture import describe
from opweld.pytorch.layouts import layout_of
from opweld.training.update_rules import Adam, Sgd, UpdateRule

Group = dict[str, Any]


def _read_sgd(group: Group) -> tuple[UpdateRule, list[Any]]:
    rule = Sgd(bool(group["momentum"] != 0), bool(group["nesterov"]), bool(group["maximize"]))
    return rule, [group[name] for name in rule.hyperparameters]


def _read_adam(group: Group) -> tuple[UpdateRule, list[Any]]:
    rule = Adam(*(bool(group[name]) for name in ("amsgrad", "decoupled_weight_decay", "maximize")))
    return rule, [group["lr"], *group["betas"], group["eps"], group["weight_decay"]]


# From a class to a function that gives a group's rule and the values of its hyperparameters.
READERS: dict[type[optim.Optimizer], Callable[[Group], tuple[UpdateRule, list[Any]]]] = {
    optim.SGD: _read_sgd,
    optim.Adam: _read_adam,
    optim.AdamW: _read_adam,
}


def find_reader(optimizer: optim.Optimizer) -> Callable[[Group], tuple[UpdateRule, list[Any]]]:
    """The reader for a known optimizer, or for a subclass that keeps its `step`."""
    step = inspect.unwrap(type(optimizer).step) if isinstance(optimizer, optim.Optimizer) else None
    for kind, reader in READERS.items():
        if step is inspect.unwrap(kind.step):
            if any(group.get("differentiable") for group in optimizer.param_groups):
                raise Unsupported("an optimizer with differentiable=True cannot be fused")
            return reader
    raise Unsupported(
        f"training_model needs one of {', '.join(kind.__name__ for kind in READERS)}, got "
        f"{type(optimizer).__name__}; use opweld.compile in your own loop"
    )


def stored_state(optimizer: optim.Optimizer, parameter: Tensor, name: str) -> Tensor | None:
    return optimizer.state.get(parameter, {}).get(name)


def new_state(parameter: Tensor, name: str) -> Tensor:
    """The zeros with which torch.optim starts."""
    with torch.inference_mode(False):
        if name != "step":
            return torch.zeros_like(parameter)
        wide = torch.get_default_dtype() == torch.float64
        return torch.zeros((), dtype=torch.float64 if wide else torch.float32, device="cpu")


def state_kind(optimizer: optim.Optimizer, parameter: Tensor, name: str) -> Hashable:
    """What the graph knows of a state tensor. It is the same before and after the first step."""
    tensor = stored_state(optimizer, parameter, name)
    if tensor is None and name == "step":
        tensor = new_state(parameter, name)
    shape, _, (dtype, device, *_) = describe(tensor := parameter if tensor is None else tensor)
    return shape, layout_of(tensor), dtype, device
