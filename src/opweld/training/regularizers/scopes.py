"""Scopes from which a `Model`'s layers take their regularizers."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from opweld.ir.graph import reject
from opweld.training.regularizers.base import Regularizer, as_regularizers

_scope: ContextVar[Mapping[str, tuple[Regularizer, ...]] | None] = ContextVar("scope", default=None)


@contextlib.contextmanager
def use_regularizers(chosen: Mapping[str, Any] | None = None, /, **more: Any) -> Iterator[None]:
    """Sets a regularizer, a list of them or None for each key, in this thread.

    Layers read WEIGHT, BIAS and NORM, and DEFAULT stands in for any key that is not set. Keys
    ignore case. The innermost scope wins for each key.
    """
    if not isinstance(chosen, Mapping | None):
        reject("use_regularizers", "a dict from keys such as WEIGHT to regularizers", repr(chosen))
    inner = {
        str(key).upper(): as_regularizers(f"the key {key!r}", given)
        for key, given in {**(chosen or {}), **more}.items()
    }
    token = _scope.set({**(_scope.get() or {}), **inner})
    try:
        yield
    finally:
        _scope.reset(token)


def current_regularizers(key: str = "DEFAULT") -> tuple[Regularizer, ...]:
    """What the open scopes give for `key`. A layer of your own passes it to `Model.parameter`."""
    scope = _scope.get() or {}
    return scope.get(key.upper(), scope.get("DEFAULT", ()))
