"""Ops that opweld lacks: PyTorch runs them, and differentiates them, from inside our graph."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opweld.errors import Unsupported
from opweld.ir.dtypes import BOOL, FLOATS, INT64
from opweld.ir.graph import Node, Type, Value, as_tuple
from opweld.ir.sizes import Poly, Size
from opweld.ir.source import current_source
from opweld.ops.control.opaque import Opaque
from opweld.ops.primitives.sources import as_size
from opweld.ops.primitives.views import narrow, reshape
from opweld.pytorch.aten.scalars import SCALAR_DTYPES, SYMBOLIC, Symbols, as_scalar
from opweld.pytorch.dtypes import from_torch, is_supported, to_numpy, to_tensor
from opweld.pytorch.private import pytree

# From tensors to tensors, in ops that PyTorch can differentiate.
Function = Callable[..., Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Carried:
    """A tensor of a dtype that opweld lacks, held without loss in one that it has.

    A complex tensor has a last axis of two reals.
    """

    value: Value
    dtype: torch.dtype


def carrier(dtype: torch.dtype) -> torch.dtype:
    if is_supported(dtype):
        return dtype
    if dtype.is_complex:
        return dtype.to_real()
    return torch.float32 if dtype.is_floating_point else torch.int64


def pack(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in its `carrier` dtype."""
    if tensor.is_complex():
        return torch.stack([tensor.real, tensor.imag], -1)
    return tensor.to(carrier(tensor.dtype))


