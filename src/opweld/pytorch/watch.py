"""Notices cheaply that a model has changed since it was surveyed."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any


class Watch:
    """Tells quickly whether some containers still hold the very same objects."""

    def __init__(self, containers: Iterable[Any]) -> None:
        containers = list(containers)
        self._empty = [x for x in containers if not x]
        self._filled = [x.values() if isinstance(x, dict) else x for x in containers if x]
        self._lengths = list(map(len, self._filled))
        self._items = list(chain(*self._filled))

    def unchanged(self) -> bool:
        filled = self._filled
        return (
            not any(self._empty)
            and list(map(len, filled)) == self._lengths
            and all(map(operator.is_, chain(*filled), self._items))
        )
