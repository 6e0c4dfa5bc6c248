"""What a script can register: hooks around each compilation, and parsers for its arguments."""

import abc
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from opweld.compat.poptorch.errors import UnrecoverableError
from opweld.ir.graph import reject
from opweld.pytorch.calls.micro_batches import REBUILDERS

Hooks = OrderedDict[int, Callable[[], Any]]
_before: Hooks = OrderedDict()
_after: Hooks = OrderedDict()


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _register(_before, hook)


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _register(_after, hook)


def _register(hooks: Hooks, hook: Callable[[], Any]) -> RemovableHandle:
    if not callable(hook):
        raise UnrecoverableError(f"a compile hook must be callable, got {hook!r}")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


@contextlib.contextmanager
def compile_hooks() -> Iterator[None]:
    for hook in list(_before.values()):
        hook()
    yield
    for hook in list(_after.values()):
        hook()


class ICustomArgParser(abc.ABC):
    """Says how an argument of some class is cut into micro-batches."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[Tensor]:
        """The tensors in `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        """An object like the original, with these tensors in that order."""


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """None removes the class's parser."""
    if arg_parser is None:
        REBUILDERS.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        parts, make = arg_parser.yieldTensors, arg_parser.reconstruct
        REBUILDERS[arg_data_type] = lambda x, change: make(x, map(change, parts(x)))
    else:
        reject("registerCustomArgParser", "an ICustomArgParser", type(arg_parser).__name__)
