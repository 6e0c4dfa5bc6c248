"""A loop along a sequence whose step treats each row by itself, as in an LSTM.

Because rows are independent, whatever does not depend on the carried state can run on all steps at
once, as one taller batch. That takes the input's product and every weight's gradient out of the loop.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.errors import Unsupported
from opweld.ir import sizes
from opweld.ir.graph import Graph, Node, Type, Value, as_tuple, nodes_behind
from opweld.ir.sizes import Symbol
from opweld.ir.source import current_source
from opweld.ops.control.nested import CountedLoop
from opweld.ops.control.steps import Repeating
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.sources import zeros_like
from opweld.ops.primitives.views import concat, expand_dims, flip, narrow, reshape
from opweld.runtime.control.scans import element
from opweld.runtime.control.subgraphs import Arrays, SequenceLoop, Subgraph
from opweld.transforms.rewriting import replay


@dataclass(frozen=True)
class Recurrence(SequenceLoop, Repeating):
    """The one subgraph is the step, and `extents` its rows.

    After the next `states`, a step gives records: values that a gradient would else compute again.
    """

    name = "recurrence"

    def step(self) -> tuple[Graph, Symbol]:
        return self.subgraphs[0].graph, self.subgraphs[0].symbols[0]

    def reference(self, *arrays: np.ndarray) -> Arrays:
        state, sequences, shared = self.split([np.asarray(x, order="C") for x in arrays])
        length, rows = sizes.evaluate(self.types[0].shape[0], {}), (len(state[0]),)
        results = [np.empty([sizes.evaluate(n, {}) for n in x.shape], x.dtype) for x in self.types]
        if not results[0].size:
            return results
        run, fixed = self.subgraphs[0].driver.run, [x.ctypes.data for x in shared]
        before = [x.ctypes.data for x in state]
        places: list[int] = []

        def allocate(position: int, *_: Any) -> tuple[np.ndarray, int]:
            return results[position][step], places[position]

        starts = [(x.ctypes.data, x[0].nbytes) for x in (*results, *sequences)]
        for step in range(length):
            places = [start + step * stride for start, stride in starts]
            run([*before, *places[len(results) :], *fixed], rows, allocate)
            before = places[: len(state)]
        return results

    def nested(self, used: Container[int]) -> tuple[CountedLoop, list[int | None]]:
        (step,), count, length = self.subgraphs, self.states, self.types[0].shape[0]
        kept = [at for at in range(len(self.types)) if at in used]
        last = (Type(x.shape[1:], x.dtype) for x in self.types[:count])
        body, types = step.giving([*range(count), *kept]), (*last, *(self.types[i] for i in kept))
        op = CountedLoop(
            (body,), step.symbols, self.extents, types, count, self.sequences, length, False
        )
        return op, [*[None] * count, *kept]

    def decompose(self, *inputs: Value) -> list[Value]:
        """The steps written out, for where Python cannot run between them."""
        (step,), length = self.subgraphs, self.types[0].shape[0]
        if not isinstance(length, int):
            message = "a recurrent layer whose length varies runs its loop in Python"
            raise Unsupported(f"{message}; wrap the model again for one length", current_source())
        state, sequences, shared = self.split(inputs)
        states = []
        for position in range(length):
            given = *state, *(element(x, position) for x in sequences), *shared
            pairs = dict(zip(step.graph.inputs, given, strict=True))
            outputs = replay(step.graph.outputs, pairs, sizes={step.symbols[0]: self.extents[0]})
            state = outputs[: self.states]
            states.append([expand_dims(x, 0) for x in outputs])
        return [concat(parts) for parts in zip(*states, strict=True)]

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        """Every sequence in here runs backwards."""
        (step,), count = self.subgraphs, self.states
        first, sequences, shared = self.split(node.inputs)
        used = [at for at, g in enumerate(grads) if at < count or g is not None]
        arriving = [zeros_like(node.outputs[at]) if (g := grads[at]) is None else g for at in used]
        before = [_delayed(x, y) for x, y in zip(first, node.outputs, strict=False)]
        read = [flip(x, 0) for x in (*arriving, *node.outputs[count:], *before, *sequences)]

        # One step back takes the gradient from the later steps and the one that arrives here.
        inputs, found = step.gradients(used)
        seeds, records = inputs[-len(used) :], step.graph.outputs[count:]
        later, here, held = ([Value(x.type) for x in xs] for xs in (seeds[:count], seeds, records))
        new = dict(zip((*seeds, *records), (*here, *held), strict=True))
        new.update((seed, x + new[seed]) for seed, x in zip(seeds, later, strict=False))
        earlier = (zeros_like(x) if g is None else g for x, g in zip(later, found, strict=False))
        back = Graph((*later, *here, *held, *step.graph.inputs), replay(earlier, new))
        wanted = replay((g for g in found[count:] if g is not None), new)
        zeros, rows = [zeros_like(x) for x in first], step.symbols[0]
        kept = _worth_recording(back, count, rows, wanted)
        stacks = _recur(back, rows, zeros, read, shared, kept)

        carried = stacks[:count]
        whole = *map(_delayed, zeros, carried), *read, *shared, *stacks[count:]
        results = iter(
            _on_all_steps(wanted, rows, dict(zip((*back.inputs, *kept), whole, strict=True)))
        )
        rest = [None if g is None else next(results) for g in found[count:]]
        forwards = (None if g is None else flip(g, 0) for g in rest[: self.sequences])
        last = node.outputs[0].shape[0] - 1
        return [*(element(g, last) for g in carried), *forwards, *rest[self.sequences :]]


def recur(
    step: Graph,
    rows: Symbol,
    first: Sequence[Value],
    sequences: Sequence[Value],
    shared: Sequence[Value],
) -> tuple[Value, ...]:
    """The state after each step, for sequences of at least one element.

    `step` maps the state, an element of each sequence and the shared values to the next state.
    The first axis of each state and element has the size `rows`, which the shared values lack.
    """
    _, gradients = Subgraph(step, (rows,)).gradients(range(len(first)))
    records = _worth_recording(step, len(first), rows, [g for g in gradients if g is not None])
    return _recur(step, rows, first, sequences, shared, records)[: len(first)]


def _late(step: Graph, states: int) -> set[Value]:
    """The values that wait for the state."""
    late = set(step.inputs[:states])
    for node in step.nodes:
        if not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    return late


def _worth_recording(
    step: Graph, states: int, rows: Symbol, wanted: Sequence[Value]
) -> list[Value]:
    """What a step computes on its way, and `wanted` values are made of."""
    made = {x for x in _late(step, states) if x.node and _has_rows(x, rows)}
    read = (*wanted, *(x for node in nodes_behind(wanted, made) for x in node.inputs))
    return [x for x in dict.fromkeys(read) if x in made]


def _recur(
    step: Graph,
    rows: Symbol,
    first: Sequence[Value],
    sequences: Sequence[Value],
    shared: Sequence[Value],
    records: Sequence[Value],
) -> tuple[Value, ...]:
    step = Graph(step.inputs, (*step.outputs, *records))
    state, late = step.inputs[: len(first)], _late(step, len(first))
    # Products that do not wait for the state are done beforehand, and so is transposing a weight.
    products = (node for node in step.nodes if isinstance(node.op, Matmul))
    early = {*step.inputs, *(x for node in products for x in (*node.inputs, *node.outputs))} - late
    inside = nodes_behind(step.outputs, early)
    used = dict.fromkeys([*(x for node in inside for x in node.inputs), *step.outputs])
    read = sorted((x for x in used if x in early), key=lambda x: not _has_rows(x, rows))
    given = dict(zip(step.inputs[len(first) :], (*sequences, *shared), strict=True))

    inputs = {x: Value(x.type) for x in (*state, *read)}
    body = Subgraph(Graph(tuple(inputs.values()), replay(step.outputs, inputs)), (rows,))
    length, batch = sequences[0].shape[:2]
    types = tuple(Type((length, batch, *x.shape[1:]), x.dtype) for x in step.outputs)
    op = Recurrence((body,), (batch,), types, len(first), sum(_has_rows(x, rows) for x in read))
    return as_tuple(op(*first, *_on_all_steps(read, rows, given)))


def _on_all_steps(values: Sequence[Value], rows: Symbol, given: dict[Value, Value]) -> list[Value]:
    """Values of a step, computed from whole sequences. A sum over the rows takes in every step."""
    length, batch = next(y for x, y in given.items() if _has_rows(x, rows)).shape[:2]
    tall = {
        x: reshape(y, (length * batch, *x.shape[1:])) if _has_rows(x, rows) else y
        for x, y in given.items()
    }
    return [
        reshape(y, (length, batch, *x.shape[1:])) if _has_rows(x, rows) else y
        for x, y in zip(values, replay(values, tall, sizes={rows: length * batch}), strict=True)
    ]


def _has_rows(x: Value, rows: Symbol) -> bool:
    return x.shape[:1] == (rows.size,)


def _delayed(first: Value, sequence: Value) -> Value:
    return concat([expand_dims(first, 0), narrow(sequence, 0, 0, sequence.shape[0] - 1)])
