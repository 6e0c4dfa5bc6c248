"""Answers the questions that Python asks about a tensor's values, as in `if x.sum() > 0`.

The answer is the one that the call's real tensors give. The compiled code checks it at each call,
before it writes anything.
"""

import concurrent.futures
import contextlib
import os
import sys
from types import FrameType
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opweld.ir.source import Source
from opweld.pytorch import private
from opweld.pytorch.capture import assertions
from opweld.pytorch.capture.operands import Operands
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.watcher import own_line, running_watcher

# A loop that only values end is unrolled, up to this many questions.
_MOST_DECISIONS = 1000
_RELAYS = (
    os.path.dirname(fx.experimental.__file__),
    torch.__file__,
    sys.modules[private.FunctionalTensor.__module__].__file__,
    os.path.dirname(__file__),
)


class _Unknowable(Exception):
    """The call's tensors do not tell a value."""


class DecidingShapes(private.ShapeEnv):
    """`decisions` tells the way that the trace has taken, and is empty if there was no choice."""

    def __init__(self) -> None:
        super().__init__(duck_shape=False, specialize_zero_one=True)
        self.decisions: list[Any] = []
        self.first_question: Source | None = None
        self.values: RealValues | None = None
        self._assumed = 0

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if self.values is None or sym_node.hint is not None:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        wants_truth = sys._getframe(2).f_code.co_name == "guard_bool"
        with running_watcher().switched(False):
            with contextlib.suppress(GuardOnDataDependentSymNode):
                return super().evaluate_sym_node(sym_node, *args, **kwargs)
            return self._decide(sym_node, wants_truth, self.values)

    def _decide(self, sym_node: Any, wants_truth: bool, values: "RealValues") -> Any:
        question, frame = sym_node.expr, asking_frame()
        if wants_truth and sym_node.pytype is not bool:
            question = sympy.Ne(question, 0)
        elif sym_node.pytype is float:
            refuse("Python needs a float that only a call has; keep it in a tensor")
        if (answer := assertions.without_check(question, frame)) is not None:
            return answer
        answer = self._answer(question, frame, values)
        is_truth = isinstance(answer, bool)
        claim = (
            (question if answer else sympy.Not(question))
            if is_truth
            else sympy.Eq(question, answer)
        )
        self.guard_or_defer_runtime_assert(claim, f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return sympy.sympify(answer)

    def _answer(self, question: Any, frame: FrameType, values: "RealValues") -> bool | int:
        self._assumed += 1
        if self._assumed > _MOST_DECISIONS:
            refuse(
                f"the model asks about values over {_MOST_DECISIONS} times; use torch.while_loop"
            )
        if (truth := assertions.only_way_on(frame)) is not None and question.is_Boolean | (
            question.is_Relational
        ):
            return truth
        try:
            found = question.xreplace({x: values.of(x, self) for x in question.free_symbols})
        except _Unknowable as reason:
            if (truth := assertions.usual_answer(question, frame)) is not None:
                return truth
            refuse(f"the model's Python code depends on {reason}; use torch.where or torch.cond")
        answer = int(found) if found.is_Number else bool(found)
        self.first_question = self.first_question or own_line()
        self.decisions.append((frame.f_code, frame.f_lasti, answer))
        return answer


def asking_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_RELAYS):  # type: ignore[arg-type]
        frame = frame.f_back
    return frame


class RealValues:
    """Runs the part of the trace so far that a symbol depends on, in PyTorch. It writes nothing."""

    def __init__(self, tracer: Any, operands: Operands) -> None:
        self._graph, self._root, self._operands = tracer.graph, tracer.root, operands
        self._results: dict[fx.Node, Any] = {}

    def of(self, symbol: sympy.Symbol, shapes: Any) -> Any:
        if (hint := private.hint_of(shapes, symbol)) is not None:
            return hint
        for node in reversed(self._graph.nodes):
            if (path := node.meta.get("unbacked_bindings", {}).get(symbol)) is not None:
                # Another thread has none of the trace's modes, wherever the question came from.
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    found = pool.submit(self._follow, node, path).result()
                if found != found:
                    raise _Unknowable("a NaN")
                return sympy.sympify(found + 0)
        raise _Unknowable("a size that an op keeps to itself")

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
        return results[wanted]

    def _run(self, node: Any) -> Any:
        if node.op == "get_attr":
            return getattr(self._root, node.target)
        if node.target is torch.ops.opweld.custom_gradient.default:
            return [self._results[x] for x in _needs(node)]
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise _Unknowable("random numbers")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._results.__getitem__)
        try:
            with torch.no_grad():
                return node.target(*args, **kwargs)
        except NotImplementedError:
            raise _Unknowable("a gradient, or what a branch or loop gives") from None


def _needs(node: Any) -> list[fx.Node]:
    if node.target is torch.ops.opweld.custom_gradient.default:
        return list(node.args[0][: node.args[1]])
    return node.all_input_nodes
