"""Answers the questions that Python asks about a tensor's values, as in `if x.sum() > 0`.

The answer is the one that the call's real tensors give. The compiled code checks it at each call,
before it writes anything.
"""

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
from opweld.pytorch.capture.claims import Claim
from opweld.pytorch.capture.real_values import RealValues, Unknowable
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.watcher import EagerOnly, own_line, running_watcher

# A loop that only values end is unrolled, up to this many questions.
_MOST_DECISIONS = 1000
# Code that reads more numbers than this would get a version, or pieces, for each batch.
_MOST_NUMBERS = 64
# An answer that takes so few ops after a draw is tried on so many more draws.
_FEW_OPS, _SAMPLES = 16, 64
_RELAYS = (
    os.path.dirname(fx.experimental.__file__),
    torch.__file__,
    sys.modules[private.FunctionalTensor.__module__].__file__,
    os.path.dirname(__file__),
)


class DecidingShapes(private.ShapeEnv):
    """`decisions` tells the way that the trace has taken, and is empty if there was no choice.

    It `has_guessed` if an answer rests on random numbers, as a test for NaN after dropout does,
    or is a float. Either is likely to fail often if it fails once.
    """

    def __init__(self, may_guess: bool) -> None:
        super().__init__(duck_shape=False, specialize_zero_one=True)
        self.decisions: list[Any] = []
        self.first_question: Source | None = None
        self.values: RealValues | None = None
        self.has_guessed, self._may_guess = False, may_guess
        self.claims: list[Claim] = []
        self._sites: set[Any] = set()
        self._numbers = 0

    def _get_user_frame(self) -> FrameType:
        """PyTorch would import half a second's worth of modules, to name a line in its own logs.

        Any frame will do, but PyTorch 2.11 cannot word its errors without one.
        """
        return sys._getframe()

    def _log_create_unbacked_symbol(self, *args: Any, **kwargs: Any) -> None:
        """This log would import those modules too."""

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if self.values is None or sym_node.hint is not None:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        wants_truth = sys._getframe(2).f_code.co_name == "guard_bool"
        with running_watcher().switched(False):
            with contextlib.suppress(GuardOnDataDependentSymNode):
                return super().evaluate_sym_node(sym_node, *args, **kwargs)
            return self._decide(sym_node, wants_truth, self.values)

    def _decide(self, sym_node: Any, wants_truth: bool, values: RealValues) -> Any:
        question, frame = sym_node.expr, asking_frame()
        if wants_truth and sym_node.pytype is not bool:
            question = sympy.Ne(question, 0)
        is_truth = wants_truth or sym_node.pytype is bool
        if (answer := assertions.without_check(question, frame)) is not None:
            return answer
        unknown = [x for x in question.free_symbols if private.hint_of(self, x) is None]
        # A loop that halves a size would nest its expression until SymPy cannot simplify it.
        site = frame.f_code, frame.f_lasti, frozenset(unknown)
        is_loop = site in self._sites and assertions.only_way_on(frame) is None
        self._sites.add(site)
        if is_loop and all(x.is_integer for x in question.free_symbols):
            question = question.xreplace(
                {x: self._settle(x, frame, values, False) for x in unknown}
            )
            return self.evaluate_expr(question) if question.free_symbols else question
        return self._settle(question, frame, values, is_truth)

    def _settle(self, question: Any, frame: FrameType, values: RealValues, is_truth: bool) -> Any:
        answer = self._answer(question, frame, values, is_truth)
        unknown = [x for x in question.free_symbols if private.hint_of(self, x) is None]
        if all(makers := [values.maker_of(x) for x in unknown]):
            sources = dict(zip(unknown, makers, strict=True))
            self.claims.append(Claim(question, answer, sources, own_line()))  # type: ignore[arg-type]
        # PyTorch's shape rules learn from it. Its own checks of floats are not reliable.
        if all(x.is_integer for x in question.free_symbols) and type(answer) is not float:
            claim = (question if answer else ~question) if is_truth else sympy.Eq(question, answer)
            self.guard_or_defer_runtime_assert(claim, frame.f_code.co_name)
        elif not all(makers):
            refuse("the model's Python code depends on a float that an op keeps to itself")
        return sympy.sympify(answer)

    def _answer(self, question: Any, frame: FrameType, values: RealValues, is_truth: bool) -> Any:
        if len(self.claims) > _MOST_DECISIONS:
            refuse(f"the model asks about values over {_MOST_DECISIONS} times; use while_loop")
        if is_truth and (truth := assertions.only_way_on(frame)) is not None:
            return truth
        self._numbers += not is_truth
        if self._numbers > _MOST_NUMBERS:
            message = f"Python reads over {_MOST_NUMBERS} numbers out of tensors; use PyTorch's ops"
            running_watcher().fail(EagerOnly(message, own_line()))
        is_float = not is_truth and not question.is_integer
        if is_float and (not self._may_guess or values.has_numbers(question.free_symbols)):
            refuse("Python needs a float that only a call has; keep it in a tensor")
        try:
            found = self._sample(question, values)
        except Unknowable as reason:
            if (truth := assertions.usual_answer(question, frame)) is not None:
                return truth
            refuse(f"the model's Python code depends on {reason}; use torch.where or torch.cond")
        answer = (bool if is_truth else float if is_float else int)(found)
        self.has_guessed |= is_float
        self.first_question = self.first_question or own_line()
        self.decisions.append((frame.f_code, frame.f_lasti, answer))
        return answer

    def _sample(self, question: Any, values: RealValues) -> Any:
        """The compiled code draws other random numbers, so an answer must hardly depend on them."""

        def ask() -> Any:
            given = {x: values.of(x, self) for x in question.free_symbols}
            if sympy.nan in given.values():
                if not question.is_Relational:
                    raise Unknowable("a NaN")
                return isinstance(question, sympy.Ne)
            return question.xreplace(given)

        found = ask()
        if values.is_random(question.free_symbols):
            for _ in range(_SAMPLES if len(values.drawn) <= _FEW_OPS else 0):
                values.forget_draws()
                if ask() != found:
                    raise Unknowable("random numbers")
            if not self._may_guess:
                raise Unknowable("random numbers")
            self.has_guessed = True
        return found


def asking_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_RELAYS):  # type: ignore[arg-type]
        frame = frame.f_back
    return frame
