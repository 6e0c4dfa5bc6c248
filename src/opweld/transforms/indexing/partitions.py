"""Finds the rows of every group in one sort, where a loop asks for each with `types == i`."""

from collections import defaultdict

from opweld.ir import sizes
from opweld.ir.dtypes import INT64, INTEGERS
from opweld.ir.graph import DataSize, Graph, Node, Value
from opweld.ir.sizes import Size
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.indexing import Take, along_axis
from opweld.ops.primitives.pointwise import Cast, Pointwise, cast, where
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.routines import Nonzero
from opweld.ops.primitives.segments import GroupBy
from opweld.ops.primitives.sources import as_size, filled_with, iota
from opweld.ops.primitives.views import (
    Reshape,
    Slice,
    Transpose,
    broadcast_to,
    narrow,
    replace_axis,
    reshape,
)
from opweld.transforms.indexing.edge_order import as_int32
from opweld.transforms.rewriting import rewrite_nodes

# A counting sort takes about as long as this many passes of `nonzero`.
_FEWEST_GROUPS = 4
_EQUAL = Pointwise("equal")


def sort_partitions(graph: Graph) -> Graph:
    asked: dict[Value, set[int]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node.op, Nonzero) and (found := _test(node.inputs[0])):
            asked[found[0]].add(found[1])
    counts = {
        keys: max(numbers) + 1
        for keys, numbers in asked.items()
        if len(numbers) >= _FEWEST_GROUPS and max(numbers) < 8 * len(numbers)
    }
    chosen = {
        node: counts[found[0]]
        for node in (graph.nodes if counts else ())
        if (found := _question(node)) and found[1] < counts.get(found[0], 0)
    }
    # Nodes are rewritten in the graph's order.
    pending, shares = iter(chosen.values()), []

    def rule(node: Node) -> Value:
        found = _from_sort(node, next(pending))
        if (share := _share_of(found)) is not None:
            # While this size lives, it is the one that the count gives, with its better guess.
            shares.append(as_size(reshape(found, ()), share or 1))
        return found

    return rewrite_nodes(graph, chosen, rule) if chosen else graph


def mean_length(size: Size) -> Size | None:
    """For the length of a group that `sort_partitions` has found, the mean of all those lengths."""
    atom = sizes.as_atom(size)
    if not isinstance(atom, DataSize) or not isinstance(atom.value.op, Reshape):
        return None
    return _share_of(atom.value.operands[0])


def _share_of(count: Value) -> Size | None:
    for kind in (Cast, Pointwise, Slice):
        if not isinstance(count.op, kind):
            return None
        count = count.operands[0]
    return (
        count.operands[0].shape[0] // (count.op.count - 1)
        if isinstance(count.op, GroupBy)
        else None
    )


def _test(mask: Value) -> tuple[Value, int] | None:
    """The keys and the number in `keys == number`, which may be a slice of their one-hot table."""
    while isinstance(mask.op, Reshape | Cast):
        (mask,) = mask.operands
    if isinstance(cut := mask.op, Slice) and cut.length == 1:
        keys, number = _one_hot_keys(mask.operands[0], cut.axis), cut.start
    elif mask.op == _EQUAL:
        keys, number = mask.operands[0], filled_with(mask.operands[1])  # type: ignore[assignment]
    else:
        return None
    if keys is None or keys.dtype not in INTEGERS:
        return None
    return (keys, number) if isinstance(number, int) and number >= 0 else None


def _one_hot_keys(table: Value, axis: int) -> Value | None:
    """What each position along `axis` is compared with. That axis has size 1."""
    if isinstance(op := table.op, Cast):
        return _one_hot_keys(table.operands[0], axis)
    if isinstance(op, Transpose):
        keys = _one_hot_keys(table.operands[0], op.axes[axis])
        return None if keys is None else op(keys)
    if op != _EQUAL:
        return None
    keys, numbers = map(unexpanded, table.operands)
    if keys.shape[axis] != 1 or numbers is not along_axis(
        iota(table.shape[axis]), axis, table.ndim
    ):
        return None
    return broadcast_to(keys, replace_axis(table.shape, axis, 1))


def _question(node: Node) -> tuple[Value, int] | None:
    """For the positions at which such a mask holds, or for their count."""
    if isinstance(node.op, Nonzero):
        return _test(node.inputs[0])
    if node.op == Reduce("sum", (0,)) and (x := node.inputs[0]).op == Cast(INT64) and x.ndim == 1:
        return _test(x)
    return None


def _from_sort(node: Node, count: int) -> Value:
    found = _question(node)
    assert found
    keys, number = cast(found[0], INT64), found[1]
    others_last = where((keys >= 0) & (keys < count), keys, count)
    order, offsets = GroupBy(count + 1)(as_int32(others_last, count + 1))
    start, stop = (narrow(offsets, 0, at, 1) for at in (number, number + 1))
    if isinstance(node.op, Nonzero):
        return cast(Take(0)(order, iota(node.op.count) + start), INT64)
    return cast(stop - start, INT64)
