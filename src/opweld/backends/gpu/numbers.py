"""Evaluates many sizes at once, so that a call with new sizes can launch without the algebra."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from opweld.ir import sizes
from opweld.ir.sizes import Atom, Size

# From a frame's `words` to some of them.
Pick = Callable[[Any], tuple[int, ...]]
_REMEMBERED = 64


class Numbers:
    """Each size has a key, under which a call finds its value. All get theirs before any call."""

    def __init__(self) -> None:
        self._keys: dict[Size, int] = {}

    def key(self, size: Size) -> int:
        return self._keys.setdefault(size, len(self._keys))

    def picker(self, wanted: Iterable[Size]) -> Pick:
        return picker(map(self.key, wanted))

    def __call__(self, known: Mapping[Atom, int]) -> dict[Hashable, int]:
        arguments, function = self._compiled
        return function(*arguments(known))

    @functools.cached_property
    def _compiled(self) -> tuple[Pick, Callable[..., dict[Hashable, int]]]:
        leaves = dict.fromkeys(leaf for size in self._keys for leaf in sizes.leaves(size))
        names = {leaf: f"size{at}" for at, leaf in enumerate(leaves)}
        items = (f"{key}: {sizes.to_text(x, names.__getitem__)}" for x, key in self._keys.items())
        text = f"lambda {', '.join(names.values())}: {{{', '.join(items)}}}"
        function = eval(text, dict(sizes.ON_NUMBERS))
        return picker(names), functools.lru_cache(_REMEMBERED)(function)


def picker(keys: Iterable[Hashable]) -> Pick:
    """Like `operator.itemgetter`, but it gives a tuple for any number of keys."""
    if len(wanted := tuple(keys)) > 1:
        return operator.itemgetter(*wanted)
    return (lambda words: (words[wanted[0]],)) if wanted else lambda words: ()
