"""Splits a differentiated graph into a forward and a backward that run in separate calls."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

from opweld.errors import InternalError
from opweld.ir.dtypes import INT64
from opweld.ir.graph import DataSize, Form, Graph, Type, Value, leaves_in, nodes_behind
from opweld.ir.sizes import Atom, Size, Symbol, estimate, product
from opweld.ops.indexing.row_sparse import rows_of
from opweld.ops.primitives.sources import full
from opweld.ops.primitives.views import View
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.autodiff.custom_gradient import Incoming
from opweld.transforms.radial.branches import find_branches
from opweld.transforms.rewriting import replay

# From the type of an output's gradient to a graph input, and the gradient as a view of that input.
Receive = Callable[[Type], tuple[Value, Value]]


class Partition:
    """Chooses what the forward keeps for the gradients of `targets`.

    It keeps the inputs and the results that took loops of their own, such as products and sums.
    Pointwise chains, views and lookups are computed again, which costs less than storing them.
    An input in `overwritten` will not last until the backward, so the forward copies it. Nor
    will the outputs after the first `returned`, which are written over inputs. The caller may
    change one in `changeable` meanwhile, unless eager autograd would keep it too.

    `forward` gives the graph's outputs, then `extra` values. For each section, `saved` lists the
    inputs and outputs of `forward` that its backward reads. A section is the positions of some
    outputs, and the values at which their gradient stops. `counts` are the outputs of `forward`
    that hold data-dependent sizes.
    `read` holds the inputs from which the gradients can be computed with nothing else saved.
    `decompose` gives a graph in the back end's primitives. If that makes radial `tables`, the
    backward makes its own from the lengths, and nothing of such a branch is kept.
    """

    def __init__(
        self,
        graph: Graph,
        sections: Sequence[tuple[Sequence[int], Sequence[Value]]],
        targets: Sequence[Value],
        decompose: Callable[[Graph], Graph],
        overwritten: Collection[Value] = (),
        returned: int | None = None,
        changeable: Collection[Value] = (),
        *,
        tables: bool = False,
    ) -> None:
        self._tables = tables
        self._graph, self._targets, self._sections = graph, targets, sections
        self._decompose, self._primitives = decompose, decompose(graph)
        self._pulled: dict[Hashable, list[Value | None]] = {}
        outputs = self._primitives.outputs
        by_section = [
            [x for parts in self._gradients(*section) for x in parts] for section in sections
        ]
        stored = {
            value
            for node in self._primitives.nodes
            if node.inputs and node.op.form not in (Form.VIEW, Form.POINTWISE)
            for value in node.outputs
        }
        branches = find_branches(self._primitives.nodes) if tables else []
        radial = {value for branch in branches for value in branch.work}
        stored -= radial
        overwritten = set(overwritten)
        fragile = set(changeable) - overwritten - self._kept_by_eager() if changeable else set()
        directly_read = _frontier(itertools.chain(*by_section), self._primitives)
        _protect(fragile, directly_read, radial, stored, overwritten)
        self.copied = overwritten
        available = stored.union(graph.inputs)
        self.saved = []
        for own in by_section:
            needed = [*own, *(x for node in nodes_behind(own, stored) for x in node.needs)]
            self.saved.append([value for value in dict.fromkeys(needed) if value in available])
        saved = list(dict.fromkeys(x for own in self.saved for x in own))

        leaves = leaves_in([*saved, *outputs])
        self._data_sizes = sorted(
            (leaf for leaf in leaves if isinstance(leaf, DataSize)), key=lambda leaf: leaf.serial
        )
        self.counts = [leaf.value for leaf in self._data_sizes]
        self.symbols = [Symbol(f"saved{at}", x.typical, 0) for at, x in enumerate(self._data_sizes)]
        kept = [x for x in saved if x in overwritten or x.node and x not in outputs[:returned]]
        self.extra = [*kept, *self.counts]
        self.forward = Graph(graph.inputs, (*outputs, *self.extra))
        behind = nodes_behind([*(x for own in by_section for x in own), *self.counts])
        self.read = {x for node in behind for x in node.inputs if not x.node}

    def backward(self, section: int, incoming: Mapping[int, Receive]) -> tuple[Graph, list[int]]:
        """A section's backward for gradients of some outputs, and how many outputs it has for each
        target, then for each value at which it stops.

        That is 1 for a dense gradient, 2 for the ids and values of a sparse one, and 0 for none.
        Its inputs are `saved`, then the gradients. It takes `counts` as the sizes `symbols`.
        """
        pairs = list(zip(self._data_sizes, self.symbols, strict=True))
        known: dict[Atom, Size] = {leaf: symbol.size for leaf, symbol in pairs}
        inputs = [Value(x.type.with_sizes(known), name=x.name) for x in self.saved[section]]
        given = dict(zip(self.saved[section], inputs, strict=True))
        given.update({leaf.value: full((), symbol.size, INT64) for leaf, symbol in pairs})
        for position, receive in incoming.items():
            type = self._primitives.outputs[position].type
            stored, given[Incoming(f"output {position}", type)()] = receive(type.with_sizes(known))
            inputs.append(stored)
        gradients = self._gradients(list(incoming), self._sections[section][1])
        found = replay((x for parts in gradients for x in parts), given, sizes=known)
        graph = Graph(tuple(inputs), found)
        if lost := {x for node in graph.nodes for x in node.inputs if not x.node} - set(inputs):
            raise InternalError(f"the backward needs {lost}, which the forward did not save")
        return graph, list(map(len, gradients))

    def _kept_by_eager(self) -> set[Value]:
        """What the ops' own gradient rules read, and what those are views of."""
        gradients = (g for x in self._sections for g in self._pull(*x) if g is not None)
        kept = _frontier(gradients, self._graph)
        for value in kept:
            kept += value.operands if isinstance(value.op, View) else ()
        return set(kept)

    def _pull(self, positions: Sequence[int], cuts: Sequence[Value]) -> list[Value | None]:
        if (key := (*positions, *cuts)) not in self._pulled:
            outputs = self._graph.outputs
            seeds = [(outputs[i], Incoming(f"output {i}", outputs[i].type)()) for i in positions]
            self._pulled[key] = backpropagate(
                seeds, [*self._targets, *cuts], stops=set(cuts), with_slopes=self._tables
            )
        return self._pulled[key]

    def _gradients(self, positions: Sequence[int], cuts: Sequence[Value]) -> list[list[Value]]:
        """In primitives. Nodes are interned, so these share the forward's own nodes."""
        gradients = self._pull(positions, cuts)
        parts = [() if g is None else rows_of(g) or (g,) for g in gradients]
        present = tuple(x for own in parts for x in own)
        found = iter(self._decompose(Graph(self._graph.inputs, present)).outputs)
        return [[next(found) for _ in own] for own in parts]


def _frontier(gradients: Iterable[Value], forward: Graph) -> list[Value]:
    """The values of the forward that the gradients read directly."""
    made = {*forward.inputs, *(y for node in forward.nodes for y in node.outputs)}
    read = (x for node in nodes_behind(gradients, made) for x in node.needs)
    return [x for x in dict.fromkeys(read) if x in made]


def _protect(
    fragile: set[Value],
    needed: Sequence[Value],
    unstorable: Collection[Value],
    stored: set[Value],
    copied: set[Value],
) -> None:
    """Stores each value that would be computed again from fragile inputs, or else copies those."""

    def size(x: Value) -> int:
        return estimate(product(x.shape)) * x.dtype.itemsize

    for value in sorted(needed, key=lambda x: x.node.serial if x.node else 0) if fragile else ():
        read = {value, *(x for node in nodes_behind([value], stored) for x in node.needs)}
        sources = read & fragile - copied
        if value.node and value not in unstorable and size(value) <= sum(map(size, sources)):
            stored.add(value)
        else:
            copied |= sources
