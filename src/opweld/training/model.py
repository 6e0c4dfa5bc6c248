"""A builder for static programs: named inputs, parameters, layers and outputs."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.ir import dtypes
from opweld.ir.graph import Graph, Type, Value, reject
from opweld.ir.sizes import Shape
from opweld.ir.spec import Spec, map_nested, spec_of, type_of
from opweld.ops.indexing.embeddings import embedding
from opweld.ops.math import random
from opweld.ops.nn import norms
from opweld.ops.primitives.pointwise import as_value, cast
from opweld.ops.primitives.sources import full, zeros_like
from opweld.ops.primitives.views import normalize_axis, transpose
from opweld.options import Options
from opweld.training import initializers
from opweld.training.initializers import Initializer
from opweld.training.model_training import Choice, Training, TrainingGraphs
from opweld.training.optimizer import Optimizer
from opweld.training.records import describe_choices, flatten_record
from opweld.training.regularizers.base import as_regularizers
from opweld.training.regularizers.scopes import current_regularizers
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.rewriting import replay
from opweld.transforms.tracing import free_values, graph_of

Init = Initializer | float | np.ndarray
# The shape and initialiser of each of a layer's parameters, by its role.
Wanted = dict[str, tuple[Shape, Init]]
_NOT_GIVEN: Any = object()


class Model:
    """Builds an initialisation graph and a main graph, to be run in a `Workspace`.

    Inputs, parameters, layers and outputs share one space of names. Values work with `opweld.ops`.
    A call that raises adds nothing to the model.
    """

    def __init__(self, *, seed: int = 0) -> None:
        if not isinstance(seed, int):
            reject("Model", "an integer seed", repr(seed))
        self._key = full((), seed % 2**63, dtypes.INT64)
        self._named: dict[str, Value] = {}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self._initial: dict[str, Value] = {}
        self._trainable: dict[str, Choice] = {}
        self._assigned: dict[str, Value] = {}
        # What stands in for a value when the model is not training.
        self._in_inference: dict[Value, Value] = {}

    @property
    def input_schema(self) -> dict[str, Any]:
        """The `Spec` of each input, in nested dicts."""
        return map_nested(lambda x: spec_of(x.type), self._inputs)

    @property
    def output_schema(self) -> dict[str, Any]:
        return map_nested(lambda x: spec_of(x.type), self._outputs)

    @property
    def parameters(self) -> dict[str, Value]:
        """The trainable parameters by name."""
        return {name: self._named[name] for name in self._trainable}

    def input(self, name: str, schema: Spec | Mapping[str, Any]) -> Any:
        """A value to be fed, or for nested dicts of `Spec`s, the same dicts of values."""
        specs = flatten_record({name: schema})
        for path, spec in specs.items():
            if not isinstance(spec, Spec):
                reject(f"the input {path!r}", "a Spec", type(spec).__name__)
        self._require_free(name, *specs)
        values = {path: Value(type_of(spec), name=path) for path, spec in specs.items()}
        self._named |= values
        in_order = iter(values.values())
        self._inputs[name] = map_nested(lambda _: next(in_order), schema)
        return self._inputs[name]

    def parameter(
        self,
        name: str,
        shape: Sequence[int],
        init: Init = 0.0,
        *,
        dtype: Any = "float32",
        trainable: bool = True,
        regularizer: Any = _NOT_GIVEN,
        optimizer: Optimizer | None = None,
    ) -> Value:
        """An array that lives in the workspace, and that the initialisation graph fills.

        `regularizer` is one, a list or None. If it is not given, the scope's DEFAULT applies.
        """
        self._require_free(name)
        value, first = self._draft(name, Spec(shape, dtype), init)
        choice = _chosen(name, Choice(current_regularizers(), None), regularizer, optimizer)
        self._register(value, first, choice if trainable and value.dtype in dtypes.FLOATS else None)
        return value

    def configure(
        self, name: str, *, regularizer: Any = _NOT_GIVEN, optimizer: Any = _NOT_GIVEN
    ) -> None:
        """Replaces the regularizers or the optimizer of a parameter, such as a layer's."""
        if name not in self._trainable:
            known = describe_choices(name, self._trainable)
            reject("configure", f"a trainable parameter: {known}", repr(name))
        self._trainable[name] = _chosen(name, self._trainable[name], regularizer, optimizer)

    def name(self, name: str, value: Value) -> Value:
        """Lets a workspace fetch an intermediate value. Layers name their own results."""
        self._require_free(name)
        self._named[name] = self._own(name, value)
        return self._named[name]

    def output(self, name: str, record: Value | Mapping[str, Any]) -> None:
        """Makes a value, or nested dicts of them, a result of the main graph."""
        values = {path: self._own(path, x) for path, x in flatten_record({name: record}).items()}
        if name in self._outputs:
            reject("an output", "a name of its own", f"{name!r} again")
        self._require_free(*(path for path, x in values.items() if self._named.get(path) is not x))
        self._named |= values
        in_order = iter(values.values())
        self._outputs[name] = map_nested(lambda _: next(in_order), record)

    def assign(self, name: str, value: Value) -> None:
        """Makes each run of the training graph leave `value` in a parameter."""
        if name not in self._initial or name in self._assigned:
            free = describe_choices(name, self._initial.keys() - self._assigned.keys())
            reject("assign", f"a parameter that is not assigned yet: {free}", repr(name))
        value = self._own(name, value)
        if value.type != self._named[name].type:
            reject(f"the parameter {name!r}", f"type {self._named[name].type}", value.type)
        self._assigned[name] = value

    def gradients(self, loss: Value) -> dict[str, Value]:
        """The gradient of a scalar for each trainable parameter."""
        loss, weights = self._loss("gradients", loss), self.parameters
        found = backpropagate([(loss, full((), 1, loss.dtype))], list(weights.values()))
        pairs = zip(weights.items(), found, strict=True)
        return {name: zeros_like(weight) if g is None else g for (name, weight), g in pairs}

    def linear(
        self,
        name: str,
        x: Value,
        features: int,
        *,
        bias: bool = True,
        weight_init: Init = initializers.fan_in_uniform,
        bias_init: Init = 0.0,
    ) -> Value:
        """`x @ weight.T + bias`, with a weight of shape [features, x.shape[-1]]."""
        x = self._layer_input(name, x)
        wanted: Wanted = {"weight": ((features, x.shape[-1]), weight_init)}
        wanted |= {"bias": ((features,), bias_init)} if bias else {}
        drafts = self._drafts(name, x.dtype, wanted)
        weight, *offset = drafts
        return self._add_layer(name, sum(offset, x @ transpose(weight)), drafts)

    def embedding(
        self,
        name: str,
        ids: Value,
        rows: int,
        features: int,
        *,
        dtype: Any = "float32",
        weight_init: Init = initializers.normal(),  # noqa: B008 (it holds no state)
        sparse: bool = False,
    ) -> Value:
        """Looks up each id in a [rows, features] table. A `sparse` one trains only those rows."""
        drafts = self._drafts(name, dtype, {"weight": ((rows, features), weight_init)})
        (table,) = drafts
        return self._add_layer(name, embedding(table, self._own(name, ids), sparse=sparse), drafts)

    def layer_norm(
        self, name: str, x: Value, *, axis: int = -1, eps: float = 1e-5, affine: bool = True
    ) -> Value:
        x = self._layer_input(name, x)
        row = x.shape[normalize_axis("layer_norm", axis, x.ndim) :]
        drafts = self._drafts(name, dtypes.accumulator(x.dtype), _affine(row) if affine else {})
        output = norms.layer_norm(x, *drafts, axis=axis, eps=eps).output
        return self._add_layer(name, output, drafts, key="NORM")

    def batch_norm(
        self,
        name: str,
        x: Value,
        *,
        momentum: float = 0.1,
        eps: float = 1e-5,
        layout: str = "NCHW",
        affine: bool = True,
        use_global_stats: bool | None = None,
        unbiased_running_var: bool = True,
    ) -> Value:
        """`ops.batch_norm`, with `name.running_mean` and `name.running_var` in the workspace."""
        x = self._layer_input(name, x)
        channels = (x.shape[min(1, x.ndim - 1) if layout == "NCHW" else -1],)
        wanted: Wanted = {"running_mean": (channels, 0.0), "running_var": (channels, 1.0)}
        wanted |= _affine(channels) if affine else {}
        drafts = self._drafts(name, dtypes.accumulator(x.dtype), wanted)
        mean, variance, *weights = drafts
        trained, inferred = (
            norms.batch_norm(
                x,
                mean,
                variance,
                *weights,
                training=training,
                momentum=momentum,
                eps=eps,
                layout=layout,
                use_global_stats=use_global_stats,
                unbiased_running_var=unbiased_running_var,
            )
            for training in (True, False)
        )
        self._add_layer(name, trained.output, drafts, frozen=(mean, variance), key="NORM")
        self._in_inference[trained.output] = inferred.output
        for old, new in ((mean, trained.running_mean), (variance, trained.running_var)):
            if new is not None and new is not old:
                self._assigned[old.name] = new
        return trained.output

    def init_graph(self) -> Graph:
        """A graph with no inputs that gives each parameter's first value, by name."""
        return graph_of((), self._initial)

    def main_graph(self, *, training: bool = True, keep: Collection[str] | None = None) -> Graph:
        """The graph from inputs and parameters to outputs, all by name.

        With `training`, batch norms use the batch's statistics, and the graph gives the new value
        of all that is assigned. It also gives the named intermediate values in `keep`, or by
        default all of them. Each is stored in memory, so `keep=()` fuses best.
        """
        return self._graph(self._results(training, keep))

    def training_graphs(
        self,
        loss: Value,
        optimizer: Optimizer | None = None,
        *,
        max_grad_norm: float | None = None,
        keep: Collection[str] | None = (),
    ) -> TrainingGraphs:
        """The initialisation graph, and a main graph that also takes one step down `loss`.

        `optimizer`, by default SGD at 0.01, trains each parameter that has none of its own and is
        not assigned. The model itself does not change.
        """
        loss, results = self._loss("training_graphs", loss), self._results(True, keep)
        default = _chosen("the model", Choice((), None), None, optimizer).optimizer
        trained = {self._named[x]: c for x, c in self._trainable.items() if x not in self._assigned}
        limit = Options(max_grad_norm=max_grad_norm).max_grad_norm
        step = Training(loss, trained, default or Optimizer("SGD"), limit, self._require_free)
        init = graph_of((), self._initial | step.initial)
        return TrainingGraphs(init, self._graph(results | step.results, step.inputs))

    def _results(self, training: bool, keep: Collection[str] | None) -> dict[str, Value]:
        intermediates = [name for name, x in self._named.items() if x.name != name]
        kept = intermediates if keep is None else [keep] if isinstance(keep, str) else keep
        for name in kept:
            if name not in intermediates:
                reject("keep", f"one of {describe_choices(name, intermediates)}", repr(name))
        results = {name: self._named[name] for name in kept} | flatten_record(self._outputs)
        if training:
            results |= self._assigned
        else:
            replaced: dict[Value, Value] = {}
            for trained, inferred in self._in_inference.items():
                (replaced[trained],) = replay([inferred], replaced)
            results = dict(zip(results, replay(results.values(), replaced), strict=True))
        return results

    def _graph(self, results: Mapping[str, Value], added: Sequence[Value] = ()) -> Graph:
        used = set(free_values(list(results.values())))
        named = (x for name, x in self._named.items() if x.name == name)
        inputs = [x for x in (*named, *added) if x in used]
        return graph_of(_with_size_sources(inputs, results, flatten_record(self._inputs)), results)

    def _require_free(self, *names: str) -> None:
        for name in names:
            if not isinstance(name, str) or not name:
                reject("a model", "names that are strings, and not empty", repr(name))
            if name in self._named or name in self._inputs:
                reject("a model", "a new name", f"{name!r}, which is taken")

    def _own(self, name: str, x: Any) -> Value:
        value = as_value(x)
        for source in free_values([value]):
            if self._named.get(source.name) is not source:
                reject(repr(name), "values of this model", f"{source} from elsewhere")
        return value

    def _loss(self, caller: str, x: Any) -> Value:
        loss = self._own("loss", x)
        if loss.shape or loss.dtype not in dtypes.FLOATS:
            reject(caller, "a floating scalar", loss.type)
        return loss

    def _layer_input(self, name: str, x: Any) -> Value:
        value = self._own(name, x)
        if not value.ndim or value.dtype not in dtypes.FLOATS:
            reject(f"the layer {name!r}", "floats with at least one axis", value.type)
        return value

    def _draft(self, name: str, spec: Spec, init: Init) -> tuple[Value, Value]:
        """A parameter and its first value, neither yet a part of the model."""
        shape = tuple(size for size in spec.shape if isinstance(size, int))
        if shape != spec.shape:
            reject(f"the parameter {name!r}", "a fixed shape", spec.shape)
        if callable(init):
            # A key for each name, so that adding a layer leaves the others' values alone.
            first = init(random.split(self._key, zlib.crc32(name.encode())), shape, spec.dtype)
        elif isinstance(init, int | float):
            first = full(shape, init, spec.dtype)
        else:
            first = cast(init, spec.dtype)
        if getattr(first, "type", None) != (wanted := Type(shape, spec.dtype)):
            reject(f"the parameter {name!r}", f"a first value of type {wanted}", repr(first))
        return Value(wanted, name=name), first

    def _drafts(self, layer: str, dtype: Any, wanted: Wanted) -> dict[Value, Value]:
        self._require_free(layer, *(f"{layer}.{role}" for role in wanted))
        return dict(
            self._draft(f"{layer}.{role}", spec_of(Type(shape, dtype)), init)
            for role, (shape, init) in wanted.items()
        )

    def _register(self, parameter: Value, first: Value, choice: Choice | None) -> None:
        self._named[parameter.name], self._initial[parameter.name] = parameter, first
        if choice is not None:
            self._trainable[parameter.name] = choice

    def _add_layer(
        self,
        name: str,
        result: Value,
        drafts: Mapping[Value, Value],
        frozen: Sequence[Value] = (),
        key: str | None = None,
    ) -> Value:
        """A parameter's regularizers are the scope's for `key`, or else for its role."""
        for parameter, first in drafts.items():
            choice = Choice(current_regularizers(key or parameter.name.rpartition(".")[2]), None)
            self._register(parameter, first, None if parameter in frozen else choice)
        self._named[name] = result
        return result


def _chosen(name: str, old: Choice, regularizer: Any, optimizer: Any) -> Choice:
    optimizer = old.optimizer if optimizer is _NOT_GIVEN else optimizer
    if not isinstance(optimizer, Optimizer | None):
        reject(name, "an opweld.Optimizer", repr(optimizer))
    is_kept = regularizer is _NOT_GIVEN
    return Choice(old.regularizers if is_kept else as_regularizers(name, regularizer), optimizer)


def _affine(shape: Shape) -> Wanted:
    return {"weight": (shape, 1.0), "bias": (shape, 0.0)}


def _with_size_sources(
    inputs: list[Value], results: Mapping[str, Value], candidates: Mapping[str, Value]
) -> list[Value]:
    """`inputs`, and one more for each named size that the results use and none of them has."""
    nodes = Graph((), tuple(results.values())).nodes
    missing = {leaf.size for node in nodes for leaf in node.op.leaves}
    missing -= {size for x in inputs for size in x.shape}
    for x in candidates.values():
        if not missing.isdisjoint(x.shape):
            inputs, missing = [*inputs, x], missing - set(x.shape)
    return inputs
