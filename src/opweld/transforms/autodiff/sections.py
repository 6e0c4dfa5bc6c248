"""Cuts a graph's backward into sections, so that its outputs relate as they do in eager autograd.

An output that feeds another gets its gradient between two sections. Outputs that share no work have
a section each, so that one can go backward without the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opweld.ir.graph import Form, Node, Value, nodes_behind
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.autodiff.custom_gradient import Incoming


@dataclass
class Section:
    """It takes the gradients of `outputs`, and gives those of `cuts`, which are outputs of other
    sections, and of some targets. `targets` are all those that its outputs depend on."""

    outputs: list[Value] = field(default_factory=list)
    cuts: list[Value] = field(default_factory=list)
    targets: list[Value] = field(default_factory=list)


def split_sections(outputs: Sequence[Value], targets: Sequence[Value]) -> list[Section]:
    """The sections in the order of the forward. They may have further outputs, which join them."""
    outputs = list(dict.fromkeys(outputs))
    if len(outputs) == 1:
        return [Section(outputs, [], list(targets))]
    edges: dict[Node, list[Value]] = {}
    seeds = [(y, Incoming(f"output {at}", y.type)()) for at, y in enumerate(outputs)]
    backpropagate(seeds, targets, edges=edges)
    nodes = [node for node in nodes_behind(outputs) if node in edges]

    # The targets behind each value. A mere view of a target is made anew wherever it is used.
    behind: dict[Value, frozenset[Value]] = {x: frozenset([x]) for x in targets}
    views = set(targets)
    for node in nodes:
        sources = frozenset().union(*(behind.get(x, ()) for x in edges[node]))
        behind.update(dict.fromkeys(node.outputs, sources))
        if node.op.form is Form.VIEW and views.issuperset(edges[node]):
            views.update(node.outputs)

    # Each node goes as late as it can: its height is the most outputs on a way from it to the end.
    users: dict[Value, list[Node]] = {}
    heights: dict[Node, int] = {}
    leaders: dict[Node, Node] = {}
    for node in reversed([x for x in nodes if views.isdisjoint(x.outputs)]):
        pairs = [(y, user) for y in node.outputs for user in users.get(y, ())]
        heights[node] = max((heights[user] + (y in outputs) for y, user in pairs), default=0)
        leaders[node] = node
        for user in (x for _, x in pairs if heights[x] == heights[node]):
            leaders[_leader(leaders, user)] = _leader(leaders, node)
        for x in edges[node]:
            users.setdefault(x, []).append(node)

    sections: dict[object, Section] = {}
    for node in sorted(heights, key=lambda node: -heights[node]):
        section = sections.setdefault(_leader(leaders, node), Section())
        for y in node.outputs:
            later = [user for user in users.get(y, ()) if heights[user] < heights[node]]
            section.outputs += [y] if later or y in outputs else []
        for x in edges[node]:
            if x.node and heights.get(x.node, 0) > heights[node] and x not in section.cuts:
                section.cuts.append(x)
    sections.update({y: Section([y]) for y in outputs if y.node not in heights})
    for section in sections.values():
        section.targets = [
            x for x in targets if any(x in behind.get(y, ()) for y in section.outputs)
        ]
    return list(sections.values())


def _leader(leaders: dict[Node, Node], node: Node) -> Node:
    while leaders[node] is not node:
        leaders[node] = leaders[leaders[node]]
        node = leaders[node]
    return node
