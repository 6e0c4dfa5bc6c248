"""Small matrix products inside a kernel: which ones they are, and their `tl.dot`."""

import math
from collections.abc import Collection, Sequence

from opweld.backends.gpu.instructions import operate
from opweld.backends.gpu.stepping import LARGEST_BLOCK, Level, Loops, wanted_length
from opweld.backends.gpu.writer import RANK, Block, BlockShape, Function, common_shape
from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT32
from opweld.ir.graph import Graph, Node
from opweld.ir.scalar import Apply, Expr, Fold, walk
from opweld.ir.sizes import Size
from opweld.ops.primitives.indexing import Take
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.segments import SegmentReduce

# Tensor cores take no shorter side. Past the longest, a block has too few rows to reuse the weight.
SHORTEST_SIDE, LONGEST_SIDE = 16, 128
# A kernel is written with the first. `KernelText.with_tf32` puts the second in its place.
IEEE, TF32 = 'input_precision="ieee"', 'input_precision="tf32"'


def edge_counts(graph: Graph) -> set[Size]:
    """The numbers of rows that are gathered, or are summed by destination."""
    counts = set()
    for node in graph.nodes:
        if isinstance(node.op, Take) and node.op.axis == 0 and node.outputs[0].ndim > 1:
            counts.add(node.outputs[0].shape[0])
        elif isinstance(node.op, SegmentReduce):
            counts.add(node.inputs[1].shape[node.op.axis])
    return counts


def is_fused(node: Node, edges: Collection[Size]) -> bool:
    """Whether it has a row for each edge, and a weight that fits one block.

    Such a product takes less time than moving its rows to the library and back. The choice sets
    the order of a sum, so it follows from the shapes alone.
    """
    if type(node.op) is not Matmul or node.outputs[0].dtype != FLOAT32 or node.outputs[0].ndim != 2:
        return False
    (rows, terms), (_, columns) = (x.shape for x in node.inputs)
    if rows not in edges or not isinstance(terms, int) or not isinstance(columns, int):
        return False
    sides = [max(sizes.power_of_two(n), SHORTEST_SIDE) for n in (terms, columns)]
    fills_a_block = 2 * columns > SHORTEST_SIDE and not sizes.known_at_most(rows, SHORTEST_SIDE - 1)
    return fills_a_block and max(sides) <= LONGEST_SIDE and math.prod(sides) <= LARGEST_BLOCK


def block_of_terms(fold: Fold) -> int | None:
    """The length of the one block that holds a product's terms, if it has the form of `tl.dot`."""
    is_product = isinstance(fold.body, Apply) and fold.body.function == "multiply"
    if fold.kind != "dot" or not is_product or fold.dtype != FLOAT32 or len(fold.loops) != 1:
        return None
    (loop,) = fold.loops
    fits = loop.start == 0 and isinstance(loop.count, int) and 1 < loop.count <= LONGEST_SIDE
    return max(wanted_length(loop), SHORTEST_SIDE) if fits else None


def factors(loops: Loops, fold: Fold) -> tuple[Expr, Expr] | None:
    """The rows and the weight, if their blocks are matrices that `tl.dot` takes."""
    if block_of_terms(fold) is None:
        return None
    left, right = fold.body.children
    own = fold.loops[0].variable
    if any(isinstance(x, Fold) for x in walk([left, right])):
        return None
    if own not in left.leaves or own not in right.leaves:
        return None
    rows, columns = (loops.shape_of(x.leaves - {own}) for x in (left, right))
    if min(math.prod(rows), math.prod(columns)) < SHORTEST_SIDE:
        return None
    return None if set(_long_axes(rows)) & set(_long_axes(columns)) else (left, right)


def write_dot(loops: Loops, fold: Fold, left: Expr, right: Expr) -> Block:
    """The sum of the products, without the fold's initial value."""
    f = loops.f
    a, rows = _matrix(loops, fold, left, terms_last=True)
    b, columns = _matrix(loops, fold, right, terms_last=False)
    loops.has_products = True
    product = f.pure(f"tl.dot({{}}, {{}}, {IEEE})", FLOAT32, a, b, shape=(a.shape[0], b.shape[1]))
    shape, order = common_shape([rows, columns]), [*_long_axes(rows), *_long_axes(columns)]
    if order != sorted(order):
        product = _reshape(f, product, tuple(shape[axis] for axis in order))
        product = _permute(f, product, [order.index(axis) for axis in sorted(order)])
    return _reshape(f, product, shape)


def _matrix(loops: Loops, fold: Fold, factor: Expr, terms_last: bool) -> tuple[Block, BlockShape]:
    """A factor with two axes, and the block of the loops around the fold that it varies along.

    Each factor has a block of terms of its own. That of the rows then lies along the axis on which
    the nest before has stored them, so they come from its registers.
    """
    f, (loop,), length = loops.f, fold.loops, block_of_terms(fold)
    assert length
    outer = loops.shape_of(factor.leaves - {loop.variable})
    scope = loops.evaluator.memory.scope
    with loops.enter(scope, [Level(loop, length, terms_last)], outer) as inside:
        value = loops.evaluator.value(inside.change.expr(factor))
        # Past the last term, a register may hold anything, and 0 times NaN is not 0.
        if mask := loops.evaluator.mask(inside.variables):
            value = operate(f, "where", mask, value, 0)
    (axis,) = inside.axes
    value = f.spread(value, tuple(length if at == axis else outer[at] for at in range(RANK)))
    order = [*_long_axes(outer), axis] if terms_last else [axis, *_long_axes(outer)]
    if order != sorted(order):
        value = _permute(f, value, [*order, *(at for at in range(RANK) if at not in order)])
    count = math.prod(outer)
    return _reshape(f, value, (count, length) if terms_last else (length, count)), outer


def _long_axes(shape: BlockShape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length > 1]


def _reshape(f: Function, x: Block, shape: BlockShape) -> Block:
    return f.pure(f"tl.reshape({{}}, {shape})", x.dtype, x, shape=shape)


def _permute(f: Function, x: Block, order: Sequence[int]) -> Block:
    shape = tuple(x.shape[axis] for axis in order)
    return f.pure(f"tl.permute({{}}, {tuple(order)})", x.dtype, x, shape=shape)
