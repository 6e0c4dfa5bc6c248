"""Copies nested arguments and results, with other tensors in them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Unsupported


def rebuild(template: Any, parts: Mapping[int, Any]) -> Any:
    """A copy of `template` with `parts`, by id, in place of some objects in it."""
    kind = type(template)
    if id(template) in parts:
        return parts[id(template)]
    if kind is tuple or kind is list:
        return kind([rebuild(item, parts) for item in template])
    if kind is dict:
        return {name: rebuild(item, parts) for name, item in template.items()}
    return copy_with(template, parts)


def copy_with(original: Any, parts: Mapping[int, Any]) -> Any:
    """As `rebuild`, and an object that occurs twice is still one object."""
    try:
        return copy.deepcopy(original, dict(parts))
    except (TypeError, RuntimeError, copy.Error) as error:
        message = f"arguments and results must allow copy.deepcopy, which failed: {error}"
        raise Unsupported(message) from error


def map_tensors(change: Callable[[Tensor], Any], x: Any) -> Any:
    if isinstance(x, Tensor):
        return change(x)
    if type(x) is dict:
        return {name: map_tensors(change, item) for name, item in x.items()}
    if type(x) is slice:
        return slice(*(map_tensors(change, item) for item in (x.start, x.stop, x.step)))
    if isinstance(x, list | tuple) and not isinstance(x, torch.Size):
        items = [map_tensors(change, item) for item in x]
        return items if isinstance(x, list) else tuple(items)
    return x
