"""A model's forward as a graph of our ops, with all that a call needs around that graph."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Unsupported
from opweld.ir.dtypes import INT64
from opweld.ir.graph import Graph, Type, Value
from opweld.ops.indexing.row_sparse import rows_of
from opweld.ops.primitives.pointwise import cast
from opweld.options import Options
from opweld.pytorch import placement
from opweld.pytorch.aten.scalars import SCALAR_DTYPES
from opweld.pytorch.capture.backward import Update
from opweld.pytorch.capture.fallback import Carried
from opweld.pytorch.capture.finishing import Finisher
from opweld.pytorch.capture.importer import import_graph
from opweld.pytorch.capture.operands import Operand
from opweld.pytorch.capture.recording import Recording
from opweld.pytorch.capture.traced_sizes import TracedSizes
from opweld.pytorch.capture.zero_gradients import with_zero_gradients
from opweld.pytorch.dtypes import from_torch, is_supported, to_torch
from opweld.pytorch.layouts import Layout, axis_order
from opweld.transforms.attention import fuse_attention
from opweld.transforms.autodiff.checkpoints import drop_checkpoint
from opweld.transforms.autodiff.custom_gradient import Incoming
from opweld.transforms.decomposition import to_prim
from opweld.transforms.precision.mixing import mixed_values
from opweld.transforms.rewriting import replay
from opweld.transforms.winograd import allow_winograd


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


@dataclass
class OpenUpdate:
    """An optimizer's step for a runnable to fill in: `results` stand for the new `weights`.

    Each is one of the optimizer's `members`, and the input at one of the `positions`.
    """

    optimizer: Any
    rule: Any
    members: list[int]
    positions: list[int]
    results: list[Value]
    weights: list[Value] = field(default_factory=list)
    grads: list[Value] = field(default_factory=list)


def _open(update: Update, positions: Mapping[int, int], inputs: Sequence[Input]) -> OpenUpdate:
    own = [positions[id(x)] for x in update.operands]
    results = [Value(inputs[at].value.type, name=f"new {inputs[at].stored.name}") for at in own]
    return OpenUpdate(update.optimizer, update.rule, update.members, own, results)


class Capture:
    """The `inputs` are the `count` tensors from the arguments, then the others that the model reads,
    then the floats that vary.

    `outputs` are the new tensors and numbers that a call needs, and last a value that makes its
    assertions be checked. `changes` gives the new value of each input that is changed in place.
    """

    def __init__(self, recording: Recording, names: Mapping[int, str], options: Options) -> None:
        operands, self.count = recording.operands, recording.count
        self.sizes = sizes = TracedSizes(recording)
        self.inputs = []
        for operand in operands:
            shape = tuple(map(sizes.convert, operand.fake.shape))
            type = Type(shape, from_torch(operand.real.dtype))
            name = names.get(id(operand.real), ".".join(operand.place.names()))
            views = operand.layout.receive(type, name if operand.rank else "")
            requires_grad = operand.real.requires_grad or operand.is_switched_on
            self.inputs.append(Input(operand.layout, *views, requires_grad))
        self.state = [at for at, x in enumerate(operands) if x.rank == 1]
        self.rebound = [at for at, x in enumerate(operands) if x.rebound is not None]
        self.switched_on = [at for at, x in enumerate(operands) if x.is_switched_on]

        self.seed = Value(Type((), INT64), name="seed")
        given = [
            *(x.value for x in self.inputs),
            *(sizes.convert(x.symbol) for x in recording.integers),
        ]
        positions = {id(x): at for at, x in enumerate(operands)}
        self.updates = [_open(x, positions, self.inputs) for x in recording.updates]
        given += (x for update in self.updates for x in update.results)
        values, passed = import_graph(
            recording.module, given, sizes.meanings, seed=self.seed, strict=options.strict
        )
        self._results, self.has_views = recording.results, bool(recording.views)
        found = zip(self._results, values, recording.differentiable, strict=False)
        self.outputs = [_output(*each) for each in found]
        self._keep_dropped_operands(recording)
        self.changes = {}
        rest = iter(values[len(self.outputs) :])
        for position, value in zip(recording.changed, rest, strict=False):
            layout = Layout(operands[position].layout.order)
            self.changes[position] = Output(layout, value, position in recording.new_histories)
        for update in self.updates:
            update.weights, update.grads = ([next(rest) for _ in update.members] for _ in range(2))
        # A sparse gradient is given out as its values and its ids.
        sparse = {}
        for at, output in enumerate(self.outputs[:]):
            if isinstance(output.value, Value) and (rows := rows_of(output.value)):
                sparse[at] = len(self.outputs), tuple(self._results[at].shape)
                self.outputs[at] = Output(Layout(tuple(range(rows.values.ndim))), rows.values)
                self.outputs.append(Output(Layout((0,)), rows.ids))
                self._results.append(
                    torch.empty(0, dtype=torch.int64, device=self._results[at].device)
                )
        self.outputs += [] if passed is None else [Output(Layout(()), passed)]
        if recording.module.graph.find_nodes(
            op="call_function", target=torch.ops.opweld.incoming.default
        ):
            _refuse_kept_gradients([x.value for x in (*self.outputs, *self.changes.values())])
        on_gpu = {at: x for at, x in enumerate(self._results) if getattr(x, "is_cuda", False)}
        self.device = placement.common_device([*(x.real for x in operands), *on_gpu.values()])
        self._rewrite(options, operands)
        self.passed = None if passed is None else self.outputs[-1].value

        self._values = {id(x): y.value for x, y in zip(self._results, self.outputs, strict=False)}
        for position, operand in enumerate(operands):
            value = self.changes.get(position, self.inputs[position]).value
            self._values[id(operand.real)] = self._values[id(operand.traced)] = value
        self.loss = None if recording.loss is None else self._value_of(recording.loss)
        self.result = self._in_values(recording.result)
        self.outputs = [x for at, x in enumerate(self.outputs) if at not in recording.views]

        self.at_storage_start, leftovers = recording.at_storage_start, recording.leftovers
        # Effects are writes to objects, and also what is only shown, such as a warning.
        self.has_effects, self.assigns = bool(leftovers.effects), leftovers.assigns
        is_cuda = self.device.startswith("cuda")
        fetched = {at for at in range(len(self._results)) if is_cuda and at not in on_gpu}
        dtypes = [to_torch(x.value.dtype) for x in self.outputs]
        finisher = Finisher(recording, self._results, dtypes, sparse, fetched)
        self.finish, self.pick = finisher.finish, finisher.pick
        self._results, self._values = [], {}

    def _keep_dropped_operands(self, recording: Recording) -> None:
        chosen = [
            at
            for at, x in enumerate(self.outputs)
            if x.differentiable and (recording.loss is None or recording.loss is self._results[at])
        ]
        operands = {x.stored: y for x, y in zip(self.inputs, recording.operands, strict=True)}
        traced, values = [self._results[at] for at in chosen], [self.outputs[at] for at in chosen]
        found = with_zero_gradients(traced, [x.value for x in values], operands)
        for at, value in zip(chosen, found, strict=True):
            self.outputs[at] = replace(self.outputs[at], value=value)

    def _rewrite(self, options: Options, operands: Sequence[Operand]) -> None:
        """Runs the passes that must come before differentiation."""
        values = [x.value for x in (*self.outputs, *self.changes.values())]
        values += (grad for update in self.updates for grad in update.grads)
        if options.precision:
            # Leaving out a pair of casts could open a path around a checkpoint's sources.
            values = list(replay(values, rules=[drop_checkpoint]))
        mixed = mixed_values(values, options.precision, options.amp_level)
        has_backward = any(x.differentiable for x in (*self.outputs, *self.changes.values()))
        trained = [x.stored for x in self.inputs if has_backward and x.requires_grad]
        if not self.device.startswith("cuda"):
            frozen = {
                self.inputs[at].value: functools.partial(_has_all_taps, operands[at].real)
                for at in self.state
                if options.freeze and at not in self.changes and self.inputs[at].layout.packed
            }
            mixed = fuse_attention(mixed, trained)
            # The transform's sums take up to four times the memory of an image.
            mixed = allow_winograd(mixed, frozen) if options.scratch_limit is None else mixed
        new = iter(mixed)
        self.outputs = [replace(x, value=next(new)) for x in self.outputs]
        self.changes = {i: replace(x, value=next(new)) for i, x in self.changes.items()}
        for update in self.updates:
            update.grads = [next(new) for _ in update.grads]

    def _value_of(self, traced: Any) -> Value:
        return self._values[id(traced)]

    def _in_values(self, x: Any) -> Any:
        """A result with values for its tensors, in tuples and dicts. Another object leaves its type."""
        if id(x) in self._values:
            dtype = getattr(x, "dtype", torch.bool)
            return self._value_of(x) if is_supported(dtype) else dtype
        if isinstance(x, Mapping):
            return {name: self._in_values(item) for name, item in x.items()}
        if isinstance(x, tuple | list):
            return tuple(map(self._in_values, x))
        if is_dataclass(x) and not isinstance(x, type):
            return {each.name: self._in_values(getattr(x, each.name, None)) for each in fields(x)}
        return x if isinstance(x, int | float | None) else type(x)

    def graph(self) -> Graph:
        outputs = (*self.outputs, *self.changes.values())
        inputs = [*(x.stored for x in self.inputs), *(y for x in self.updates for y in x.results)]
        graph = Graph(tuple(inputs), tuple(x.value for x in outputs))
        return with_seed(graph, self.seed)


def describe(tensor: Tensor) -> tuple[Any, ...]:
    """All that a trace knows of a tensor."""
    strides = tensor.stride() if tensor.layout == torch.strided else None
    kind = tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_neg()
    return tensor.shape, strides, kind


def with_seed(graph: Graph, seed: Value) -> Graph:
    """The graph with `seed` as its last input, if it draws random numbers."""
    used = any(seed in node.inputs for node in graph.nodes)
    return Graph((*graph.inputs, seed), graph.outputs) if used else graph


def _has_all_taps(weight: Tensor) -> bool:
    """A masked convolution has taps that are zero for all channels."""
    return bool(weight.detach().any(0).any(0).all())


def _refuse_kept_gradients(values: Sequence[Value]) -> None:
    for node in to_prim(Graph((), tuple(values))).nodes:
        if isinstance(node.op, Incoming):
            message = "a hook or a backward cannot store a gradient; end the compiled code there"
            raise Unsupported(message, node.source)


def _output(traced: Any, value: Any, differentiable: bool) -> Output:
    if isinstance(value, Carried):
        return Output(Layout(tuple(range(value.value.ndim))), value.value, differentiable)
    if not isinstance(traced, Tensor):
        return Output(Layout(()), cast(value, from_torch(SCALAR_DTYPES[type(traced)])))
    shape, strides = ([_example(n) for n in numbers] for numbers in (traced.shape, traced.stride()))
    known = None not in (*shape, *strides)
    order = axis_order(shape, strides) if known else tuple(range(traced.ndim))
    return Output(Layout(order), value, differentiable)


def _example(size: Any) -> Any:
    """The size in the traced call, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size
