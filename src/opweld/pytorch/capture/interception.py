"""Takes over the model's calls that would treat a placeholder otherwise than the real thing."""

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils.hooks import BackwardHook

from opweld.pytorch import private
from opweld.pytorch.capture import backward, control_flow, draws, encoders, torchscript
from opweld.pytorch.capture.operands import TRANSFORMED, Operands
from opweld.pytorch.capture.tracing import Tracer
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards import kinds, places
from opweld.pytorch.guards.kinds import is_a
from opweld.pytorch.guards.watcher import EagerOnly, Watcher, own_line
from opweld.pytorch.private import FunctionalTensor
from opweld.pytorch.rebuilding import map_tensors

_REAL_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_ON_FLOATS = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh")
_SEED = "a seed cannot be set inside compiled code; set it before the call"
_BACKWARD_HOOK = "a module's backward hook cannot be compiled; use a torch.autograd.Function"
# What a model may ask of PyTorch that is no part of a version's mode.
_SETTINGS = (
    *(torch.is_inference_mode_enabled, torch.is_anomaly_enabled, torch.get_num_threads),
    *(torch.are_deterministic_algorithms_enabled, torch.get_float32_matmul_precision),
)
# These only leave out checks when told of a trace. Other code may then do something else.
_TOLD_OF_TRACES = ("torch", "torch_geometric", "transformers")
_TESTS = ("isnan", "isinf", "isfinite")


