"""Turns a functional graph of ATen ops into our graph."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opweld.errors import InternalError, InvalidArgument, Unsupported
from opweld.ir.dtypes import DType
from opweld.ir.graph import Type, Value
from opweld.ir.sizes import Shape, Size
from opweld.ir.source import at_source, current_source
from opweld.ops.primitives.pointwise import stop_gradient
from opweld.ops.primitives.sources import constant
from opweld.ops.primitives.views import reshape, transpose
from opweld.pytorch.aten.scalars import SYMBOLIC, Symbols, calculate
from opweld.pytorch.aten.table import Decline, Lowering, find_lowering
from opweld.pytorch.capture import claims
from opweld.pytorch.capture.fallback import Carried, call_pytorch, pack
from opweld.pytorch.capture.regions import MARKERS, Regions
from opweld.pytorch.capture.user_lines import line_of
from opweld.pytorch.dtypes import from_torch, is_supported, to_numpy
from opweld.pytorch.private import OpOverload, pytree

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")


def import_graph(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    symbols: Mapping[sympy.Symbol, Size],
    *,
    seed: Value,
    strict: bool,
) -> tuple[list[Any], Value | None]:
    """The graph's flat outputs, given a value, size or constant for each placeholder, and a value
    that must be computed for the graph's assertions to be checked.

    Random ops draw from `seed`, an int64 scalar. An op that opweld lacks is left to PyTorch, or
    with `strict` raises. A tensor of a dtype that opweld lacks is a `Carried`.
    """
    known = {**symbols, **claims.known_sizes(module.graph)}
    return _Importer(module, Symbols(known), seed, strict).run(inputs)


def _traced(argument: Any) -> Any:
    """What PyTorch computed while tracing, for the nodes in an argument: fake tensors, symbols."""
    return _map_nodes(argument, lambda node: node.meta.get("val"))


def _map_nodes(argument: Any, function: Callable[[torch.fx.Node], Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_map_nodes(x, function) for x in argument]
    if isinstance(argument, dict):
        return {name: _map_nodes(x, function) for name, x in argument.items()}
    return function(argument) if isinstance(argument, torch.fx.Node) else argument


@functools.cache
def _wants_site(lowering: Lowering) -> bool:
    return "site" in inspect.signature(lowering).parameters


class _Importer:
    def __init__(
        self, module: torch.fx.GraphModule, symbols: Symbols, seed: Value, strict: bool
    ) -> None:
        self.module, self.symbols, self.strict = module, symbols, strict
        self.results: dict[torch.fx.Node, Any] = {}
        self.regions = Regions(self.results, symbols, seed)

    def run(self, inputs: Sequence[Any]) -> tuple[list[Any], Value | None]:
        graph, caller = self.module.graph, current_source()
        self.results.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            with at_source(line_of(node) or caller):
                if node.op == "get_attr":
                    self.results[node] = self.attribute(node.target)
                elif _only_checks_offset(node):
                    self.results[node] = 0
                elif node.op == "call_function":
                    self.results[node] = self.conform(node, self.call(node), _traced(node))
        return pytree.tree_leaves(self.fetch(graph.output_node().args[0])), self.symbols.passed

    def fetch(self, argument: Any) -> Any:
        return _map_nodes(argument, self.results.__getitem__)

    def attribute(self, path: str) -> Any:
        found = operator.attrgetter(path)(self.module)
        if not isinstance(found, torch.Tensor):
            return found
        value = constant(to_numpy(pack(found)))
        return value if is_supported(found.dtype) else Carried(value, found.dtype)

    def call(self, node: torch.fx.Node) -> Any:
        name = getattr(node.target, "__name__", str(node.target))
        if node.target is operator.getitem:
            return operator.getitem(*self.fetch(node.args))
        if node.target is claims.check:
            return claims.require(node, self.fetch(node.args), self.symbols)
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            return None  # Tracing has checked it, and dtypes are the same in every call.
        if marker := MARKERS.get(str(node.target)):
            return getattr(self.regions, marker)(node, *self.fetch(node.args))
        if not isinstance(node.target, OpOverload):
            if not isinstance(_traced(node), (int, float, *SYMBOLIC)):
                message = f"{name} cannot be compiled; call it outside the compiled function"
                raise Unsupported(message, current_source())
            return calculate(name, self.fetch(node.args))
        if lowering := find_lowering(node.target):
            try:
                return self.lower(node, lowering)
            except Decline:
                pass
        if node.target._schema.is_mutable:
            message = f"{node.target} changes its arguments; use a form that returns its result"
            raise Unsupported(message, current_source())
        draws = torch.Tag.nondeterministic_seeded in node.target.tags
        return self.fall_back(node, str(node.target), node.target, draws or not _is_aten(node))

    def lower(self, node: torch.fx.Node, lowering: Lowering) -> Any:
        for x in pytree.tree_leaves(_traced([node, node.args, node.kwargs])):
            dtype = x.dtype if isinstance(x, torch.Tensor) else x
            if isinstance(x, complex) or isinstance(dtype, torch.dtype) and not is_supported(dtype):
                raise Decline
        args, kwargs = self.arguments(node)
        if _wants_site(lowering):
            kwargs["site"] = _Site(self, node)
        try:
            return lowering(*args, **kwargs)
        except InvalidArgument:
            return lowering(*self.with_equal_sizes_merged(node, args), **kwargs)

    def arguments(self, node: torch.fx.Node) -> tuple[list[Any], dict[str, Any]]:
        """The arguments in the form that `aten.table` describes."""
        args, kwargs = [], {}
        for position, parameter in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
            given = node.args[position] if position < len(node.args) else parameter.default_value
            given = node.kwargs.get(parameter.name, given)
            if "int" in str(parameter.type):
                found = _map_nodes(given, self.size)
            else:
                found = self.fetch(given)
            if isinstance(found, torch.dtype) and is_supported(found):
                found = from_torch(found)
            if not parameter.kwarg_only:
                args.append(found)
            elif parameter.name in node.kwargs and parameter.name not in _PLACEMENT:
                kwargs[parameter.name] = found
        return args, kwargs

    def size(self, node: torch.fx.Node) -> Size:
        found = self.results[node]
        return self.symbols.size(_traced(node)) if isinstance(found, Value) else found

    def with_equal_sizes_merged(self, node: torch.fx.Node, args: list[Any]) -> list[Any]:
        """Restates sizes that are equal only by one of PyTorch's guards, as `n // 2 * 2 == n`."""
        tensors = [x for x in pytree.tree_leaves(_traced([node, node.args])) if torch.is_tensor(x)]
        traced = [n for x in tensors for n in x.shape if not self.symbols.is_new(n)]
        merged = {
            self.symbols.size(n): self.symbols.size(first)
            for n in traced
            for first in [next(m for m in traced if statically_known_true(m == n))]
        }

        def restate(x: Value) -> Value:
            for axis, size in enumerate(x.shape):
                if merged.get(size, size) != size:
                    x = self.symbols.resize(x, axis, merged[size])
            return x

        return pytree.tree_map_only(Value, restate, args)

    def fall_back(
        self, node: torch.fx.Node, label: str, target: Callable[..., Any], draws: bool
    ) -> Any:
        if self.strict:
            message = (
                f"{label} has no native form for these arguments; "
                "with Options(strict=False), PyTorch runs it"
            )
            raise Unsupported(message, current_source())
        both = [node.args, node.kwargs]
        key = self.regions.random_key() if draws else None
        return call_pytorch(
            label, target, self.fetch(both), _traced(both), _used_results(node), self.symbols, key
        )

    def conform(self, node: torch.fx.Node, result: Any, traced: Any) -> Any:
        """Checks a result against PyTorch's trace, and learns the sizes that it introduces."""
        if isinstance(traced, list | tuple):
            return [self.conform(node, *pair) for pair in zip(result, traced, strict=True)]
        if isinstance(traced, SYMBOLIC) and self.symbols.is_new(traced):
            self.symbols.bind(traced, result)
        if not isinstance(traced, torch.Tensor) or not isinstance(result, Value):
            return result
        pairs = list(zip(result.shape, traced.shape, strict=False))
        differs = any(type(a) is type(b) is int and a != b for a, b in pairs)
        if differs or result.ndim != traced.ndim or result.dtype != from_torch(traced.dtype):
            wanted = f"{traced.dtype}{list(traced.shape)}"
            raise InternalError(f"{node.target} gave {result.type} where PyTorch gives {wanted}")
        for axis, (ours, theirs) in enumerate(pairs):
            if self.symbols.is_new(theirs):
                self.symbols.bind(theirs, ours)
            elif ours != (size := self.symbols.size(theirs)):
                result = self.symbols.resize(result, axis, size)
        return result


