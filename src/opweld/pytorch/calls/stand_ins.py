"""A compiled module is a module of the same class, with the very same attributes.

Only its call is compiled. The original stays as it was, and sees every change to either.
"""

import copy
import functools
import inspect
import types
from typing import Any

import torch
from torch import nn

from opweld.pytorch.calls.compiled import CompiledModel
from opweld.pytorch.guards.trust import passes_on, watched
from opweld.pytorch.guards.watcher import current_watcher
from opweld.pytorch.private import has_hooks

_set_class = vars(object)["__class__"].__set__
_METHODS = ("report", "graph", "profile", "save")


def standing_in(compiled: CompiledModel) -> Any:
    """What the user gets for a compiled model."""
    model = compiled.__wrapped__
    if not isinstance(model, nn.Module):
        return compiled
    stand_in: Any = object.__new__(_class_for(compiled))
    object.__setattr__(stand_in, "__dict__", vars(model))
    return stand_in


def compiled_behind(x: Any) -> CompiledModel | None:
    if isinstance(x, _StandIn):
        return x._opweld
    return x if isinstance(x, CompiledModel) else None


class _StandIn:
    _opweld: Any

    @passes_on
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (watcher := current_watcher.get()):
            watcher.ledger.pin(self)
        return self._opweld(*args, **kwargs)

    # A lazy module and a parametrization change a module's class.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._opweld.__wrapped__)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        self._opweld.__wrapped__.__class__ = kind
        _set_class(self, _class_for(self._opweld))

    @watched
    def __getattr__(self, name: str) -> Any:
        kind = _plain_class(type(self._opweld.__wrapped__))
        if kind is _plain_class(type(self)):
            return super().__getattr__(name)  # type: ignore[misc]
        _set_class(self, _class_for(self._opweld))
        return getattr(self, name)

    @property
    def __wrapped__(self) -> nn.Module:
        return self._opweld.__wrapped__

    def __reduce_ex__(self, protocol: Any) -> Any:
        compiled = self._opweld
        return _compile_again, (type(compiled), compiled.__wrapped__, compiled._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        make, (kind, model, options) = self.__reduce_ex__(None)
        return make(kind, copy.deepcopy(model, memo), options)


def _compile_again(kind: Any, model: nn.Module, options: Any) -> Any:
    return standing_in(kind(model, options))


def _plain_class(kind: type) -> type:
    return kind.__bases__[1] if _StandIn in kind.__bases__ else kind


def _class_for(compiled: CompiledModel) -> Any:
    """Each has a class of its own, the only place for what it does not share with the original."""
    kind = _plain_class(type(compiled.__wrapped__))

    def fill(namespace: dict[str, Any]) -> None:
        namespace.update(_opweld=compiled, __module__=kind.__module__, __doc__=kind.__doc__)
        namespace.update({name: _delegate(name) for name in _METHODS})
        if inspect.isfunction(forward := inspect.getattr_static(kind, "forward")):
            namespace["forward"] = _compiled_forward(forward)

    return types.new_class(kind.__name__, (_StandIn, kind), exec_body=fill)


def _compiled_forward(forward: Any) -> Any:
    """For `self.forward(x)`, which skips the module's hooks, and is its call if it has none."""

    @watched
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A library may put a wrapper of this method in its place, which the call would meet again.
        if (
            "forward" in vars(self)
            or has_hooks(self)
            or type(self._opweld.__wrapped__).__call__ is not nn.Module.__call__
        ):
            return forward(self, *args, **kwargs)
        return self(*args, **kwargs)

    return functools.wraps(forward)(method)


def _delegate(name: str) -> Any:
    @functools.wraps(getattr(CompiledModel, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._opweld, name)(*args, **kwargs)

    return method
