"""Sees each call into PyTorch during a trace, and keeps what the trace alone would lose."""

import contextlib
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from opweld.pytorch import markers, private
from opweld.pytorch.aten import substitutes
from opweld.pytorch.capture import (
    assertions,
    control_flow,
    custom_functions,
    inner_gradients,
    patches,
)
from opweld.pytorch.capture.backward import Gradients
from opweld.pytorch.capture.batch_norm import batch_norm
from opweld.pytorch.capture.decisions import asking_frame
from opweld.pytorch.capture.gradient_cuts import Copies, GradientCuts
from opweld.pytorch.capture.operands import Operands
from opweld.pytorch.capture.sparse_calls import SparseCalls
from opweld.pytorch.capture.user_lines import refuse, traced_line
from opweld.pytorch.guards import attributes
from opweld.pytorch.guards.watcher import Watcher
from opweld.pytorch.private import is_bookkeeping, tree_leaves
from opweld.pytorch.rebuilding import map_tensors

_NEEDS_AUTOGRAD = {
    "retain_grad": "retain_grad cannot be compiled; end the compiled code at that tensor",
    "register_post_accumulate_grad_hook": "a hook cannot be added in compiled code; add it before",
}
_NEEDS_MEMORY = (
    *("numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "_version"),
    *("is_set_to", "share_memory_", "apply_", "map_", "__reduce_ex__", "__deepcopy__"),
)
# How the data of `torch.Tensor([...])` enters a trace.
_CONSTANTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)
_RESHAPES_IN_PLACE = [
    "t_",
    "transpose_",
    "swapaxes_",
    "swapdims_",
    "squeeze_",
    "unsqueeze_",
    "as_strided_",
    "set_",
]
_AS_TRACEBACK = '  File "{0.file}", line {0.line}, in {0.function}\n'
_MAKES_TEXT = ("__repr__", "__format__")
# A loop that only an exception ends would be traced for ever.
_MOST_VISITS = 1000
_CALLBACKS = (types.FunctionType, types.MethodType, torch.nn.Module)


class GradientsNeeded(BaseException):
    """The code takes a gradient, as a force field does, and gradients have been off so far."""


