"""The questions about values that can be answered without looking at any.

In `assert tensor` and `if tensor: raise ...`, one way only raises. A trace takes the other.
"""

import dis
import functools
from collections.abc import Sequence
from types import CodeType, FrameType

import sympy
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_BETWEEN_TEST_AND_JUMP = ("TO_BOOL", "EXTENDED_ARG")
# These shape rules give the same shape either way, and demand nothing of a tensor that is empty.
_INDIFFERENT = ("logsumexp", "cummaxmin")
_LIBRARIES = ("torch", "torch_geometric")
_LEAVING = ("RETURN", "YIELD")


def without_check(question: sympy.Basic, frame: FrameType) -> bool | None:
    """An answer that is as good as the true one."""
    is_indifferent = frame.f_code.co_name in _INDIFFERENT and get_proxy_mode() is None
    return _answer_if_empty(question) if is_indifferent else None


def usual_answer(question: sympy.Basic, frame: FrameType) -> bool | None:
    """Libraries ask whether a tensor is empty so as to be thorough. It hardly ever is."""
    if_empty = _answer_if_empty(question)
    is_library = frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
    return not if_empty if is_library and if_empty is not None else None


def _answer_if_empty(question: sympy.Basic) -> bool | None:
    """The answer for a size of 0, if the question is only whether that size is 0."""
    if isinstance(question, sympy.Eq | sympy.Ne | sympy.Gt) and question.rhs == 0:
        return isinstance(question, sympy.Eq)
    return None


def only_way_on(frame: FrameType) -> bool | None:
    """The truth value with which `frame` does not raise, or None if it may go on with both."""
    return _only_way_on(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _only_way_on(code: CodeType, offset: int) -> bool | None:
    everything = list(dis.get_instructions(code))
    if any(x.offset == offset and x.argrepr.startswith("bool(") for x in everything):
        offset += 1  # From Python 3.13, a comparison asks for its own truth.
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
