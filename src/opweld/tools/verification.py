"""`verify`: a compiled model beside eager PyTorch and float64."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.graph import Graph, Value
from opweld.ir.source import Source, current_source
from opweld.options import Options
from opweld.pytorch.calls.stand_ins import compiled_behind
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.capture.importer import import_graph
from opweld.pytorch.capture.lazy import materialize
from opweld.pytorch.capture.operands import Variation
from opweld.pytorch.capture.recording import Request, record
from opweld.pytorch.capture.user_lines import user_line
from opweld.pytorch.dtypes import to_numpy, to_tensor
from opweld.pytorch.steps.functions import compile
from opweld.pytorch.survey import Survey
from opweld.runtime.building import build
from opweld.tools.references import on_copies
from opweld.tools.verdict import Comparison, Verdict, compare, magnitude
from opweld.transforms.precision.mixing import mixed_values

# A gradient that is zero but for rounding is judged beside this share of the largest one.
_SMALL_GRADIENT = 1e-2


def verify(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verdict:
    """Runs a model compiled, in eager PyTorch and in float64, and says where they first part.

    It compares the results, whatever the call changes in place, and, if gradients are on, those of
    the parameters and arguments. For a compiled model it uses that one's options. Nothing changes.
    """
    options, gradients = Options(), torch.is_grad_enabled()
    if (compiled := compiled_behind(model)) is not None:
        given, gradients, model = compiled._options, compiled._differentiates(), compiled._function
        kept = ("strict", "precision", "amp_level", "scratch_limit")
        options = Options(**{name: getattr(given, name) for name in kept})
    if not callable(model):
        raise InvalidArgument(f"verify needs a module or a function, got {model!r}")
    with torch.inference_mode(False), torch.set_grad_enabled(gradients):
        return _Trial(model, args, kwargs, options).verdict()


class _Trial:
    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any, options: Options) -> None:
        self._model, self._call, self._options = model, (args, kwargs), options
        materialize(model, self._call, Survey(model))
        state = Survey(model)
        self._recording = record(
            model, self._call, Request(Variation(foresees=False), gradients=torch.is_grad_enabled())
        )
        if self._recording.error:
            raise self._recording.error
        self._journal = self._recording.watcher.ledger.journal
        names = dict(zip(map(id, state.tensors), state.names, strict=True))
        self._capture = capture = Capture(self._recording, names, options)
        if capture.seed in capture.graph().inputs:
            raise Unsupported(
                "verify needs a model that draws no random numbers, since opweld draws others "
                "than PyTorch does; call model.eval(), or set dropout to 0",
                current_source(),
            )
        self._tensors = [operand.real for operand in self._recording.operands]
        self._names = [x.stored.name or f"argument {at}" for at, x in enumerate(capture.inputs)]
        self._nodes = [x for x in self._recording.module.graph.nodes if _makes_tensor(x)]
        floats = {_value(x).dtype for x in self._nodes if _value(x).is_floating_point()}
        floats.add(getattr(torch, options.precision or "float64"))
        self._coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps)

    def verdict(self) -> Verdict:
        compiled = self._outcomes(compile(self._model, options=self._options))
        eager, exact = self._outcomes(self._model), self._outcomes(self._model, wide=True)
        largest = max((magnitude(x) for key, x in exact.items() if _is_gradient(key)), default=0)
        comparisons = []
        for about, expected in exact.items():
            floor = _SMALL_GRADIENT * largest if _is_gradient(about) else 0.0
            found = compiled[about], eager[about], expected
            comparisons.append(compare(about, *found, self._coarsest, floor))
        parted = [x for x in comparisons if not x.ok]
        if not parted and not any(x.lost_digits for x in comparisons):
            return Verdict(tuple(comparisons), None)
        # Keeping every op's result changes what is fused, so the ops only say where to look.
        candidates = [*self._compare_ops(), *comparisons]
        first = next(x for x in candidates if (not x.ok if parted else x.lost_digits))
        return Verdict(tuple(comparisons), first)

    def _outcomes(
        self, function: Callable[..., Any], wide: bool = False
    ) -> dict[tuple[str, str, Source | None], Tensor]:
        """All that a call gives, each with its name, op and line."""
        (args, kwargs), tensors, recording = self._call, self._tensors, self._recording
        made = recording.module.graph.output_node().all_input_nodes
        makers: Any = recording.module.graph.output_node().args[0] if made else []
        results_of = dict(zip(map(id, recording.results), makers, strict=False))
        traced = Survey({"result": recording.result}, data=True)
        with on_copies(tensors, self._journal, wide=wide):
            results = Survey(function(*args, **kwargs), data=True).tensors
            outcomes = {
                (name, *_place(results_of.get(id(stand_in)))): result.detach().clone()
                for name, stand_in, result in zip(
                    traced.names, traced.tensors, results, strict=False
                )
            }
            for position, node in zip(
                recording.changed, makers[len(recording.results) :], strict=False
            ):
                name = f"new {self._names[position]}"
                outcomes[name, *_place(node)] = tensors[position].detach().clone()
            for position, gradient in self._gradients(results):
                readers = list(recording.module.graph.find_nodes(op="placeholder")[position].users)
                name = f"gradient of {self._names[position]}"
                op, source = _place(readers[-1] if readers else None)
                outcomes[name, f"the {name}, through {op}", source] = gradient
        return outcomes

    def _gradients(self, results: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """Each source's position and gradient, roughly in the order that backward gives them."""
        positions = [at for at, x in enumerate(self._tensors) if x.requires_grad][::-1]
        ends = [x for x in results if x.requires_grad and x.is_floating_point()]
        if not positions or not ends or not torch.is_grad_enabled():
            return []
        # Not ones, whose gradient through a norm or a softmax is zero. Eighths fit any dtype.
        generator = torch.Generator().manual_seed(0)
        seeds = [(torch.randint(1, 17, x.shape, generator=generator) / 8).to(x) for x in ends]
        sources = [self._tensors[at] for at in positions]
        found = torch.autograd.grad(ends, sources, seeds, materialize_grads=True)
        return list(zip(positions, found, strict=True))

    def _compare_ops(self) -> list[Comparison]:
        """Runs the recorded ops three ways, keeping each one's result."""
        capture, module, nodes = self._capture, self._recording.module, self._nodes
        module.graph.output_node().args = (tuple(nodes),)
        module.recompile()
        given = [x.value for x in capture.inputs]
        values, _ = import_graph(module, given, {}, seed=capture.seed, strict=False)
        kept = [at for at, value in enumerate(values) if isinstance(value, Value)]
        precision = self._options.precision, self._options.amp_level
        outputs = mixed_values([values[at] for at in kept], *precision)
        graph = Graph(tuple(x.stored for x in capture.inputs), outputs, tuple(range(len(kept))))
        arrays = [
            to_numpy(x.permute(each.layout.order)[tuple(map(slice, each.stored.shape))])  # type: ignore[arg-type]
            for x, each in zip(self._tensors, capture.inputs, strict=True)
        ]
        plain = dataclasses.replace(self._options, precision=None)
        compiled = map(to_tensor, build(graph, options=plain)(*arrays))

        def in_pytorch(wide: bool) -> list[Tensor]:
            with on_copies(self._tensors, self._journal, wide=wide), torch.no_grad():
                found = module(*self._tensors)
                return [found[at].clone() for at in kept]

        runs = zip(kept, compiled, in_pytorch(False), in_pytorch(True), strict=True)
        return [
            compare((nodes[at].name, *_place(nodes[at])), ours, eager, exact, self._coarsest)
            for at, ours, eager, exact in runs
        ]


def _value(node: fx.Node) -> Any:
    return node.meta.get("val")


def _makes_tensor(node: fx.Node) -> bool:
    """Memory that nothing has filled yet differs from run to run."""
    is_filled = "empty" not in str(node.target)
    return node.op == "call_function" and isinstance(_value(node), Tensor) and is_filled


def _is_gradient(about: tuple[str, str, Source | None]) -> bool:
    return about[0].startswith("gradient of ")


def _place(node: Any) -> tuple[str, Source | None]:
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return "", None
    if node.name.startswith("getitem"):
        return _place(node.args[0])
    return str(node.target), user_line(node.meta.get("stack_trace"))
