"""A model's forward as a graph of our ops, with all that a call needs around that graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Unsupported
from opweld.ir.dtypes import INT64
from opweld.ir.graph import Graph, Type, Value
from opweld.ops.pointwise import cast
from opweld.options import Options
from opweld.pytorch import devices
from opweld.pytorch.aten.scalars import SCALAR_DTYPES
from opweld.pytorch.capture.fallback import Carried, unpack
from opweld.pytorch.capture.importer import import_graph
from opweld.pytorch.capture.recording import Recording
from opweld.pytorch.capture.traced_sizes import TracedSizes
from opweld.pytorch.dtypes import from_torch
from opweld.pytorch.layouts import Layout, axis_order
from opweld.pytorch.rebuilding import rebuild
from opweld.pytorch.snapshots import assign
from opweld.pytorch.survey import Survey
from opweld.transforms.checkpoints import drop_checkpoint
from opweld.transforms.custom_gradient import Incoming
from opweld.transforms.decomposition import to_prim
from opweld.transforms.precision import mixed_values
from opweld.transforms.rewriting import replay


@dataclass(frozen=True)
class Input:
    """`stored` is the graph input for a tensor's memory, and `value` the tensor as a view of it."""

    layout: Layout
    stored: Value
    value: Value
    requires_grad: bool


@dataclass(frozen=True)
class Output:
    layout: Layout
    value: Value
    differentiable: bool = False

    @property
    def stored(self) -> Value:
        return self.layout.store(self.value)


