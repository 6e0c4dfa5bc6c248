"""Tells which kernels differ only in their buffers and run-time sizes, so they can share code."""

from collections.abc import Hashable
from typing import Any

from opweld.ir.graph import DataSize
from opweld.ir.interning import Interned, exact
from opweld.ir.loops import Kernel, Nest, Store
from opweld.ir.scalar import Buffer, Loop
from opweld.ir.sizes import Poly, Symbol, Variable


class Outline:
    """A kernel with each of its `parts` replaced by its position among them.

    If two outlines have one `key`, the parts at the same position play the same role.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.positions: dict[Hashable, int] = {}
        self._definitions: list[Hashable] = []
        memory = kernel.scratch, tuple(kernel.private.items())
        whole = self._describe((kernel.grid, kernel.tiles, kernel.nests, memory))
        self.key, self.parts = (whole, tuple(self._definitions)), list(self.positions)

    def _describe(self, x: Any) -> Hashable:
        if isinstance(x, tuple):
            return tuple(map(self._describe, x))
        if isinstance(x, Poly):
            return Poly, self._describe(tuple(x.terms.items()))
        if isinstance(x, Loop | Nest | Store):
            return self._define(x)
        if not isinstance(x, Interned | Buffer):
            return exact(x)
        if x not in self.positions:
            self._definitions.append(self._define(x))
            self.positions[x] = len(self.positions)
        return Outline, self.positions[x]

    def _define(self, x: Any) -> Hashable:
        """Names are left out, and so is the value that a size is read from."""
        first = isinstance(x, Buffer | Symbol | Variable | DataSize)
        fields = (getattr(x, name) for name in x.__match_args__[first:])
        return type(x), *map(self._describe, fields)
