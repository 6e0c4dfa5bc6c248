"""Exports functions of `opweld.ops` as PyTorch custom ops."""

import functools
import inspect
import json
import math
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opweld.errors import Error, Unsupported
from opweld.ir import sizes
from opweld.ir.graph import Graph, Type, Value, reject
from opweld.ir.sizes import Atom, Binary, Size
from opweld.ir.spec import leaves_of
from opweld.ops.nn import norms
from opweld.pytorch import placement
from opweld.pytorch.aten.table import lowers
from opweld.pytorch.dtypes import from_torch, to_numpy, to_tensor, to_torch
from opweld.runtime.backends import CPU
from opweld.runtime.building import build
from opweld.runtime.functions import CompiledGraph
from opweld.transforms.tracing import graph_of, vjp

# Each exported op as a function from its arguments, all by position, to a list of values.
_FUNCTIONS: dict[str, Callable[..., list[Value]]] = {}
# Stands for a tensor in the JSON list of a call's arguments.
_TENSOR: dict[str, Any] = {}
_SETTINGS = (bool, int, float, str)


def export_op(name: str, function: Callable[..., Any], *, outputs: int = 1) -> Any:
    """Registers a function of values as `torch.ops.<namespace>.<op>`, given "namespace::op".

    The op has gradients of any order, works under torch.jit.script and torch.compile, and fuses
    inside a model that opweld compiles. A parameter is a tensor unless its annotation, or else its
    default, is a bool, an int, a float or a str. `outputs` is how many tensors it returns.
    """
    if not isinstance(name, str) or [x.isidentifier() for x in name.split("::")] != [True, True]:
        reject("export_op", 'a name such as "namespace::op"', repr(name))
    if name in _FUNCTIONS:
        reject("export_op", "a new name", f"{name!r}, which is taken")
    parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    returns = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    schema = f"({', '.join(map(_declaration, parameters))}) -> {returns}"

    def on_values(*arguments: Any) -> list[Value]:
        given = [*arguments, *(p.default for p in parameters[len(arguments) :])]
        pairs = list(zip(parameters, given, strict=True))
        keywords = {p.name: x for p, x in pairs if p.kind == p.KEYWORD_ONLY}
        results = leaves_of(function(*given[: len(given) - len(keywords)], **keywords))
        if len(results) != outputs:
            reject(name, f"{outputs} results, as `outputs` says", len(results))
        return results

    def entry(run: Callable[..., list[Any]]) -> Callable[..., Any]:
        return lambda *arguments: _unpack(run(name, 0, *_split(arguments)))

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        # Inside a model that opweld compiles, our autodiff takes the place of `backward`.
        ctx.has_native_gradient = True
        _remember(ctx, name, 0, *_split(inputs), leaves_of(output))

    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        found = iter(_pull(ctx, grads))
        return tuple(next(found) if x == _TENSOR else None for x in json.loads(ctx.arguments))

    op = torch.library.custom_op(name, entry(_run), mutates_args=(), schema=schema)
    op.register_fake(entry(_run_fake))
    op.register_autograd(backward, setup_context=remember)
    _FUNCTIONS[name] = on_values
    lowers(name)(lambda *arguments: _unpack(on_values(*arguments)))
    return functools.reduce(getattr, name.split("::"), torch.ops)


def _declaration(parameter: inspect.Parameter) -> str:
    """The parameter in PyTorch's schema language."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        reject("export_op", "a function whose parameters each have a name", parameter)
    annotation, default = parameter.annotation, parameter.default
    if annotation is parameter.empty:
        annotation = type(default) if isinstance(default, _SETTINGS) else Value
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    settings = [kind.__name__ for kind in kinds if kind in _SETTINGS]
    takes_tensor = Value in kinds and not isinstance(default, _SETTINGS)
    if not takes_tensor and not settings:
        reject("export_op", "parameters that are tensors, numbers or strings", parameter)
    kind = "Tensor" if takes_tensor else settings[-1]
    optional = "?" if type(None) in kinds or default is None else ""
    written = json.dumps(default) if isinstance(default, str) else repr(default)
    return f"{kind}{optional} {parameter.name}{'' if default is parameter.empty else f'={written}'}"


def _split(arguments: Sequence[Any]) -> tuple[str, list[torch.Tensor]]:
    """A call's arguments as JSON, and the tensors among them."""
    marked = [_TENSOR if isinstance(x, torch.Tensor) else x for x in arguments]
    return json.dumps(marked), [x for x in arguments if isinstance(x, torch.Tensor)]


