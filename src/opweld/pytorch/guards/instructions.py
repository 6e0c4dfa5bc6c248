"""What each bytecode instruction does to its operands, in the same terms for every Python.

An instruction that is not listed is taken to read all of its operands in depth.
"""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from opweld.pytorch.guards.stack import variable_count

# These only move references, or use objects that the running code has just made.
_MOVES = (
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_CLOSURE"),
    *("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT", "LOAD_BUILD_CLASS", "LOAD_LOCALS"),
    *("POP_TOP", "POP_ITER", "PUSH_NULL", "COPY", "SWAP", "NOP", "NOT_TAKEN", "RESUME", "END_"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "YIELD_VALUE", "SEND", "KW_NAMES"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "BUILD_CONST_KEY_MAP", "LIST_APPEND"),
    *("LIST_TO_TUPLE", "CALL_INTRINSIC", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "SETUP_ANNOTATIONS"),
    *("PUSH_EXC_INFO", "POP_EXCEPT", "CHECK_EXC_MATCH", "RERAISE", "RAISE_VARARGS"),
    *("WITH_EXCEPT_START", "CLEANUP_THROW"),
)
_NO_WAY_ON = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD"),
)
_ACTIONS = {
    name: action
    for action, names in {
        "load_attribute": "LOAD_ATTR LOAD_METHOD IMPORT_FROM",
        "load_super_attribute": "LOAD_SUPER_ATTR",
        "store_attribute": "STORE_ATTR",
        "delete_attribute": "DELETE_ATTR",
        "load_global": "LOAD_GLOBAL",
        "store_global": "STORE_GLOBAL",
        "delete_global": "DELETE_GLOBAL",
        "load_name": "LOAD_NAME",
        "store_name": "STORE_NAME",
        "delete_name": "DELETE_NAME",
        "load_cell": "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
        "store_cell": "STORE_DEREF",
        "delete_cell": "DELETE_DEREF",
        "load_item": "BINARY_SUBSCR",
        "store_item": "STORE_SUBSCR",
        "delete_item": "DELETE_SUBSCR",
        "load_slice": "BINARY_SLICE",
        "store_slice": "STORE_SLICE",
        "contains": "CONTAINS_OP",
        "compare_identity": "IS_OP",
        "operate": "BINARY_OP",
        "test": "TO_BOOL UNARY_NOT GET_LEN JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP",
        "iterate": "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND "
        "DICT_MERGE DICT_UPDATE",
        "advance": "FOR_ITER",
        "enter": "BEFORE_WITH LOAD_SPECIAL",
        "build_map": "BUILD_MAP",
        "add_to_map": "MAP_ADD",
        "match_class": "MATCH_CLASS",
        "import_module": "IMPORT_NAME",
    }.items()
    for name in names.split()
}


class Step(NamedTuple):
    """`action` is a method of `Actions`. `top` is the position of the topmost operand."""

    action: str
    top: int
    argument: Any


@functools.lru_cache(maxsize=8192)
def steps_of(code: CodeType) -> dict[int, Step]:
    """The instructions that do more than move references, by the offset at which they are told."""
    bytecode = dis.Bytecode(code)
    instructions, first = list(bytecode), variable_count(code)
    depths = _depths(instructions, bytecode.exception_entries)  # type: ignore[attr-defined]
    steps = {}
    for offset, instruction in _without_prefixes(instructions):
        if offset in depths and (found := _action(instruction)):
            steps[offset] = Step(found[0], first + depths[offset] - 1, found[1])
    return steps


def _without_prefixes(instructions: list[dis.Instruction]) -> Iterator[tuple[int, dis.Instruction]]:
    """Python 3.11 tells of an instruction with a long argument only at its first prefix."""
    start = None
    for instruction in instructions:
        start = instruction.offset if start is None else start
        if instruction.opname != "EXTENDED_ARG":
            yield start, instruction
            start = None


def _action(instruction: dis.Instruction) -> tuple[str, Any] | None:
    name, count = instruction.opname, instruction.arg or 0
    if name.startswith(_MOVES) or name.endswith("_NONE"):
        return None
    if name.startswith("POP_JUMP"):
        return "test", None
    if name in ("PRECALL", "CALL", "CALL_KW"):
        is_told_already = name == "CALL" and sys.version_info < (3, 12)
        return None if is_told_already else ("call", count + 1 + (name == "CALL_KW"))
    if name == "CALL_FUNCTION_EX":
        return "call_unpacked", -_effect(instruction)
    if name == "BINARY_OP":
        return (
            ("load_item", None) if instruction.argrepr == "[]" else ("operate", instruction.argrepr)
        )
    if name.endswith("DEREF"):
        return _ACTIONS[name], (count, instruction.argval)
    if name in _ACTIONS:
        return _ACTIONS[name], instruction.argval
    return "consume", 1 if name.startswith("SET_") else max(1, 1 - _effect(instruction))


def _effect(instruction: dis.Instruction, jump: bool = False) -> int:
    if instruction.opname == "RETURN_GENERATOR":  # It goes on with the value that was sent.
        return 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _depths(instructions: list[dis.Instruction], handlers: list[Any]) -> dict[int, int]:
    """The number of operands before each instruction that can be reached."""
    positions = {x.offset: position for position, x in enumerate(instructions)}
    pending = [(0, 0), *((x.target, x.depth + x.lasti + 1) for x in handlers)]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for position in range(positions[offset], len(instructions)):
            if (instruction := instructions[position]).offset in depths:
                break
            depths[instruction.offset] = depth
            if instruction.opcode in dis.hasjrel:
                pending.append((instruction.argval, depth + _effect(instruction, jump=True)))
            if instruction.opname.startswith(_NO_WAY_ON):
                break
            depth += _effect(instruction)
    return depths
