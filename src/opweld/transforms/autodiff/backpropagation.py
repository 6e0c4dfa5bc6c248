"""Reverse-mode differentiation. Gradients are ordinary nodes, so it can be applied again."""

from collections.abc import Collection, Iterable, Sequence

from opweld.errors import InternalError, Unsupported
from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Node, Value, as_tuple, nodes_behind
from opweld.ir.source import at_source
from opweld.ops.indexing.row_sparse import add_gradients
from opweld.transforms.radial.slopes import find_slopes
from opweld.transforms.rewriting import replay


def backpropagate(
    seeds: Iterable[tuple[Value, Value]],
    targets: Sequence[Value],
    *,
    stops: Collection[Value] = (),
    edges: dict[Node, list[Value]] | None = None,
    with_slopes: bool = False,
) -> list[Value | None]:
    """The gradient of each target, given pairs of an output and its gradient.

    A target that no output depends on gets None. One that only sparse lookups read gets a
    `RowSparse` value. No gradient goes back past `stops`. `edges` is filled with the inputs to
    which each node passes one. `with_slopes`, a radial network is taken in forward mode, which
    pays in a program that can tabulate it.
    """
    seeds = list(seeds)
    nodes = nodes_behind(output for output, _ in seeds)
    active = {target for target in targets if target.dtype in FLOATS}
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.update(output for output in node.outputs if output.dtype in FLOATS)

    gradients: dict[Value, Value] = {}
    slopes = find_slopes(nodes, active) if with_slopes else {}
    if any(x in slopes for x in stops):
        slopes = {}

    def add(value: Value, gradient: Value | None, user: Value | None = None) -> None:
        if gradient is None or value not in active:
            return
        if gradient.type != value.type:
            raise InternalError(f"the gradient of {value} is {gradient}")
        # A length gets its part where a gradient enters its branch, and none from inside.
        if user in slopes and value is slopes[user].length:
            return
        if value in slopes and user not in slopes:
            add(slopes[value].length, slopes[value].pull(gradient))
        earlier = gradients.get(value)
        gradients[value] = gradient if earlier is None else add_gradients(earlier, gradient)

    for output, seed in seeds:
        add(output, seed)
    for node in reversed(nodes):
        incoming = [None if y in stops else gradients.get(y) for y in node.outputs]
        if any(g is not None for g in incoming) and not active.isdisjoint(node.inputs):
            with at_source(node.source):
                for value, gradient in zip(node.inputs, _pull(node, incoming), strict=True):
                    add(value, gradient, node.outputs[0])
                    if edges is not None and gradient is not None and value in active:
                        edges.setdefault(node, []).append(value)
    return [gradients.get(target) for target in targets]


def _pull(node: Node, incoming: list[Value | None]) -> Sequence[Value | None]:
    if node.op.form is None and not node.op.defines("gradient"):
        # Stand-ins keep the inputs apart, even where one of them is computed from another.
        inputs = [Value(x.type) for x in node.inputs]
        outputs = as_tuple(node.op.decompose(*inputs))
        seeds = [(y, g) for y, g in zip(outputs, incoming, strict=True) if g is not None]
        gradients = backpropagate(seeds, inputs)
        given = {x: x for x in (*node.inputs, *(g for _, g in seeds))}
        given.update(zip(inputs, node.inputs, strict=True))
        found = iter(replay((g for g in gradients if g is not None), given))
        return [None if g is None else next(found) for g in gradients]
    try:
        return node.op.gradient(node, *incoming)
    except NotImplementedError:
        message = f"{node.op.title} has no gradient; detach its inputs"
        raise Unsupported(message, node.source) from None
