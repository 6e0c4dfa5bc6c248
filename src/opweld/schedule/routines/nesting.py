"""Sets the programs of a branch's or a loop's bodies into the program around them.

A body is scheduled like any graph. Its kernels stay as they are, and between them only addresses
change: a round's elements lie further along their sequences, and its state where the last one wrote.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from opweld.ir import sizes
from opweld.ir.control import ROUND, ROUNDS, Block, Branch, Control, Place, Repeat
from opweld.ir.dtypes import UINT8
from opweld.ir.graph import Graph
from opweld.ir.loops import Call, Kernel, Nest, Program
from opweld.ir.scalar import Buffer, Index, apply
from opweld.ir.sizes import Atom, Size
from opweld.ops.control.nested import Choice, CountedLoop, Nested
from opweld.schedule.memory import ALIGNMENT, capacity, slot_bytes
from opweld.schedule.routines.parts import fill, flat, kernel, loop

# From a body, and the positions of the inputs that all its runs share, to its program.
Schedule = Callable[[Graph, Collection[int]], Program]


def control_step(call: Call, schedule: Schedule) -> Control:
    op = call.node.op
    assert isinstance(op, Nested)
    builder = _Builder(call, op, schedule)
    if isinstance(op, Choice):
        block = builder.choice()
    elif isinstance(op, CountedLoop):
        block = builder.counted_loop(op)
    else:
        block = builder.tested_loop()
    writes = (*call.writes, *builder.rooms)
    return Control(call.node, call.reads, writes, builder.sizes, builder.constants, block)


class _Builder:
    """`rooms` are buffers of the outer program, which hold the bodies' temporaries."""

    def __init__(self, call: Call, op: Nested, schedule: Schedule) -> None:
        self._call, self._bodies, self._schedule = call, op.bodies, schedule
        pairs = zip(op.symbols, op.extents, strict=True)
        self.sizes: dict[Atom, Size] = {x: extent for x, extent in pairs if extent != x.size}
        self.rooms: list[Buffer] = []
        self.constants: dict[Buffer, np.ndarray] = {}

    def choice(self) -> Block:
        predicate, *operands = self._call.reads

        def branch(graph: Graph) -> Block:
            body, memory = self._body(graph, len(operands))
            given = *_placed(body.inputs, operands), *_placed(body.outputs, self._call.writes)
            return *memory, *given, *body.setup, *body.steps

        return (Branch(flat(predicate, 0), *map(branch, self._bodies)),)

    def counted_loop(self, op: CountedLoop) -> Block:
        reads, writes, end = self._call.reads, self._call.writes, op.states + op.sequences
        body, memory = self._body(op.bodies[0], end)
        self.sizes[ROUNDS] = op.length
        position = ROUNDS.size - 1 - ROUND.size if op.backwards else ROUND.size
        # An output's buffer may have another shape than its value, but has its bytes.
        elements = *body.inputs[op.states : end], *body.outputs[op.states :]
        wholes = zip(elements, (*reads[op.states : end], *writes[op.states :]), strict=True)
        along = (Place(x, whole, position * x.bytes) for x, whole in wholes)
        more = apply("less", Index(ROUND.size), Index(ROUNDS.size))
        rounds = Repeat((), more, (*along, *self._advance(body, op.states)))
        return *memory, *_placed(body.inputs, reads), rounds, self._finish(body, op.states)

    def tested_loop(self) -> Block:
        *results, count = self._call.writes
        (test, for_test), (body, for_body) = (self._body(x, len(results)) for x in self._bodies)
        (answer,) = test.outputs
        memory = *for_test, *for_body, Place(answer, self._room(capacity(answer)))
        head = *_placed(test.inputs, body.inputs), *_each_round(test)
        rounds = Repeat(head, flat(answer, 0), self._advance(body, len(results)))
        last = self._finish(body, len(results), fill([], flat(count, 0), Index(ROUND.size)))
        return *memory, *_placed(body.inputs, self._call.reads), rounds, last

    def _body(self, graph: Graph, varying: int) -> tuple[Program, list[Place]]:
        """The program, and the places of its temporaries. Only its first inputs are `varying`."""
        body = self._schedule(graph, range(varying, len(graph.inputs)))
        self.constants.update(body.constants)
        slots = [*(slot for region in body.regions for slot in region), *((x,) for x in body.kept)]
        rooms = [self._room(slot_bytes(slot)) for slot in slots]
        return body, [Place(x, room) for slot, room in zip(slots, rooms, strict=True) for x in slot]

    def _room(self, count: Size) -> Buffer:
        self.rooms.append(Buffer("room", (sizes.substitute(count, self.sizes),), UINT8))
        return self.rooms[-1]

    def _advance(self, body: Program, states: int) -> Block:
        """Rounds write each state to the two halves of its room in turn, so none is copied."""
        new, halves = body.outputs[:states], []
        for x in new:
            half = sizes.ceil_divide(capacity(x), ALIGNMENT) * ALIGNMENT
            halves.append(Place(x, self._room(2 * half), ROUND.size % 2 * half))
        return *halves, *_each_round(body), *_placed(body.inputs[:states], new)

    def _finish(self, body: Program, states: int, *more: Nest) -> Kernel:
        """Copies out the last states, which are the first if there was no round."""
        nests, cycles = list(more), list[Size]()
        for state, result in zip(body.inputs[:states], self._call.writes, strict=False):
            every, at = loop("i", sizes.product(state.shape))
            nests += [fill([every], flat(result, at), flat(state, at))] * (every.count != 0)
            cycles.append(every.count)
        return kernel(self._call, [], sum(cycles), *nests)


def _placed(buffers: Sequence[Buffer], within: Sequence[Buffer]) -> list[Place]:
    return [Place(x, y) for x, y in zip(buffers, within, strict=True)]


def _each_round(body: Program) -> Block:
    """What all rounds share is computed in the first. Before the loop it could fail for nothing."""
    if not body.setup:
        return body.steps
    return Branch(apply("less", Index(ROUND.size), Index(1)), body.setup), *body.steps