def _unpack(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _graph(name: str, order: int, arguments: str, input_types: Sequence[Type]) -> Graph:
    """The op's graph after `order` uses of `vjp`, for inputs of these types."""
    remaining = iter(input_types)
    given = [Value(next(remaining)) if x == _TENSOR else x for x in json.loads(arguments)]
    graph = graph_of([x for x in given if isinstance(x, Value)], _FUNCTIONS[name](*given))
    for _ in range(order):
        graph = vjp(graph)
    return graph


@functools.lru_cache(maxsize=512)
def _compiled(name: str, order: int, arguments: str, device: str, *types: Type) -> CompiledGraph:
    return build(_graph(name, order, arguments, types), device=device)


def _run(name: str, order: int, arguments: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    device = placement.common_device(tensors)
    input_types = (Type(tuple(x.shape), from_torch(x.dtype)) for x in tensors)
    run = _compiled(name, order, arguments, device, *input_types)
    if device != CPU:
        return list(run(*(x.to(placement.memory_of(device)) for x in tensors)))
    return list(map(to_tensor, run(*map(to_numpy, tensors))))


def _run_fake(
    name: str, order: int, arguments: str, tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Empty results of the right types, for tensors whose sizes may be PyTorch's symbols."""
    theirs: dict[Atom, Any] = {}

    def as_symbol(size: Any) -> Size:
        if isinstance(size, int):
            return size
        symbol = sizes.symbol(str(size))
        theirs[symbol.atoms[0]] = size
        return symbol

    def graph_with(convert: Callable[[Any], Size]) -> Graph:
        found = [Type(tuple(map(convert, x.shape)), from_torch(x.dtype)) for x in tensors]
        return _graph(name, order, arguments, found)

    try:
        graph = graph_with(as_symbol)
    except Error:
        # The op needs sizes to be equal that PyTorch holds apart, so fix them for this trace.
        graph = graph_with(int)
    return [
        tensors[0].new_empty([_their_size(n, theirs) for n in y.shape], dtype=to_torch(y.dtype))
        for y in graph.outputs
    ]


def _their_size(size: Size, theirs: dict[Atom, Any]) -> Any:
    def factor(atom: Atom) -> Any:
        if isinstance(atom, Binary):
            functions: Any = {"min": torch.sym_min, "max": torch.sym_max}
            function = functions.get(atom.function, lambda a, b: a // b)
            return function(_their_size(atom.left, theirs), _their_size(atom.right, theirs))
        if atom not in theirs:
            raise Unsupported("an exported op cannot return a size that depends on data")
        return theirs[atom]

    return sum(scale * math.prod(map(factor, atoms)) for atoms, scale in sizes.terms(size).items())


def _remember(
    ctx: Any, name: str, order: int, arguments: str, tensors: Sequence[Any], results: Sequence[Any]
) -> None:
    ctx.op, ctx.order, ctx.arguments = name, order, arguments
    ctx.results = [(y.shape, y.dtype) for y in results]
    ctx.save_for_backward(*tensors)


def _pull(ctx: Any, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """A gradient, or None, for each tensor that `_remember` saved."""
    tensors = ctx.saved_tensors
    seeds = [
        tensors[0].new_zeros(shape, dtype=dtype) if grad is None else grad
        for grad, (shape, dtype) in zip(grads, ctx.results, strict=True)
    ]
    found = iter(_gradient(ctx.op, ctx.order + 1, ctx.arguments, [*tensors, *seeds]))
    return [next(found) if x.is_floating_point() else None for x in tensors]


# One op serves as the backward of every exported op, and of itself.
_gradient = torch.library.custom_op("opweld::gradient", _run, mutates_args=())
_gradient.register_fake(_run_fake)
_gradient.register_autograd(
    lambda ctx, grads: (None, None, None, _pull(ctx, grads)),
    setup_context=lambda ctx, inputs, output: _remember(ctx, *inputs, output),  # type: ignore[call-arg]
)


def _layer_norm(
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    axis: int = -1,
    eps: float = 1e-5,
) -> tuple[Value, Value, Value]:
    result = norms.layer_norm(x, weight, bias, axis=axis, eps=eps)
    return result.output, result.mean, result.std


export_op("opweld::layer_norm", _layer_norm, outputs=3)
