"""Runs the user's code once on tensors that hold no data, and records a functional ATen graph.

This is `torch.export`'s machinery in a single pass, with tensors as the only inputs.
"""

import random
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from opweld.errors import Error, IndexOutOfRange, InvalidArgument, Unsupported
from opweld.ir.source import current_source
from opweld.pytorch import devices, private
from opweld.pytorch.aten.decompositions import decomposition_table
from opweld.pytorch.aten.shape_rules import SHAPE_RULES
from opweld.pytorch.capture.conversions import Retrace
from opweld.pytorch.capture.custom_functions import apply_hooks
from opweld.pytorch.capture.inner_gradients import separate_targets
from opweld.pytorch.capture.tracing import Tracer
from opweld.pytorch.capture.user_lines import user_frame
from opweld.pytorch.dtypes import from_torch
from opweld.pytorch.layouts import Layout, layout_of, overlaps_itself
from opweld.pytorch.markers import marked_losses
from opweld.pytorch.private import FunctionalTensor, current_value
from opweld.pytorch.rebuilding import copy_with
from opweld.pytorch.snapshots import DELETED, Assignment, Snapshot
from opweld.pytorch.survey import Call, Survey
from opweld.runtime.compiler_settings import compiler_settings


@dataclass
class Operand:
    """A tensor that the code reads: the real one, its placeholder, and what the code sees."""

    real: Tensor
    layout: Layout
    fake: Tensor
    traced: Tensor
    history: Any


class _GapsMatter(BaseException):
    """The code changes an argument with gaps, so it matters where `reshape` or `contiguous` copies."""


def sizes_of(arguments: Survey) -> tuple[int, ...]:
    """Every size in the arguments that could be symbolic."""
    axes = (size for tensor in arguments.tensors for size in tensor.shape)
    return (*axes, *(container[name] for container, name in arguments.numbers))


