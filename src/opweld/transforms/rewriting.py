"""The one driver that every graph pass runs on."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from opweld.errors import InternalError
from opweld.ir.graph import DataSize, Graph, Node, Value, as_tuple, nodes_behind
from opweld.ir.sizes import Atom, Size
from opweld.ir.source import at_source
from opweld.ops.sources import as_size

# Gives other values for a node's outputs, or None to keep it.
Rule = Callable[[Node], Value | Sequence[Value] | None]


def replay(
    outputs: Iterable[Value],
    given: Mapping[Value, Value] | None = None,
    rules: Sequence[Rule] = (),
    sizes: Mapping[Atom, Size] | None = None,
) -> tuple[Value, ...]:
    """Computes `outputs` anew, with `given` values and `sizes` in place of the old ones.

    The first of `rules` that applies replaces each node, and what it returns is rewritten too.
    """
    new = dict(given or {})

    def visit(values: Sequence[Value], known_sizes: Mapping[Atom, Size]) -> tuple[Value, ...]:
        for old in nodes_behind(values, new):
            with at_source(old.source):
                node = remake(old, new, known_sizes)
                results = node.outputs
                if node.outputs[0] in new and node is not old:
                    results = tuple(new.get(x, x) for x in node.outputs)
                elif (better := _first_match(rules, node)) is not None:
                    results = visit(better, {})
            for before, after in zip(old.outputs, results, strict=True):
                new.setdefault(before, after)
                if rules:
                    new.setdefault(after, after)
        return tuple(new.get(value, value) for value in values)

    return visit(tuple(outputs), sizes or {})


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    return Graph(graph.inputs, replay(graph.outputs, rules=rules))


def remake(node: Node, new: Mapping[Value, Value], sizes: Mapping[Atom, Size]) -> Node:
    """The node's op on the new versions of its inputs and sizes."""
    moved = {
        leaf: as_size(new[leaf.value], leaf.typical)
        for leaf in node.op.leaves
        if isinstance(leaf, DataSize) and new.get(leaf.value, leaf.value) is not leaf.value
    }
    op = node.op.with_sizes({**moved, **sizes})  # type: ignore[dict-item]
    inputs = tuple(new.get(value, value) for value in node.inputs)
    return node if op is node.op and inputs == node.inputs else Node(op, inputs)


def _first_match(rules: Sequence[Rule], node: Node) -> tuple[Value, ...] | None:
    for rule in rules:
        if (result := rule(node)) is not None and (values := as_tuple(result)) != node.outputs:
            if [x.type for x in values] != [x.type for x in node.outputs]:
                raise InternalError(f"a rewrite turned {node.outputs} into {values}")
            return values
    return None
