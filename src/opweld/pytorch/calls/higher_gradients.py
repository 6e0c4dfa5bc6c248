"""Gradients that autograd can go back through, to any order."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.graph import Graph, Type, Value
from opweld.ir.interning import cached
from opweld.ir.sizes import Symbol, estimate
from opweld.ir.source import current_source
from opweld.options import Options
from opweld.pytorch import private
from opweld.pytorch.aten.scalars import Symbols, depends_on_data
from opweld.pytorch.calls.launch import Launcher
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.decomposition import to_prim


class Differentiable:
    """A graph on tensors. Its backward computes all that it needs from the inputs."""

    def __init__(
        self, graph: Graph, symbols: Sequence[Symbol], options: Options, device: str
    ) -> None:
        self._device = device
        self._graph, self._symbols, self._options = graph, symbols, options
        self._pullbacks: dict[Any, _Pullback] = {}

    def run(self, tensors: Mapping[int, Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        """The outputs. `tensors` gives inputs by position, and may lack those that are unused."""
        if not self._used <= tensors.keys():
            message = "this gradient of a gradient needs an input that the first one does not"
            raise Unsupported(f"{message}; keep that part in PyTorch", current_source())
        dense = {i: x.resolve_neg().contiguous() for i, x in tensors.items()}
        addresses = [
            self._launcher.address_of(dense[i]) if i in dense else 0
            for i in range(len(self._graph.inputs))
        ]
        return self._launcher.run(addresses, sizes)

    def pull(
        self,
        tensors: Mapping[int, Tensor],
        grads: Mapping[int, Tensor],
        targets: Sequence[int],
        sizes: tuple[int, ...],
    ) -> dict[int, Tensor]:
        """The gradient of each input in `targets` that the `grads` of some outputs reach."""
        key = tuple(grads), tuple(targets)
        if key not in self._pullbacks:
            self._pullbacks[key] = _Pullback(self._graph, *key)
        pullback = self._pullbacks[key]
        if not pullback.reached:
            return {}
        if pullback.function is None:
            symbols = [*self._symbols, *pullback.symbols]
            pullback.function = Differentiable(pullback.graph, symbols, self._options, self._device)
        given = {**tensors, **dict(enumerate(grads.values(), start=len(self._graph.inputs)))}
        sizes = (*sizes, *(grads[position].shape[axis] for position, axis in pullback.measured))
        results = _Call.apply(pullback.function, list(given), sizes, *given.values())
        return dict(zip(pullback.reached, results, strict=True))

    @cached
    def _launcher(self) -> Launcher:
        return Launcher(self._graph, self._options, self._symbols, (), device=self._device)

    @cached
    def _used(self) -> set[int]:
        lowest = to_prim(self._graph)
        read = {*lowest.outputs, *(x for node in lowest.nodes for x in node.inputs)}
        return {position for position, x in enumerate(lowest.inputs) if x in read}


class _Pullback:
    """`graph` takes the inputs of another, then the gradients of its `used` outputs.

    An axis of a gradient whose size depends on data is one of `symbols`, and is in `measured`.
    """

    def __init__(self, forward: Graph, used: Sequence[int], targets: Sequence[int]) -> None:
        self.function: Differentiable | None = None
        self.symbols: list[Symbol] = []
        self.measured: list[tuple[int, int]] = []
        outputs = [forward.outputs[position] for position in used]
        received = [self._receive(*pair) for pair in zip(used, outputs, strict=True)]
        seeds = zip(outputs, (seed for _, seed in received), strict=True)
        found = backpropagate(seeds, [forward.inputs[position] for position in targets])
        self.reached = [i for i, grad in zip(targets, found, strict=True) if grad is not None]
        inputs = (*forward.inputs, *(x for x, _ in received))
        self.graph = Graph(inputs, tuple(grad for grad in found if grad is not None))

    def _receive(self, position: int, output: Value) -> tuple[Value, Value]:
        shape = list(output.shape)
        axes = [axis for axis, size in enumerate(shape) if depends_on_data(size)]
        for axis in axes:
            self.symbols.append(Symbol(f"g{position}_{axis}", estimate(shape[axis]), 0))
            self.measured.append((position, axis))
            shape[axis] = self.symbols[-1].size
        seed = stored = Value(Type(tuple(shape), output.dtype))
        for axis in axes:
            seed = Symbols({}).resize(seed, axis, output.shape[axis])
        return stored, seed


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: Any, positions: Any, sizes: Any, *tensors: Tensor) -> Any:
        context.function, context.positions, context.sizes = function, positions, sizes
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        return tuple(function.run(dict(zip(positions, tensors, strict=True)), sizes))

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> Any:
        tensors = dict(zip(context.positions, context.saved_tensors, strict=True))
        targets = [position for position, x in tensors.items() if x.requires_grad]
        incoming = {position: grad for position, grad in enumerate(grads) if grad is not None}
        found = context.function.pull(tensors, incoming, targets, context.sizes)
        return None, None, None, *map(found.get, tensors)


class Held:
    """Inputs that only `create_graph` needs. Until then, the caller is free to change them.

    Those that the call itself `overwrites` are copied.
    """

    def __init__(self, tensors: Mapping[int, Tensor], overwrites: Collection[int]) -> None:
        self._tensors = {
            position: x.clone() if position in overwrites else _alias(x)
            for position, x in tensors.items()
        }
        self._versions = list(map(_version, self._tensors.values()))

    def tensors(self) -> dict[int, Tensor]:
        if list(map(_version, self._tensors.values())) != self._versions:
            raise InvalidArgument(
                "create_graph=True needs the arguments and weights of a compiled call, "
                "and one has been changed in place since; change a clone",
                current_source(),
            )
        return self._tensors


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return grad


def _alias(x: Tensor) -> Tensor:
    """Holding `x` itself would make a cycle that nothing frees, after `x += model(x)`."""
    if not x.requires_grad:
        return x.detach()
    return x if x.is_leaf else _Alias.apply(x)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


private.hide_from_dynamo(_Call.backward)
