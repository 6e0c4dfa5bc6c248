"""`assert tensor` and `if tensor: raise ...`, as checks that each call makes.

A trace cannot know which way such a branch goes. But where one way only raises, it can take the
other, and have the compiled code fail whenever that was wrong.
"""

import dis
from collections import Counter
from collections.abc import Sequence
from types import CodeType, FrameType

import sympy
from torch import SymBool, Tensor, sym_not
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from opweld.pytorch.private import assert_all, check

# A loop that only an exception ends would be traced for ever.
_MOST_VISITS = 1000
_BETWEEN_TEST_AND_JUMP = ("TO_BOOL", "EXTENDED_ARG")
# These shape rules give the same shape either way, and demand nothing of a tensor that is empty.
_INDIFFERENT = ("logsumexp", "cummaxmin")
_LIBRARIES = ("torch", "torch_geometric")
_LEAVING = ("RETURN", "YIELD")


class Assertions:
    def __init__(self) -> None:
        self._visits: Counter[tuple[CodeType, int]] = Counter()

    def assume(self, condition: Tensor, frame: FrameType) -> bool | None:
        """The truth value with which `frame` does not raise, or None if it may go on with both."""
        if (truth := self._way_on(frame)) is not None:
            message = f"a check in {frame.f_code.co_name} failed"
            assert_all(condition.detach().reshape(()).bool() == truth, message)
        return truth

    def assume_of_sizes(self, condition: SymBool, frame: FrameType) -> bool | None:
        """The same for a question about sizes, if data decides it."""
        if not free_unbacked_symbols(condition) or any(
            map(statically_known_true, (condition, sym_not(condition)))
        ):
            return None
        truth, if_empty = self._way_on(frame), _answer_if_empty(condition.node.expr)
        if truth is None and if_empty is not None:
            if frame.f_code.co_name in _INDIFFERENT and get_proxy_mode() is None:
                return if_empty
            # Libraries ask this so as to be thorough. A user who asks it expects empty tensors.
            if frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
                truth = not if_empty
        if truth is not None:
            check(condition if truth else sym_not(condition))
        return truth

    def _way_on(self, frame: FrameType) -> bool | None:
        site = frame.f_code, frame.f_lasti
        self._visits[site] += 1
        return _only_way_on(*site) if self._visits[site] <= _MOST_VISITS else None


def _answer_if_empty(question: sympy.Basic) -> bool | None:
    """The answer for a size of 0, if the question is only whether that size is 0."""
    if isinstance(question, sympy.Eq | sympy.Ne | sympy.Gt) and question.rhs == 0:
        return isinstance(question, sympy.Eq)
    return None


def _only_way_on(code: CodeType, offset: int) -> bool | None:
    everything = list(dis.get_instructions(code))
    jump, *following = (
        x for x in everything if x.offset >= offset and x.opname not in _BETWEEN_TEST_AND_JUMP
    )
    if not jump.opname.startswith("POP_JUMP"):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if _only_raises(following):
        return jumps_if
    return (
        not jumps_if if _only_raises([x for x in everything if x.offset >= jump.argval]) else None
    )


def _only_raises(instructions: Sequence[dis.Instruction]) -> bool:
    for instruction in instructions:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if instruction.opcode in dis.hasjrel or instruction.opname.startswith(_LEAVING):
            break
    return False
