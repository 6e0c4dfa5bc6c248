"""What every compiled model shares: it finds or makes the version that fits each call."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Error, InvalidArgument, Unsupported
from opweld.ir.graph import Graph
from opweld.ir.source import current_source
from opweld.options import Options
from opweld.pytorch import private
from opweld.pytorch.calls.families import Family
from opweld.pytorch.calls.form import CallForm
from opweld.pytorch.calls.history import History
from opweld.pytorch.calls.profiling import profile_model
from opweld.pytorch.calls.program import Program, Run
from opweld.pytorch.calls.saving import contents_of, refuse
from opweld.pytorch.capture.forward import Capture, describe
from opweld.pytorch.capture.geometric import declare_caches
from opweld.pytorch.capture.lazy import materialize
from opweld.pytorch.capture.recording import record, sizes_of
from opweld.pytorch.layouts import layout_of
from opweld.pytorch.markers import marked_losses
from opweld.pytorch.survey import Call, Survey
from opweld.pytorch.watch import Watch
from opweld.runtime.archives.contents import write_archive
from opweld.runtime.compiler_settings import compiler_settings
from opweld.runtime.forks import new_lock
from opweld.runtime.interrupts import uninterrupted
from opweld.runtime.profiling.results import Profile
from opweld.runtime.report import Report, join_reports

logger = logging.getLogger("opweld")
MAX_VERSIONS = 64
MAX_BINDINGS = 256
Versions = list[tuple[Program, list[Tensor]]]


@dataclass(frozen=True)
class Binding:
    """A version, made ready for arguments of exact sizes and for the model's present tensors."""

    program: Program
    run: Run
    state: list[Tensor]
    state_fits: Callable[..., bool]
    arguments_fit: Callable[..., bool]
    is_flat: bool  # the arguments are distinct tensors and nothing else


