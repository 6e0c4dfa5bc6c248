"""Joins the writes of a loop that fills a result group by group, as `out[rows] = expert(x[rows])`.

Each round would copy the whole result, and so would each round of its gradient. Here the rounds
work on their own rows, and one pass puts all of those in place.
"""

from collections import Counter

from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, INT64
from opweld.ir.graph import DataSize, Graph, Node, Value
from opweld.ops.primitives.indexing import ScatterReduce, Take, along_axis
from opweld.ops.primitives.pointwise import maximum, where
from opweld.ops.primitives.products import is_wide
from opweld.ops.primitives.sources import Full, filled_with, full, iota, zeros_like
from opweld.ops.primitives.views import Concat, Reshape, Slice, concat, reshape
from opweld.transforms.rewriting import replace_values, rewrite, rewrite_nodes

_SET = ScatterReduce("set", 0)
# Fewer groups gain less from being joined than they lose by storing their rows side by side.
FEWEST_GROUPS = 4


def join_writes(graph: Graph) -> Graph:
    if not any(_sets_rows(node.outputs[0]) for node in graph.nodes):
        return graph
    graph = rewrite(graph, _read_past_fills)
    uses, chains = graph.uses(), dict[Value, list[Value]]()
    for x in (node.outputs[0] for node in graph.nodes if _sets_rows(node.outputs[0])):
        chains[x] = chains.pop(x.operands[0], []) if uses[x.operands[0]] == 1 else []
        chains[x].append(x)
    long = (x for x in chains.values() if len(x) > 1 or _fills_much(x[0]))
    return replace_values(graph, {chain[-1]: _gathered(chain) for chain in long})


def scatter_spans(graph: Graph) -> Graph:
    """The gradient of `x[start:stop]` is padded with zeros. Many such become scatters, to be joined."""
    terms = (x for node in graph.nodes if node.op.name == "add" for x in node.inputs)
    padded = {x for x in terms if _is_padded(x)}
    counts = Counter(x.type for x in padded)
    chosen = {x.node for x in padded if counts[x.type] >= FEWEST_GROUPS}
    return rewrite_nodes(graph, chosen, _as_scatter) if chosen else graph  # type: ignore[arg-type]


def is_span(index: Value) -> bool:
    """Whether it counts up from a start that the data decide."""
    flat = index.operands[0] if isinstance(index.op, Reshape) else index
    if not isinstance(flat.op, Slice) or flat.operands[0] is not iota(flat.operands[0].shape[0]):
        return False
    return any(isinstance(x, DataSize) for x in sizes.leaves(flat.op.start))


def _picks_rows(table: Value, index: Value) -> bool:
    is_flat = sizes.product(index.shape[1:]) == 1
    return is_flat and is_wide(sizes.product(table.shape[1:]))


def _sets_rows(x: Value) -> bool:
    return x.op == _SET and _picks_rows(*x.operands[:2])


def _fills_much(x: Value) -> bool:
    """An input is updated in place, which costs nothing for the rows that are left alone."""
    base, index, _ = x.operands
    return base.op is not None and 4 * sizes.estimate(index.shape[0]) > sizes.estimate(x.shape[0])


def _read_past_fills(node: Node) -> Value | None:
    """A round's gradient reads a table in which later rounds have cleared their rows."""
    if node.op != Take(0) or not _picks_rows(*node.inputs):
        return None
    (table, index), fills = node.inputs, list[Value]()
    number = filled_with(table.operands[2]) if _sets_rows(table) else None
    while _sets_rows(table) and isinstance(table.operands[2].op, Full):
        # Their text tells the two zeros apart.
        if repr(filled_with(table.operands[2])) != repr(number):
            break
        table, rows, _ = table.operands
        fills.append(rows)
    if not fills or number is None:
        return None
    is_filled = full((table.shape[0], *index.shape[1:]), False, BOOL)
    for rows in reversed(fills):
        is_filled = _SET(is_filled, rows, full(rows.shape, True, BOOL))
    return where(node.op(is_filled, index), full((), number, table.dtype), node.op(table, index))


def _gathered(chain: list[Value]) -> Value:
    """Only numbers of rows are written in order. Threads then share the rows themselves."""
    base = chain[0].operands[0]
    index = concat([reshape(x.operands[1], (-1,)) for x in chain])
    numbers = _SET(full(base.shape[:1], -1, INT64), index, iota(index.shape[0]))
    # The rows that are left alone read the first, so there has to be one.
    spare = 1 - sizes.known_at_most(1, index.shape[0])
    rows = concat([*(x.operands[2] for x in chain), full((spare, *base.shape[1:]), 0, base.dtype)])
    column = along_axis(numbers, 0, base.ndim)
    return where(column >= 0, Take(0)(rows, maximum(column, 0)), base)


def _is_padded(x: Value) -> bool:
    if x.op != Concat(0) or [filled_with(y) for y in x.operands] != [0, None, 0]:
        return False
    return any(isinstance(y, DataSize) for y in sizes.leaves(x.operands[0].shape[0]))


def _as_scatter(node: Node) -> Value:
    (before, rows, _), (result,) = node.inputs, node.outputs
    index = Slice(0, before.shape[0], rows.shape[0])(iota(result.shape[0]))
    return ScatterReduce("sum", 0)(zeros_like(result), along_axis(index, 0, rows.ndim), rows)
