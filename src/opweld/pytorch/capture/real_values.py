"""What a number in a trace is for the real tensors of the call that is traced."""

import concurrent.futures
import itertools
from typing import Any

import sympy
import torch
from torch import fx

from opweld.pytorch import private
from opweld.pytorch.capture.operands import Operands


class Unknowable(Exception):
    """The call's tensors do not tell a value."""


class RealValues:
    """Runs the part of the trace so far that a symbol depends on, in PyTorch. It writes nothing."""

    def __init__(self, tracer: Any, operands: Operands) -> None:
        self._graph, self._root, self._operands = tracer.graph, tracer.root, operands
        self._results: dict[fx.Node, Any] = {}
        self._seeds = itertools.count()
        self._makers: dict[sympy.Symbol, tuple[fx.Node, Any]] = {}
        self.drawn: set[fx.Node] = set()  # the nodes whose results depend on random numbers

    def is_random(self, symbols: Any) -> bool:
        return any(self._makers[x][0] in self.drawn for x in symbols if x in self._makers)

    def forget_draws(self) -> None:
        for node in self.drawn:
            self._results.pop(node, None)

    def maker_of(self, symbol: sympy.Symbol) -> tuple[fx.Node, Any] | None:
        """The node that brought a symbol in, and the way to it in that node's result."""
        for node in () if symbol in self._makers else reversed(self._graph.nodes):
            if (path := node.meta.get("unbacked_bindings", {}).get(symbol)) is not None:
                self._makers[symbol] = node, path
                break
        return self._makers.get(symbol)

    def has_numbers(self, symbols: Any) -> bool:
        """Whether one of these stands for a Python float that varies."""
        numbers = {x.node for x in self._operands.tensors if x.is_number}
        makers = filter(None, map(self.maker_of, symbols))
        return any(numbers.intersection(node.all_input_nodes) for node, _ in makers)

    def of(self, symbol: sympy.Symbol, shapes: Any) -> Any:
        if (hint := private.hint_of(shapes, symbol)) is not None:
            return hint
        if (maker := self.maker_of(symbol)) is None:
            raise Unknowable("a size that an op keeps to itself")
        # Another thread has none of the trace's modes, wherever the question came from.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return sympy.sympify(pool.submit(self._follow, *maker).result() + 0)

    def _follow(self, node: fx.Node, path: Any) -> Any:
        result = self._compute(node)
        return result if isinstance(result, bool) else private.pytree.key_get(result, path)

    def _compute(self, wanted: fx.Node) -> Any:
        results = self._results
        for x in self._operands.tensors:
            if x.node not in results:
                results[x.node] = x.real.detach() if x.layout.packed else x.layout.pack(x.real)
        results.update({x.node: x.symbol.node.hint for x in self._operands.integers})
        pending = [wanted]
        while pending:
            if (node := pending[-1]) in results:
                pending.pop()
            elif missing := [x for x in _needs(node) if x not in results]:
                pending += missing
            else:
                results[node] = self._run(node)
                if not self.drawn.isdisjoint(_needs(node)):
                    self.drawn.add(node)
        return results[wanted]

    def _run(self, node: Any) -> Any:
        if node.op == "get_attr":
            return getattr(self._root, node.target)
        if node.target is torch.ops.opweld.custom_gradient.default:
            return [self._results[x] for x in _needs(node)]
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            self.drawn.add(node)
            return self._run_aside(node)
        return self._call(node)

    def _run_aside(self, node: Any) -> Any:
        """The call's own random numbers must not depend on whether it was traced."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(next(self._seeds))
            return self._call(node)

    def _call(self, node: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._results.__getitem__)
        try:
            with torch.no_grad():
                return node.target(*args, **kwargs)
        except NotImplementedError:
            raise Unknowable("a gradient, or what a branch or loop gives") from None


def _needs(node: Any) -> list[fx.Node]:
    if node.target is torch.ops.opweld.custom_gradient.default:
        return list(node.args[0][: node.args[1]])
    return node.all_input_nodes