def unpack(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype:
        return tensor
    return torch.complex(*tensor.unbind(-1)) if dtype.is_complex else tensor.to(dtype)


def call_pytorch(
    label: str,
    target: Callable[..., Any],
    arguments: tuple[Sequence[Any], dict[str, Any]],
    traced_arguments: tuple[Sequence[Any], dict[str, Any]],
    traced_result: Any,
    symbols: Symbols,
    random_key: Value | None,
) -> Any:
    """`target` on our values, with a result laid out like `traced_result`.

    `traced_arguments` has the structure of `arguments`, and tells tensors from numbers.
    """
    leaves, structure = pytree.tree_flatten(arguments)
    traced_leaves = pytree.tree_leaves(traced_arguments)
    slots = [i for i, x in enumerate(leaves) if isinstance(x, Value | Carried | Poly)]
    inputs = [_as_input(leaves[i], traced_leaves[i]) for i in slots]
    # The callback outlives the trace, so it keeps no fake tensor and no part of the graph.
    dtypes = [getattr(traced_leaves[i], "dtype", None) for i in slots]
    # Arrays come and go through the host, but the op runs where the model would run it.
    places = [getattr(traced_leaves[i], "device", None) for i in slots]
    constants = [None if i in slots else x for i, x in enumerate(leaves)]
    results, result_structure = pytree.tree_flatten(traced_result)
    kept = [i for i, x in enumerate(results) if isinstance(x, (torch.Tensor, *SYMBOLIC))]
    scalar_dtypes = [SCALAR_DTYPES.get(type(results[i])) for i in kept]
    traced_dtypes = {i: results[i].dtype for i in kept if isinstance(results[i], torch.Tensor)}
    draws, source = random_key is not None, current_source()
    cards = {x.device for x in (*traced_leaves, *results) if getattr(x, "is_cuda", False)}

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        filled = list(constants)
        for slot, tensor, dtype, place in zip(slots, tensors, dtypes, places, strict=False):
            filled[slot] = tensor.item() if dtype is None else unpack(tensor, dtype).to(place)
        args, kwargs = pytree.tree_unflatten(filled, structure)
        with _seeded(int(tensors[-1]), cards) if draws else contextlib.nullcontext():
            found = pytree.tree_leaves(target(*args, **kwargs))
        for at, dtype in traced_dtypes.items():
            if isinstance(found[at], torch.Tensor) and found[at].dtype != dtype:
                message = f"{label} gives {found[at].dtype} where its fake kernel gives {dtype}"
                raise Unsupported(f"{message}; call it outside the compiled function", source)
        pairs = zip(kept, scalar_dtypes, strict=True)
        packed = [pack(torch.as_tensor(found[i], dtype=d)).cpu() for i, d in pairs]
        return packed or [torch.tensor(True)]

    if random_key is not None:
        inputs.append(random_key)
    if not kept:
        symbols.keep(*_opaque(label, function, inputs, [Type((), BOOL)]))
        return traced_result
    types = _result_types(label, function, inputs, [results[i] for i in kept], symbols)
    for i, value in zip(kept, _opaque(label, function, inputs, types), strict=True):
        dtype = getattr(results[i], "dtype", torch.bool)
        results[i] = value if is_supported(dtype) else Carried(value, dtype)
    return pytree.tree_unflatten(results, result_structure)


def _as_input(x: Value | Carried | Poly, traced: Any) -> Value:
    if isinstance(x, Carried):
        return x.value
    return x if isinstance(x, Value) and isinstance(traced, torch.Tensor) else as_scalar(x)


def _result_types(
    label: str, function: Function, inputs: list[Value], traced: list[Any], symbols: Symbols
) -> list[Type]:
    """Where a shape depends on data, a first run of the op measures it."""

    def measured(result: int, axis: int) -> Size:
        count = sum(ranks)
        (extents,) = _opaque(label, measure, inputs, [Type((count,), INT64)])
        return as_size(reshape(narrow(extents, 0, sum(ranks[:result]) + axis, 1), ()))

    def measure(*tensors: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(function(*tensors), ranks, strict=True)
        return [torch.tensor([n for x, rank in pairs for n in x.shape[:rank]])]

    ranks, types = [getattr(x, "ndim", 0) for x in traced], []
    for result, x in enumerate(traced):
        if not isinstance(x, torch.Tensor):
            types.append(Type((), from_torch(SCALAR_DTYPES[type(x)])))
            continue
        if x.layout != torch.strided or x.is_quantized:
            message = f"{label} must give a dense tensor; call it outside the compiled function"
            raise Unsupported(message, current_source())
        shape = []
        for axis, size in enumerate(x.shape):
            if symbols.is_new(size):
                symbols.bind(size, measured(result, axis))
            shape.append(measured(result, axis) if symbols.is_new(size) else symbols.size(size))
        types.append(Type((*shape, *[2] * x.is_complex()), from_torch(carrier(x.dtype))))
    return types


@contextlib.contextmanager
def _seeded(key: int, cards: Collection[torch.device]) -> Iterator[None]:
    """Gives backward's run of a random op the draw that forward's had."""
    with torch.random.fork_rng(devices=cards):
        torch.default_generator.manual_seed(key)
        for card in cards:
            torch.cuda.default_generators[card.index].manual_seed(key)
        yield


def _opaque(
    label: str, function: Function, inputs: Sequence[Value], types: Sequence[Type]
) -> tuple[Value, ...]:
    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = function(*(to_tensor(np.asarray(x, order="C")) for x in arrays))
            return [to_numpy(x.clone(memory_format=torch.contiguous_format)) for x in results]

    def backward(node: Node, *grads: Value | None) -> list[Value | None]:
        # One node for each input: those that nobody needs are dropped, and PyTorch refuses
        # to differentiate some ops with respect to some of their inputs.
        used = [i for i, grad in enumerate(grads) if grad is not None]
        operands = [*node.inputs, *(grad for grad in grads if grad is not None)]
        return [
            _opaque(label, _pullback(function, position, used), operands, [x.type])[0]
            if x.dtype in FLOATS
            else None
            for position, x in enumerate(node.inputs)
        ]

    return as_tuple(Opaque(label, tuple(types), run, backward)(*inputs))


def _pullback(function: Function, position: int, used: Sequence[int]) -> Function:
    """From the inputs, then the gradients of the `used` outputs, to one input's gradient."""

    def gradient(*tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs, grads = list(tensors[: -len(used)]), tensors[-len(used) :]
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            x = inputs[position]
            x = inputs[position] = x if x.requires_grad else x.detach().requires_grad_()
            outputs = function(*inputs)
            seeds = [(outputs[i], g) for i, g in zip(used, grads, strict=True)]
            seeds = [(y, g) for y, g in seeds if y.requires_grad]
            if not seeds:
                return [torch.zeros_like(x)]
            ends, incoming = zip(*seeds, strict=True)
            found = torch.autograd.grad(
                ends, x, incoming, create_graph=again, materialize_grads=True
            )
        return [found[0].to_dense()]

    return gradient
