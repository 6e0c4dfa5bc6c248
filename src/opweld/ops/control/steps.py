"""A loop along sequences whose step treats each row by itself, so that a thread can keep its rows."""

from dataclasses import dataclass

from opweld.ir.graph import Form, Graph, Op, Type
from opweld.ir.sizes import Size, Symbol

# A thread takes at least this many rows. Fewer leave a register tile short of accumulators.
FEWEST_ROWS = 4


class Repeating(Op):
    """An op that gives the outputs of each step, stacked. Its inputs are those of `Steps`."""

    states: int
    sequences: int

    def step(self) -> tuple[Graph, Symbol]:
        """The step, and the size of its rows."""
        raise NotImplementedError


@dataclass(frozen=True)
class Steps(Op):
    """Gives the outputs of each `step`, stacked from position 1. `step` is made of primitives.

    The inputs are the first values of the `states`, then `sequences` that give one element to each
    step, then values that all steps share. A step's first outputs are the next states. `walks` has
    each sequence's first position, and how far a step moves along it.
    """

    step: Graph
    rows: Symbol
    states: int
    walks: tuple[tuple[Size, int], ...]
    types: tuple[Type, ...]
    name = "steps"
    form = Form.ROUTINE

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return self.types
