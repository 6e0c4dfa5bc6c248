"""Takes apart rows that are joined from blocks, such as the irreps of an equivariant network.

A block is `[rows, channels, components]`, flattened. Gathers, scatters and pointwise ops are applied
to each block in its own shape. So the joins and slices between them cancel, and each block is free to
lie in memory with its channels last.

That changes the order of some sums, so only graphs that have blocks get it. In others, a short axis
may well be a size that another version has as a symbol.
"""

import itertools

from opweld.ir import sizes
from opweld.ir.graph import Form, Graph, Node, Value
from opweld.ir.sizes import Shape
from opweld.ops.primitives.checks import Check
from opweld.ops.primitives.indexing import ScatterReduce, Take, along_axis
from opweld.ops.primitives.products import UnrolledMatmul, is_short, is_wide
from opweld.ops.primitives.views import Concat, Reshape, Slice, concat, narrow, reshape
from opweld.transforms.rewriting import rewrite
from opweld.transforms.simplification import RULES
from opweld.transforms.small_products import shape_small_products

# For each block's first column, its shape without the rows.
Blocks = dict[int, Shape]


def separate_blocks(graph: Graph) -> Graph:
    if not has_blocks(graph):
        return graph
    return shape_small_products(rewrite(graph, *RULES, _by_blocks))


def has_blocks(graph: Graph) -> bool:
    return any(isinstance(x.op, UnrolledMatmul) or _block_shape(x.outputs[0]) for x in graph.nodes)


def _block_shape(x: Value) -> Shape | None:
    if not isinstance(x.op, Reshape) or x.ndim != 2:
        return None
    rows, *rest = x.operands[0].shape or (None,)
    own = tuple(n for n in rest if n != 1)
    return (
        own
        if rows == x.shape[0] and len(own) == 2 and is_wide(own[0]) and is_short(own[1])
        else None
    )


def _pieces(x: Value) -> tuple[Value, ...]:
    return x.operands if x.op == Concat(1) else (x,)


def _blocks(x: Value) -> Blocks:
    """Empty unless `x` has a block. Other columns count as blocks of one axis."""
    pieces = _pieces(x)
    if not any(map(_block_shape, pieces)) or not isinstance(x.shape[1], int):
        return {}
    starts = map(sizes.estimate, Concat(1).starts(pieces))
    return {at: _block_shape(y) or y.shape[1:] for at, y in zip(starts, pieces, strict=False)}


def _common_blocks(values: tuple[Value, ...]) -> Blocks:
    """Empty if one value is cut where another has a block."""
    found = list(filter(None, map(_blocks, values)))
    if not found:
        return {}
    cuts = sorted({*itertools.chain(*found), sizes.estimate(values[0].shape[1])})
    common: Blocks = {start: (stop - start,) for start, stop in itertools.pairwise(cuts)}
    for start, shape in itertools.chain(*(blocks.items() for blocks in found)):
        if len(shape) > 1:
            if sizes.product(common[start]) != sizes.product(shape):
                return {}
            common[start] = shape
    return common


def _by_blocks(node: Node) -> Value | None:
    op, result = node.op, node.outputs[0]
    if result.ndim != 2:
        return None
    if isinstance(op, Slice) and op.axis == op.step == 1:
        return _whole_blocks(op, node.inputs[0])
    if op == Concat(1) and any(map(_blocks, node.inputs)):
        return op(*itertools.chain(*map(_pieces, node.inputs)))
    index = node.inputs[1] if isinstance(op, Take | ScatterReduce) else None
    if index is None and (op.form is not Form.POINTWISE or isinstance(op, Check)):
        return None
    if index is not None and (op.attributes["axis"] != 0 or index.shape[1] != 1):
        return None

    def part(position: int, start: int, shape: Shape) -> Value:
        x = node.inputs[position]
        if index is not None and position == 1:
            return along_axis(x, 0, 1 + len(shape))
        columns = narrow(x, 1, start, sizes.product(shape))
        return reshape(columns, (x.shape[0], *shape))

    data = node.inputs if index is None else (node.inputs[0], *node.inputs[2:])
    pieces = []
    for start, shape in _common_blocks(data).items():
        piece = op(*(part(at, start, shape) for at in range(len(node.inputs))))
        pieces.append(reshape(piece, (result.shape[0], sizes.product(shape))))
    return concat(pieces, 1) if pieces else None


def _whole_blocks(op: Slice, x: Value) -> Value | None:
    """A slice that spans several blocks."""
    cuts = [*_blocks(x), x.shape[1]]
    if len(cuts) < 3 or op.start not in cuts or op.start + op.length not in cuts or op.length == 0:
        return None
    return concat(x.operands[cuts.index(op.start) : cuts.index(op.start + op.length)], 1)
