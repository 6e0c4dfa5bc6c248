"""Watches the user's code as it is traced, and keeps what a trace alone would lose."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from opweld.pytorch import markers, private
from opweld.pytorch.aten import substitutes
from opweld.pytorch.capture import control_flow, conversions, custom_functions, inner_gradients
from opweld.pytorch.capture.assertions import Assertions
from opweld.pytorch.capture.geometric import without_kernel_choice
from opweld.pytorch.capture.gradient_cuts import GradientCuts
from opweld.pytorch.capture.sparse_products import SparseInputs
from opweld.pytorch.capture.user_lines import refuse, traced_line
from opweld.pytorch.private import FunctionalTensor, FunctionBase, is_bookkeeping, tree_leaves
from opweld.pytorch.rebuilding import map_tensors

_REFUSED = {
    "retain_grad": "retain_grad cannot be compiled; end the compiled code at that tensor",
    "backward": "backward() cannot be called inside compiled code; return the loss instead",
}


class Tracer(TorchFunctionMode):
    """Sees each call into PyTorch.

    A real tensor, wherever the code found it, is replaced by `lift(tensor)`, so the model itself
    is never patched. Each new node gets the user's line.
    """

    def __init__(self, lift: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._lift = lift
        self._graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        self._seed: int | None = torch.initial_seed()
        self._differentiating = torch.is_grad_enabled()
        self._cuts = GradientCuts()
        self.sparse = SparseInputs(self.stand_in)
        self._control_flow = control_flow.ControlFlow()
        self._assertions = Assertions()
        # The memory that `as_strided` has read, and whether it did so at an offset of its own.
        self.strided: list[tuple[torch.UntypedStorage, bool]] = []

    def stand_in(self, x: Tensor) -> Tensor:
        if private.is_transformed(x) and not is_bookkeeping(x):
            refuse("vmap and torch.func cannot be compiled; use a batch axis, or autograd.grad")
        return x if isinstance(x, FunctionalTensor) or is_bookkeeping(x) else self._lift(x)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.get_ident()

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            original = super(FunctionBase, function).apply  # type: ignore[misc]
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            args = map_tensors(self.stand_in, args)
            if function is CheckpointFunction:
                return control_flow.reentrant_checkpoint(*args)
            results = original(*args, **kwargs)
            return custom_functions.attach_backward(function, args, results)

        def manual_seed(seed: int) -> torch.Generator:
            self._seed = None  # It may be the seed that was set already.
            return torch.random.manual_seed(seed)

        def tensor_truth(x: Tensor) -> bool:
            assumed = self._assertions.assume(x, sys._getframe(2))
            return bool(x.item()) if assumed is None else assumed

        def size_truth(x: torch.SymBool) -> bool:
            assumed = self._assertions.assume_of_sizes(x, sys._getframe(2))
            return x.node.bool_() if assumed is None else assumed

        FunctionBase.apply = classmethod(apply)
        try:
            with (
                conversions.symbolic_conversions(),
                private.replaced(torch, "manual_seed", manual_seed),
                private.checkpoints_replaced(control_flow.checkpoint_steps),
                private.truth_replaced(tensor_truth, size_truth),
                without_kernel_choice(),
                # `torch.cond` would hand its branches to Dynamo.
                torch.compiler.set_stance("force_eager"),
                self,
            ):
                yield
        finally:
            del FunctionBase.apply

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and is_bookkeeping(args[0]):
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        self._differentiating |= torch.is_grad_enabled()
        if isinstance(func, private.HigherOrderOperator):
            with self:
                return self._call_higher_order(name, args, kwargs or {})
        if func is torch.autograd.grad:
            args, kwargs = map_tensors(self.stand_in, (args, kwargs or {}))
            with self:
                return inner_gradients.grad(*args, **kwargs or {})
        if name == "register_hook" and self._differentiating:
            x, hook = args[0], (kwargs or {}).get("hook", args[-1])
            with self:
                return custom_functions.attach_hook(self.stand_in(x), hook, self._graph)
        if name == "__set__" and func.__self__.__name__ != "requires_grad":
            refuse(
                f"assigning to a tensor's .{func.__self__.__name__} cannot be compiled; use copy_"
            )
        if name in _REFUSED and self._differentiating:
            refuse(_REFUSED[name])
        if name in ("__int__", "__float__"):
            conversions.make_symbolic(name.strip("_"), sys._getframe(1).f_globals)
        if name == "__bool__" and not isinstance(args[0], FunctionalTensor):
            truth = self._assertions.assume(self.stand_in(args[0]), sys._getframe(1))
            if truth is not None:
                self._credit_new_nodes()
                return truth
        if func is torch.nn.functional.batch_norm:
            func = conversions.batch_norm
        if args and (reason := substitutes.refusal(name, args[0])):
            refuse(reason)
        if "out" not in (kwargs or {}):
            func = substitutes.SUBSTITUTES.get(func, func)
        if self.sparse.takes_part(args):
            result = self.sparse.call(func, args, kwargs or {})
        else:
            args, kwargs = map_tensors(self.stand_in, (args, kwargs or {}))
            call = self._cuts.call if self._differentiating else _call
            self._control_flow.note_reads((args, kwargs))
            self._note_strides(name, args, kwargs)
            result = call(func, args, kwargs)
            if _resize_outs(kwargs.get("out")):
                result = call(func, args, kwargs)
        self._control_flow.note_results(result)
        markers.note_call(name, result)
        self._credit_new_nodes()
        return result

    def _note_strides(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name.startswith("as_strided") and args:
            offset = args[4 if name == "as_strided_scatter" else 3 :]
            is_placed = any(x is not None for x in (*offset, kwargs.get("storage_offset")))
            self.strided.append((args[0].untyped_storage(), is_placed))

    def _call_higher_order(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "tag_activation_checkpoint":  # Dynamo's form of a checkpoint
            with control_flow.checkpoint_region():
                return args[0](*args[1:])
        if name not in ("cond", "while_loop"):
            refuse(f"{name} cannot be compiled; write it as a Python loop, or with while_loop")
        return getattr(self._control_flow, name)(*args, **kwargs)

    def _credit_new_nodes(self) -> None:
        trace = None
        for node in reversed(self._graph.nodes):
            if node.meta.get("stack_trace") or node.op == "placeholder":
                return
            if trace is None and (source := traced_line()):
                trace = f'  File "{source.file}", line {source.line}, in {source.function}\n'
            node.meta["stack_trace"] = trace
            node.meta["reseeded"] = torch.initial_seed() != self._seed


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _resize_outs(outs: Any) -> bool:
    """Some ops give `out=` a value of another shape in a trace, and leave its own shape as it was."""
    shapes = [(x, private.current_value(x).shape) for x in tree_leaves(outs) if x is not None]
    stale = [(x, shape) for x, shape in shapes if x.shape != shape]
    for x, shape in stale:
        x.resize_(shape)
    return bool(stale)
