"""One step of an LSTM, a GRU or an RNN."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opweld.ir.graph import Value
from opweld.ops import relu, sigmoid, tanh
from opweld.ops.primitives.products import matmul
from opweld.ops.primitives.views import narrow, transpose
from opweld.pytorch.aten.table import lowers
from opweld.pytorch.private import check

Bias = Tensor | None

_library = torch.library.Library("opweld", "FRAGMENT")
_library.define("cell(str name, Tensor x, Tensor h, Tensor[] state) -> Tensor[]")
_library.impl(
    "cell",
    lambda _, x, h, state: [
        y.new_empty(y.shape, dtype=torch.promote_types(y.dtype, x.dtype)) for y in state
    ],
    "Meta",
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
CELLS: dict[str, Callable[..., list[Value]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, _: [tanh(x + h)],
    "rnn_relu": lambda x, h, _: [relu(x + h)],
}
lowers("opweld::cell")(lambda name, x, h, state: CELLS[name](x, h, state))


def _cell(
    name: str,
    x: Tensor,
    state: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Bias = None,
    b_hh: Bias = None,
) -> tuple[Tensor, ...]:
    """On a GPU, PyTorch's own function would pick a kernel that we lack."""
    # Plain ops would broadcast where a cell refuses to.
    for y in state:
        check(y.shape[0] == x.shape[0], lambda: "a cell needs a state for each input row")
        check(y.shape[1] == state[0].shape[1], lambda: "a cell's states need one width")
    mapped = linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh)
    return tuple(torch.ops.opweld.cell(name, *mapped, state))


SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.gru_cell: lambda input, hx, *rest, **named: _cell("gru", input, [hx], *rest, **named)[0],
    torch.lstm_cell: lambda input, hx, *rest, **named: _cell("lstm", input, hx, *rest, **named),
}
