"""Remembers arithmetic on symbolic sizes, which would take a third of a trace's time.

PyTorch's shape rules work out the same products and comparisons for each op, with SymPy, and each
becomes a node of the trace. Nothing depends on this patch but speed.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

_METHODS = "add sub mul int_floordiv mod sym_min sym_max eq ne lt le gt ge and_ or_"


@contextlib.contextmanager
def remembered_for(shapes: Any) -> Iterator[None]:
    """Inside, equal operations on the known integers of `shapes` give one and the same result."""
    originals = {name: vars(SymNode)[name] for name in _METHODS.split() if name in vars(SymNode)}
    for name, method in originals.items():
        setattr(SymNode, name, _remembering(method, shapes))
    try:
        yield
    finally:
        for name, method in originals.items():
            setattr(SymNode, name, method)


def _remembering(method: Callable[[Any, Any], Any], shapes: Any) -> Callable[[Any, Any], Any]:
    results: dict[Hashable, Any] = {}

    def is_plain(x: Any) -> bool:
        is_ours = type(x) is SymNode and x.shape_env is shapes
        return is_ours and x.pytype is not float and x.hint is not None

    def remembering(a: Any, b: Any) -> Any:
        if not (is_plain(a) and is_plain(b)):
            return method(a, b)
        # A result that was found while nothing recorded has no node in the trace.
        key = a.expr, b.expr, a.constant, b.constant, get_proxy_mode()
        if (found := results.get(key)) is None:
            found = results[key] = method(a, b)
        return found

    return remembering