def _used_results(node: torch.fx.Node) -> Any:
    """The traced result with None for unused tensors, whose traced shapes may be untrue."""
    traced = _traced(node)
    if not isinstance(traced, tuple | list) or any(
        x.target is not operator.getitem for x in node.users
    ):
        return traced
    used = {x.args[1] for x in node.users}
    return [None if torch.is_tensor(x) and i not in used else x for i, x in enumerate(traced)]


def _only_checks_offset(node: torch.fx.Node) -> bool:
    """A view at an `item()` gets an unknown storage offset, which the trace compares with 0."""
    is_offset = node.target is torch.ops.aten.sym_storage_offset.default
    return is_offset and all(x.target is operator.ge and x.args == (node, 0) for x in node.users)


def _is_aten(node: torch.fx.Node) -> bool:
    """A custom op may draw random numbers without saying so."""
    return getattr(node.target, "namespace", None) == "aten"


@dataclass(frozen=True)
class _Site:
    importer: _Importer
    node: torch.fx.Node

    @property
    def dtype(self) -> DType:
        return from_torch(pytree.tree_leaves(_traced(self.node))[0].dtype)

    @property
    def dtypes(self) -> list[DType]:
        return [from_torch(x.dtype) for x in pytree.tree_leaves(_traced(self.node))]

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    @functools.cached_property
    def types(self) -> list[Type]:
        size, results = self.importer.symbols.size, pytree.tree_leaves(_traced(self.node))
        return [Type(tuple(map(size, x.shape)), from_torch(x.dtype)) for x in results]

    @property
    def common_dtype(self) -> DType:
        def stand_in(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype)
            return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(x), x)

        return from_torch(torch.result_type(*map(stand_in, _traced(self.node.args[:2]))))

    def random_key(self) -> Value:
        return self.importer.regions.random_key()

    def require(self, condition: Any, message: str) -> None:
        self.importer.symbols.require(condition, message)

    def resize(self, x: Value, axis: int, size: Size) -> Value:
        return self.importer.symbols.resize(x, axis, size)

    def strides(self) -> tuple[Shape, Size]:
        traced, size = _traced(self.node.args[0]), self.importer.symbols.size
        return tuple(map(size, traced.stride())), size(traced.storage_offset())

    def storage(self) -> tuple[Value, Size]:
        chain: list[Any] = [self.node.args[0]]
        while getattr(chain[-1].target, "is_view", False) or _is_piece_of_view(chain[-1]):
            chain.append(chain[-1].args[0])
        view, base = _traced(chain[0]), _traced(chain[-1])
        order = base.dim_order()
        if base.dtype != view.dtype or not base.permute(order).is_contiguous():
            message = f"{self.node.target} needs memory without gaps; call contiguous() first"
            raise Unsupported(message, current_source())
        flat = reshape(transpose(self.importer.results[chain[-1]], order), (-1,))
        if any(node.target is torch.ops.aten.detach.default for node in chain):
            flat = stop_gradient(flat)
        return flat, self.importer.symbols.size(base.storage_offset())


def _is_piece_of_view(node: Any) -> bool:
    return node.target is operator.getitem and getattr(node.args[0].target, "is_view", False)
