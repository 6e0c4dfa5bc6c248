"""The back end for `torch.compile(model, backend="opweld")`."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opweld.errors import InvalidArgument, Unsupported
from opweld.options import Options
from opweld.pytorch import private
from opweld.pytorch.calls.layer import Layer
from opweld.pytorch.calls.output_views import example, split_off_views
from opweld.pytorch.calls.tiers import Departure, running_pieces
from opweld.pytorch.capture.operands import LEAST_SYMBOL, Variation
from opweld.pytorch.capture.recording import Request
from opweld.pytorch.guards.places import argument_path
from opweld.pytorch.survey import Call, Survey
from opweld.runtime.report import Report

logger = logging.getLogger("opweld")


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> "Piece":
    """`options` holds fields of `opweld.Options`. A `mode` tunes only PyTorch's own compiler."""
    try:
        settings = Options(**options or {})
    except TypeError as error:
        raise InvalidArgument(f"options needs fields of opweld.Options: {error}") from None
    if settings.freeze:
        raise InvalidArgument("Options.freeze needs opweld.inference_model")
    # Otherwise a hook that is added later never runs. Dynamo builds its guards after this call.
    private.dynamo_config.skip_nnmodule_hook_guards = False
    return Piece(module, settings)


def cut_into_pieces(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    kept = {name: getattr(options, name) for name in ("precision", "amp_level", "scratch_limit")}
    with private.validation_kept():
        return torch.compile(
            function, backend=_backend(Options(**kept)), dynamic=options.dynamic or None
        )


@functools.cache
def _backend(options: Options) -> Callable[..., Any]:
    """One for all models, since Dynamo counts each other back end against a function's limit."""
    for handler in logging.getLogger("torch._dynamo").handlers:
        handler.addFilter(_is_worth_logging)
    return lambda module, _: module.forward if _breaks_ties(module) else Piece(module, options)


def _breaks_ties(module: GraphModule) -> bool:
    """Python code between the pieces may act on the order of ties, so that must be PyTorch's."""
    sorts = ("sort", "argsort", torch.sort, torch.argsort)
    return any(x.target in sorts and not x.kwargs.get("stable") for x in module.graph.nodes)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The user has had our one warning, and did not ask for Dynamo or its advice."""
    return record.levelno != logging.WARNING or running_pieces.get() is None


class Piece:
    """The code between two graph breaks. If it cannot be compiled, PyTorch runs it."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        self._reported = False
        for part in module.modules():  # Dynamo leaves a graph's code to be written on first use.
            getattr(part, "code", None)
        inputs = module.graph.find_nodes(op="placeholder")
        self._tensors = [i for i, x in enumerate(inputs) if isinstance(example(x), Tensor)]
        self._floats = [i for i in self._tensors if _holds_python_float(inputs[i])]
        # Dynamo passes each symbolic size as an integer too. Most can be read from a tensor.
        axes = {
            str(size): (number, axis)
            for number, position in enumerate(self._tensors)
            for axis, size in enumerate(example(inputs[position]).shape)
            if isinstance(size, torch.SymInt)
        }
        others = [i for i, x in enumerate(inputs) if i not in self._tensors and x.users]
        sizes = {i: axes[name] for i in others if (name := str(example(inputs[i]))) in axes}
        self._numbers = [position for position in others if position not in sizes]
        # A 0 or a 1 would get a version of its own, which only a size needs.
        self._shifted = shifted = {i for i in self._numbers if _is_listed(inputs[i])}
        head, self._tail = split_off_views(module)
        run, tensors, numbers, count = head.forward, self._tensors, self._numbers, len(inputs)

        def forward(*given: Any) -> Any:
            args = dict(zip(tensors, given, strict=False))
            args.update({i: given[number].shape[axis] for i, (number, axis) in sizes.items()})
            args.update(zip(numbers, given[len(tensors) :], strict=True))
            args.update({i: args[i] - LEAST_SYMBOL for i in shifted})
            return run(*map(args.get, range(count)))

        shapes = enumerate(example(inputs[position]).shape for position in self._tensors)
        variation = Variation(
            {
                (argument_path(number), axis)
                for number, shape in shapes
                for axis, size in enumerate(shape)
                if isinstance(size, torch.SymInt)
            },
            {argument_path(len(tensors) + number) for number in range(len(numbers))},
        )
        self._layer = _Layer(forward, options, variation, bool(self._floats))

    def report(self) -> Report:
        return self._layer.report()

    def __call__(self, *args: Any) -> Any:
        running, before = running_pieces.get(), self._layer._compilations
        try:
            results = self._layer(*self._arguments(args))
        except _FloatsMatter:
            results = self._layer(*self._arguments(args))
        if running is not None:
            running[self] = running.get(self, False) or self._layer._compilations > before
        elif not self._reported:
            self._reported = True
            for name in self._layer.ops_left_to_pytorch():
                logger.warning("%s falls back to PyTorch", name)
        return self._tail(*results)

    def _arguments(self, args: Sequence[Any]) -> list[Any]:
        fixed = () if self._layer.floats_vary else self._floats
        tensors = (np.float64(args[i].item()) if i in fixed else args[i] for i in self._tensors)
        numbers = (args[i] + LEAST_SYMBOL if i in self._shifted else args[i] for i in self._numbers)
        return [*tensors, *numbers]


class _FloatsMatter(Exception):
    """Some ops need a float's value, such as dropout's rate."""


class _Layer(Layer):
    """The sizes that are symbolic for Dynamo are so here, from the first call."""

    def __init__(self, function: Any, options: Options, variation: Variation, floats: bool) -> None:
        super().__init__(function, options, None)
        self._variation, self.floats_vary = variation, floats

    def ops_left_to_pytorch(self) -> list[str]:
        found = (x.name for x in self.report().fallbacks if x not in self._lower.fallbacks)
        return list(dict.fromkeys(found))

    def _request(self, state: Survey) -> Request:
        return Request(self._variation)

    def _leave(self, departure: Departure, call: Call, *details: Any) -> Any:
        if self.floats_vary and isinstance(departure.error, Unsupported):
            self.floats_vary = False
            raise _FloatsMatter
        return super()._leave(departure, call, *details)


def _is_listed(node: Node) -> bool:
    """Whether it is an integer that only becomes an element, as in `torch.tensor(sample(...))`."""
    are_lists = all(user.target in private.TENSOR_OF_LIST for user in node.users)
    return are_lists and isinstance(example(node), torch.SymInt)


def _holds_python_float(node: Node) -> bool:
    """Dynamo passes a float that may change as a tensor, and takes its `item()`."""
    is_scalar = example(node).dtype == torch.float64 and not example(node).ndim
    return is_scalar and all(user.target == "item" for user in node.users)
