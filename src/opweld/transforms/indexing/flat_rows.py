"""Shows rows that are gathered or scattered as `[edges, 1, features]` to be plain rows.

Layers with towers or heads keep that axis. Behind it, a product would not see the gather.
"""

from opweld.ir.graph import Graph, Node, Value
from opweld.ops.primitives.index_structure import unexpanded_across
from opweld.ops.primitives.indexing import ScatterReduce, Take
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.views import Concat, Reshape, Slice, concat, narrow, reshape
from opweld.transforms.rewriting import rewrite


def flatten_rows(graph: Graph) -> Graph:
    has_towers = any(x.op == Take(0) and x.outputs[0].ndim == 3 for x in graph.nodes)
    return rewrite(graph, _flat_gather, _flat_scatter) if has_towers else graph


def _flat_gather(node: Node) -> Value | None:
    if not isinstance(node.op, Reshape) or not _has_one_tower(x := node.inputs[0]):
        return None
    return _gathered(x, 0) if node.outputs[0].shape == x.shape[::2] else None


def _gathered(x: Value, tower: int) -> Value | None:
    """`x[:, tower]`, if it is made of a gather."""
    if isinstance(x.op, Slice) and x.op.axis == 1 and x.shape[1] == 1:
        return _gathered(x.operands[0], x.op.start) if isinstance(x.op.start, int) else None
    if x.op == Take(0) and (index := unexpanded_across(x.operands[1], 0)).shape[1:] == (1, 1):
        return Take(0)(_tower(x.operands[0], tower), _tower(index, 0))
    blocks = {y: _gathered(y, tower) for y in x.operands} if x.op == Concat(2) else {}
    if all(found is None for found in blocks.values()):
        return None
    return concat(
        [_tower(y, tower) if (found := blocks[y]) is None else found for y in x.operands], 1
    )


def _flat_scatter(node: Node) -> Value | None:
    """For the gradient of such a gather, where it is a product or some of its columns."""
    if node.op != ScatterReduce("sum", 0) or not all(map(_has_one_tower, node.inputs)):
        return None
    base, index, source = node.inputs
    columns = source.op if isinstance(source.op, Slice) and source.op.axis == 2 else None
    whole = _tower(source.operands[0] if columns else source, 0)
    if not isinstance(whole.op, Matmul) or columns and columns.step != 1:
        return None
    rows = narrow(whole, 1, columns.start, source.shape[2]) if columns else whole
    return reshape(node.op(_tower(base, 0), _tower(index, 0), rows), base.shape)


def _has_one_tower(x: Value) -> bool:
    return x.ndim == 3 and x.shape[1] == 1


def _tower(x: Value, tower: int) -> Value:
    return reshape(narrow(x, 1, tower, 1), x.shape[::2])
