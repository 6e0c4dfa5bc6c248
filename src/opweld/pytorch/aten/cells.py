"""One step of a GRU or an LSTM in plain ops. On a GPU, PyTorch would pick a kernel that we lack."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opweld.pytorch.private import check

Bias = Tensor | None


def _gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None
) -> Tensor:
    _require_rows(input, hx)
    x_reset, x_keep, x_new = linear(input, w_ih, b_ih).chunk(3, 1)
    h_reset, h_keep, h_new = linear(hx, w_hh, b_hh).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (hx - new) * (x_keep + h_keep).sigmoid() + new


def _lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Bias = None,
    b_hh: Bias = None,
) -> tuple[Tensor, Tensor]:
    hidden, cell = hx
    _require_rows(input, hidden, cell)
    admit, forget, new, show = (linear(input, w_ih, b_ih) + linear(hidden, w_hh, b_hh)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _require_rows(x: Tensor, *state: Tensor) -> None:
    """Plain ops would broadcast where a cell refuses to."""
    for y in state:
        check(y.shape[0] == x.shape[0], lambda: "a cell needs a state for each input row")
        check(y.shape[1] == state[0].shape[1], lambda: "a cell's states need one width")


SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.gru_cell: _gru_cell,
    torch.lstm_cell: _lstm_cell,
}