class Interception:
    """`extra` has further functions to replace, each with what runs in its place."""

    def __init__(self, extra: Mapping[Any, Callable[..., Any]], is_inference: bool) -> None:
        self.watcher: Watcher
        self.tracer: Tracer
        self.operands: Operands
        self._is_inference = is_inference
        own: dict[Any, Any] = {
            isinstance: self._is_instance,
            type: self._type,
            len: self._length,
            **dict.fromkeys((int, float), self._convert),
            **dict.fromkeys((min, max), self._extreme),
            **dict.fromkeys((getattr(math, x) for x in (*_ON_FLOATS, *_TESTS)), self._on_float),
            math.pow: self._power,
            **dict.fromkeys(
                (torch.compiler.is_compiling, torch.compiler.is_exporting), self._is_told
            ),
            operator.truediv: self._divide,
            **dict.fromkeys(_SETTINGS, self._ask),
            torch.from_numpy: self._from_array,
            torch.as_tensor: self._from_array,
            torch.autograd.Variable: self._variable,
            nn.TransformerEncoder.forward: self._encode,
        }
        table: dict[Any, Any] = {x: functools.partial(handler, x) for x, handler in own.items()}
        table[private.detect_causal_mask] = encoders.is_said_to_be_causal
        table[torch.utils.checkpoint.checkpoint] = control_flow.checkpoint
        table[BackwardHook] = lambda *_: self.watcher.fail(EagerOnly(_BACKWARD_HOOK, own_line()))
        table[torch.manual_seed] = lambda *_, **__: refuse(_SEED)
        self._table = {
            id(x): handler for x, handler in {**table, **backward.SUBSTITUTES, **extra}.items()
        }

    def substitute(self, function: Any) -> Callable[..., Any] | None:
        kind = type(function)
        if (found := self._table.get(id(function))) is not None:
            return found
        if kind is types.MethodType or kind is types.BuiltinFunctionType:
            owner = function.__self__
            if torchscript.is_lookup(function):
                return functools.partial(torchscript.look_up, self.watcher, function)
            if draws.gives_floats(owner, function):
                return functools.partial(self._draw, function, owner)
            if is_a(owner, type) and issubclass(owner, torch.autograd.Function):
                is_apply = function == super(torch.autograd.Function, owner).apply or (  # type: ignore[misc]
                    getattr(function, "__func__", None) is _PYTHON_APPLY
                )
                return functools.partial(self.tracer.apply, function) if is_apply else None
            if kind is types.MethodType and (found := self.substitute(function.__func__)):
                return functools.partial(found, owner)
        elif (
            kind is types.FunctionType and function.__code__.co_filename in private.DYNAMO_WRAPPERS
        ):
            if (inner := vars(function).get("__wrapped__")) is not None:
                self.watcher.ledger.adopt(inner) if self.watcher.ledger.place_of(function) else None
                return functools.partial(self.watcher.call, inner)
        elif kind is types.FunctionType and function.__code__.co_filename in private.TRANSFORMS:
            refuse(TRANSFORMED)
        elif draws.is_method(function):
            return lambda owner, *args, **kwargs: self._draw(
                function.__get__(owner), owner, *args, **kwargs
            )
        elif torchscript.is_script(function):
            return functools.partial(torchscript.run, self.watcher, function)
        elif function is Tensor or function is nn.Parameter or kind is type(torch.FloatTensor):
            return functools.partial(self._construct, function)
        return None

    def _as_it_is(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.watcher.calls.call_as_it_is(function, *args, **kwargs)

    def _on_stand_ins(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For what takes tensors without telling the tracer."""
        self.watcher.ledger.deep((args, kwargs))
        args, kwargs = map_tensors(self.tracer.stand_in, (args, kwargs))
        return function(*args, **kwargs)

    def _construct(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = self._on_stand_ins(kind, *args, **kwargs)
        if type(made) is not Tensor:
            return made
        with private.real_tensors():  # It was made from an array, out of the trace's sight.
            array = made.numpy()
        return torch.tensor(array)

    def _draw(self, method: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
        place, settings = self.watcher.ledger.place_of(generator), (*args, *kwargs.values())
        if place is None or not draws.gives_one(generator, method, settings, kwargs):
            refuse(
                "only single floats from a generator that outlives the call can be compiled; use torch.rand"
            )
        return self.operands.drawn(generator, draws.Draw(place, method.__name__, args, kwargs))

    def _is_instance(self, function: Any, x: Any, classes: Any) -> bool:
        real = _REAL_TYPES.get(type(x))
        return self._as_it_is(function, x, classes) or bool(real and isinstance(real(), classes))

    def _type(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = self._as_it_is(function, *args, **kwargs)
        return Tensor if found is FunctionalTensor else _REAL_TYPES.get(found, found)

    def _length(self, function: Any, x: Any) -> Any:
        return x.shape[0] if kinds.is_tensor(x) and x.ndim else self._as_it_is(function, x)

    def _convert(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if kinds.is_tensor(x):
            return x.detach().to(torch.int64 if function is int else torch.float64).item()  # type: ignore[union-attr]
        if (type(x) is torch.SymInt or type(x) is torch.SymFloat) and (
            function is float or type(x) is torch.SymInt or free_unbacked_symbols(x)
        ):
            return (torch.sym_int if function is int else torch.sym_float)(x)
        return self._as_it_is(function, *args, **kwargs)

    def _extreme(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`min` and `max` choose among tensors and symbols without a branch."""
        if kwargs or not args:
            return self._as_it_is(function, *args, **kwargs)
        if len(args) == 1 and kinds.is_tensor(args[0]) and args[0].ndim == 1:
            position = args[0].argmax(0, True) if function is max else args[0].argmin(0, True)
            return args[0].index_select(0, position).squeeze(0)
        items = self._as_it_is(list, args[0]) if len(args) == 1 else args
        numbers = (int, float, torch.SymInt, torch.SymFloat)
        is_traced = any(is_a(x, (Tensor, *kinds.SYMBOLIC)) for x in items)
        if not is_traced or not all(is_a(x, (Tensor, *numbers)) for x in items):
            return self._as_it_is(function, items)
        return functools.reduce(functools.partial(_choose, function is max), items)

    def _on_float(self, function: Any, /, *args: Any) -> Any:
        if len(args) != 1 or not _is_unknown(args[0]):
            return self._as_it_is(function, *args)
        given = _as_double(args[0])
        result = getattr(torch, function.__name__)(given)
        if function.__name__ not in _TESTS:
            is_fine = result.isfinite() | ~given.isfinite()
            private.assert_all(is_fine, f"math.{function.__name__} needs a number in its domain")
        return result.item()

    def _is_told(self, _: Any) -> bool:
        frame = sys._getframe()
        while frame.f_back and not frame.f_trace_opcodes:
            frame = frame.f_back
        return frame.f_globals.get("__name__", "").partition(".")[0] in _TOLD_OF_TRACES

    def _ask(self, function: Any) -> Any:
        self.watcher.ledger.adopt(function)
        with private.real_tensors(), torch.inference_mode(self._is_inference):
            return self.watcher.ledger.read(function, places.result_of, (), ())

    def _divide(self, function: Any, left: Any, right: Any) -> Any:
        """Python raises where a kernel would give infinity."""
        if type(right) in kinds.SYMBOLIC and not kinds.is_tensor(left):
            if _is_unknown(right):
                private.assert_all(_as_double(right) != 0, "a number is divided by zero")
            elif right == 0:
                raise ZeroDivisionError("division by zero")
        return self._as_it_is(function, left, right)

    def _power(self, function: Any, base: Any, exponent: Any) -> Any:
        if _is_unknown(base) or _is_unknown(exponent):
            return (_as_double(base) ** _as_double(exponent)).item()
        return self._as_it_is(function, base, exponent)

    def _from_array(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A tensor over an array that outlives the call is an operand, so its values may change."""
        ledger = self.watcher.ledger
        if args and type(args[0]) is np.ndarray and ledger.place_of(args[0]):
            with private.real_tensors():
                args = ledger.read(args[0], torch.from_numpy), *args[1:]
            if function is torch.from_numpy:
                return args[0]
        return self._as_it_is(function, *args, **kwargs)

    def _variable(
        self, _: Any, data: Tensor, requires_grad: bool = False, **ignored: Any
    ) -> Tensor:
        alias = data.detach()
        return alias.requires_grad_() if requires_grad else alias

    def _encode(self, forward: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        plain = functools.partial(self._as_it_is, forward)
        return self.watcher.call(encoders.encode, plain, *args, **kwargs)


_PYTHON_APPLY = getattr(torch.autograd.Function.apply, "__func__", kinds.MISSING)


def _is_unknown(x: Any) -> bool:
    """Whether only a call has this number."""
    return kinds.is_tensor(x) or is_a(x, kinds.SYMBOLIC) and bool(free_unbacked_symbols(x))


def _as_double(x: Any) -> Tensor:
    if is_a(x, Tensor):
        return x.detach().double().reshape(())
    return torch.scalar_tensor(x, dtype=torch.float64)


def _choose(greatest: bool, first: Any, second: Any) -> Any:
    """As Python does, it keeps the first of two that are equal."""
    tensors = [x for x in (first, second) if is_a(x, Tensor)]
    if not tensors:
        return (torch.sym_max if greatest else torch.sym_min)(first, second)
    is_better = second > first if greatest else second < first
    if any(x.numel() != 1 or x.shape != tensors[0].shape for x in tensors):
        return second if is_better else first
    return torch.where(is_better, second, first)
