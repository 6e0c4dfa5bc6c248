"""The one driver that every graph pass runs on."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from opweld.errors import InternalError
from opweld.ir.graph import DataSize, Graph, Node, Op, Value, as_tuple, nodes_behind
from opweld.ir.sizes import Atom, Size
from opweld.ir.source import at_source
from opweld.ops.primitives.sources import as_size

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
    return _replay(tuple(outputs), None, dict(given or {}), rules, sizes or {}, False)


def rewrite(graph: Graph, *rules: Rule, are_pure: bool = False) -> Graph:
    """Rules that `are_pure` look at nothing but the node, so each is shown to them only once."""
    outputs = _replay(graph.outputs, graph.nodes, {}, rules, {}, are_pure)
    return graph if outputs == graph.outputs else Graph(graph.inputs, outputs, graph.structure)


def _replay(
    values: Sequence[Value],
    nodes: Sequence[Node] | None,
    new: dict[Value, Value],
    rules: Sequence[Rule],
    sizes: Mapping[Atom, Size],
    are_pure: bool,
) -> tuple[Value, ...]:
    for old in nodes_behind(values, new) if nodes is None else nodes:
        if rules in old.passed and all(new.get(x, x) is x for x in old.needs):
            for value in old.outputs:
                new.setdefault(value, value)
            continue
        with at_source(old.source):
            node = remake(old, new, sizes)
            results = node.outputs
            if results[0] in new and node is not old:
                results = tuple(new.get(x, x) for x in results)
            elif (better := _first_match(rules, node)) is not None:
                results = _replay(better, None, new, rules, {}, are_pure)
            elif are_pure:
                node.passed += (rules,)
        for before, after in zip(old.outputs, results, strict=True):
            new.setdefault(before, after)
            if rules:
                new.setdefault(after, after)
    return tuple(new.get(value, value) for value in values)


def rewrite_nodes(
    graph: Graph, chosen: Container[Node], rule: Callable[[Node], Value | Sequence[Value]]
) -> Graph:
    """Replaces exactly the chosen nodes. `rule` sees each one on its new inputs."""
    new: dict[Value, Value] = {}
    for old in graph.nodes:
        with at_source(old.source):
            node = remake(old, new, {})
            results = as_tuple(rule(node)) if old in chosen else node.outputs
        new.update(zip(old.outputs, results, strict=True))
    return graph.with_new(new)


def replace_values(graph: Graph, same: dict[Value, Value]) -> Graph:
    """Replaces values by equal ones, which may stand later in the graph."""
    new: dict[Value, Value] = {}
    for old in graph.nodes if same else ():
        made = same.get(old.outputs[0], old.outputs[0])
        for node in nodes_behind([made], new):
            with at_source(node.source):
                new.update(zip(node.outputs, remake(node, new, {}).outputs, strict=True))
        new[old.outputs[0]] = new[made]
    return graph.with_new(new)


def remake(node: Node, new: Mapping[Value, Value], sizes: Mapping[Atom, Size]) -> Node:
    """The node's op on the new versions of its inputs and sizes."""
    op, inputs = moved_op(node, new, sizes), tuple([new.get(x, x) for x in node.inputs])
    return node if op is node.op and inputs == node.inputs else Node(op, inputs)


def moved_op(node: Node, new: Mapping[Value, Value], sizes: Mapping[Atom, Size]) -> Op:
    """The node's op, with its data-dependent sizes taken from the new values."""
    if not node.op.leaves:
        return node.op
    moved: dict[Atom, Size] = {
        leaf: as_size(new[leaf.value], leaf.typical)
        for leaf in node.op.leaves
        if isinstance(leaf, DataSize) and new.get(leaf.value, leaf.value) is not leaf.value
    }
    return node.op.with_sizes({**moved, **sizes})


def _first_match(rules: Sequence[Rule], node: Node) -> tuple[Value, ...] | None:
    for rule in rules:
        if (result := rule(node)) is not None and (values := as_tuple(result)) != node.outputs:
            if [x.type for x in values] != [x.type for x in node.outputs]:
                raise InternalError(f"a rewrite turned {node.outputs} into {values}")
            return values
    return None


def specialise(graph: Graph, values: Mapping[Atom, Size]) -> Graph:
    """The graph with some of its named sizes replaced."""
    inputs = {x: Value(x.type.with_sizes(values), name=x.name) for x in graph.inputs}
    outputs = replay(graph.outputs, inputs, sizes=values)
    return Graph(tuple(inputs.values()), outputs, graph.structure)
