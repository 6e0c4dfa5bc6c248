"""A step that runs from an archive, on NumPy arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opweld.backends.cpu.addresses import aligned_bytes
from opweld.backends.cpu.host import host_target
from opweld.errors import InvalidArgument
from opweld.ir.graph import reject
from opweld.ir.source import current_source
from opweld.ir.spec import Spec, map_nested, spec_of
from opweld.process.forks import new_lock
from opweld.runtime import cache, stored_code
from opweld.runtime.archives.arguments import describe_call, paths_in
from opweld.runtime.archives.contents import Contents, Version, read_archive, write_archive
from opweld.schedule.machine import ALIGNMENT

# With its code in the cache, a step gives results without importing these, or the compiler.
if TYPE_CHECKING:
    from opweld.backends.contract import Executable
    from opweld.runtime.driver import Driver
    from opweld.runtime.profiling.results import Profile
    from opweld.runtime.report import Report


class LoadedStep:
    """Call it as the step that was saved, with arrays for its tensors. It returns new arrays.

    `kind` is "inference" or "training". `state` holds the weights, buffers and optimizer state by
    name. A training step changes those arrays in place, and so may you, between calls.
    """

    def __init__(self, contents: Contents, title: str) -> None:
        self.kind, self._title = contents.kind, title
        written = set().union(*(version.written for version in contents.versions))
        self._frozen = contents.state.keys() - written if self.kind == "inference" else set()
        self._memory, state = _in_one_block(contents.state)
        for name in self._frozen:
            state[name].flags.writeable = False
        tied = {name: state[first] for name, first in contents.aliases.items()}
        self.state: Mapping[str, np.ndarray] = types.MappingProxyType(state | tied)
        self._contents = dataclasses.replace(contents, state=state)
        self._addresses = {
            version: [state[x.name].ctypes.data for x in version.state]
            for version in contents.versions
        }
        self._compiled: dict[Version, Executable] = {}
        self._drivers: dict[Version, Driver] = {}
        self._causes: list[str] = []
        self._latest = contents.versions[-1]
        self._compiling = new_lock()
        self._stepping = new_lock() if written else contextlib.nullcontext()

    @property
    def inputs(self) -> dict[str, Spec]:
        """The arrays that a call takes, by name, in the version with the most named sizes."""
        pairs = zip(self._contents.arguments, self._contents.versions[-1].arguments, strict=True)
        return {name: spec_of(x.type) for name, x in pairs}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._arrays_in(args, kwargs), lambda: np.random, self._code)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an archive with the state as it is now."""
        with self._stepping:
            write_archive(path, self._contents)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel of a call with these arguments. The state stays as it is."""
        from opweld.runtime.profiling.measuring import profile_call

        given, draws = self._arrays_in(args, kwargs), np.random.RandomState(0)
        run = functools.partial(self._run, given, lambda: draws, self._driver)
        return profile_call(run, self._title, self._causes)

    def report(self) -> Report:
        """The kernels, rewrites and memory of the version that ran last."""
        from opweld.runtime.report import join_reports

        return join_reports([self._driver(self._latest).report()], len(self._compiled))

    def graph(self, stage: str = "optimized") -> Any:
        """The version that ran last: its graph as "captured" or "optimized", or its "loops" as text."""
        return self._driver(self._latest).show(stage, lambda: self._latest.graph)

    def __repr__(self) -> str:
        return f"<{self.kind} step ({self._takes(self._contents.versions[-1])})>"

    def _arrays_in(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        parameters, names = self._contents.parameters, self._contents.arguments
        if len(args) > len(parameters):
            needed = f"at most {len(parameters)} positional arguments ({', '.join(parameters)})"
            reject("the step", needed, len(args))
        positional = dict(zip(parameters, args, strict=False))
        found, by_name = paths_in(positional, names), paths_in(kwargs, names)
        if twice := found.keys() & by_name.keys():
            reject("the step", "each argument once", f"{min(twice)} twice")
        found |= by_name
        for path, saved in self._contents.fixed.items():
            if repr(given := found.pop(path, saved)) != repr(saved):
                reject("the step", f"{path}={saved!r}, as when it was saved", repr(given))
        if found.keys() != set(names):
            reject("the step", f"the arrays {', '.join(names)}", ", ".join(found) or "none")
        return [found[name] for name in names]

    def _run(
        self,
        given: Sequence[Any],
        draws: Callable[[], Any],
        find: Callable[[Version], Executable | Driver],
    ) -> Any:
        version, arrays, values = self._choose(given)
        code, self._latest = find(version), version
        # An argument must not change under the kernels that read it.
        arrays = [x.copy() if np.may_share_memory(x, self._memory) else x for x in arrays]
        seeds = [draws().randint(2**63 - 1, size=1, dtype=np.int64)] if version.random else []
        addresses = [x.ctypes.data for x in arrays] + self._addresses[version]
        with self._stepping:
            results = code.run(addresses + [x.ctypes.data for x in seeds], values)
        positions = (at for at in range(version.output_count) if at not in version.updates)
        return map_nested(dict(zip(positions, results, strict=True)).__getitem__, version.result)

    def _choose(self, given: Sequence[Any]) -> tuple[Version, list[np.ndarray], tuple[int, ...]]:
        for version in self._contents.versions:
            try:
                arrays, values = version.signature.bind(given)
            except InvalidArgument as error:
                problem = error.message
                continue
            if version.holds(values):
                return version, arrays, values
            pairs = zip(version.signature.symbols, values, strict=True)
            named = ", ".join(f"{symbol} = {value}" for symbol, value in pairs)
            problem = f"the step needs {version.condition}, got {named}"
        takes = " or ".join(f"({self._takes(version)})" for version in self._contents.versions)
        message = f"{problem}\n  It was saved for {takes}."
        wanted = [(x.dtype, x.ndim) for x in self._latest.arguments]
        if [(getattr(x, "dtype", None), getattr(x, "ndim", None)) for x in given] == wanted:
            message += " For other sizes, call the original step with them before saving it."
        raise InvalidArgument(message, current_source())

    def _takes(self, version: Version) -> str:
        return describe_call(self._contents.arguments, [x.type for x in version.arguments])

    def _code(self, version: Version) -> Executable:
        with self._compiling:
            if version not in self._compiled:
                found = stored_code.find(self._key(version), host_target())
                self._compiled[version] = found or self._new_driver(version).executable
                self._causes.append(f"the first call with {self._takes(version)}")
            return self._compiled[version]

    def _driver(self, version: Version) -> Driver:
        with self._compiling:
            code = self._code(version)
            return self._drivers.get(version) or self._new_driver(version, code)

    def _new_driver(self, version: Version, code: Executable | None = None) -> Driver:
        from opweld.runtime.driver import Driver

        self._drivers[version] = Driver(
            version.graph,
            symbols=version.signature.symbols,
            updates=version.updates,
            constants=self._constants(version),
            executable=code,
            cache_key=self._key(version),
        )
        return self._drivers[version]

    def _constants(self, version: Version) -> list[int]:
        state = enumerate(version.state, len(version.arguments))
        return [position for position, x in state if x.name in self._frozen]

    def _key(self, version: Version) -> str:
        return cache.key_of(version.key, str(self._constants(version)), str(host_target()))


def _in_one_block(arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Copies that each start on a cache line, and the memory that holds them all."""
    rooms = {name: (x.nbytes // ALIGNMENT + 1) * ALIGNMENT for name, x in arrays.items()}
    memory, start, copies = aligned_bytes(sum(rooms.values())), 0, {}
    for name, array in arrays.items():
        copies[name] = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copies[name][...] = array
        start += rooms[name]
    return memory, copies


def load(path: str | os.PathLike[str]) -> LoadedStep:
    """The step that `step.save` wrote. It needs neither PyTorch nor the model's source.

    Nothing in the file is run as code. One that is damaged, too large or too new is refused.
    """
    if not isinstance(path, str | os.PathLike):
        reject("load", "a path", type(path).__name__)
    return LoadedStep(read_archive(path), os.path.basename(path))
