"""The back end for `torch.compile(model, backend="opweld")`."""

import logging
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opweld.errors import InvalidArgument, Unsupported
from opweld.options import Options
from opweld.pytorch.calls.families import Family
from opweld.pytorch.calls.models import CompiledLayer
from opweld.pytorch.calls.output_views import example, split_off_views
from opweld.pytorch.survey import Survey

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
    return Piece(module, settings)


class Piece:
    """The code between two graph breaks. If it cannot be compiled, PyTorch runs it."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        self._original, self._strict, self._reported = module, options.strict, False
        inputs = module.graph.find_nodes(op="placeholder")
        self._tensors = [i for i, x in enumerate(inputs) if isinstance(example(x), Tensor)]
        self._floats = [i for i in self._tensors if _holds_python_float(inputs[i])]
        self._floats_are_fixed = False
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
        head, self._tail = split_off_views(module)
        run, tensors, numbers, count = head.forward, self._tensors, self._numbers, len(inputs)

        def forward(*given: Any) -> Any:
            args = dict(zip(tensors, given, strict=False))
            args.update({i: given[number].shape[axis] for i, (number, axis) in sizes.items()})
            args.update({i: x.value for i, x in zip(numbers, given[len(tensors) :], strict=True)})
            return run(*map(args.get, range(count)))

        shapes = (example(inputs[position]).shape for position in self._tensors)
        symbolic = [isinstance(size, torch.SymInt) for shape in shapes for size in shape]
        self._layer: _Layer | None = _Layer(forward, options, symbolic)

    def __call__(self, *args: Any) -> Any:
        while self._layer is not None:
            try:
                results = self._layer(*self._arguments(args))
            except Unsupported as error:
                self._give_way(error)
            else:
                self._report_once(self._layer)
                return self._tail(*results)
        return self._original(*args)

    def _arguments(self, args: Sequence[Any]) -> list[Any]:
        fixed = self._floats if self._floats_are_fixed else ()
        tensors = (np.float64(args[i].item()) if i in fixed else args[i] for i in self._tensors)
        # An integer inside an object may be symbolic, like the size of a tensor.
        return [*tensors, *(SimpleNamespace(value=args[i]) for i in self._numbers)]

    def _give_way(self, error: Unsupported) -> None:
        if self._floats and not self._floats_are_fixed:
            self._floats_are_fixed = True  # Some ops need a float's value, such as dropout's rate.
        elif self._strict:
            raise error
        else:
            logger.warning("PyTorch runs one graph of torch.compile, since %s", error)
            self._layer = None

    def _report_once(self, layer: CompiledLayer) -> None:
        if not self._reported:
            self._reported = True
            for name in dict.fromkeys(x.name for x in layer.report().fallbacks):
                logger.warning("%s falls back to PyTorch", name)


class _Layer(CompiledLayer):
    """Exactly the sizes that are symbolic for Dynamo are so here, from the first call."""

    def __init__(self, function: Any, options: Options, symbolic: Sequence[bool]) -> None:
        super().__init__(function, options)
        self._symbolic = symbolic

    def _sizes_to_vary(self, family: Family, arguments: Survey) -> set[int]:
        flags = [*self._symbolic, *[True] * len(arguments.numbers)]
        return {position for position, flag in enumerate(flags) if flag}


def _holds_python_float(node: Node) -> bool:
    """Dynamo passes a float that may change as a tensor, and takes its `item()`."""
    is_scalar = example(node).dtype == torch.float64 and not example(node).ndim
    return is_scalar and all(user.target == "item" for user in node.users)
