"""Runs the user's code once on tensors that hold no data, and records a functional ATen graph.

This is `torch.export`'s machinery in a single pass, under a watcher that accounts for the Python.
"""

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from opweld.errors import Error, IndexOutOfRange, Unsupported
from opweld.ir.source import Source, current_source
from opweld.process.interrupts import pass_on_signal, uninterrupted
from opweld.pytorch import private
from opweld.pytorch.aten.decompositions import decomposition_table
from opweld.pytorch.aten.shape_rules import SHAPE_RULES
from opweld.pytorch.capture import claims, gradient_check, patches, shared_memory, size_arithmetic
from opweld.pytorch.capture.backward import Gradients, running_gradients
from opweld.pytorch.capture.custom_functions import apply_hooks
from opweld.pytorch.capture.decisions import DecidingShapes
from opweld.pytorch.capture.geometric import skip_kernel_choice
from opweld.pytorch.capture.gradient_cuts import Copies
from opweld.pytorch.capture.inner_gradients import separate_targets
from opweld.pytorch.capture.interception import Interception
from opweld.pytorch.capture.leftovers import Leftovers
from opweld.pytorch.capture.operands import Operands, Variation
from opweld.pytorch.capture.real_values import RealValues
from opweld.pytorch.capture.tracing import GradientsNeeded, Tracer
from opweld.pytorch.capture.user_lines import user_frame
from opweld.pytorch.guards.guard import Guard
from opweld.pytorch.guards.watcher import Abandoned, Retrace, Watcher
from opweld.pytorch.layouts import overlaps_itself
from opweld.pytorch.markers import marked_losses
from opweld.pytorch.private import current_value
from opweld.pytorch.survey import Call
from opweld.runtime.compiler_settings import compiler_settings


@dataclass
class Request:
    """How to trace. `pick_loss` is given the result and the marked losses of a training step."""

    variation: Variation = field(default_factory=Variation)
    substitutes: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    pick_loss: Callable[[Any, list[Tensor]], Tensor] | None = None
    gradients: bool = False
    # Whether the results need no history, though `gradients` may come to be on.
    is_inference: bool = False
    may_guess: bool = True
    # What earlier tries have learnt.
    with_gaps: bool = False
    is_warm: bool = False
    copies: set[int] = field(default_factory=set)


def torch_settings() -> tuple[Any, ...]:
    """Those that a trace depends on, but for the gradient mode."""
    autocast = private.any_autocast() and tuple(
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")
    )
    return autocast, torch.get_default_dtype(), private.default_device()


