"""Branches and loops in the loop IR. Native code makes their choices, between its kernels."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from opweld.ir.loops import Call, Kernel, Step
from opweld.ir.scalar import Buffer, Expr
from opweld.ir.sizes import Atom, Size, Symbol

# How many rounds the nearest loop has finished, and how many it makes if that is known beforehand.
ROUND, ROUNDS = Symbol("round number", 0, 0), Symbol("round count", 16, 0)


@dataclass(frozen=True)
class Place:
    """From here on, `buffer` starts `offset` bytes after where `within` starts now."""

    buffer: Buffer
    within: Buffer
    offset: Size = 0


@dataclass(frozen=True)
class Branch:
    condition: Expr
    then: "Block"
    otherwise: "Block" = ()


@dataclass(frozen=True)
class Repeat:
    """A round runs `head`, ends the loop unless `condition` holds, and runs `body`."""

    head: "Block"
    condition: Expr
    body: "Block"


@dataclass(frozen=True, eq=False)
class Control(Call):
    """A branch or a loop. To the program around it, it is one step that reads and writes buffers.

    The buffers inside `block` have no memory of their own, apart from `constants`: each is placed
    in one that the step reads or writes. `sizes` hold while it runs.
    """

    sizes: Mapping[Atom, Size]
    constants: Mapping[Buffer, np.ndarray]
    block: "Block"


Statement = Step | Place | Branch | Repeat
Block = tuple[Statement, ...]


def kernels_in(block: Iterable[Statement]) -> Iterator[Kernel]:
    """In order, with those inside branches and loops."""
    for statement in block:
        match statement:
            case Kernel():
                yield statement
            case Control():
                yield from kernels_in(statement.block)
            case Branch(_, first, second) | Repeat(first, _, second):
                yield from kernels_in((*first, *second))
