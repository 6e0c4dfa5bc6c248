"""Turns the versions of a compiled model into the contents of an archive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from opweld.errors import Error, Refused, Unsupported
from opweld.ir import sizes
from opweld.ir.graph import Form, Graph, Node, Type, Value
from opweld.ir.sizes import Size, Symbol
from opweld.ir.source import Source, current_source
from opweld.ops.control.custom import Custom
from opweld.ops.control.nested import Nesting
from opweld.ops.primitives.pointwise import as_value, where
from opweld.ops.primitives.views import narrow
from opweld.pytorch.calls import versions
from opweld.pytorch.calls.runnable import Runnable
from opweld.pytorch.calls.versions import Binding
from opweld.pytorch.capture.forward import Capture, describe
from opweld.pytorch.dtypes import from_torch, is_supported, to_numpy
from opweld.pytorch.layouts import Layout, layout_of
from opweld.runtime.archives.contents import Contents, Plain, Version
from opweld.transforms.decomposition import decompose
from opweld.transforms.rewriting import replay, rewrite
from opweld.transforms.serialization import op_classes, to_json
from opweld.transforms.tracing import graph_of


def refuse(reason: str, source: Source | None = None) -> NoReturn:
    raise Unsupported(f"the step cannot be saved: {reason}", source or current_source())


@dataclass(frozen=True)
class Part:
    """A version to save, with the tensors that follow its arguments, as they are now.

    `numbers` has the values that its varying integers, then its floats, are fixed at.
    """

    version: versions.Version
    runnable: Runnable
    tensors: list[Tensor]
    numbers: tuple[list[int], list[float]]


def parts_for(function: Any, latest: Binding, known: Sequence[versions.Version]) -> list[Part]:
    """The versions that fit the model as it is, and arguments like the last.

    A training step is saved in the mode in which it last ran, as validation often comes between.
    """
    last = latest.version
    if last.draws:
        refuse("it draws from a generator of Python or NumPy; use torch.rand")
    parts: list[Part] = []
    switched = _changes(function, last)[1] if last.capture.loss is not None else []
    if any(name != "training" for _, name in switched):
        switched = []
    for version in known:
        is_alike = version.form == last.form and version.mode == last.mode
        is_alike = (
            is_alike and _dtypes(version) == _dtypes(last) and version.decisions == last.decisions
        )
        # An archive takes dense arrays, so the strides of a version's arguments do not matter.
        if (
            version is last
            or is_alike
            and not any(x.repeated for x in version.layouts[: last.capture.count])
        ):
            runnable = latest.runnable if version is last else [*version.runnables.values()][-1]
            parts += filter(None, [_part(function, version, runnable, switched)])
    if all(part.version is not last for part in parts):
        refuse("the model has changed since its last call; call it again")
    return parts


def _dtypes(version: versions.Version) -> list[Any]:
    return [(len(x[0]), x[2]) for x in version.described[: version.capture.count]]


def _changes(function: Any, version: versions.Version) -> tuple[dict[int, Any], list[Any]]:
    values, changed = version.guard.compare(function)
    return values, [(place.path, place.label) for place, _ in changed]


def _part(
    function: Any, version: versions.Version, runnable: Runnable, allowed: list[Any]
) -> Part | None:
    values, changed = _changes(function, version)
    count, (integers, floats) = version.capture.count, version.latest_numbers
    end = len(version.places) - len(floats)
    tensors: list[Any] = [values.get(place.number) for place in version.places[count:end]]
    if changed != allowed or list(map(describe, tensors)) != version.described[count:end]:
        return None
    if any(position >= count for position in version.sized):
        refuse("a tensor that the model holds changes its size")
    integers = [
        values.get(x.number, n) for (x, _), n in zip(version.integers, integers, strict=True)
    ]
    floats = [values.get(x.number, n) for x, n in zip(version.places[end:], floats, strict=True)]
    return Part(version, runnable, tensors, (integers, floats))


def contents_of(kind: str, model: Any, latest: Binding, parts: Sequence[Part]) -> Contents:
    form = latest.version.form
    for paths in form.tensors:
        if len(paths) > 1:
            refuse(f"its last call had one tensor as {' and '.join(paths)}; pass distinct ones")
    fixed = form.values | _numbers_in_arguments(latest.version)
    for path, value in fixed.items():
        if not isinstance(value, Plain):
            refuse(f"its argument {path} is a {type(value).__name__}, not a tensor, number or text")
    state = _State()
    # A version for fixed sizes adds nothing to a symbolic one that covers them.
    sizes_of = {id(part): part.runnable.capture.sizes for part in parts}
    symbolic = [x for x in sizes_of.values() if x.symbols]
    saved = [
        _version(part, state)
        for part in sorted(parts, key=lambda part: len(sizes_of[id(part)].symbols))
        if (own := sizes_of[id(part)]).symbols
        or all(not x.covers([*own.fixed.values()]) for x in symbolic)
    ]
    # So that the state goes back into a `state_dict`, it has every name, read or not.
    for name, tensor in (
        model.state_dict(keep_vars=True).items() if isinstance(model, nn.Module) else ()
    ):
        if name not in state.arrays and isinstance(tensor, Tensor) and is_supported(tensor.dtype):
            state.add_alias(tensor, name)
    names = [*form.names, *(path for path, *_ in form.unread)]
    return Contents(kind, form.parameters, names, fixed, saved, state.arrays, state.aliases)


def _numbers_in_arguments(version: versions.Version) -> dict[str, Any]:
    integers, floats = version.latest_numbers
    places = [
        *(x for x, _ in version.integers),
        *version.places[len(version.places) - len(floats) :],
    ]
    pairs = zip(places, [*integers, *floats], strict=True)
    found = {version.form.path_of(place): n for place, n in pairs if place.in_arguments}
    if found.keys() - version.form.values.keys():
        refuse("an integer inside one of its arguments varies; pass the tensors themselves")
    return found


class _State:
    """Gives each tensor one name, whichever versions read it."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.aliases: dict[str, str] = {}
        self._names: dict[Tensor, str] = {}

    def add_alias(self, tensor: Tensor, name: str) -> None:
        if (first := self.add(tensor, name)) != name:
            self.aliases[name] = first

    def add(self, tensor: Tensor, wanted: str) -> str:
        if tensor not in self._names:
            if not tensor.is_cpu:
                refuse(f"{wanted} is on {tensor.device}; move the model to the CPU and call it")
            name = wanted or "tensor"
            if name in self.arrays or name == "__metadata__":
                name = f"{name}#{len(self.arrays)}"
            self._names[tensor], self.arrays[name] = name, to_numpy(tensor)
        return self._names[tensor]


