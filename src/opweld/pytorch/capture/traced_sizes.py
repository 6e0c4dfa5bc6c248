"""The sizes of a trace's arguments: which are symbolic, and what the trace assumed of them."""

from collections.abc import Sequence
from typing import Any

import torch

from opweld.errors import Unsupported
from opweld.ir.sizes import Size, Symbol, product
from opweld.pytorch.capture.recording import Recording


class TracedSizes:
    """Positions are those in the recording's `sizes`. `meanings` maps PyTorch's symbols to ours.

    `condition` is Python text in which L['t0'] is the first of the sizes that are `varying`.
    """

    def __init__(self, recording: Recording) -> None:
        self._least = recording.request.variation.least
        self.meanings: dict[Any, Size] = {}
        self.symbols: list[Symbol] = []
        self._symbol_positions = []
        for position, size in enumerate(recording.sizes):
            expression = size.node.expr if isinstance(size, torch.SymInt) else None
            if expression is not None and expression.is_Symbol and expression not in self.meanings:
                self.symbols.append(Symbol(f"s{len(self.symbols)}", size.node.hint, self._least))
                self._symbol_positions.append(position)
                self.meanings[expression] = self.symbols[-1].size
        self.fixed = {at: n for at, n in enumerate(recording.sizes) if isinstance(n, int)}
        self.varying = [at for at in range(len(recording.sizes)) if at not in self.fixed]
        self._shapes, self.condition = recording.shapes, None
        if varying := [recording.sizes[at] for at in self.varying]:
            self.condition = self._shapes.produce_guards_expression(varying, ignore_static=False)
        self._code: Any = self.condition and compile(self.condition, "<sizes>", "eval")

    def symbol_values(self, given: Sequence[int]) -> tuple[int, ...] | None:
        """The value of each symbol for arguments of these sizes, or None if they do not fit."""
        varying = [given[at] for at in self.varying]
        if (
            any(given[at] != size for at, size in self.fixed.items())
            or min(varying, default=2) < self._least
        ):
            return None
        if self._code and not self._shapes.evaluate_guards_expression(self._code, varying):
            return None
        return tuple(given[at] for at in self._symbol_positions)

    def covers(self, given: Sequence[int]) -> bool:
        is_alike = len(given) == len(self.fixed) + len(self.varying)
        return is_alike and self.symbol_values(given) is not None

    def with_last_fixed(self, values: Sequence[int]) -> dict[Any, Size]:
        """The symbols among the last sizes, with these values."""
        first = len(self.fixed) + len(self.varying) - len(values)
        pairs = zip(self.symbols, self._symbol_positions, strict=True)
        return {symbol: values[at - first] for symbol, at in pairs if at >= first}

    def convert(self, size: Any) -> Size:
        """An argument's size, which the trace may have found to be a polynomial in the others."""
        return self._from_term(size.node.expr) if isinstance(size, torch.SymInt) else size

    def _from_term(self, term: Any) -> Size:
        if term.is_Integer or term in self.meanings:
            return self.meanings.get(term) or int(term)
        if term.is_Add:
            return sum(map(self._from_term, term.args), start=0)
        if term.is_Mul:
            return product(map(self._from_term, term.args))
        if term.is_Pow and term.exp.is_Integer and term.exp > 0:
            return product([self._from_term(term.base)] * int(term.exp))
        raise Unsupported(f"an argument's size cannot be symbolic, as it must equal {term}")