class Capture:
    """The `inputs` are the tensors in the arguments, then the others that the model reads.

    `outputs` are the new tensors and numbers in the result. `changes` gives the new value of each
    input that the model changes in place.
    """

    def __init__(
        self, recording: Recording, arguments: Survey, state: Survey, options: Options
    ) -> None:
        count, operands = len(arguments.tensors), recording.operands
        self.sizes = sizes = TracedSizes(recording)
        names = dict(zip(map(id, state.tensors), state.names, strict=True))
        self.inputs = []
        for operand in operands:
            shape = tuple(map(sizes.convert, operand.fake.shape))
            type = Type(shape, from_torch(operand.real.dtype))
            views = operand.layout.receive(type, names.get(id(operand.real), ""))
            self.inputs.append(Input(operand.layout, *views, operand.real.requires_grad))

        # A position among the model's tensors, or a tensor that the code found elsewhere.
        positions = {id(tensor): i for i, tensor in enumerate(state.tensors)}
        self._sources = [positions.get(id(x.real), x.real) for x in operands[count:]]
        self._descriptions = [describe(x.real) for x in operands[count:]]
        self._kept_alive = arguments.opaque, state.opaque

        self.seed = Value(Type((), INT64), name="seed")
        given = [*(x.value for x in self.inputs), *map(sizes.convert, recording.numbers)]
        values = import_graph(
            recording.module, given, sizes.meanings, seed=self.seed, strict=options.strict
        )
        self.outputs = [_output(*pair) for pair in zip(recording.results, values, strict=False)]
        self.changes = {}
        for position, value in zip(recording.changed, values[len(self.outputs) :], strict=True):
            layout = Layout(operands[position].layout.order)
            self.changes[position] = Output(layout, value, position in recording.new_histories)
        if recording.module.graph.find_nodes(
            op="call_function", target=torch.ops.opweld.incoming.default
        ):
            _refuse_kept_gradients([x.value for x in (*self.outputs, *self.changes.values())])
        self._mix_precision(options)

        self.result, self.marked_loss = recording.result, recording.marked_loss
        self.at_storage_start = recording.at_storage_start
        self._results, self._passed = recording.results, recording.passed
        self._assignments = recording.assignments
        self.assigns = any(recording.assignments)
        self._shared = {id(x): x for x in recording.shared}
        tensors = [x for x in self._results if isinstance(x, Tensor)]
        on_gpu = (x for x in tensors if not x.is_cpu)
        self.device = devices.common_device([*(x.real for x in operands), *on_gpu])
        # Results that the model moves to the CPU are made on the GPU, and then fetched.
        self._fetched = {id(x) for x in tensors if x.is_cpu and self.device.startswith("cuda")}
        is_new_tensor = isinstance(self.result, Tensor) and any(
            x is self.result for x in self._results[:1]
        )
        # The dtype of a result that is one new tensor, and needs no more done than to return it.
        is_plain = is_new_tensor and not (self.assigns or self._fetched)
        self._plain_dtype = self.result.dtype if is_plain else None

    def _mix_precision(self, options: Options) -> None:
        values = [x.value for x in (*self.outputs, *self.changes.values())]
        if options.precision:
            # Leaving out a pair of casts could open a path around a checkpoint's sources.
            values = list(replay(values, rules=[drop_checkpoint]))
        mixed = iter(mixed_values(values, options.precision, options.amp_level))
        self.outputs = [replace(x, value=next(mixed)) for x in self.outputs]
        self.changes = {i: replace(x, value=next(mixed)) for i, x in self.changes.items()}

    def state_tensors(self, state: Survey) -> list[Tensor] | None:
        """The inputs that follow the arguments, or None if they are not of the traced kinds."""
        tensors = [state.tensors[x] if isinstance(x, int) else x for x in self._sources]
        return tensors if list(map(describe, tensors)) == self._descriptions else None

    def value_of(self, traced: Any) -> Value:
        """The value of a tensor in `result`."""
        if (position := self._passed.get(id(traced))) is not None:
            return self.changes.get(position, self.inputs[position]).value
        return self.outputs[list(map(id, self._results)).index(id(traced))].value

    def graph(self) -> Graph:
        outputs = (*self.outputs, *self.changes.values())
        graph = Graph(tuple(x.stored for x in self.inputs), tuple(x.value for x in outputs))
        return with_seed(graph, self.seed)

    def finish(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], surveys: Sequence[Survey]
    ) -> Any:
        """What the model returns. Repeats its assignments in the state and arguments surveyed."""
        if self._plain_dtype is not None:
            return unpack(outputs[0], self._plain_dtype)
        parts = self._shared | {key: inputs[position] for key, position in self._passed.items()}
        for traced, output in zip(self._results, outputs, strict=False):
            is_tensor = isinstance(traced, Tensor)
            output = output.cpu() if id(traced) in self._fetched else output
            parts[id(traced)] = unpack(output, traced.dtype) if is_tensor else output.item()
        for survey, assignments in zip(surveys, self._assignments, strict=False):
            for change in assignments:
                container = survey.containers[change.position]
                assign(container, change.name, rebuild(change.value, parts))
                parts[id(change.value)] = container.get(change.name)
        return rebuild(self.result, parts)


def describe(tensor: Tensor) -> tuple[Any, ...]:
    """All that a trace knows of a tensor."""
    strides = tensor.stride() if tensor.layout == torch.strided else None
    kind = tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_neg()
    return tensor.shape, strides, kind


def with_seed(graph: Graph, seed: Value) -> Graph:
    """The graph with `seed` as its last input, if it draws random numbers."""
    used = any(seed in node.inputs for node in graph.nodes)
    return Graph((*graph.inputs, seed), graph.outputs) if used else graph


def _refuse_kept_gradients(values: Sequence[Value]) -> None:
    for node in to_prim(Graph((), tuple(values))).nodes:
        if isinstance(node.op, Incoming):
            message = "a hook or a backward cannot store a gradient; end the compiled code there"
            raise Unsupported(message, node.source)


def _output(traced: Any, value: Any) -> Output:
    if isinstance(value, Carried):
        return Output(Layout(tuple(range(value.value.ndim))), value.value, traced.requires_grad)
    if not isinstance(traced, Tensor):
        return Output(Layout(()), cast(value, from_torch(SCALAR_DTYPES[type(traced)])))
    shape, strides = ([_example(n) for n in numbers] for numbers in (traced.shape, traced.stride()))
    known = None not in (*shape, *strides)
    order = axis_order(shape, strides) if known else tuple(range(traced.ndim))
    return Output(Layout(order), value, traced.requires_grad)


def _example(size: Any) -> Any:
    """The size in the traced call, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size
