"""What a graph assumes of its symbolic sizes, since it could not know them when it was built."""

from collections.abc import Iterable, Iterator

from opweld.ir import sizes
from opweld.ir.graph import Graph, Node, SizeCondition
from opweld.ir.sizes import Size
from opweld.ops.primitives.views import Reshape, Slice
from opweld.ops.primitives.windows import Pad, Window
from opweld.transforms.decomposition import to_prim

# Far more than any memory holds, and small enough that no address overflows.
MAX_ELEMENTS = 2**48


def size_conditions(graph: Graph) -> list[SizeCondition]:
    """The conditions that cannot be proved. While they hold, no view reads out of bounds."""
    return unproved_conditions(to_prim(graph).nodes)


def unproved_conditions(primitives: Iterable[Node]) -> list[SizeCondition]:
    found: dict[Size, SizeCondition | None] = {}
    for node in primitives:
        for excess, needed in _conditions(node):
            if excess not in found:
                condition = SizeCondition(excess, f"{node.op.name} needs {needed}", node.source)
                found[excess] = None if sizes.known_at_most(excess, 0) else condition
    return [condition for condition in found.values() if condition]


def _conditions(node: Node) -> Iterator[tuple[Size, str]]:
    op = node.op
    for output in node.outputs:
        for size in output.shape:
            yield -size, f"the size {size} to be at least 0"
        for count in (*output.shape, sizes.product(output.shape)):
            yield count - MAX_ELEMENTS, f"at most 2**48 elements in {output.type}"
    if isinstance(op, Reshape):
        old = node.inputs[0].shape
        gap, needed = sizes.product(old) - sizes.product(op.shape), f"{old} to fill {op.shape}"
        yield from ((gap, needed), (-gap, needed))
    if isinstance(op, Slice):
        extent, last = node.inputs[0].shape[op.axis], op.start + (op.length - 1) * op.step
        low, high = (op.start, last) if op.step > 0 else (last, op.start)
        outside = sizes.maximum(-low, high + 1 - extent)
        needed = f"positions {op.start} to {last} to lie in [0, {extent})"
        yield sizes.minimum(op.length, outside), needed
    if isinstance(op, Window):
        extent = node.inputs[0].shape[op.axis]
        yield -op.stride, f"the stride {op.stride} to be at least 0"
        yield op.overshoot(extent), f"{op.positions} windows of {op.taps} taps to fit in {extent}"
    if isinstance(op, Pad):
        for margin in (*op.before, *op.after):
            yield -margin, f"the margin {margin} to be at least 0"
