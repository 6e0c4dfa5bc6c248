"""`inferenceModel`, `trainingModel`, and the executor that they return."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import opweld.options
from opweld.compat.poptorch import replicas
from opweld.compat.poptorch.enums import OutputMode, ReductionType
from opweld.compat.poptorch.errors import require_numbers
from opweld.compat.poptorch.hooks import compile_hooks
from opweld.compat.poptorch.options import Options, refuse
from opweld.ir.graph import Graph, reject
from opweld.pytorch.calls.compiled import CompiledModel
from opweld.pytorch.calls.micro_batches import join_results, split_call
from opweld.pytorch.calls.models import InferenceModel
from opweld.pytorch.markers import builtin_losses_count, note_call
from opweld.pytorch.steps.training import TrainingModel
from opweld.pytorch.survey import Survey
from opweld.runtime.report import Report

# Methods that ask an IPU, and what to do instead.
_ON_HARDWARE = {
    **dict.fromkeys(("getAnchoredTensor", "getTensorNames"), "return the tensor from forward"),
    **dict.fromkeys(
        ("cycleCount", "getPerfCounters", "getLatency", "getComputeLatency"), "time the call"
    ),
    "loadExecutable": "call the model, whose code is cached, or use poptorch.load",
}


class _Hooked(CompiledModel):
    def _compile(self, *request: Any) -> Any:
        with compile_hooks():
            return super()._compile(*request)


class _Step(_Hooked, TrainingModel):
    # Dynamo would hide the calls of loss functions.
    _cuts = False

    def _select(self, *request: Any) -> Any:
        with _losses_counting():
            return super()._select(*request)

    def _forward_lower(self, *request: Any) -> Any:
        with _losses_counting(), _NotingLosses():
            return super()._forward_lower(*request)


@contextlib.contextmanager
def _losses_counting() -> Iterator[None]:
    token = builtin_losses_count.set(True)
    try:
        yield
    finally:
        builtin_losses_count.reset(token)


class _NotingLosses(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        note_call(getattr(func, "__name__", ""), result)
        return result


class _Predictor(_Hooked, InferenceModel):
    """An inference model that runs the compile hooks."""


class PoplarExecutor:
    """Call it as you would the model. Other attributes are the model's own."""

    def __init__(
        self,
        model: Callable[..., Any],
        options: Options | None,
        training: bool,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        if not isinstance(options, Options | None):
            reject("a PopTorch model", "a poptorch.Options", type(options).__name__)
        self._model, self._options, self._trains = model, options or Options(), training
        if not training and self._options.Training.gradient_accumulation != 1:
            reject("inferenceModel", "options with no gradientAccumulation", "some")
        mode, count = self._options.output_mode, self._options.micro_batches
        if self._options.output_return_period > count:
            period = self._options.output_return_period
            reject("OutputMode.EveryN", f"a period of at most the {count} micro-batches", period)
        if self._options.Precision.stochastic_rounding and any(
            x.dtype == torch.float16 for x in Survey(model).tensors
        ):
            refuse("stochastic rounding", "keep the weights in float32, or switch it off")
        default = OutputMode.Final if training else OutputMode.All
        self._mode = default if mode is OutputMode.Default else mode
        self._ranks = replicas.sharing_ranks(self._options)
        self._modes = [(x, x.training) for x in Survey(model).modules]
        self._build(optimizer)
        self._options._freeze()

    def __getattr__(self, name: str) -> Any:
        if name == "_model":
            raise AttributeError(name)
        if name in _ON_HARDWARE:
            return lambda *_: refuse(name, _ON_HARDWARE[name])
        return getattr(self._model, name)

    def __reduce__(self) -> Any:
        raise TypeError("an executor cannot be copied or pickled; do that to its .model")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        share = replicas.own_share((args, kwargs), self._options.micro_batches, self._ranks)
        with share as call, self._in_own_modes():
            results = self._compiled._run_all(*call).each()
        self._is_attached = True
        if self._options.Precision.floating_point_exceptions:
            require_numbers(Survey(results, data=True).tensors)
        return self._select(replicas.all_results(results, self._ranks))

    @property
    def model(self) -> Any:
        return self._model

    @property
    def options(self) -> Options:
        return self._options

    @property
    def rng_state(self) -> list[int]:
        return torch.get_rng_state().tolist()

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        torch.set_rng_state(torch.tensor(state, dtype=torch.uint8))

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compiles for these arguments, and runs nothing."""
        with self._in_own_modes():
            self._compiled._prepare(split_call((args, kwargs), self._options.micro_batches)[0])
        self._is_attached = True

    def isCompiled(self) -> bool:
        return bool(self._compiled._latest or self._compiled._lower.fallbacks)

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """A new optimizer of the same class that has no state takes over the old one's."""
        if not self._trains:
            reject("setOptimizer", "a trainingModel", "an inferenceModel")
        old, limit = self._compiled.optimizer, self._compiled._options.max_grad_norm
        if optimizer is old and _gradient_limit(optimizer) == limit:
            return
        if type(optimizer) is type(old) and not optimizer.state:
            members = (x for group in optimizer.param_groups for x in group["params"])
            optimizer.state.update({x: old.state[x] for x in members if x in old.state})
        previous = self._compiled
        self._build(optimizer)
        self._compiled._latest, self._is_attached = previous._latest, True

    def save(self, filename: str | os.PathLike[str], *settings: Any, **named: Any) -> None:
        """Writes an archive for `load`. It takes one micro-batch."""
        with self._in_own_modes():
            self._compiled.save(filename)

    def compileAndExport(self, filename: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        kwargs.pop("export_model", None)
        self.compile(*args, **kwargs)
        self.save(filename)

    def destroy(self) -> None:
        """Frees the compiled code. Another call compiles again."""
        self._build(self._compiled.optimizer if self._trains else None)

    def report(self) -> Report:
        return self._compiled.report()

    def graph(self, stage: str = "optimized") -> Graph:
        return self._compiled.graph(stage)

    def copyWeightsToHost(self) -> None:
        """Has no effect: compiled code works on the model's own tensors."""

    copyWeightsToDevice = copyWeightsToHostIfNeeded = copyNamedBuffersToDevice = copyWeightsToHost

    def attachToDevice(self) -> None:
        self._is_attached = True

    def detachFromDevice(self) -> None:
        self._is_attached = False

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    @contextlib.contextmanager
    def _in_own_modes(self) -> Iterator[None]:
        """An executor keeps the `train` or `eval` mode that it was made in."""
        others = [(x, mode) for x, mode in self._modes if x.training != mode]
        for module, mode in others:
            module.training = mode
        try:
            yield
        finally:
            for module, mode in others:
                module.training = not mode

    def _build(self, optimizer: torch.optim.Optimizer | None) -> None:
        options = self._options
        own = options.micro_batches // self._ranks
        self._compiled: Any
        if self._trains:
            settings = opweld.options.Options(
                device_iterations=options.device_iterations,
                gradient_accumulation=own // options.device_iterations,
                max_grad_norm=_gradient_limit(optimizer),
            )
            self._compiled = _Step(self._model, optimizer, None, settings)
            reduction = options.Training.accumulation_and_replication_reduction_type
            self._compiled._averages = reduction is ReductionType.Mean
        else:
            self._compiled = _Predictor(self._model, opweld.options.Options(device_iterations=own))
        self._is_attached = False

    def _select(self, results: Sequence[Any]) -> Any:
        if self._mode is OutputMode.Final or len(results) == 1:
            return results[-1]
        if self._mode is OutputMode.Sum:
            return join_results(results, lambda parts: torch.stack(list(parts)).sum(0))
        period = self._options.output_return_period
        return join_results(results[period - 1 :: period])


def _gradient_limit(optimizer: torch.optim.Optimizer | None) -> float | None:
    limit = getattr(optimizer, "max_grad_norm", math.inf)
    return None if limit == math.inf else limit


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> PoplarExecutor:
    return PoplarExecutor(_unwrapped(model), options, training=False)


def trainingModel(
    model: Callable[..., Any],
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> PoplarExecutor:
    """The default optimizer is SGD at 0.01."""
    return PoplarExecutor(_unwrapped(model), options, training=True, optimizer=optimizer)


def _unwrapped(model: Callable[..., Any]) -> Callable[..., Any]:
    return model.model if isinstance(model, PoplarExecutor) else model