class Recording:
    """`module` takes `operands`, of which the arguments come first, then the `numbers`.

    It returns the `results`, then the new value of each operand in `changed`. The sizes at the
    positions `varying` in `sizes_of(arguments)` are symbolic.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        arguments: Survey,
        state: Survey,
        varying: Collection[int],
        with_gaps: bool = False,
    ) -> None:
        self._with_gaps = with_gaps
        self._function, self._call, self._arguments, self._state = function, call, arguments, state
        self.shapes = private.ShapeEnv(duck_shape=False, specialize_zero_one=True)
        self._fake_mode = private.FakeTensorMode(shape_env=self.shapes, export=True)
        self.sizes: list[Any] = [
            private.size_symbol(self.shapes, f"size{i}", size)
            if i in varying and size > 1
            else size
            for i, size in enumerate(sizes_of(arguments))
        ]
        self.operands: list[Operand] = []
        self._on_each_device: dict[Any, Tensor] = {}
        self._lifted: dict[int, Tensor] = {}
        self.numbers = self.sizes[len(self.sizes) - len(arguments.numbers) :]
        sizes = iter(self.sizes)
        fakes = [self._fake(x, [next(sizes) for _ in x.shape]) for x in arguments.tensors]
        table = decomposition_table()
        with self._fake_mode, private.export_context(table, SHAPE_RULES):
            self.module = make_fx(lambda *given: self._trace(*given), table)(fakes, self.numbers)
        self._tidy(len(fakes))

    def _fake(self, real: Tensor, shape: Sequence[Any]) -> Tensor:
        from_torch(real.dtype)
        with self._fake_mode:
            strides = layout_of(real).strides(shape)
            return torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)

    def _add(self, real: Tensor, fake: Tensor) -> Tensor:
        traced = FunctionalTensor.to_functional(fake).requires_grad_(real.requires_grad)
        self.operands.append(Operand(real, layout_of(real), fake, traced, None))
        # Here, mixed devices are refused before an op trips over them.
        self._on_each_device[real.device, real.ndim > 0] = real
        devices.common_device(self._on_each_device.values())
        return traced

    def _lift(self, real: Tensor) -> Tensor:
        if id(real) not in self._lifted:
            with private.outside_trace(), private.NoTorchFunction():
                fake = self._fake(real, real.shape)
            with private.NoTorchFunction():
                self._lifted[id(real)] = self._add(real, fake)
        return self._lifted[id(real)]

    def _trace(self, fakes: list[Tensor], numbers: list[Any]) -> list[Any]:
        with private.FunctionalTensorMode(export=True):
            tracer = Tracer(self._lift)
            args, kwargs, copied = self._stand_in_arguments(tracer, fakes, numbers)
            snapshots = Snapshot(self._state), Snapshot(copied)
            generators = _python_generators()
            losses: list[Tensor] = []
            token = marked_losses.set(losses)
            try:
                with private.symbolic_python(), tracer.running():
                    self.result = self._function(*args, **kwargs)
            finally:
                marked_losses.reset(token)
                undone = [snapshot.undo() for snapshot in snapshots]
            self.marked_loss = losses[-1] if losses else None
            self.assignments: list[list[Assignment]] = [found for found, _ in undone]
            self.assignments[0] = [x for x in self.assignments[0] if not self._puts_back(x)]
            if lost := [name for _, names in undone for name in names]:
                message = f"the model changes {lost[0]}, which a compiled call would not repeat"
                raise Unsupported(f"{message}; keep it in a buffer, or change it between calls")
            if generators != _python_generators():
                message = "the model draws from Python's or NumPy's random numbers"
                raise Unsupported(f"{message}, which would be frozen; use torch.rand")
            return self._collect(tracer)

    def _puts_back(self, change: Assignment) -> bool:
        """`self.buffer += 1` changes a tensor in place, and assigns it to where it was."""
        old = self._state.containers[change.position].get(change.name)
        return id(old) in self._lifted and self._lifted[id(old)] is change.value

    def _stand_in_arguments(
        self, tracer: Tracer, fakes: list[Tensor], numbers: list[Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], Survey]:
        arguments = self._arguments
        if any(isinstance(x, np.ndarray) for x in arguments.opaque):
            message = "a compiled model needs tensors, got a NumPy array; use torch.from_numpy"
            raise InvalidArgument(message, current_source())
        for real, fake in zip(arguments.tensors, fakes, strict=True):
            self._add(real, fake)
            operand = self.operands[-1]
            if self._with_gaps and operand.layout.gaps:
                operand.traced = operand.layout.spread(operand.traced)
            elif real.requires_grad and torch.is_grad_enabled():
                # Unlike a leaf, the result of an op may be changed in place.
                operand.traced = operand.traced.clone()
            operand.history = operand.traced.grad_fn
        traced = [operand.traced for operand in self.operands]
        self._initial = [current_value(x) for x in traced]
        parts: dict[int, Any] = {id(x): x for x in arguments.opaque}
        parts.update(zip(map(id, arguments.tensors), traced, strict=True))
        with private.outside_trace():
            parts.update(
                {id(x): x.detach().requires_grad_(x.requires_grad) for x, *_ in arguments.sparse}
            )
            args, kwargs = copy_with(self._call, parts)
            copied = Survey((args, kwargs), data=True)
        for (container, name), number in zip(copied.numbers, numbers, strict=True):
            container[name] = number
        for survey, tensors in ((copied, traced), (self._state, self._state.tensors)):
            for matrix, first, extent in survey.sparse:
                tracer.sparse.add(matrix, tensors[first : first + 3], extent["columns"])
        return args, kwargs, copied

    def _collect(self, tracer: Tracer) -> list[Any]:
        values = [change.value for found in self.assignments for change in found]
        with private.outside_trace():
            found = Survey((self.result, self.marked_loss, values), data=True)
        if found.sparse:
            raise Unsupported("a compiled model cannot return or store a sparse matrix")
        self.shared = [*found.opaque, DELETED]
        stand_ins = [tracer.stand_in(x) for x in found.tensors]
        positions = {id(operand.traced): i for i, operand in enumerate(self.operands)}
        pairs = list(zip(found.tensors, stand_ins, strict=True))
        # From the id of an object in the result to the operand that it is.
        self.passed = {id(x): positions[id(y)] for x, y in pairs if id(y) in positions}
        self.results = [*(x for x, y in pairs if id(y) not in positions), *found.scalars]
        initial = [*self._initial, *(x.fake for x in self.operands[len(self._initial) :])]
        self.changed = [
            i for i, x in enumerate(self.operands) if current_value(x.traced) is not initial[i]
        ]
        self.new_histories = [
            i for i, x in enumerate(self.operands) if x.traced.grad_fn is not x.history
        ]
        if not self._with_gaps and any(self.operands[i].layout.gaps for i in self.changed):
            raise _GapsMatter
        for operand in self.operands:
            if operand.traced.shape != operand.fake.shape:
                raise Unsupported(
                    "the model resizes an argument or buffer; give it its final shape"
                )
        if any(overlaps_itself(self.operands[position].real) for position in self.changed):
            raise Unsupported("the model changes an expanded argument in place; pass a clone")
        self._check_strided_reads(tracer)
        returned = [*self.results, *(self.operands[i].traced for i in self.changed)]
        return [current_value(x) if isinstance(x, Tensor) else x for x in returned]

    def _check_strided_reads(self, tracer: Tracer) -> None:
        """A trace sees each operand as the whole of its storage, which `as_strided` can tell."""
        self.at_storage_start = []
        for position, operand in enumerate(self.operands if tracer.strided else ()):
            reads = [
                x for memory, x in tracer.strided if memory is operand.traced.untyped_storage()
            ]
            if reads and not operand.layout.packed:
                raise Unsupported("as_strided needs an argument without gaps; pass a clone")
            if any(reads):
                self.at_storage_start.append(position)

    def _tidy(self, argument_count: int) -> None:
        """Makes placeholders of the tensors lifted on the way, and drops what nothing uses."""
        graph = self.module.graph
        graph.set_codegen(torch.fx.graph.CodeGen())
        after_arguments = list(graph.nodes)[argument_count]
        placeholders = {}
        with graph.inserting_before(after_arguments):
            for position, operand in enumerate(self.operands[argument_count:]):
                placeholders[id(operand.fake)] = node = graph.placeholder(f"state{position}")
                node.meta["val"] = operand.fake
        for node in graph.find_nodes(op="get_attr"):
            if placeholder := placeholders.get(id(getattr(self.module, node.target))):
                node.replace_all_uses_with(placeholder)
                graph.erase_node(node)
        apply_hooks(graph)
        separate_targets(graph)
        insert_deferred_runtime_asserts(self.module, self.shapes, "opweld", export=True)
        graph.eliminate_dead_code()


def record(*request: Any) -> Recording:
    """A `Recording`, or an error with the user's line and a way out."""
    # A trace changes PyTorch's dispatch tables while it runs, so only one may run at a time.
    with compiler_settings():
        while True:
            try:
                return Recording(*request)
            except Retrace:
                continue
            except _GapsMatter:
                request = (*request, True)
            except Error:
                raise
            except Exception as error:
                raise _explain(error) from error


def _explain(error: Exception) -> Error:
    source = user_frame(reversed(list(traceback.walk_tb(error.__traceback__)))) or current_source()
    if isinstance(error, GuardOnDataDependentSymNode):
        return Unsupported(
            "the model's Python code depends on a tensor's values, which are unknown when it is "
            "compiled; use torch.where, torch.cond or a mask, or torch.compile with "
            'backend="opweld"',
            source,
        )
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, IndexError):
        return IndexOutOfRange(reason, source)
    return Unsupported(
        f"the model cannot be captured: {type(error).__name__}: {reason}\n"
        "  If it runs in plain PyTorch, do this line's work outside the compiled code.",
        source,
    )


def _python_generators() -> tuple[Any, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position
