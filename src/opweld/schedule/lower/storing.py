"""Chooses the values that get a stage, from the graph's structure and never from its sizes."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable

from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import (
    Form,
    Graph,
    Value,
)
from opweld.ops.primitives.indexing import Take
from opweld.ops.primitives.pointwise import Pointwise
from opweld.ops.primitives.sources import Full
from opweld.ops.primitives.views import Broadcast
from opweld.schedule.cost import function_instructions

# A longer chain of inlined ops is cut, which bounds the depth of every recursion over it.
LONGEST_CHAIN = 48
# A mask of up to this many ops is computed wherever it is read.
LONGEST_MASK = 8


def choose_stored(graph: Graph) -> set[Value]:
    """The values that get a stage: those with loops, and those that inlining would repeat."""
    # A use is the stage that needs a value, the views on the way there, and whether they reread.
    uses: dict[Value, set[tuple[Hashable, bool]]] = defaultdict(set)
    depth: Counter[Value] = Counter()
    for position, value in enumerate(graph.outputs):
        uses[value].add((position, False))
    stored, masks = set(), _masks(graph)
    for node in reversed(graph.nodes):
        op, value = node.op, node.outputs[0]
        own = uses[value]
        reread = any(again for _, again in own)
        if op.form is Form.VIEW:
            keep = isinstance(op, Take) and reread
        else:
            shared = len(own) > 1 or reread or depth[value] > LONGEST_CHAIN
            keep = op.form is not Form.POINTWISE or shared and value not in masks
        if keep:
            stored.add(value)
            own, depth[value] = {(node, False)}, 0
        for position, x in enumerate(node.needs):
            is_size = position >= len(node.inputs)
            again = is_size or op.rereads(node, position)
            for path, before in own if len(own) < 3 else sorted(own, key=lambda x: not x[1])[:2]:
                path = path if op.form is Form.POINTWISE else (hash(path), node, position)
                uses[x].add((path, again or before))
            depth[x] = max(depth[x], depth[value] + 1)
    return stored


def _masks(graph: Graph) -> Container[Value]:
    """Tables that a few cheap ops make of a row and a column, such as `key <= query`.

    Kept, they would take memory that grows with the square of their sides.
    """
    ops: dict[Value, int] = {}
    for node in graph.nodes:
        value = node.outputs[0]
        if not isinstance(node.op, Pointwise) or function_instructions(node.op.name) > 1:
            continue
        parts = [x for x in node.inputs if not isinstance(x.op, Full)]
        sides = {x.operands[0].shape for x in parts if isinstance(x.op, Broadcast)}
        are_light = all(
            x.dtype not in FLOATS and (x in ops or isinstance(x.op, Broadcast)) for x in parts
        )
        count = sum(ops.get(x, 0) for x in parts)
        if are_light and (count or len(sides) > 1) and count < LONGEST_MASK:
            ops[value] = count + 1
    return ops
