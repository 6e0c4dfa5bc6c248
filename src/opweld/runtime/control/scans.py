"""A loop of known length along sequences. Every loop's gradient is one too."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from opweld.errors import Unsupported
from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT32, HALVES
from opweld.ir.graph import Graph, Node, Type, Value
from opweld.ir.sizes import Atom, Shape, Size
from opweld.ir.source import current_source
from opweld.ops.control.nested import CountedLoop
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.sources import full, zeros_like
from opweld.ops.primitives.views import concat, expand_dims, narrow, squeeze
from opweld.runtime.control.subgraphs import (
    Arrays,
    SequenceLoop,
    Subgraph,
    placed,
    reached,
)
from opweld.transforms.rewriting import replay


@dataclass(frozen=True)
class ScanLoop(SequenceLoop):
    """What `CountedLoop` describes. Its last outputs stack the states that each round began with."""

    length: Size
    backwards: bool
    name = "scan_loop"

    def reference(self, *arrays: np.ndarray) -> Arrays:
        state, sequences, shared = self.split(arrays)
        stacked = self.types[self.states :]
        stacks = [np.empty([sizes.evaluate(n, {}) for n in x.shape], x.dtype) for x in stacked]
        for at in self._positions(sizes.evaluate(self.length, {})):
            elements = (x[at] for x in sequences)
            found = self.subgraphs[0].run([*state, *elements, *shared], self.extents)
            state = found[: self.states]
            for stack, y in zip(stacks, found[self.states :], strict=True):
                stack[at] = y
        return [*state, *stacks]

    def nested(self, used: Container[int]) -> tuple[CountedLoop, list[int]]:
        (step,), own = self.subgraphs, (self.states, self.sequences, self.length, self.backwards)
        kept = [at for at in range(len(self.types)) if at < self.states or at in used]
        types = tuple(self.types[at] for at in kept)
        return CountedLoop((step.giving(kept),), step.symbols, self.extents, types, *own), kept

    def decompose(self, *inputs: Value) -> list[Value]:
        """The rounds written out, for an archive."""
        if not isinstance(self.length, int):
            message = "a loop whose length varies cannot be written out"
            raise Unsupported(f"{message}; wrap the model again for one length", current_source())
        (step,), (state, sequences, shared) = self.subgraphs, self.split(inputs)
        extents: dict[Atom, Size] = dict(zip(step.symbols, self.extents, strict=True))
        rounds = {}
        for at in self._positions(self.length):
            given = *state, *(element(x, at) for x in sequences), *shared
            pairs = dict(zip(step.graph.inputs, given, strict=True))
            outputs = replay(step.graph.outputs, pairs, sizes=extents)
            state = outputs[: self.states]
            rounds[at] = [expand_dims(y, 0) for y in outputs[self.states :]]
        stacks = zip(*(rounds[at] for at in range(self.length)), strict=True)
        return [*state, *map(concat, stacks)]

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        """A loop the other way. Each round computes its step again, from the state that it had."""
        (step,), count, end = self.subgraphs, self.states, self.states + self.sequences
        arriving = {at: grad for at, grad in enumerate(grads) if grad is not None}
        # A state that any round's used output depends on has a gradient in the round before.
        used: list[int] = []
        wanted = reached([step], list(arriving))
        while (more := sorted({*arriving, *(at for at in wanted if at < count)})) != used:
            used, wanted = more, reached([step], more)
        inputs, found = step.gradients(used)
        seeds = dict(zip(used, inputs[len(node.inputs) :], strict=True))
        parts = [zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=False)]

        # Each state of the way back, with its first value and its next one.
        states: dict[Value, tuple[Value, Value]] = {}
        carried, summed = [at for at in used if at < count], [at for at in wanted if at >= end]
        for at in carried:
            states[seeds[at]] = arriving.get(at, zeros_like(node.inputs[at])), parts[at]
        for at in summed:
            dtype = FLOAT32 if inputs[at].dtype in HALVES else inputs[at].dtype
            total = Value(Type(inputs[at].shape, dtype))
            states[total] = full(node.inputs[at].shape, 0, dtype), total + cast(parts[at], dtype)
        stacked = [at for at in wanted if count <= at < end]
        outputs = (*(y for _, y in states.values()), *(parts[at] for at in stacked))
        if not outputs:
            return [None] * len(node.inputs)

        before = node.outputs[len(node.outputs) - count :]
        along = dict(zip(inputs[:end], (*before, *node.inputs[count:end]), strict=True))
        along |= {seeds[at]: arriving[at] for at in used if at >= count}
        shared = dict(zip(inputs[end:], node.inputs[end:], strict=False))
        uses = Graph((), outputs).uses()
        along, shared = ({x: y for x, y in some.items() if uses[x]} for some in (along, shared))
        back = Subgraph(Graph((*states, *along, *shared), outputs), step.symbols)
        first = [x for x, _ in states.values()]
        given = first, [*along.values()], [*shared.values()]
        results = scan(back, self.extents, self.length, *given, backwards=not self.backwards)
        positions = [*carried, *summed, *stacked]
        pairs = zip(results.outputs, positions, strict=False)
        narrowed = [cast(y, node.inputs[at].dtype) for y, at in pairs]
        return placed(narrowed, positions, len(node.inputs))

    def _positions(self, length: int) -> range:
        return range(length)[::-1] if self.backwards else range(length)


def scan(
    step: Subgraph,
    extents: Shape,
    length: Size,
    first: Sequence[Value],
    sequences: Sequence[Value],
    shared: Sequence[Value],
    *,
    backwards: bool = False,
) -> Node:
    """`step` maps the states, an element of each sequence and the shared values to the next states,
    and then to values that are stacked."""
    count, inputs = len(first), step.graph.inputs
    body = Subgraph(Graph(inputs, (*step.graph.outputs, *inputs[:count])), step.symbols)
    outer: dict[Atom, Size] = dict(zip(step.symbols, extents, strict=True))
    elements = (y.type.with_sizes(outer) for y in body.graph.outputs[count:])
    types = *(x.type for x in first), *(Type((length, *y.shape), y.dtype) for y in elements)
    op = ScanLoop((body,), extents, types, count, len(sequences), length, backwards)
    return Node(op, (*first, *sequences, *shared))


def element(sequence: Value, position: Size) -> Value:
    return squeeze(narrow(sequence, 0, position, 1), [0])
