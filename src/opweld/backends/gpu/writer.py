"""Writes the text of a Triton function. Each value is computed once, as far out as it can be."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from opweld.ir.dtypes import BFLOAT16, BOOL, FLOATS, INT16, UINT8, DType

# Every value is a scalar, or has this many axes.
RANK = 4
BlockShape = tuple[int, ...]


@dataclass(eq=False)
class Scope:
    """The body of a function, loop or branch. It joins its parent's lines once it is complete."""

    depth: int
    lines: list[str] = field(default_factory=list)

    def child(self) -> Scope:
        return Scope(self.depth + 1)

    def attach(self, header: str, body: Scope) -> None:
        self.lines += [f"{header}:", *(f"    {line}" for line in body.lines or ["pass"])]


@dataclass(frozen=True)
class Block:
    """A named value, which the threads of one program hold between them."""

    name: str
    dtype: DType
    shape: BlockShape
    scope: Scope

    def __str__(self) -> str:
        return self.name


class Function:
    def __init__(self, numbers: Iterator[int]) -> None:
        self.root = Scope(0)
        # The most elements in any value, which decides how many threads run the function.
        self.largest = 1
        # How many registers each floating value takes, in all threads together.
        self.floats: dict[str, int] = {}
        self._known: dict[Hashable, Block] = {}
        self._numbers = numbers

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit(self, scope: Scope, code: str, dtype: DType, shape: BlockShape) -> Block:
        block = Block(self.new_name("v"), dtype, shape, scope)
        scope.lines.append(f"{block} = {code}")
        self.largest = max(self.largest, math.prod(shape))
        if dtype in FLOATS:
            self.floats[block.name] = math.prod(shape) * max(1, dtype.itemsize // 4)
        return block

    def once(
        self, scope: Scope, code: str, dtype: DType, shape: BlockShape, version: int = 0
    ) -> Block:
        """Like `emit`, unless the same code has been run on this `version` of memory."""
        if (code, version) not in self._known:
            self._known[code, version] = self.emit(scope, code, dtype, shape)
        return self._known[code, version]

    def pure(
        self, code: str, dtype: DType, *operands: Block, shape: BlockShape | None = None
    ) -> Block:
        """`code` has a `{}` for each operand. By default the operands' shapes broadcast."""
        shape = common_shape(x.shape for x in operands) if shape is None else shape
        return self.once(self.deepest(operands), code.format(*operands), dtype, shape)

    def deepest(self, blocks: Iterable[Block], least: Scope | None = None) -> Scope:
        return max([least or self.root, *(x.scope for x in blocks)], key=lambda x: x.depth)

    def spread(self, block: Block, shape: BlockShape) -> Block:
        if block.shape == shape:
            return block
        return self.pure(f"tl.broadcast_to({{}}, {shape})", block.dtype, block, shape=shape)


def common_shape(shapes: Iterable[BlockShape]) -> BlockShape:
    return tuple(map(max, zip(*filter(None, shapes), strict=True)))


def held_as(dtype: DType) -> DType:
    """bfloat16 is only moved and converted, so it stays a bit pattern."""
    return INT16 if dtype == BFLOAT16 else dtype


def stored_as(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else held_as(dtype)


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{held_as(dtype).name}"