class Recording:
    """`module` takes `operands`, of which the first `count` are in the arguments, then `integers`,
    then the new weights of the `updates`.

    It returns the `results`, the new value of each operand in `changed`, and each update's weights
    and gradients. `sizes` lists the
    axes of the operands at the positions `sized`, then the integers.

    If `error` is set, the trace has failed, and only its `watcher` and `lifted` are of use.
    """

    def __init__(self, function: Callable[..., Any], call: Call, request: Request) -> None:
        self._function, self._call, self.request = function, call, request
        self.error: Error | None = None
        self._is_inference = torch.is_inference_mode_enabled()
        self.shapes = DecidingShapes(request.may_guess)
        self._fake_mode = private.FakeTensorMode(shape_env=self.shapes, export=True)
        # With symbolic sizes, making and checking its entries takes longer than they save.
        self._fake_mode.cache_enabled = False

    def run(self, interrupts: list[Any]) -> None:
        table = decomposition_table()
        try:
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self.request.gradients),
                self._fake_mode,
                private.sizes_taken_as_general(self.request.variation.everything),
                patches.composite_ops_kept(table, SHAPE_RULES),
                patches.compiling(),
                patches.without_cudnn(),
                size_arithmetic.remembered_for(self.shapes),
            ):
                self.module = make_fx(lambda: self._trace(interrupts), table)()
            self._tidy()
        except GradientsNeeded:
            if self.request.is_inference:
                self.request.gradients = True
                raise Retrace from None
            self._fail(RuntimeError("autograd.grad needs gradients, and they are off"))
        except Abandoned:
            self._fail(self.watcher.failure or InterruptedError())
        except Exception as error:  # noqa: BLE001  (the model may raise anything)
            pass_on_signal(error)
            self._fail(self.watcher.failure or error)

    @property
    def failed_at(self) -> Source | None:
        return self.watcher.failed_at

    def _fail(self, error: Exception) -> None:
        self.error = error if isinstance(error, Error) else _explain(error, self.failed_at)

    def _trace(self, interrupts: list[Any]) -> list[Any]:
        request, interception = (
            self.request,
            Interception(self.request.substitutes, self._is_inference),
        )
        self.lifted = lifted = Operands(self._fake_mode, request.variation, request.with_gaps)
        watcher = Watcher(
            lifted.symbol_for, interception.substitute, private.real_tensors, interrupts
        )
        self.watcher, interception.watcher, lifted.ledger = watcher, watcher, watcher.ledger
        interception.operands = lifted
        self._copies = Copies(request.copies)
        self._gradients = Gradients(watcher.ledger, lifted)
        self._tracer = interception.tracer = Tracer(watcher, lifted, self._copies, self._gradients)
        self.shapes.values = RealValues(get_proxy_mode().tracer, lifted)  # type: ignore[union-attr]
        with (
            private.FunctionalTensorMode(export=True),
            patches.plain_modules(),
            watcher.attending(),
        ):
            try:
                self._run_code()
            finally:
                watcher.ledger.journal.undo()
                lifted.states.restore()
            self.shapes.values = None
            return self._collect()

    def _run_code(self) -> None:
        watcher, (args, kwargs) = self.watcher, (list(self._call[0]), dict(self._call[1]))
        had_gradients, settings, losses = torch.is_grad_enabled(), torch_settings(), list[Tensor]()
        with (
            _setting(marked_losses, losses),
            _setting(running_gradients, self._gradients),
            private.SymbolicIndexing(),
            patches.without_dynamo(),
            self._tracer,
        ):
            watcher.ledger.start(self._function, args, kwargs)
            skip_kernel_choice(watcher.ledger)
            self.result = watcher.run(self._function, args, kwargs)
            self.lifted.vary_counters()
            pick = self.request.pick_loss
            self.loss = pick and self.lifted.stand_in(pick(self.result, losses))
        if settings != torch_settings():
            watcher.refuse("the model leaves autocast or a default changed; change it in a block")
        has_changed = torch.is_grad_enabled() != had_gradients and not self.request.is_inference
        if has_changed and had_gradients:
            watcher.ledger.journal.defer(private.set_grad_enabled, False)
        elif has_changed:
            watcher.refuse("the model leaves gradients switched on; use torch.enable_grad()")
        for operand, grad in self._gradients.assigned.values():
            watcher.ledger.journal.defer(setattr, operand.real, "grad", grad, is_write=True)
        self.leftovers = Leftovers(
            watcher, self.lifted, self.result, self.loss, self._has_histories()
        )

    def _has_histories(self) -> bool:
        """Whether autograd will go back through a call."""
        return self.request.gradients and not (self.request.is_inference or self.request.pick_loss)

    def _collect(self) -> list[Any]:
        self.operands = operands = sorted(self.lifted.tensors, key=lambda x: x.rank)
        self.integers = self.lifted.integers
        self.count = sum(x.rank == 0 for x in operands)
        self.sized = [
            position
            for position, x in enumerate(operands)
            if x.rank == 0 or any(isinstance(size, torch.SymInt) for size in x.fake.shape)
        ]
        axes = (size for position in self.sized for size in operands[position].fake.shape)
        self.sizes: list[Any] = [*axes, *(x.symbol for x in self.integers)]
        self.results = self.leftovers.results
        self.changed = [
            i for i, x in enumerate(operands) if current_value(x.traced) is not x.initial
        ]
        self.new_histories = [
            i for i, x in enumerate(operands) if x.traced.grad_fn is not x.history
        ]
        tensors = [x for x in self.results if isinstance(x, Tensor)]
        self._sharing = shared_memory.Sharing(self.results, [x.traced for x in operands])
        self._check_changes()
        self._check_strided_reads()
        self._copies.check_use([*tensors, *(x.traced for x in operands)])
        self.differentiable = [
            getattr(x, "requires_grad", False)
            and not self.request.is_inference
            and not self._gradients.is_spent(x)
            for x in self.results
        ]
        self.updates = self._gradients.updates
        if self._gradients.spent:  # An optimizer's write gives a weight no history.
            self.new_histories = [i for i in self.new_histories if not operands[i].real.is_leaf]
        ends = [*tensors, *(operands[i].traced for i in self.changed)]
        self._reached = gradient_check.reached_operands(ends, operands)
        owners = (operands[i].traced for i in self._sharing.operands)
        returned = [*self.results, *(operands[i].traced for i in self.changed), *owners]
        values = [current_value(x) if isinstance(x, Tensor) else x for x in returned]
        return [*values, *(x for update in self.updates for x in (*update.weights, *update.grads))]

    def _check_changes(self) -> None:
        matters = (self.operands[i] for i in (*self.changed, *self._sharing.operands))
        if not self.request.with_gaps and any(x.layout.gaps for x in matters):
            # It now matters where `reshape` or `contiguous` copies.
            self.request.with_gaps = True
            raise Retrace
        if any(x.traced.shape != x.fake.shape for x in self.operands):
            raise Unsupported("the model resizes an argument or buffer; give it its final shape")
        if any(overlaps_itself(self.operands[position].real) for position in self.changed):
            raise Unsupported("the model changes an expanded argument in place; pass a clone")

    def _check_strided_reads(self) -> None:
        """A trace sees each operand as the whole of its storage, which `as_strided` can tell."""
        self.at_storage_start, strided = [], self._tracer.strided
        for position, operand in enumerate(self.operands if strided else ()):
            reads = [x for memory, x in strided if memory is operand.traced.untyped_storage()]
            if reads and not operand.layout.packed:
                raise Unsupported("as_strided needs an argument without gaps; pass a clone")
            if any(reads):
                self.at_storage_start.append(position)

    def _tidy(self) -> None:
        """Puts the placeholders in order, and drops what nothing uses."""
        graph = self.module.graph
        graph.set_codegen(fx.graph.CodeGen())
        inputs: list[Any] = [*self.operands, *self.integers]
        unknown = (node for update in self.updates for node in update.placeholders)
        for node in reversed([*(x.node for x in inputs), *unknown]):
            if (first := next(iter(graph.nodes))) is not node:
                first.prepend(node)
        nodes = private.tree_leaves(graph.output_node().args)
        count, shared = len(self.results), len(self._sharing.operands)
        outputs, end = nodes[:count], count + len(self.changed)
        self.views = self._sharing.views(outputs, nodes[end : end + shared], self.differentiable)
        self.results += (node.meta["val"] for node in outputs[count:])
        graph.output_node().args = ([*outputs, *nodes[count:end], *nodes[end + shared :]],)
        self.lifted.require_no_overflow(graph)
        gradient_check.require_paths(graph, self._reached)
        apply_hooks(graph)
        separate_targets(graph)
        claims.insert(graph, self.shapes.claims, self.shapes)
        insert_deferred_runtime_asserts(self.module, self.shapes, "opweld", export=True)
        graph.eliminate_dead_code()
        groups: list[Any] = [
            [x.place for x in self.operands if not x.is_number],
            [x.place for x in self.integers],
            [x.place for x in self.operands if x.is_number and not x.is_drawn],
            [*self.leftovers.places, *(x.place for x in self.lifted.draws)],
        ]
        self.guard = Guard(self.watcher.ledger, groups)
        if self.guard.fetch(self._function, *self._call) is None:
            if not self.request.is_warm:  # Trusted code may have filled a cache on first use.
                self.request.is_warm = True
                raise Retrace
            _, changed = self.guard.compare(self._function, *self._call)
            name = ".".join(changed[0][0].names()) if changed else "an object"
            raise Unsupported(f"{name}, which the model reads, changed in a way that was not seen")


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """The finalizer of some old object would seem to be the model's own code."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def record(function: Callable[..., Any], call: Call, request: Request) -> Recording:
    # A trace changes PyTorch's dispatch tables while it runs, so only one may run at a time.
    with (
        compiler_settings(),
        uninterrupted(yields_to_second=True) as interrupts,
        _without_collections(),
    ):
        while True:
            with contextlib.suppress(Retrace):
                (recording := Recording(function, call, request)).run(interrupts)
                return recording


def _explain(error: Exception, source: Source | None) -> Error:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    source = user_frame(frames) or source or current_source()
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, IndexError):
        explained: Error = IndexOutOfRange(reason, source)
    else:
        explained = Unsupported(
            f"the model cannot be captured: {type(error).__name__}: {reason}\n"
            "  If it runs in plain PyTorch, do this line's work outside the compiled code.",
            source,
        )
    explained.__cause__ = error
    return explained
