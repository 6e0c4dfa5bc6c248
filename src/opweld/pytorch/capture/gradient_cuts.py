"""Our autodiff sees only the graph, so whatever autograd would skip must show in the trace."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from opweld.pytorch.capture import custom_functions, inner_gradients
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.watcher import Retrace
from opweld.pytorch.private import tree_leaves
from opweld.pytorch.rebuilding import map_tensors


class GradientCuts:
    """Makes calls into PyTorch. `no_grad` becomes `detach`, and a write to an alias that has no
    gradient reaches the tensor that has one."""

    def __init__(self, copies: "Copies") -> None:
        self._copies = copies
        # From the id of such an alias to itself and that tensor.
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        self._copies.check_use(given)
        if name in ("__get__", "detach"):
            result = func(*args, **kwargs)
            if (name == "detach" or func.__self__.__name__ == "data") and (
                copy := self._copies.for_alias(given[0], result)
            ) is not None:
                return copy
            owner = self._owner(given[0]) if isinstance(result, Tensor) else None
            if owner is not None and not (result.requires_grad and torch.is_grad_enabled()):
                result = result.detach()
                self._detached[id(result)] = result, owner
            return result
        switches_off = name in ("requires_grad_", "__set__") and False in (
            *args[1:],
            *kwargs.values(),
        )
        if (switches_off or name == "detach_") and given[0].requires_grad:
            refuse("a tensor's gradient cannot be switched off in place; use detach()")
        if (
            name in ("requires_grad_", "__set__")
            and not switches_off
            and not given[0].requires_grad
        ):
            inner_gradients.watch(given[0])

        originals = {}
        if not torch.is_grad_enabled():
            cut = {id(x): x.detach() for x in given if x.requires_grad}
            originals = {id(cut[id(x)]): x for x in given if x.requires_grad}
            self._detached.update({id(cut[id(x)]): (cut[id(x)], x) for x in originals.values()})
            args, kwargs, given = map_tensors(lambda x: cut.get(id(x), x), (args, kwargs, given))
        aliases = [self._detached[id(x)] for x in given if id(x) in self._detached]
        before = [(x._version, owner.clone()) for x, owner in aliases]
        tracked = [(x, x._version, x.grad_fn) for x in given if x.requires_grad]
        is_cut = bool(given) and not given[0].requires_grad

        result = func(*args, **kwargs)

        if is_cut and given[0].grad_fn is not None:
            self._copies.note_gradient(_root(given[0]))
        hidden = any(x._version != version and x.grad_fn is old for x, version, old in tracked)
        if hidden and not aliases:
            refuse(f"{name} changes a weight behind autograd's back; do that between calls")
        for (alias, owner), (version, old) in zip(aliases, before, strict=True):
            if alias._version != version:
                with torch.no_grad():
                    owner.copy_(custom_functions.keep_gradient(owner, old))
            for x in tree_leaves(result):
                if isinstance(x, Tensor) and _root(x) is _root(alias):
                    self._detached[id(x)] = x, owner
        return originals.get(id(result), result)

    def _owner(self, x: Tensor) -> Tensor | None:
        """The tensor with a gradient whose memory `x` shares, if there is one."""
        return x if x.requires_grad else self._detached.get(id(x), (None, None))[1]


class Copies:
    """A detached alias may be given a gradient by a write, as in `Variable(zeros)[0] = y`.

    The trace would make it anew from its source, with a `detach` that loses the gradient. So the
    trace starts again with a copy in its place, which is right while the source is left alone.
    `chosen` numbers those aliases, and outlives a trace.
    """

    def __init__(self, chosen: set[int]) -> None:
        self._chosen = chosen
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self._pairs: list[tuple[Tensor, int, Tensor]] = []

    def for_alias(self, source: Tensor, alias: Tensor) -> Tensor | None:
        self._numbers[id(alias)] = (number := len(self._numbers)), alias
        if number not in self._chosen:
            return None
        self.stand_for(source, copy := alias.clone())
        return copy

    def stand_for(self, source: Tensor, copy: Tensor) -> None:
        """Notes that a copy shares the source's memory in eager PyTorch."""
        self._pairs.append((source, source._version, copy))

    def note_gradient(self, root: Tensor) -> None:
        if id(root) in self._numbers:
            self._chosen.add(self._numbers[id(root)][0])
            raise Retrace

    def check_use(self, tensors: Iterable[Tensor]) -> None:
        for source, version, copy in self._pairs:
            shares = (x.untyped_storage() is source.untyped_storage() for x in tensors)
            if source._version != version or copy._version and any(shares):
                refuse(
                    "the model writes through an alias of a tensor that is still in use; clone it"
                )


def _root(x: Tensor) -> Tensor:
    return x if x._base is None else x._base
