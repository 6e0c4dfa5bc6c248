"""Turns the versions of a compiled model into the contents of an archive."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from opweld.errors import Error, Unsupported
from opweld.ir import sizes
from opweld.ir.graph import Form, Graph, Node, Type, Value
from opweld.ir.sizes import Size
from opweld.ir.source import Source, current_source
from opweld.ops.custom import Custom
from opweld.ops.pointwise import as_value
from opweld.ops.views import narrow
from opweld.pytorch.calls.form import CallForm
from opweld.pytorch.calls.program import Program
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.dtypes import is_supported, to_numpy
from opweld.pytorch.layouts import Layout, layout_of
from opweld.runtime.archives.contents import Contents, Plain, Version
from opweld.transforms.decomposition import decompose
from opweld.transforms.rewriting import replay, rewrite
from opweld.transforms.serialization import op_classes, to_json
from opweld.transforms.serialization.schema import Refused
from opweld.transforms.tracing import graph_of


def refuse(reason: str, source: Source | None = None) -> NoReturn:
    raise Unsupported(f"the step cannot be saved: {reason}", source or current_source())


def contents_of(
    kind: str, form: CallForm, versions: Sequence[tuple[Program, Sequence[Tensor]]]
) -> Contents:
    """Each version comes with the tensors of the inputs that follow its arguments."""
    for paths in form.tensors:
        if len(paths) > 1:
            refuse(f"its last call had one tensor as {' and '.join(paths)}; pass distinct ones")
    for path, value in form.values.items():
        if not isinstance(value, Plain):
            refuse(f"its argument {path} is a {type(value).__name__}, not a tensor, number or text")
    state = _State()
    # A version for fixed sizes adds nothing to a symbolic one that covers them.
    symbolic = [program.capture.sizes for program, _ in versions if program.capture.sizes.symbols]
    saved = [
        _version(program, form.names, tensors, state)
        for program, tensors in sorted(versions, key=lambda x: len(x[0].capture.sizes.symbols))
        if program.capture.sizes.symbols
        or all(x.symbol_values([*program.capture.sizes.fixed.values()]) is None for x in symbolic)
    ]
    return Contents(kind, form.parameters, form.names, form.values, saved, state.arrays)


class _State:
    """Gives each tensor one name, whichever versions read it."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[Tensor, str] = {}

    def add(self, tensor: Tensor, wanted: str) -> str:
        if tensor not in self._names:
            if not tensor.is_cpu:
                refuse(f"{wanted} is on {tensor.device}; move the model to the CPU and call it")
            name = wanted or "tensor"
            if name in self.arrays or name == "__metadata__":
                name = f"{name}#{len(self.arrays)}"
            self._names[tensor], self.arrays[name] = name, to_numpy(tensor)
        return self._names[tensor]


def _version(
    program: Program, names: Sequence[str], tensors: Sequence[Tensor], state: _State
) -> Version:
    """Every input becomes row-major, whatever the strides of the tensor that it was traced for."""
    capture, count = program.capture, len(names)
    _refuse_effects(program, names)
    layouts = [x.layout for x in capture.inputs]
    layouts += map(layout_of, tensors[len(layouts) - count :])
    pairs = zip(tensors, program.inputs[count:], strict=True)
    state_names = [state.add(tensor, stored.name) for tensor, stored in pairs]
    shapes = [*(x.value.shape for x in capture.inputs[:count]), *(tuple(x.shape) for x in tensors)]
    inputs = [
        Value(Type(shape, stored.dtype), name=name)
        for stored, shape, name in zip(program.inputs, shapes, [*names, *state_names], strict=True)
    ]
    written = {at: layouts[at].load(value) for at, value in program.writes.items()}
    written |= {at: capture.changes[at].value for at in program.copied_back}
    new_state = {inputs[at].name: value for at, value in written.items()}
    results = {"result": _result(capture, capture.result), "state": new_state}
    whole = graph_of([*program.inputs, capture.seed], results)
    stored = dict(zip(program.inputs, map(_in_memory, inputs, layouts), strict=True))
    seeds = [capture.seed] if program.random else []
    graph = Graph((*inputs, *seeds), replay(whole.outputs, stored), whole.structure)

    known = op_classes()

    def open_unknown(node: Node) -> Value | Sequence[Value] | None:
        if node.op.form is Form.HOST and node.op.defines("decompose"):
            return node.op.decompose(*node.inputs)
        if node.op.form is Form.HOST:
            refuse(f"{node.op.title} has no native form, so it runs in Python", node.source)
        is_known = known.get(type(node.op).__name__) is type(node.op)
        return decompose(node) if isinstance(node.op, Custom) or not is_known else None

    text = to_json(rewrite(graph, open_unknown))
    try:
        # Reading it back now means that no file is written which would not load.
        return Version(text, count, _condition(capture, shapes[:count]), program.random)
    except (Error, Refused, ValueError) as error:
        refuse(str(getattr(error, "message", error)))


def _refuse_effects(program: Program, names: Sequence[str]) -> None:
    capture = program.capture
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


def _result(capture: Capture, traced: Any) -> Any:
    """The values of a traced result, in tuples and dicts."""
    if isinstance(traced, Tensor) and not is_supported(traced.dtype):
        refuse(f"it returns a tensor of {traced.dtype}")
    if isinstance(traced, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        return capture.value_of(traced)
    if isinstance(traced, Mapping):
        return {name: _result(capture, item) for name, item in traced.items()}
    if isinstance(traced, tuple | list):
        return tuple(_result(capture, item) for item in traced)
    if dataclasses.is_dataclass(traced):
        return _result(
            capture, {x.name: getattr(traced, x.name) for x in dataclasses.fields(traced)}
        )
    if isinstance(traced, int | float):
        return as_value(np.array(traced))
    if traced is not None:
        refuse(f"it returns a {type(traced).__name__}; return tensors in tuples, lists or dicts")
    return None


def _condition(capture: Capture, shapes: Sequence[Sequence[Size]]) -> str:
    """What the trace assumed, restated in the graph's named sizes."""
    axes = [size for shape in shapes for size in shape]
    text = capture.sizes.condition or "True"
    for number, position in enumerate(capture.sizes.varying):
        if position >= len(axes):
            refuse("an integer inside one of its arguments varies; pass the tensors themselves")
        size = axes[position]
        text = text.replace(f"L['t{number}']", str(size) if sizes.as_atom(size) else f"({size})")
    return text
