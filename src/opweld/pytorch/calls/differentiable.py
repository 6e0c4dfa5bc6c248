"""A compiled forward that autograd can go back through."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.ir.graph import Graph
from opweld.ops.views import inverse_order
from opweld.pytorch import private
from opweld.pytorch.calls.higher_gradients import Differentiable, Held
from opweld.pytorch.calls.launch import Launcher, draw_seed
from opweld.pytorch.calls.overlaps import OverlapCheck
from opweld.pytorch.calls.program import Program, Run
from opweld.pytorch.capture.forward import Output
from opweld.pytorch.layouts import Layout, layout_of
from opweld.runtime.executable import Executable
from opweld.transforms.partition import Partition


class DifferentiableProgram(Program):
    """A backward is compiled on first use, for the gradients that arrive and their strides."""

    def overwrites(self, position: int, change: Output) -> bool:
        return super().overwrites(position, change) and not change.differentiable

    def build(self, graph: Graph, constants: Sequence[int]) -> Launcher:
        inputs = self.capture.inputs
        self._targets = [i for i, x in enumerate(inputs) if x.requires_grad]
        overwritten = {inputs[i].stored for i in self.capture.changes}
        self._partition = partition = Partition(
            graph,
            [i for i, x in enumerate(self.outputs) if x.differentiable],
            [inputs[i].stored for i in self._targets],
            overwritten,
            len(self.outputs),
        )
        outputs = partition.forward.outputs
        fresh = (*outputs[: len(self.outputs)], *partition.extra)
        positions = {value: i for i, value in enumerate((*graph.inputs, *fresh))}
        positions.update({x: i for i, x in enumerate(graph.inputs) if x not in overwritten})
        self._saved = [positions[value] for value in partition.saved]
        self._backwards: dict[Any, tuple[Launcher, dict[int, int]]] = {}
        # With `create_graph`, the backward starts from the inputs instead of what was saved.
        self._whole = Differentiable(
            graph, self.capture.sizes.symbols, self.options, self.capture.device
        )
        read = [i for i, x in enumerate(inputs) if x.stored in partition.read]
        self._kept = [i for i in read if i in self._saved and i not in self.capture.changes]
        self._held = [i for i in read if i not in self._kept]
        return super().build(partition.forward, constants)

    def executables(self) -> list[Executable]:
        latest = list(self._backwards.values())[-1:]
        return [*super().executables(), *(launcher.executable for launcher, _ in latest)]

    def bind(self, tensors: list[Tensor], count: int, sizes: tuple[int, ...]) -> Run:
        changed = list(self.capture.changes)
        check = OverlapCheck(tensors, count, changed) if changed else None

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            held = Held({i: tensors[i] for i in self._held}, changed)
            return self.write_back(_Call.apply(self, (sizes, check, held), *tensors), tensors)

        return run

    def forward(self, context: Any, call: Any, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        sizes, check, context.held = call
        context.seeds = seeds = [draw_seed()] if self.random else []
        results = self.launch(tensors, sizes, check, *seeds)
        everything = [*tensors, *seeds, *results]
        context.save_for_backward(*(everything[i] for i in self._saved))
        counts = results[len(results) - len(self._partition.counts) :]
        context.program, context.sizes = self, (*sizes, *map(int, counts))
        context.shapes = {position: tensors[position].shape for position in self._targets}
        context.set_materialize_grads(False)
        pairs = list(zip(results, self.outputs, strict=False))
        context.mark_non_differentiable(*(y for y, output in pairs if not output.differentiable))
        return tuple(y for y, _ in pairs)

    def backward(self, context: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        inputs = self.capture.inputs
        saved, held = dict(zip(self._saved, context.saved_tensors, strict=True)), context.held
        if not private.graph_is_kept():
            context.held = None
        if torch.is_grad_enabled():
            given = {i: saved[i] for i in self._kept} | held.tensors()
            return self._backward_with_history(context, given, grads)
        tensors = [inputs[i].layout.pack(x) if i in self.copied_in else x for i, x in saved.items()]
        layouts = {}
        for position, grad in enumerate(grads):
            if grad is not None and self.outputs[position].differentiable:
                stored = grad.detach().to_dense().permute(self.outputs[position].layout.order)
                layouts[position] = layout = layout_of(stored)
                tensors.append(stored if layout.packed else layout.pack(stored))
        key = tuple(layouts.items())
        if key not in self._backwards:
            self._backwards[key] = self._build_backward(layouts)
        launcher, reached = self._backwards[key]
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
        return [found.get(position) for position in range(len(inputs))]

    def _backward_with_history(
        self, context: Any, given: dict[int, Tensor], grads: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        inputs = self.capture.inputs
        stored = {i: inputs[i].layout.as_stored(x) for i, x in given.items()}
        stored.update(enumerate(context.seeds, start=len(inputs)))
        incoming = {
            position: grad.to_dense().permute(output.layout.order)
            for position, (grad, output) in enumerate(zip(grads, self.outputs, strict=True))
            if grad is not None and output.differentiable
        }
        sizes = context.sizes[: len(self.capture.sizes.symbols)]
        found = self._whole.pull(stored, incoming, self._targets, sizes)
        orders = (inverse_order(x.layout.order) for x in inputs)
        return [found[i].permute(order) if i in found else None for i, order in enumerate(orders)]

    def _build_backward(self, layouts: dict[int, Layout]) -> tuple[Launcher, dict[int, int]]:
        """The backward, and how many of its results belong to each input that it reaches."""
        graph, counts = self._partition.backward({i: x.receive for i, x in layouts.items()})
        reached = {target: n for target, n in zip(self._targets, counts, strict=True) if n}
        symbols = [*self.capture.sizes.symbols, *self._partition.symbols]
        orders = [self.capture.inputs[i].layout for i, n in reached.items() for _ in range(n)]
        return Launcher(graph, self.options, symbols, orders, device=self.capture.device), reached


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, program: Any, call: Any, *tensors: Tensor) -> Any:
        return program.forward(context, call, list(tensors))

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> Any:
        return None, None, *context.program.backward(context, grads)
