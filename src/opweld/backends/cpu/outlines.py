"""Tells which kernels or nests differ only in their buffers and run-time sizes, so they can share code."""

from collections.abc import Hashable
from typing import Any

from opweld.ir import sizes
from opweld.ir.graph import DataSize
from opweld.ir.interning import Interned, exact
from opweld.ir.loops import Nest, Store
from opweld.ir.scalar import Buffer, Loop
from opweld.ir.sizes import Poly, Symbol, Variable


class Outline:
    """Loop IR with each of its `parts` replaced by its position among them.

    If two outlines have one `key`, the parts at the same position play the same role.
    """

    def __init__(self, code: object) -> None:
        self.positions: dict[Hashable, int] = {}
        self._definitions: list[Hashable] = []
        self._polys: dict[Poly, Hashable] = {}
        whole = self._describe(code)
        self.key, self.parts = (whole, tuple(self._definitions)), list(self.positions)

    def _describe(self, x: Any) -> Hashable:
        if (kind := type(x)) is tuple:
            return tuple([self._describe(item) for item in x])
        if kind is int or kind is str or x is None:
            return x
        if kind is Poly:
            if x not in self._polys:
                self._polys[x] = Poly, self._describe(tuple(x.terms.items()))
            return self._polys[x]
        if kind is Loop or kind is Nest or kind is Store:
            return self._define(x)
        if not isinstance(x, (Interned, Buffer)):
            return exact(x)
        if x not in self.positions:
            self._definitions.append(self._define(x))
            self.positions[x] = len(self.positions)
        return Outline, self.positions[x]

    def _define(self, x: Any) -> Hashable:
        """Names are left out, and so is the value that a size is read from."""
        if isinstance(x, Buffer) and x.shape and len(sizes.terms(x.shape[x.layout[0]])) > 2:
            # No address depends on the outermost size, and a long sum would tell its pieces apart.
            return (
                Buffer,
                self._describe(tuple(x.shape[at] for at in x.layout[1:])),
                x.dtype,
                x.layout,
            )
        first = isinstance(x, (Buffer, Symbol, Variable, DataSize))
        return type(x), *[self._describe(getattr(x, name)) for name in x.__match_args__[first:]]