def _version(part: Part, state: _State) -> Version:
    """Every input becomes row-major, whatever the strides of the tensor that it was traced for."""
    runnable, tensors, form = part.runnable, part.tensors, part.version.form
    capture, count, (integers, floats) = runnable.capture, len(form.names), part.numbers
    _refuse_effects(runnable, form.names)
    end = len(capture.inputs) - len(floats)
    kept = [at for at in range(len(runnable.inputs)) if not end <= at < len(capture.inputs)]
    known_layouts = [x.layout for x in capture.inputs[:end]]
    layouts = dict(
        zip(kept, [*known_layouts, *map(layout_of, tensors[end - count :])], strict=True)
    )
    pairs = zip(tensors, kept[count:], strict=True)
    names = [*form.names, *(state.add(tensor, runnable.inputs[at].name) for tensor, at in pairs)]
    offsets = (offset for _, offset in part.version.integers)
    fixed = capture.sizes.with_last_fixed([n + x for n, x in zip(integers, offsets, strict=True)])
    shapes = [*(x.value.shape for x in capture.inputs[:count]), *(tuple(x.shape) for x in tensors)]
    inputs = {
        at: Value(Type(shape, runnable.inputs[at].dtype).with_sizes(fixed), name=name)
        for at, shape, name in zip(kept, shapes, names, strict=True)
    }
    written = {at: layouts[at].load(value) for at, value in runnable.writes.items()}
    written |= {at: capture.changes[at].value for at in runnable.copied_back}
    new_state = {inputs[at].name: value for at, value in written.items()}
    results = {"result": _result(capture.result, capture.passed), "state": new_state}
    whole = graph_of([*runnable.inputs, capture.seed], results)
    stored = {runnable.inputs[at]: _in_memory(x, layouts[at]) for at, x in inputs.items()}
    stored |= {runnable.inputs[at]: as_value(np.array(x)) for at, x in enumerate(floats, end)}
    given = list(inputs.values())
    given[count:count] = [_unread(*x, number) for number, x in enumerate(form.unread)]
    given += [capture.seed] if runnable.random else []
    graph = Graph(tuple(given), replay(whole.outputs, stored, sizes=fixed), whole.structure)
    condition = _condition(capture, [x.shape for x in given[:count]], integers, part.version)
    return _serialized(graph, count + len(form.unread), condition, runnable.random)


