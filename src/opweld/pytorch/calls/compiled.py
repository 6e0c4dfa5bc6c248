"""What users can do with every compiled model, besides calling it."""

import functools
import os
from collections.abc import Callable
from typing import Any

from opweld.errors import InvalidArgument
from opweld.options import Options
from opweld.pytorch.calls import saving
from opweld.pytorch.calls.dispatch import Dispatcher
from opweld.pytorch.calls.dynamo import cut_into_pieces
from opweld.pytorch.calls.profiling import profile_model
from opweld.runtime.archives.contents import write_archive
from opweld.runtime.profiling.results import Profile


class CompiledModel(Dispatcher):
    """Call it as you would the model. Other attributes are the model's own."""

    # Whether Dynamo may cut the model into pieces.
    _cuts = True

    def __init__(self, model: Callable[..., Any], options: Options | None) -> None:
        if not callable(model):
            raise InvalidArgument(f"the model must be a module or a function, got {model!r}")
        if not isinstance(options, Options | None):
            raise InvalidArgument(f"options must be an opweld.Options, got {options!r}")
        super().__init__(model, options or Options(), cut_into_pieces if self._cuts else None)
        self.__wrapped__ = model

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> Any:
        raise TypeError("a compiled model cannot be copied or pickled; do that to the model itself")

    def graph(self, stage: str = "optimized") -> Any:
        """The version that ran last: its graph as "captured" or "optimized", or its "loops" as text."""
        if self._latest is None:
            raise InvalidArgument(
                "graph needs a model that has been called once, and compiled whole"
            )
        runnable = self._latest.runnable
        return runnable.launcher.driver.show(stage, runnable.capture.graph)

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
                saving.refuse("it makes several steps in a call; save one with device_iterations=1")
            if self._latest is None:
                left = next(reversed(self._lower.fallbacks), None)
                saving.refuse(
                    f"it is not whole: {left.name}" if left else "it has not been called yet"
                )
            parts = saving.parts_for(self._function, self._latest, self._catalogue.versions)
            kind, complete = self._prepare_to_save(parts)
            write_archive(path, saving.contents_of(kind, self.__wrapped__, self._latest, complete))

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As much of a call as leads to compiled code."""
        return self._run(args, kwargs)

    def _has_backward(self) -> bool:
        """Whether autograd can go back through a call."""
        return False

    def _has_parts(self) -> bool:
        """Whether `_rehearse` runs several drivers, and itself sees that nothing changes."""
        return False

    def _prepare_to_save(self, parts: list[saving.Part]) -> tuple[str, list[saving.Part]]:
        """The kind of step, and its versions with any further tensors that they read."""
        return "inference", parts
