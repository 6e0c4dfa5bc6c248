"""Checks that each size which a loaded graph reads from data suits the ops that use it."""

import functools
from collections.abc import Callable, Sequence

from opweld.errors import InvalidArgument, require
from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT64
from opweld.ir.graph import DataSize, Graph, Node, Value
from opweld.ir.sizes import Atom, Binary, Size
from opweld.ir.source import at_source
from opweld.ops.primitives.checks import Check, check
from opweld.ops.primitives.pointwise import cast, pointwise
from opweld.ops.primitives.sources import as_size
from opweld.transforms.rewriting import remake
from opweld.transforms.size_conditions import unproved_conditions

# From a node to the primitives that it stands for.
Opened = Callable[[Node], list[Node]]
_MISFIT = "a size of {value}, read from data, does not fit the ops that use it"


def data_sizes(nodes: Sequence[Node]) -> list[DataSize]:
    """The sizes read from data that `nodes` use, in the order of their first use."""
    found: list[Atom] = []
    for node in nodes:
        found += [leaf for x in node.inputs for size in x.shape for leaf in sizes.leaves(size)]
        found += node.op.leaves
    return [leaf for leaf in dict.fromkeys(found) if isinstance(leaf, DataSize)]


def guard_data_sizes(graph: Graph, opened: Opened) -> Graph:
    """Checks each condition on the way to the last of the sizes in it to be used."""
    order = {leaf: number for number, leaf in enumerate(data_sizes(graph.nodes))}
    excesses: dict[DataSize, list[Size]] = {leaf: [-leaf.size] for leaf in order}
    for condition in unproved_conditions(p for node in graph.nodes for p in opened(node)):
        require(not isinstance(condition.excess, int), condition.message)
        involved = [leaf for leaf in sizes.leaves(condition.excess) if isinstance(leaf, DataSize)]
        if involved and all(leaf in order for leaf in involved):
            excesses[max(involved, key=order.__getitem__)].append(condition.excess)

    new: dict[Value, Value] = {}
    checked: dict[Atom, Size] = {}
    for old in graph.nodes:
        with at_source(old.source):
            fresh = [leaf for leaf in data_sizes([old]) if leaf not in checked]
            for leaf in fresh:
                count = new.get(leaf.value, leaf.value)
                count = _checked_size(count, leaf, excesses[leaf], checked)
                checked[leaf] = as_size(count, leaf.typical)
            new.update(zip(old.outputs, remake(old, new, checked).outputs, strict=True))
    return graph.with_new(new)


def _checked_size(
    count: Value, leaf: DataSize, excesses: Sequence[Size], earlier: dict[Atom, Size]
) -> Value:
    def fits(candidate: Value) -> Value:
        # In float64, because the product of hostile sizes overflows an integer.
        def number(size: Size) -> Value:
            terms = [
                functools.reduce(Value.__mul__, map(factor, atoms), cast(scale, FLOAT64))
                for atoms, scale in sizes.terms(size).items()
            ]
            return functools.reduce(Value.__add__, terms or [cast(0, FLOAT64)])

        def factor(atom: Atom) -> Value:
            if not isinstance(atom, Binary):
                return cast(candidate if atom is leaf else earlier.get(atom, atom.size), FLOAT64)
            left, right = number(atom.left), number(atom.right)
            if atom.function == "floordiv":
                return pointwise("floor", left / right)
            return pointwise({"min": "minimum", "max": "maximum"}[atom.function], left, right)

        return functools.reduce(Value.__and__, (number(excess) <= 0 for excess in excesses))

    if isinstance(count.op, Check) and count.operands[1] is fits(count.operands[0]):
        return count
    return check(count, fits(count), InvalidArgument, _MISFIT)
