"""`assert tensor` and `if tensor: raise ...`, as checks that each call makes.

A trace cannot know which way such a branch goes. But where one way only raises, it can take the
other, and have the compiled code fail whenever that was wrong.
"""

import dis
from collections import Counter
from collections.abc import Sequence
from types import CodeType, FrameType

from torch import Tensor

from opweld.pytorch.private import assert_all

# A loop that only an exception ends would be traced for ever.
_MOST_VISITS = 1000
_BETWEEN_TEST_AND_JUMP = ("TO_BOOL", "EXTENDED_ARG")
_LEAVING = ("RETURN", "YIELD")


class Assertions:
    def __init__(self) -> None:
        self._visits: Counter[tuple[CodeType, int]] = Counter()

    def assume(self, condition: Tensor, frame: FrameType) -> bool | None:
        """The truth value with which `frame` does not raise, or None if it may go on with both."""
        site = frame.f_code, frame.f_lasti
        self._visits[site] += 1
        truth = _only_way_on(*site)
        if truth is None or self._visits[site] > _MOST_VISITS:
            return None
        message = f"a check in {frame.f_code.co_name} failed"
        assert_all(condition.detach().reshape(()).bool() == truth, message)
        return truth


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