class CompiledModel:
    """Call it as you would the model. Other attributes are the model's own."""

    # Whether the last argument of a call goes to a loss function.
    _takes_target = False

    def __init__(self, model: Callable[..., Any], options: Options | None) -> None:
        if not callable(model):
            raise InvalidArgument(f"the model must be a module or a function, got {model!r}")
        if not isinstance(options, Options | None):
            raise InvalidArgument(f"options must be an opweld.Options, got {options!r}")
        self.__wrapped__ = self._function = model
        self._options = options or Options()
        self._families: dict[Hashable, Family] = {}
        self._bindings: dict[Hashable, Binding] = {}
        self._last: tuple[Binding, Hashable] | None = None
        self._latest: Program | None = None
        self._watch: Watch | None = None
        self._compilations = 0
        self._history = History()
        self._lock = new_lock()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        raise TypeError("a compiled model cannot be copied or pickled; do that to the model itself")

    def report(self) -> Report:
        """The kernels, rewrites, fallbacks and memory of the version that ran last."""
        executables = self._latest.executables() if self._latest else []
        return join_reports((x.report() for x in executables), self._compilations)

    def graph(self, stage: str = "optimized") -> Graph:
        """The graph of the version that ran last, as "captured" or "optimized"."""
        if stage not in ("captured", "optimized"):
            raise InvalidArgument(f'graph needs "captured" or "optimized", got {stage!r}')
        if self._latest is None:
            raise InvalidArgument("graph needs a model that has been called once")
        program = self._latest
        return program.capture.graph() if stage == "captured" else program.launcher.executable.graph

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel of a call with these arguments. No weight or other state changes."""
        call = functools.partial(self._rehearse, args, kwargs)
        causes, extent = self._history.causes, (self._has_backward(), self._has_parts())
        return profile_model(self.__wrapped__, call, (args, kwargs), causes, *extent)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an archive for `opweld.load`, with the model's tensors as they are now.

        It takes arguments like those of the last call, in all the sizes compiled so far.
        """
        with self._lock:
            if self._options.device_iterations > 1:
                refuse("it makes several steps in a call; save one with device_iterations=1")
            family = next((x for x in self._families.values() if self._latest in x.programs), None)
            if family is None:
                refuse("it has not been called yet")
            self._refresh()
            # An archive takes dense arrays, so the strides of a version's arguments do not matter.
            alike = (x for x in self._families.values() if x.stands_in_for(family))
            programs = [*(p for x in alike for p in x.programs), *family.programs][-MAX_VERSIONS:]
            versions = [(x, self._state_tensors(x.capture)) for x in programs]
            usable = [(x, tensors) for x, tensors in versions if tensors is not None]
            if self._state.names != family.state_names or not usable:
                refuse("the model's tensors have changed since its last call; call it again")
            kind, complete = self._prepare_to_save(usable, family.state_key)
            write_archive(path, contents_of(kind, family.form, complete))

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As much of a call as leads to compiled code."""
        return self._run(args, kwargs)

    def _has_backward(self) -> bool:
        """Whether autograd can go back through a call."""
        return False

    def _has_parts(self) -> bool:
        """Whether `_rehearse` runs several executables, and itself sees that nothing changes."""
        return False

    def _prepare_to_save(self, versions: Versions, state_key: Any) -> tuple[str, Versions]:
        """The kind of step, and its versions with any further tensors that they read."""
        return "inference", versions

    def _prepare(self, call: Call) -> None:
        """Compiles for a call, and runs nothing."""
        with self._lock:
            self._latest = self._find_binding(call, Survey(call, data=True), self._mode()).program

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if marked_losses.get() is not None:  # inside the trace of another model
            return self._function(*args, **kwargs)
        mode = self._mode()
        if (last := self._last) and not kwargs and self._is_current():
            binding = last[0]
            if (
                last[1] == mode
                and len(args) + len(binding.state) == len(binding.program.capture.inputs)
                and binding.arguments_fit(*args)
                and len(set(map(id, args))) == len(args)
                and binding.state_fits(*binding.state)
            ):
                tensors = [*args, *binding.state]
                if binding.program.constants_hold(tensors):
                    return binding.program.capture.finish(binding.run(tensors), tensors, ())
        with self._lock:
            arguments = Survey((args, kwargs), data=True)
            binding = self._find_binding((args, kwargs), arguments, mode)
            self._last, self._latest = (binding, mode) if binding.is_flat else None, binding.program
            surveys = self._state, arguments
        tensors = [*arguments.tensors, *binding.state]
        # Here Python may have its own part of the step to do, after the compiled code's.
        with uninterrupted() if binding.program.has_effects else contextlib.nullcontext():
            return binding.program.capture.finish(binding.run(tensors), tensors, surveys)

    def _mode(self) -> Hashable:
        """The settings of PyTorch that a trace depends on."""
        autocast = private.any_autocast() and tuple(
            torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")
        )
        return self._differentiates(), autocast, torch.get_default_dtype()

    def _differentiates(self) -> bool:
        raise NotImplementedError

    def _build(self, capture: Capture, tensors: list[Tensor], count: int) -> Program:
        raise NotImplementedError

    def _state_tensors(self, capture: Capture) -> list[Tensor] | None:
        return capture.state_tensors(self._state)

    def _is_current(self) -> bool:
        return self._watch is not None and self._watch.unchanged()

    def _refresh(self, *also_watched: Any) -> None:
        """Surveys the model anew."""
        self._state = Survey((self._function, private.FORWARD_HOOKS))
        declare_caches(self._state)
        self._state_key: Hashable = self._state.key
        watched = (*self._state.containers, *self._state.bindings, *private.BACKWARD_HOOKS)
        self._watch = Watch((*watched, *also_watched))
        self._bindings.clear()
        self._last = None

    def _find_binding(self, call: Call, arguments: Survey, mode: Hashable) -> Binding:
        if not self._is_current():
            self._refresh()
            if materialize(self._function, call, self._state):
                self._refresh()
        sizes = sizes_of(arguments)
        exact = mode, arguments.key, sizes, tuple(map(describe, arguments.tensors))
        binding = self._bindings.get(exact)
        if binding and binding.state_fits(*binding.state):
            if binding.program.constants_hold([*arguments.tensors, *binding.state]):
                return binding
        elif binding:
            self._refresh()
        if len(self._bindings) >= MAX_BINDINGS:
            self._bindings.clear()

        kinds = tuple(describe(x)[2] for x in arguments.tensors)
        layouts = tuple(map(layout_of, arguments.tensors))
        key = (mode, self._state_key, arguments.key, kinds), layouts
        if key not in self._families:
            form = CallForm.of(self.__wrapped__, call, arguments, self._takes_target)
            self._families[key] = Family(sizes, form, self._state.names, self._state_key, *key)
        family, compilations = self._families[key], self._compilations
        program, state, symbol_values = self._find_program(family, call, arguments)
        if self._compilations > compilations:
            surveys = arguments, self._state
            self._history.note(self.__wrapped__, family.form, *surveys, self._differentiates())
        count = len(arguments.tensors)
        run = program.bind([*arguments.tensors, *state], count, symbol_values)
        args, kwargs = call
        flat = not kwargs and list(map(id, args)) == list(map(id, arguments.tensors))
        guards = map(private.tensor_guard, (state, arguments.tensors))
        flat = flat and not program.capture.assigns and not program.copied_back
        binding = Binding(program, run, state, *guards, flat)  # type: ignore[call-arg, arg-type]
        self._bindings[exact] = binding
        return binding

    def _find_program(
        self, family: Family, call: Call, arguments: Survey
    ) -> tuple[Program, list[Tensor], tuple[int, ...]]:
        sizes, count = sizes_of(arguments), len(arguments.tensors)
        for position, program in enumerate(family.programs):
            symbol_values = program.capture.sizes.symbol_values(sizes)
            state = None if symbol_values is None else self._state_tensors(program.capture)
            if state is not None and symbol_values is not None:
                if not program.constants_hold(tensors := [*arguments.tensors, *state]):
                    with compiler_settings():
                        family.programs[position] = self._compile(program.capture, tensors, count)
                    self._bindings.clear()
                return family.programs[position], state, symbol_values

        with compiler_settings():
            capture = self._capture(family, call, arguments)
            state, symbol_values = self._state_tensors(capture), capture.sizes.symbol_values(sizes)
            assert state is not None and symbol_values is not None, "a trace fits its own call"
            program = self._compile(capture, [*arguments.tensors, *state], count)
        family.programs.append(program)
        del family.programs[:-MAX_VERSIONS]
        for stale in list(self._families)[:-MAX_VERSIONS]:
            del self._families[stale]
        return program, state, symbol_values

    def _compile(self, capture: Capture, tensors: list[Tensor], count: int) -> Program:
        program = self._build(capture, tensors, count)
        self._compilations += 1
        return program

    def _capture(self, family: Family, call: Call, arguments: Survey) -> Capture:
        differentiates = self._differentiates()
        if differentiates and any(map(private.has_backward_hooks, self._state.modules)):
            message = "a module's backward hook cannot be compiled; use a torch.autograd.Function"
            raise Unsupported(message, current_source())

        def attempt(varying: Sequence[int]) -> Capture:
            with torch.inference_mode(False), torch.set_grad_enabled(differentiates):
                recording = record(self._function, call, arguments, self._state, varying)
            return Capture(recording, arguments, self._state, self._options)

        if varying := self._sizes_to_vary(family, arguments):
            try:
                return attempt(sorted(varying))
            except Error as error:
                logger.info("compiling for fixed sizes, as symbolic ones failed: %s", error)
        return attempt(())

    def _sizes_to_vary(self, family: Family, arguments: Survey) -> set[int]:
        return family.sizes_to_vary(arguments)
