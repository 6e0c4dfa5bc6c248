"""The functions that a PopTorch model calls in `forward`. All work in plain PyTorch too."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from opweld.compat.poptorch.options import refuse
from opweld.ir.graph import as_tuple, reject
from opweld.pytorch import markers
from opweld.pytorch.aten import memory_hint

Body = Callable[..., Any]
# Up to this count a loop is written out, so that its steps fuse with each other.
_LONGEST_UNROLLED = 16


def isRunningOnIpu() -> bool:
    """Whether the code that calls it is being compiled."""
    return markers.marked_losses.get() is not None


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    return markers.identity_loss(x, reduction)


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    # A share of zero asks for as little as possible.
    share = 1e-9 if available_memory_proportion == 0 else available_memory_proportion
    return memory_hint.set_available_memory(_tensor("set_available_memory", tensor), share)


def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Applies `body` to its own results `count` times."""
    if type(count) is not int or count < 0:
        reject("for_loop", "a count of at least 0", repr(count))

    def step(*carried: Tensor) -> list[Tensor]:
        results = _on_copies(body, carried)
        if len(results) != len(carried):
            reject("for_loop", f"a body with {len(carried)} results", len(results))
        return results

    values = _tensors("for_loop", inputs)
    if count > _LONGEST_UNROLLED and isRunningOnIpu():
        start = torch.tensor(0), *values
        return list(
            torch.while_loop(lambda i, *_: i < count, lambda i, *xs: (i + 1, *step(*xs)), start)[1:]
        )
    for _ in range(count):
        values = step(*values)
    return values


def cond(
    condition: Tensor,
    then_body: Body,
    then_inps: list[Tensor],
    else_body: Body,
    else_inps: list[Tensor],
) -> list[Tensor]:
    first, second = _tensors("cond", then_inps), _tensors("cond", else_inps)
    branches = lambda: _on_copies(then_body, first), lambda: _on_copies(else_body, second)
    if isRunningOnIpu():
        return torch.cond(condition, *branches, ())
    return branches[0 if condition else 1]()


def nop(tensor: Tensor) -> Tensor:
    return _tensor("nop", tensor)


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Returns its argument, or a tuple of several."""
    result = tensors[0] if len(tensors) == 1 else tensors
    _tensors("recomputationCheckpoint", list(as_tuple(result)))
    return result


def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: Any, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    return torch.matmul(lhs, rhs)


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """Every `step`-th of the `size` elements from `start`."""
    return tensor.index_select(dim, start.reshape(()) + torch.arange(0, size, step))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of `input` with `src` as its `size` elements from `start`."""
    return input.index_copy(dim, start.reshape(()) + torch.arange(size), src)


def ipu_print_tensor(
    tensor: Tensor, title: str = "", print_gradient: bool = True, *form: Any, **named: Any
) -> Tensor:
    """Prints the tensor at each call that uses the result. PyTorch chooses the format."""
    return _Print.apply(_tensor("ipu_print_tensor", tensor), title, print_gradient)


def custom_op(*args: Any, **kwargs: Any) -> NoReturn:
    refuse("a Poplar custom_op", "write it in PyTorch, or with opweld.define_op")


def ctc_beam_search_decoder(*args: Any, **kwargs: Any) -> NoReturn:
    refuse("ctc_beam_search_decoder", "decode the model's output outside it")


@torch.library.custom_op("opweld::print_tensor", mutates_args=())
def _print(x: Tensor, title: str) -> Tensor:
    print(f"{title}: {x}" if title else x)
    return x.clone()


_print.register_fake(lambda x, title: torch.empty_like(x))


class _Print(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, title: str, print_gradient: bool) -> Tensor:
        context.title = f"{title}_gradient" if print_gradient else None
        return _print(x, title)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return _print(grad, context.title) if context.title else grad, None, None


def _on_copies(body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(as_tuple(body(*(x.clone() for x in inputs))))


def _tensor(call: str, x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else reject(call, "a tensor", type(x).__name__)


def _tensors(call: str, given: Any) -> list[Tensor]:
    if not isinstance(given, list):
        reject(call, "a list of tensors", type(given).__name__)
    return [_tensor(call, x) for x in given]
