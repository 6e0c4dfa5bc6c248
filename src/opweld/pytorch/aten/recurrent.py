"""LSTM, GRU and RNN layers. A long sequence becomes a loop, and PyTorch writes out a short one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.ir import sizes
from opweld.ir.graph import Graph, Type, Value
from opweld.ops import relu, sigmoid, tanh
from opweld.ops.products import matmul
from opweld.ops.views import narrow, transpose
from opweld.pytorch.aten.table import lowers
from opweld.runtime.recurrence import recur

# Steps that are written out fuse with each other, but each adds to the time of compiling.
_LONGEST_UNROLLED = 8

_library = torch.library.Library("opweld", "FRAGMENT")
_library.define(
    "recur(str cell, Tensor x, Tensor[] state, Tensor[] weights, bool biased) -> Tensor[]"
)
_library.impl(
    "recur", lambda _, x, ys, *__: [y.new_empty(x.shape[0], *y.shape) for y in ys], "Meta"
)


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [narrow(x, 1, number * width, width) for number in range(count)]


def _lstm(x: Value, h: Value, state: Sequence[Value], *projection: Value) -> list[Value]:
    admit, forget, new, show = _gates(x + h, 4)
    cell = sigmoid(forget) * state[1] + sigmoid(admit) * tanh(new)
    hidden = sigmoid(show) * tanh(cell)
    return [matmul(hidden, transpose(projection[0])) if projection else hidden, cell]


def _gru(x: Value, h: Value, state: Sequence[Value]) -> list[Value]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _gates(x, 3), _gates(h, 3)
    new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return [(state[0] - new) * sigmoid(x_keep + h_keep) + new]


# Each takes the linear maps of the input and of the hidden state, then the state itself.
_CELLS: dict[str, Callable[..., list[Value]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, _: [tanh(x + h)],
    "rnn_relu": lambda x, h, _: [relu(x + h)],
}


@lowers("opweld::recur")
def _lower_recur(
    cell: str, x: Value, first: Sequence[Value], weights: Sequence[Value], biased: bool
) -> list[Value]:
    rows = sizes.Symbol("rows", max(1, sizes.estimate(x.shape[1])), 1)
    *state, element = (Value(Type((rows.size, y.shape[-1]), y.dtype)) for y in (*first, x))
    shared = [Value(weight.type) for weight in weights]
    mapped = [matmul(element, transpose(shared[0])), matmul(state[0], transpose(shared[1]))]
    if biased:
        mapped = [mapped[0] + shared[2], mapped[1] + shared[3]]
    results = _CELLS[cell](*mapped, state, *shared[4 if biased else 2 :])
    return list(recur(Graph((*state, element, *shared), tuple(results)), rows, first, [x], weights))


def _stack_of_layers(
    cell: str,
    x: Tensor,
    first: Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    directions, finals = 1 + bidirectional, []
    count = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, training) if layer and dropout else x, []
        for backwards in range(directions):
            number = layer * directions + backwards
            own = [y[number] for y in first], weights[number * count : (number + 1) * count]
            states = torch.ops.opweld.recur(cell, x.flip(0) if backwards else x, *own, biased)
            outputs.append(states[0].flip(0) if backwards else states[0])
            finals.append([y[-1] for y in states])
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _suits_a_loop(x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], axis: int) -> bool:
    """The loop runs on the host, in one dtype, and only its length and rows may vary."""
    widths = x.shape[2], *(y.shape[2] for y in first), *(n for y in weights for n in y.shape)
    is_short = type(x.shape[axis]) is int and x.shape[axis] <= _LONGEST_UNROLLED
    is_plain = x.is_cpu and x.is_floating_point() and not torch.is_autocast_enabled("cpu")
    is_alike = all(y.dtype == x.dtype for y in (*first, *weights))
    return not is_short and is_plain and is_alike and all(type(n) is int for n in widths)


def _substitute(cell: str) -> Callable[..., Any]:
    def layers(x: Tensor, state: Any, *rest: Any, **named: Any) -> Any:
        first = [state] if isinstance(state, Tensor) else state
        # A packed sequence has two axes.
        if x.ndim == 3 and not named and _suits_a_loop(x, first, rest[0], int(rest[-1])):
            torch._check(x.shape[int(rest[-1])] > 0, lambda: f"{cell} needs at least one step")
            return _stack_of_layers(cell, x, first, *rest)
        # On an input with no gradient, PyTorch would decompose an LSTM into an op of oneDNN's.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return getattr(torch, cell)(x, state, *rest, **named)

    return layers


SUBSTITUTES = {getattr(torch, cell): _substitute(cell) for cell in _CELLS}
