"""`torch.autograd.grad` inside compiled code, as a marker that our autodiff expands."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from opweld.ir.graph import Value, as_tuple
from opweld.ops.indexing.row_sparse import Rows, rows_of
from opweld.ops.primitives.pointwise import stop_gradient
from opweld.ops.primitives.sources import zeros_like
from opweld.pytorch.aten.table import lowers
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.private import FunctionalTensor, NoTorchFunction
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.autodiff.checkpoints import Distinct

_library = torch.library.Library("opweld", "FRAGMENT")
_library.define("watch(Tensor x, int number) -> Tensor")
_library.define(
    "gradients(Tensor[] outputs, Tensor[] seeds, Tensor[] targets, bool final=False) -> Tensor[]"
)
_library.impl("watch", lambda x, number: torch.empty_like(x), "Meta")
_library.impl(
    "gradients", lambda _, __, targets, final=False: list(map(torch.empty_like, targets)), "Meta"
)
_WATCH, _GRADIENTS = torch.ops.opweld.watch.default, torch.ops.opweld.gradients.default
_numbers = itertools.count()


@lowers("opweld::watch")
def _lower_watch(x: Value, number: int) -> Value:
    return Distinct(f"target {number}")(x)


@lowers("opweld::gradients")
def _lower_gradients(
    outputs: Sequence[Value], seeds: Sequence[Value], targets: Sequence[Value], final: bool
) -> list[Value]:
    found = backpropagate(zip(outputs, seeds, strict=True), targets, with_slopes=True)
    grads = [zeros_like(x) if g is None else g for x, g in zip(targets, found, strict=True)]
    return [_without_history(g) for g in grads] if final else grads


def _without_history(grad: Value) -> Value:
    if (rows := rows_of(grad)) is None:
        return stop_gradient(grad)
    return Rows(rows.ids, stop_gradient(rows.values)).table(grad.shape[0])


def watch(x: Tensor) -> None:
    """Notes that autograd follows `x` from here on."""
    _WATCH(x, next(_numbers))


def separate_targets(graph: torch.fx.Graph) -> None:
    """Passes each target through a `watch`, since equal values of our graph are one value."""
    for call in graph.find_nodes(op="call_function", target=_GRADIENTS):
        for target in dict.fromkeys(call.args[2]):
            if target.target is _WATCH:
                continue
            marker = next((x for x in target.users if x.target is _WATCH and x < call), None)
            if marker is None:
                last_input = graph.find_nodes(op="placeholder")[-1]
                with graph.inserting_after(max(target, last_input)):
                    marker = graph.call_function(_WATCH, (target, next(_numbers)))
                marker.meta.update(target.meta)
            for user in [x for x in target.users if x > marker]:
                user.replace_input_with(target, marker)


def seeds_for(outputs: Sequence[Tensor], given: Sequence[Any] | None) -> list[Tensor]:
    seeds = []
    for y, seed in zip(outputs, given or [None] * len(outputs), strict=True):
        if y.numel() != 1 if seed is None else seed.shape != y.shape:
            refuse(f"a gradient needs grad_outputs of shape {tuple(y.shape)}")
        seeds.append(torch.ones_like(y) if seed is None else seed.to(y.dtype))
    return seeds


def of_inputs(outputs: Sequence[Tensor], seeds: Sequence[Tensor], fakes: Sequence[Tensor]) -> Any:
    """The gradients of the graph's inputs, with no history. They pass through changes in place."""
    with torch.no_grad(), NoTorchFunction():
        targets = list(map(FunctionalTensor.to_functional, fakes))
        return _GRADIENTS(outputs, seeds, targets, True)


def grad(
    outputs: Sequence[Tensor],
    inputs: Any,
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: Any,
) -> Any:
    if is_grads_batched:
        refuse("autograd.grad cannot be compiled with is_grads_batched; loop over the batch")
    outputs = as_tuple(outputs)
    targets = tuple(inputs.values()) if isinstance(inputs, Mapping) else as_tuple(inputs)
    if not all(isinstance(x, Tensor) and x.requires_grad for x in (*outputs, *targets)):
        refuse("autograd.grad needs outputs and inputs that are tensors and require gradients")
    seeds = seeds_for(outputs, None if grad_outputs is None else as_tuple(grad_outputs))
    reached = _reached(outputs)
    used = [tuple(get_gradient_edge(x))[:2] in reached for x in targets]
    if not all(used) and not (allow_unused or materialize_grads):
        refuse("autograd.grad needs outputs that depend on every input, or allow_unused=True")
    with torch.enable_grad():
        found = _GRADIENTS(outputs, seeds, targets)
    results = [
        (g if create_graph else g.detach()) if is_used or materialize_grads else None
        for g, is_used in zip(found, used, strict=True)
    ]
    return (
        dict(zip(inputs, results, strict=True)) if isinstance(inputs, Mapping) else tuple(results)
    )


def _reached(outputs: Sequence[Tensor]) -> set[tuple[Any, int]]:
    """The edges of autograd's own graph behind the outputs."""
    edges: set[tuple[Any, int]] = set()
    pending: list[tuple[Any, int]] = [x[:2] for x in map(get_gradient_edge, outputs)]
    while pending:
        if (edge := pending.pop()) not in edges and edge[0] is not None:
            edges.add(edge)
            pending += edge[0].next_functions
    return edges