def _unread(path: str, dtype: torch.dtype, ndim: int, number: int) -> Value:
    shape = tuple(Symbol(f"unread{number}_{axis}", 1, 1).size for axis in range(ndim))
    return Value(Type(shape, from_torch(dtype)), name=path)


def _serialized(graph: Graph, count: int, condition: str, random: bool) -> Version:
    known = op_classes()

    def open_unknown(node: Node) -> Value | Sequence[Value] | None:
        if node.op.form is Form.HOST and node.op.defines("decompose"):
            return node.op.decompose(*node.inputs)
        if isinstance(node.op, Nesting):
            refuse(f"an archive cannot hold the bodies of {node.op.title}", node.source)
        if node.op.form is Form.HOST:
            refuse(f"{node.op.title} has no native form, so it runs in Python", node.source)
        is_known = known.get(type(node.op).__name__) is type(node.op)
        return decompose(node) if isinstance(node.op, Custom) or not is_known else None

    text = to_json(rewrite(graph, open_unknown))
    try:
        # Reading it back now means that no file is written which would not load.
        return Version(text, count, condition, random)
    except (Error, Refused, ValueError) as error:
        refuse(str(getattr(error, "message", error)))


def _refuse_effects(runnable: Runnable, names: Sequence[str]) -> None:
    capture = runnable.capture
    if capture.assigns:
        refuse("the model assigns to an attribute; change a buffer in place instead")
    for position, name in enumerate(names):
        if position in capture.changes:
            refuse(f"it changes its argument {name} in place; return the new value instead")
        if capture.inputs[position].layout.repeated:
            refuse(f"it was compiled for an expanded {name}; call it with a contiguous one")


def _in_memory(x: Value, layout: Layout) -> Value:
    for axis in layout.repeated:
        x = narrow(x, axis, 0, 1)
    return layout.store(x)


def _result(x: Any, passed: Value | None) -> Any:
    """A capture's result in values. Each waits for the assertions, which run only if used."""
    if isinstance(x, dict):
        return {name: _result(item, passed) for name, item in x.items()}
    if isinstance(x, tuple):
        return tuple(_result(item, passed) for item in x)
    if isinstance(x, torch.dtype):
        refuse(f"it returns a tensor of {x}")
    if isinstance(x, type):
        refuse(f"it returns a {x.__name__}; return tensors in tuples, lists or dicts")
    value = as_value(np.array(x)) if isinstance(x, int | float) else x
    return value if value is None or passed is None else where(passed, value, False)


def _condition(
    capture: Capture,
    shapes: Sequence[Sequence[Size]],
    integers: Sequence[int],
    version: versions.Version,
) -> str:
    """What the trace assumed, restated in the graph's named sizes."""
    axes = [size for shape in shapes for size in shape]
    axes += (n + offset for n, (_, offset) in zip(integers, version.integers, strict=True))
    text = capture.sizes.condition or "True"
    for number, position in enumerate(capture.sizes.varying):
        size = axes[position]
        text = text.replace(f"L['t{number}']", str(size) if sizes.as_atom(size) else f"({size})")
    return text
