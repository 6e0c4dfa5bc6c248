"""Makes a loaded graph safe to run.

Primitives trust whoever built them: that an index is in range, and that a size read from data
suits its uses. Here each such promise is proved, or else checked at run time. Promises about
named sizes alone are checked on each call, from `size_conditions`.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opweld.errors import InvalidArgument
from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT64, INT64
from opweld.ir.graph import DataSize, Graph, Node, Value, nodes_behind
from opweld.ir.sizes import Atom, Binary, Size
from opweld.ir.source import at_source
from opweld.ops.custom import Custom
from opweld.ops.indexing import ScatterReduce, Take, check_index
from opweld.ops.pointwise import Cast, Check, cast, check, pointwise, where
from opweld.ops.reductions import Reduce
from opweld.ops.routines import Argsort, Nonzero
from opweld.ops.sources import Constant, Full, Iota, as_size
from opweld.ops.views import Reshape, View
from opweld.transforms.decomposition import decompose
from opweld.transforms.rewriting import remake, replay, rewrite
from opweld.transforms.serialization.schema import check_primitive, require
from opweld.transforms.size_conditions import unproved_conditions

# From a node to the primitives that it stands for.
Opened = Callable[[Node], list[Node]]
_MISFIT = "a size of {value}, read from data, does not fit the ops that use it"


def guard(graph: Graph) -> Graph:
    opened = functools.cache(_primitives_in)
    return _guard_data_sizes(rewrite(graph, lambda node: _guard_index(node, opened)), opened)


def _guard_index(node: Node, opened: Opened) -> Value | Sequence[Value] | None:
    if isinstance(node.op, Custom):
        # Its decomposition is the loading program's own code, and not part of the text.
        return None
    if node.op.form is None:
        inside = opened(node)
        for primitive in inside:
            check_primitive(primitive)
        has_own_size = not set(_data_sizes(inside)) <= set(_data_sizes([node]))
        return decompose(node) if has_own_size or not all(map(_is_safe, inside)) else None
    if _is_safe(node):
        return None
    require(not isinstance(node.op, Nonzero), "the size of a nonzero is not the sum of its mask")
    assert isinstance(node.op, Take | ScatterReduce)
    x, index, *rest = node.inputs
    return node.op(x, check_index(node.op.name, index, x.shape[node.op.axis]), *rest)


def _is_safe(node: Node) -> bool:
    if isinstance(node.op, Take | ScatterReduce):
        return _is_below(node.inputs[1], node.inputs[0].shape[node.op.axis])
    return not isinstance(node.op, Nonzero) or _counts(node.op.count, node.inputs[0])


def _is_below(index: Value, extent: Size) -> bool:
    """Whether every element is proved to lie in [0, extent)."""
    while isinstance(index.op, View | Take):
        index = index.operands[0]
    op = index.op
    if isinstance(op, Iota):
        return sizes.known_at_most(op.length, extent)
    if isinstance(op, Argsort | Nonzero):
        return sizes.known_at_most(index.operands[0].shape[-1], extent)
    if isinstance(op, Full | Constant):
        numbers = np.asarray(op.value if isinstance(op, Full) else op.array)
        fits = index.dtype == numbers.dtype == INT64 and numbers.min(initial=0) >= 0
        return fits and sizes.known_at_most(int(numbers.max(initial=0)) + 1, extent)
    if op and op.name == "where":
        # Nodes are interned, so building the expected form again gives the same value.
        checked = index.operands[2]
        wraps = index is where(checked < 0, checked + extent, checked)
        return wraps and _is_checked(checked, -extent, extent)
    return _is_checked(index, 0, extent)


def _is_checked(index: Value, start: Size, stop: Size) -> bool:
    if not isinstance(index.op, Check) or index.dtype != INT64:
        return False
    x, valid = index.operands
    return valid is (x >= start) & (x < stop)


def _counts(count: Size, mask: Value) -> bool:
    """Whether `count` is the number of elements of `mask` that hold."""
    if not isinstance(atom := sizes.as_atom(count), DataSize):
        return False
    total = _behind(atom.value, Reshape, Check)
    if not isinstance(total.op, Reduce) or total.op.kind != "sum":
        return False
    ones = _behind(total.operands[0], Reshape)
    return isinstance(ones.op, Cast) and _behind(ones.operands[0], Reshape) is _behind(
        mask, Reshape
    )


def _behind(value: Value, *kinds: type) -> Value:
    while isinstance(value.op, kinds):
        value = value.operands[0]
    return value


def _primitives_in(node: Node) -> list[Node]:
    if node.op.form is not None:
        return [node]
    given = [*node.inputs, *(leaf.value for leaf in _data_sizes([node]))]
    # A view of a view reads what is behind it, and from there the walk would cover the whole graph.
    for x in given:
        if isinstance(x.op, View):
            given.append(x.operands[0])
    known = {x: x for x in given}
    return nodes_behind(replay(node.outputs, known, [decompose]), known)


def _data_sizes(nodes: Sequence[Node]) -> list[DataSize]:
    """The sizes read from data that `nodes` use, in the order of their first use."""
    found: list[Atom] = []
    for node in nodes:
        found += [leaf for x in node.inputs for size in x.shape for leaf in sizes.leaves(size)]
        found += node.op.leaves
    return [leaf for leaf in dict.fromkeys(found) if isinstance(leaf, DataSize)]


def _guard_data_sizes(graph: Graph, opened: Opened) -> Graph:
    """Checks each condition on the way to the last of the sizes in it to be used."""
    order = {leaf: number for number, leaf in enumerate(_data_sizes(graph.nodes))}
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
            fresh = [leaf for leaf in _data_sizes([old]) if leaf not in checked]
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
