"""A compiled forward that autograd can go back through."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opweld.ir.graph import Graph
from opweld.ir.source import at_source
from opweld.ops.primitives.views import inverse_order
from opweld.pytorch import private
from opweld.pytorch.calls.higher_gradients import Differentiable, Held
from opweld.pytorch.calls.launch import Launcher, draw_seed
from opweld.pytorch.calls.runnable import Run, Runnable
from opweld.pytorch.capture.forward import Output
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.layouts import Layout, layout_of
from opweld.runtime.backends import backend_for
from opweld.runtime.driver import Driver, makes_tables
from opweld.transforms.autodiff.partition import Partition
from opweld.transforms.autodiff.sections import split_sections


@dataclass
class _Section:
    """One node of autograd's graph. It gives `outputs`, and takes `sources`: inputs, then cuts.

    `sources` and `saved` are positions among a call's inputs, seed and results, in that order.
    """

    number: int
    outputs: list[int]
    sources: list[int]
    saved: list[int] = field(default_factory=list)
    # For the layouts of the gradients that arrive: a backward, and its results for each source.
    backwards: dict[Any, tuple[Launcher, dict[int, int]]] = field(default_factory=dict)


@dataclass
class _Forward:
    """What a run leaves for its sections."""

    everything: list[Tensor]
    sizes: tuple[int, ...]
    seeds: list[Tensor]
    held: Held


class DifferentiableRunnable(Runnable):
    """A backward is compiled on first use, for the gradients that arrive and their strides."""

    def overwrites(self, position: int, change: Output) -> bool:
        return super().overwrites(position, change) and not change.differentiable

    def extend(self, tensors: Sequence[Tensor]) -> None:
        self._targets = {x.stored: i for i, x in enumerate(self.capture.inputs) if x.requires_grad}
        results = [x.value for x in self.outputs if x.differentiable]
        self._plan = split_sections(results, list(self._targets))
        joints = (x for section in self._plan for x in section.outputs if x not in results)
        self.outputs += [Output(Layout(tuple(range(x.ndim))), x, True) for x in joints]

    def build(self, graph: Graph, constants: Sequence[int]) -> Launcher:
        inputs, self._first = self.capture.inputs, len(graph.inputs)
        live = [(i, x.value) for i, x in enumerate(self.outputs) if x.differentiable]
        self._places = self._targets | {x: self._first + i for i, x in reversed(live)}
        self._sections = []
        for number, section in enumerate(self._plan):
            sources = [
                *map(self._targets.get, section.targets),
                *map(self._places.get, section.cuts),
            ]
            own = [i for i, x in live if x in section.outputs]
            self._sections.append(_Section(number, own, sources))  # type: ignore[arg-type]
        self._changed = [*self.capture.changes, *self.capture.rebound]
        overwritten = {inputs[i].stored for i in self._changed}
        parts = [(x.outputs, y.cuts) for x, y in zip(self._sections, self._plan, strict=True)]
        # Weights change only in an optimizer's step, which comes after the backward.
        weights = {i for i in self.capture.state if inputs[i].requires_grad}
        changeable = [x.stored for i, x in enumerate(inputs) if i not in weights]
        backend = backend_for(self.capture.device)
        self._partition = partition = Partition(
            *(graph, parts, list(self._targets), backend.decompose),
            *(overwritten, len(self.outputs), changeable),
            tables=makes_tables(backend, self.options.scratch_limit),
        )
        fresh = (*partition.forward.outputs[: len(self.outputs)], *partition.extra)
        positions = {value: i for i, value in enumerate((*graph.inputs, *fresh))}
        positions.update({x: i for i, x in enumerate(graph.inputs) if x not in partition.copied})
        for own_section, saved in zip(self._sections, partition.saved, strict=True):
            own_section.saved = [positions[value] for value in saved]
        # With `create_graph`, the backward starts from the inputs instead of what was saved.
        self._whole = Differentiable(
            graph, self.capture.sizes.symbols, self.options, self.capture.device
        )
        read = [i for i, x in enumerate(inputs) if x.stored in partition.read]
        everywhere = (i for i in read if all(i in section.saved for section in self._sections))
        self._kept = [i for i in everywhere if i not in self._changed]
        self._held = [i for i in read if i not in self._kept]
        return super().build(partition.forward, constants)

    def drivers(self) -> list[Driver]:
        latest = (
            x for section in self._sections[::-1] for x in list(section.backwards.values())[-1:]
        )
        return [*super().drivers(), *(launcher.driver for launcher, _ in latest)]

    def seal(self, seal: Seal, tensors: list[Tensor]) -> None:
        return None

    def bind(self, tensors: list[Tensor], count: int, sizes: tuple[int, ...]) -> Run:
        changed, first = list(self.capture.changes), self._first
        check = self.overlap_check(tensors, count, changed)

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            for position in self.capture.switched_on:
                tensors[position].requires_grad_()
            held = Held({i: tensors[i] for i in self._held}, self._changed)
            seeds = [draw_seed()] if self.random else []
            results = self.launch(tensors, sizes, check, *seeds)
            counts = results[len(results) - len(self._partition.counts) :]
            everything = [*tensors, *seeds, *results]
            done = _Forward(everything, (*sizes, *map(int, counts)), seeds, held)
            for section in self._sections:
                outputs = _Call.apply(
                    self, section, done, *map(everything.__getitem__, section.sources)
                )
                for position, output in zip(section.outputs, outputs, strict=True):
                    everything[first + position] = output
            return self.write_back(everything[first:], tensors)

        return run

    def forward(self, context: Any, section: _Section, done: _Forward) -> tuple[Tensor, ...]:
        everything, first = done.everything, self._first
        saved = [everything[i] for i in section.saved]
        if len(self._sections) > 1:  # To hold a later section's output would make a cycle.
            foreign = (i >= first and i - first not in section.outputs for i in section.saved)
            saved = [x.detach() if other else x for x, other in zip(saved, foreign, strict=True)]
        context.save_for_backward(*saved)
        context.runnable, context.section, context.sizes = self, section, done.sizes
        context.held, context.seeds = done.held, done.seeds
        context.shapes = {position: everything[position].shape for position in section.sources}
        context.set_materialize_grads(False)
        return tuple(everything[first + position] for position in section.outputs)

    def backward(self, context: Any, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        inputs, section = self.capture.inputs, context.section
        grads = {i: x for i, x in zip(section.outputs, given, strict=True) if x is not None}
        saved, held = dict(zip(section.saved, context.saved_tensors, strict=True)), context.held
        if not private.graph_is_kept():
            context.held = None
        if not grads:
            return [None] * len(section.sources)
        if torch.is_grad_enabled():
            originals = {i: saved[i] for i in self._kept} | held.tensors()
            return self._backward_with_history(context, originals, grads)
        tensors = [inputs[i].layout.pack(x) if i in self.copied_in else x for i, x in saved.items()]
        layouts = {}
        for position, grad in grads.items():
            stored = grad.detach().to_dense().permute(self.outputs[position].layout.order)
            layouts[position] = layout = layout_of(stored)
            tensors.append(stored if layout.packed else layout.pack(stored))
        key = tuple(layouts.items())
        if key not in section.backwards:
            with at_source(None):  # The line that is running is autograd's own.
                section.backwards[key] = self._build_backward(section, layouts)
        launcher, reached = section.backwards[key]
        results = iter(launcher.run(list(map(launcher.address_of, tensors)), context.sizes))
        found = {}
        for position, count in reached.items():
            found[position] = next(results)
            if count == 2:
                shape = context.shapes[position]
                ids, values = found[position][None], next(results)
                found[position] = torch.sparse_coo_tensor(
                    ids, values, shape, check_invariants=False
                )
        return list(map(found.get, section.sources))

    def _backward_with_history(
        self, context: Any, given: dict[int, Tensor], grads: dict[int, Tensor]
    ) -> list[Tensor | None]:
        inputs, sources = self.capture.inputs, context.section.sources
        stored = {i: inputs[i].layout.as_stored(x) for i, x in given.items()}
        stored.update(enumerate(context.seeds, start=len(inputs)))
        incoming = {i: x.to_dense().permute(self.outputs[i].layout.order) for i, x in grads.items()}
        sizes = context.sizes[: len(self.capture.sizes.symbols)]
        found = self._whole.pull(stored, incoming, [i for i in sources if i < len(inputs)], sizes)
        return [
            found[i].permute(inverse_order(inputs[i].layout.order)) if i in found else None
            for i in sources
        ]

    def _build_backward(
        self, section: _Section, layouts: dict[int, Layout]
    ) -> tuple[Launcher, dict[int, int]]:
        receivers = {i: x.receive for i, x in layouts.items()}
        graph, counts = self._partition.backward(section.number, receivers)
        cuts = self._plan[section.number].cuts
        places = [*self._targets.values(), *(self._places[x] for x in cuts)]
        reached = {place: n for place, n in zip(places, counts, strict=True) if n}
        symbols = [*self.capture.sizes.symbols, *self._partition.symbols]
        known = dict(enumerate(x.layout for x in self.capture.inputs))
        orders = [known.get(i, Layout(())) for i, n in reached.items() for _ in range(n)]
        return Launcher(graph, self.options, symbols, orders, device=self.capture.device), reached


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, runnable: Any, section: Any, done: Any, *sources: Tensor) -> Any:
        return runnable.forward(context, section, done)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> Any:
        return None, None, None, *context.runnable.backward(context, grads)


# A `backward()` between the pieces of a function comes here while Dynamo is looking on.
private.hide_from_dynamo(_Call.backward)
