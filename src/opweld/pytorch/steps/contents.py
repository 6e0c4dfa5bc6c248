"""Tells when nested settings are equal."""

from typing import Any

from opweld.pytorch.guards.kinds import is_plain
from opweld.training.regularizers.base import Regularizer


class Contents:
    """`key` is equal for equal nested values, and `containers` are what to watch for a change."""

    def __init__(self, root: Any) -> None:
        self.containers: list[Any] = []
        self._kept_alive: list[Any] = []
        self.key = self._key_of(root)

    def _key_of(self, x: Any) -> Any:
        if is_plain(x):
            return repr(x)
        if any(x is seen for seen in self._kept_alive):
            return id(x)
        self._kept_alive.append(x)
        if isinstance(x, dict | list | tuple | set):
            self.containers.append(x)
            return type(x), *map(self._key_of, x.items() if isinstance(x, dict) else x)
        return (type(x), self._key_of(vars(x))) if isinstance(x, Regularizer) else id(x)
