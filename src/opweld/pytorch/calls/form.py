"""The names of a call's arguments, and of the tensors and Python values inside them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from opweld.pytorch.guards.places import Place
from opweld.pytorch.survey import Call, Survey
from opweld.runtime.archives.arguments import paths_in


@dataclass(frozen=True)
class CallForm:
    """`tensors` gives the paths of each tensor that a trace has read, in its order. `unread` has
    the path, dtype and number of axes of each other tensor, and `values` the rest.

    A tensor that is passed twice has two paths. None of this keeps a tensor alive.
    """

    parameters: list[str]
    tensors: list[list[str]]
    unread: list[tuple[str, Any, int]]
    values: dict[str, Any]

    @staticmethod
    def of(
        model: Callable[..., Any], call: Call, read: Sequence[Tensor], target: bool
    ) -> "CallForm":
        """With `target`, the last positional argument is for a loss function, not the model."""
        args, kwargs = call
        count, names = len(args) - target, _parameter_names(model)
        names += (f"input{position}" for position in range(len(names), count))
        if target:
            names[count:] = ["loss_target" if "target" in [*names[:count], *kwargs] else "target"]
        paths: dict[int, list[str]] = {id(tensor): [] for tensor in read}
        values, unread = {}, []
        for path, x in paths_in(dict(zip(names, args, strict=False)) | kwargs).items():
            inside = Survey({path: x}, data=True)
            for tensor, name in zip(inside.tensors, inside.names, strict=True):
                paths.get(id(tensor), []).append(path if isinstance(x, Tensor) else name)
                unread += [] if id(tensor) in paths else [(name, tensor.dtype, tensor.ndim)]
            if not inside.tensors:
                values[path] = x
        return CallForm(names, list(paths.values()), unread, values)

    def path_of(self, place: Place) -> str:
        """What the caller calls a place in the arguments."""
        first, *rest = place.names() or ["arguments"]
        is_positional = first.isdigit() and int(first) < len(self.parameters)
        return ".".join([self.parameters[int(first)] if is_positional else first, *rest])

    @property
    def names(self) -> list[str]:
        return [paths[0] if paths else f"input{at}" for at, paths in enumerate(self.tensors)]


def _parameter_names(model: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):  # a function written in C
        return []
    return [x.name for x in signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
