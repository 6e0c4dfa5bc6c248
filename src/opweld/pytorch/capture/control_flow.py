"""Traces `torch.cond`, `torch.while_loop`, `scan` and checkpoints as regions of the one graph.

A region is the nodes between a `begin` and an `end` marker. `regions.py` imports them.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from opweld.pytorch.capture.custom_functions import incoming
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.watcher import running_watcher
from opweld.pytorch.markers import marked_losses
from opweld.pytorch.private import current_value, pytree, tree_leaves

Body = Callable[..., Any]

# A marker is a scalar on the CPU, which may join tensors of any device.
_library = torch.library.Library("opweld", "FRAGMENT")
for _schema, _shapes in {
    "begin(Tensor nothing, bool repeats) -> Tensor": lambda x, _: x.new_empty(()),
    "end(Tensor begin, Tensor[] results) -> Tensor": lambda x, _: x.new_empty(()),
    "end_checkpoint(Tensor begin) -> Tensor": lambda x: x.new_empty(()),
    "cond(Tensor predicate, Tensor[] ends, Tensor[] like) -> Tensor[]": (
        lambda _, __, like: list(map(torch.empty_like, like))
    ),
    "while_loop(Tensor[] ends, Tensor[] slots, Tensor[] initial) -> Tensor[]": (
        lambda _, slots, __: list(map(torch.empty_like, slots))
    ),
    "scan(Tensor end, Tensor[] slots, Tensor[] initial, Tensor[] xs, Tensor[] like) -> Tensor[]": (
        lambda _, __, initial, xs, like: [
            *(x.new_empty(x.shape) for x in initial),
            *(y.new_empty(xs[0].shape[0], *y.shape) for y in like),
        ]
    ),
}.items():
    _library.impl(_library.define(_schema), _shapes, "Meta")
_markers = torch.ops.opweld
torch.fx.node.has_side_effect(_markers.end_checkpoint.default)


class _Scope:
    """The tensors from outside that a branch or a loop has read, with the values they had then."""

    def __init__(self) -> None:
        self.own: dict[int, Tensor] = {}
        self.read: dict[int, tuple[Tensor, Tensor]] = {}


class ControlFlow:
    """Its methods take what PyTorch's higher-order ops of the same names take."""

    def __init__(self) -> None:
        self._scopes: list[_Scope] = []

    def note_reads(self, operands: Any) -> None:
        for scope in self._scopes:
            for x in _tensors(operands):
                if id(x) not in scope.own and id(x) not in scope.read:
                    scope.read[id(x)] = x, current_value(x)

    def note_results(self, results: Any) -> None:
        for scope in self._scopes:
            scope.own.update({id(x): x for x in _tensors(results)})

    def cond(self, predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
        if not isinstance(predicate, Tensor) and not _depends_on_data(predicate):
            return running_watcher().call(if_true if predicate else if_false, *operands)
        first, second = (self._region(body, operands) for body in (if_true, if_false))
        if first.structure != second.structure:
            refuse(
                f"cond needs branches that return the same structure, got {first.structure} "
                f"and {second.structure}"
            )
        self._require_alike("cond needs branches whose results", first.tensors, second.tensors)
        if not first.tensors:
            return first.rebuild([])
        choice, ends = _as_tensor(predicate).reshape(()).bool(), [first.end, second.end]
        results = _markers.cond(choice, ends, first.tensors)
        pairs = zip(results, first.tensors, second.tensors, strict=True)
        return first.rebuild(
            y if a.requires_grad or b.requires_grad else y.detach() for y, a, b in pairs
        )

    def while_loop(
        self, test: Body, step: Body, carried: Sequence[Any], fixed: Sequence[Any], **_: Any
    ) -> tuple[Any, ...]:
        initial = list(map(_as_tensor, carried))
        slots = [_slot(x.shape, x) for x in initial]

        def on_slots(body: Body) -> Body:
            return lambda: running_watcher().call(body, *_like(carried, slots), *fixed)

        tested, stepped = (self._region(on_slots(body), (), repeats=True) for body in (test, step))
        self._require_alike("while_loop needs a body whose results", stepped.tensors, initial)
        if [(x.dtype, x.numel()) for x in tested.tensors] != [(torch.bool, 1)]:
            refuse("while_loop needs a condition that gives one bool")
        results = _markers.while_loop([tested.end, stepped.end], slots, initial)
        return tuple(_like(carried, _detached_if_idle(results, initial, stepped, slots)))

    def scan(
        self,
        step: Body,
        initial: Sequence[Tensor],
        sequences: Sequence[Tensor],
        additional_inputs: Sequence[Any],
    ) -> Any:
        lengths, count = [x.shape[0] for x in sequences], len(initial)
        if any(length != lengths[0] for length in lengths):
            refuse(f"scan needs sequences of one length, got {lengths}")
        slots = [_slot(x.shape, x) for x in initial]
        slots += [_slot(x.shape[1:], x) for x in sequences]
        stepped = self._region(step, (*slots, *additional_inputs), repeats=True)
        states, stacked = stepped.tensors[:count], stepped.tensors[count:]
        self._require_alike("scan needs a body whose carries", states, initial)
        results = _markers.scan(stepped.end, slots, initial, sequences, stacked)
        return stepped.rebuild(_detached_if_idle(results, [*initial, *sequences], stepped, slots))

    def _region(self, body: Body, operands: Sequence[Any], repeats: bool = False) -> "_Traced":
        begin = _markers.begin(torch.empty(()), repeats)
        self._scopes.append(scope := _Scope())
        # A loss that is marked inside does not exist outside.
        token = marked_losses.set([])
        watcher = running_watcher()
        writes = len(watcher.ledger.journal)
        try:
            traced = _Traced(begin, watcher.call(body, *operands))
        finally:
            marked_losses.reset(token)
            self._scopes.pop()
        if len(watcher.ledger.journal) > writes:
            refuse("a branch or loop body cannot have a side effect; return the value instead")
        if any(current_value(x) is not before for x, before in scope.read.values()):
            refuse("a branch or loop body cannot change a tensor from outside it; clone it")
        traced.read = [x for x, _ in scope.read.values()]
        return traced

    def _require_alike(self, what: str, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
        types = [[(x.dtype, tuple(x.shape)) for x in side] for side in (first, second)]
        if types[0] != types[1]:
            refuse(f"{what} agree in shape and dtype, got {types[0]} and {types[1]}")


class _Traced:
    """What a region returns, with each number as a tensor."""

    def __init__(self, begin: Tensor, result: Any) -> None:
        self._leaves, self._tree = pytree.tree_flatten(result)
        self.structure = pytree.tree_map(lambda x: None if x is None else "value", result)
        self.tensors = [_as_tensor(x) for x in self._leaves if x is not None]
        self.end = _markers.end(begin, self.tensors)
        self.read: list[Tensor] = []

    def rebuild(self, tensors: Iterable[Tensor]) -> Any:
        found = iter(_like([x for x in self._leaves if x is not None], tensors))
        leaves = [None if x is None else next(found) for x in self._leaves]
        return pytree.tree_unflatten(leaves, self._tree)


@contextlib.contextmanager
def checkpoint_region() -> Iterator[None]:
    begin = _markers.begin(torch.empty(()), False)
    yield
    _markers.end_checkpoint(begin)


def checkpoint(function: Body, *args: Any, use_reentrant: bool | None = None, **kwargs: Any) -> Any:
    """Takes the place of PyTorch's. Random ops repeat their draws in a backward as it is."""
    own = inspect.signature(torch.utils.checkpoint.checkpoint).parameters
    if "context_fn" in kwargs:
        refuse("a checkpoint's context_fn cannot be compiled; leave it out")
    kwargs = {name: x for name, x in kwargs.items() if name not in (*own, "preserve_rng_state")}
    has_gradient = use_reentrant is False or any(getattr(x, "requires_grad", False) for x in args)
    with checkpoint_region(), torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()):
        return running_watcher().call(function, *args, **kwargs)


def _slot(shape: Sequence[int], like: Tensor) -> Tensor:
    """Stands for what a loop hands to its body."""
    slot = incoming(torch.empty(shape, dtype=like.dtype, device=like.device))
    # A value that starts with no gradient may have one after the first step.
    slot.requires_grad = slot.is_floating_point() and torch.is_grad_enabled()
    return slot


def _detached_if_idle(
    results: Sequence[Tensor], given: Sequence[Tensor], body: _Traced, slots: Sequence[Tensor]
) -> Sequence[Tensor]:
    """A loop's results take a gradient only if something that goes into it does."""
    others = (x for x in body.read if not any(x is slot for slot in slots))
    is_idle = not any(x.requires_grad for x in (*given, *others))
    return [y.detach() for y in results] if is_idle else results


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _depends_on_data(x: Any) -> bool:
    return isinstance(x, torch.SymBool | torch.SymInt) and x.node.hint is None


def _as_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    dtype = torch.int64 if isinstance(x, int | torch.SymInt) else torch.float64
    return torch.scalar_tensor(
        x, dtype=torch.bool if isinstance(x, bool | torch.SymBool) else dtype
    )


def _like(originals: Sequence[Any], tensors: Iterable[Tensor]) -> list[Any]:
    """The tensors, each as a number if its original is one."""
    return [
        y if isinstance(x, Tensor) else y.item() for x, y in zip(originals, tensors, strict=True)
    ]
