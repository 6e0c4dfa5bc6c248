"""The table from ATen ops to ours.

A lowering gets every positional argument of the op's schema, defaults included, and the
keyword-only arguments that the caller gave. A tensor is a `Value`, a SymInt a `Size` and a dtype
one of ours. A scalar is a number, a `Size`, or a `Value` with no axes if it is known only at run
time. Arguments that only place memory (device, layout, memory format) are left out.
A lowering that has a keyword-only parameter `site` also gets the `Site` of the call.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from opweld.ir.dtypes import DType
from opweld.ir.graph import Type, Value
from opweld.ir.sizes import Shape, Size

Lowering = Callable[..., Any]
Function = TypeVar("Function", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


class Decline(Exception):
    """Raised by a lowering for arguments that it does not cover. PyTorch then runs the op."""


class Site(Protocol):
    """What PyTorch's trace knows of one call, beyond its arguments."""

    @property
    def dtype(self) -> DType:
        """The dtype of the first result."""

    @property
    def dtypes(self) -> list[DType]:
        """The dtype of each result, which is known even where data decides the shapes."""

    @property
    def shape(self) -> Shape:
        """The shape of the first result."""

    @property
    def types(self) -> list[Type]:
        """The type of each result."""

    @property
    def common_dtype(self) -> DType:
        """The dtype to which PyTorch promotes the first two arguments."""

    def random_key(self) -> Value:
        """An int64 scalar that no other random op draws from."""

    def require(self, condition: Any, message: str) -> None:
        """Fails the call unless every element of the condition holds, used or not."""

    def resize(self, x: Value, axis: int, size: Size) -> Value:
        """`x` with an axis's size restated as another that PyTorch holds to be equal."""

    def strides(self) -> tuple[Shape, Size]:
        """The first argument's strides and storage offset in eager PyTorch."""

    def storage(self) -> tuple[Value, Size]:
        """The flat tensor that the first argument is a view of, and its storage offset."""


def lowers(*names: str) -> Callable[[Function], Function]:
    """Registers a lowering for overloads (`add.Tensor`) or for all overloads of an op (`add`).

    A name outside ATen starts with its namespace: `prims::iota`.
    """

    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def find_lowering(target: Any) -> Lowering | None:
    """The lowering for an op overload. One for the overload wins over one for the whole op."""
    name = str(target).removeprefix("aten.")
    if name == str(target):
        name = name.replace(".", "::", 1)
    return LOWERINGS.get(name) or LOWERINGS.get(name.rpartition(".")[0])
