"""Branches and loops as the scheduler takes them: ops that hold graphs."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from opweld.ir.graph import Form, Graph, Op, Type
from opweld.ir.sizes import Shape, Size, Symbol


@dataclass(frozen=True)
class Nested(Op):
    """`extents` gives the value of each of `symbols`, which are the unknown sizes in `bodies`."""

    bodies: tuple[Graph, ...]
    symbols: tuple[Symbol, ...]
    extents: Shape
    types: tuple[Type, ...]
    form = Form.CONTROL

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return self.types


@dataclass(frozen=True)
class Choice(Nested):
    """Runs the first body on the other inputs if the first input is true, else the second."""

    name = "cond"


@dataclass(frozen=True)
class CountedLoop(Nested):
    """Runs its one body `length` times, along `sequences` from their start or `backwards`.

    The inputs are the first values of the `states`, the sequences, and values that all rounds
    share. The body gives the next states and then other values. The loop gives the last states,
    and each of the others stacked in the order of the sequences.
    """

    states: int
    sequences: int
    length: Size
    backwards: bool
    name = "scan_loop"


@dataclass(frozen=True)
class TestedLoop(Nested):
    """Runs the second body while the first gives true. Both take the states, then shared values.

    It gives the last states, and the number of rounds.
    """

    name = "while_loop"


class Nesting(Op):
    """An op that Python runs, unless its bodies turn out to need no Python themselves."""

    def nested(self, used: Container[int]) -> tuple[Nested, Sequence[int | None]]:
        """An op on the same inputs that gives the `used` outputs, and the position here of each."""
        raise NotImplementedError