class Tracer(TorchFunctionMode):
    """A real tensor, wherever the code found it, is replaced by its stand-in for each call, so the
    model itself is never patched. Each new node gets the user's line."""

    def __init__(
        self, watcher: Watcher, operands: Operands, copies: Copies, gradients: Gradients
    ) -> None:
        super().__init__()
        self._watcher, self._operands, self.stand_in = watcher, operands, operands.stand_in
        self._graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        self._differentiating = torch.is_grad_enabled()
        self._cuts, self._copies = GradientCuts(copies), copies
        self._gradients = gradients
        self._sparse = SparseCalls(self.stand_in, watcher.ledger)
        self._control_flow = control_flow.ControlFlow()
        self._visits: Counter[Any] = Counter()
        # The memory that `as_strided` has read, and whether it did so at an offset of its own.
        self.strided: list[tuple[torch.UntypedStorage, bool]] = []

    def apply(self, apply: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For the bound `apply` of an `autograd.Function`."""
        function = apply.__self__
        for name in ("forward", "backward"):
            attributes.load(self._watcher.ledger, function, name)
        args, kwargs = map_tensors(self.stand_in, (args, kwargs))
        return custom_functions.attach_backward(function, args, apply(*args, **kwargs))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and is_bookkeeping(args[0]) or func in _CONSTANTS:
            return func(*args, **kwargs or {})
        watcher, kwargs, name = self._watcher, kwargs or {}, getattr(func, "__name__", "")
        watcher.stop_if_interrupted()
        calls_back = any(isinstance(x, _CALLBACKS) for x in (*args, *kwargs.values()))
        try:
            # PyTorch's own code is many times faster unwatched.
            with watcher.switched(calls_back):
                result = self._answer(func, name, args, kwargs)
                self._credit_new_nodes()
        except Exception as error:
            if name.startswith("__") and isinstance(error, TypeError | AttributeError):
                raise  # Python is asking whether an operator applies.
            watcher.fail(error)
        operand = self._operands.find(result)
        return result if operand is None or operand.is_number else operand.real

    def _answer(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        self._differentiating |= torch.is_grad_enabled()
        if isinstance(func, private.HigherOrderOperator):
            with self:
                return self._call_higher_order(name, args, kwargs)
        if func is torch.autograd.grad:
            args, kwargs = map_tensors(self.stand_in, (args, kwargs))
            if not self._differentiating:
                raise GradientsNeeded
            self._operands.note_inner_gradient()
            with self:
                return inner_gradients.grad(*args, **kwargs)
        if name == "register_hook" and self._differentiating:
            x, hook = args[0], kwargs.get("hook", args[-1])
            with self:
                return custom_functions.attach_hook(self.stand_in(x), hook, self._graph)
        attribute = func.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name
        if (name, attribute) == ("__set__", "data"):
            return self._assign_data(*map_tensors(self.stand_in, args))
        if name == "backward" and self._differentiating:
            with self:
                return self._gradients.backward(*args, **kwargs)
        if attribute == "grad" and name != "__delete__":
            return (self._gradients.get if name == "__get__" else self._gradients.set)(*args)
        self._refuse_unfaithful(name, attribute, args, kwargs)
        if attribute in ("is_leaf", "grad_fn") and self._watcher.ledger.place_of(args[0]):
            is_leaf = self._gradients.real_attribute(args[0], "is_leaf")
            if is_leaf or attribute == "is_leaf":
                return is_leaf if attribute == "is_leaf" else None
        if name in ("__bool__", "item") and (truth := self._asserted(args[0])) is not None:
            return truth
        if self._sparse.takes_part(func, args):
            return self._sparse.call(func, args, kwargs)
        if "out" not in kwargs:
            func = batch_norm if func is torch.nn.functional.batch_norm else func
            func = substitutes.SUBSTITUTES.get(func, func)
        result = self._call(func, name, *map_tensors(self.stand_in, (args, kwargs)))
        if getattr(result, "grad_fn", None) is not None and name != "__get__":
            for source in filter(None, map(self._operands.find, tree_leaves((args, kwargs)))):
                source.is_in_history = True
        if attribute.startswith("requires_grad") and name != "__get__":
            self._operands.note_inner_gradient()
        if attribute.startswith("requires_grad") and (operand := self._operands.find(args[0])):
            operand.is_switched_on = operand.traced.requires_grad > operand.real.requires_grad
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._cuts.call if self._differentiating else _call
        self._control_flow.note_reads((args, kwargs))
        self._note_strides(name, args, kwargs)
        is_op = isinstance(func, private.OpOverload | private.OpOverloadPacket)
        with patches.functions_applied_by(self.apply) if is_op else contextlib.nullcontext():
            result = call(func, args, kwargs)
            if _resize_outs(kwargs.get("out")):
                result = call(func, args, kwargs)
        self._control_flow.note_results(result)
        markers.note_call(name, result)
        return result

    def _assign_data(self, x: Tensor, value: Tensor) -> None:
        """From here on, `x` has other memory. Its gradient goes where it did."""
        memory, is_alike = value.untyped_storage(), (x.shape, x.dtype) == (value.shape, value.dtype)
        if (
            memory is x.untyped_storage()
            and is_alike
            and x.stride() == value.stride()
            and x.storage_offset() == value.storage_offset()
        ):
            return  # as after `x.data *= 2`
        operand = self._operands.find(x)
        is_shared = any(memory is y.traced.untyped_storage() for y in self._operands.tensors)
        # Autograd would use the new values for the gradients of what came before.
        if not operand or operand.is_in_history or is_shared or x.requires_grad and not is_alike:
            refuse("this assignment to a tensor's .data cannot be compiled; use copy_")
        with torch.enable_grad():
            new = value.detach().clone()
            new = custom_functions.keep_gradient(new, x) if x.requires_grad else new
        self._copies.stand_for(value, new)
        self._operands.rebind(operand, new)

    def _asserted(self, condition: Tensor) -> bool | None:
        """For `assert tensor`, the truth value with which the code goes on. Each call checks it."""
        frame = asking_frame()
        site = frame.f_code, frame.f_lasti
        self._visits[site] += 1
        truth = assertions.only_way_on(frame) if self._visits[site] <= _MOST_VISITS else None
        if truth is not None:
            holds = self.stand_in(condition).detach().reshape(()).bool() == truth
            private.assert_all(holds, f"a check in {frame.f_code.co_name} failed")
        return truth

    def _refuse_unfaithful(self, name: str, attribute: str, args: Any, kwargs: Any) -> None:
        if name in ("__set__", "__delete__") and attribute != "requires_grad":
            refuse(f"assigning to a tensor's .{attribute} cannot be compiled; use copy_")
        if name in _NEEDS_AUTOGRAD and self._differentiating:
            refuse(_NEEDS_AUTOGRAD[name])
        if name in _RESHAPES_IN_PLACE and self._operands.find(self.stand_in(args[0])):
            refuse(f"{name} resizes an argument or buffer in place; give it its final shape")
        if attribute in _NEEDS_MEMORY:
            refuse(f"{attribute} needs a tensor's memory, which a trace lacks; use PyTorch's ops")
        if name in _MAKES_TEXT:
            refuse("the model makes text of a tensor; pass the tensor to print itself")
        if args and (reason := substitutes.refusal(name, args[0])):
            refuse(reason)

    def _note_strides(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name.startswith("as_strided") and args:
            offset = args[4 if name == "as_strided_scatter" else 3 :]
            is_placed = any(x is not None for x in (*offset, kwargs.get("storage_offset")))
            self.strided.append((args[0].untyped_storage(), is_placed))

    def _call_higher_order(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "tag_activation_checkpoint":  # Dynamo's form of a checkpoint
            with control_flow.checkpoint_region():
                return self._watcher.call(*args)
        if name not in ("cond", "while_loop", "scan"):
            refuse(f"{name} cannot be compiled; write it as a Python loop, or with scan")
        return getattr(self._control_flow, name)(*args, **kwargs)

    def _credit_new_nodes(self) -> None:
        source = None
        for node in reversed(self._graph.nodes):
            if "source" in node.meta or node.op == "placeholder":
                return
            node.meta["source"] = source = source or traced_line()
            # PyTorch copies this to the assertions that it adds.
            node.meta["stack_trace"] = source and _AS_TRACEBACK.format(source)


def _call(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _resize_outs(outs: Any) -> bool:
    """Some ops give `out=` a value of another shape in a trace, and leave its own shape as it was."""
    shapes = [(x, private.current_value(x).shape) for x in tree_leaves(outs) if x is not None]
    stale = [(x, shape) for x, shape in shapes if x.shape != shape]
    for x, shape in stale:
        x.resize_(shape)
    return bool(stale)
