"""LSTM, GRU and RNN layers. A long sequence becomes a loop, and PyTorch writes out a short one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Unsupported
from opweld.ir import sizes
from opweld.ir.graph import Graph, Type, Value
from opweld.ir.source import current_source
from opweld.ops import where
from opweld.ops.primitives.products import matmul
from opweld.ops.primitives.views import transpose
from opweld.pytorch import private
from opweld.pytorch.aten.cells import CELLS
from opweld.pytorch.aten.packed import packing_of
from opweld.pytorch.aten.table import lowers
from opweld.runtime.control.recurrence import recur

# Steps that are written out fuse with each other, but each adds to the time of compiling.
_LONGEST_UNROLLED = 8
# On a GPU, one program takes each sequence, and reads all of the hidden weight in every step.
# It beats cuDNN up to a weight of so many bytes, and so many in all programs together.
_GPU_WEIGHT_BYTES, _GPU_STEP_BYTES = 2**20, 2**27

_library = torch.library.Library("opweld", "FRAGMENT")
_library.define(
    "recur(str cell, Tensor x, Tensor[] first, Tensor[] weights, bool biased, Tensor? present)"
    " -> Tensor[]"
)
_library.impl(
    "recur", lambda _, x, ys, *__: [y.new_empty(x.shape[0], *y.shape) for y in ys], "Meta"
)


@lowers("opweld::recur")
def _lower_recur(
    cell: str,
    x: Value,
    first: Sequence[Value],
    weights: Sequence[Value],
    biased: bool,
    present: Value | None,
) -> list[Value]:
    """The state after each step. Where a sequence is not `present`, its state stays."""
    rows = sizes.Symbol("rows", max(1, sizes.estimate(x.shape[1])), 1)
    sequences = [x] if present is None else [x, present]
    state, elements = (
        [Value(Type((rows.size, y.shape[-1]), y.dtype)) for y in given]
        for given in (first, sequences)
    )
    shared = [Value(weight.type) for weight in weights]
    mapped = [matmul(elements[0], transpose(shared[0])), matmul(state[0], transpose(shared[1]))]
    if biased:
        mapped = [mapped[0] + shared[2], mapped[1] + shared[3]]
    results = CELLS[cell](*mapped, state, *shared[4 if biased else 2 :])
    if present is not None:
        results = [where(elements[1], *pair) for pair in zip(results, state, strict=True)]
    step = Graph((*state, *elements, *shared), tuple(results))
    return list(recur(step, rows, first, sequences, weights))


def _stack_of_layers(
    cell: str,
    x: Tensor,
    present: Tensor | None,
    first: Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, list[Tensor]]:
    """The last layer's outputs for `x` of [steps, batch, width], and every layer's last state."""
    directions, finals = [lambda y: y, lambda y: y.flip(0)][: 1 + bidirectional], []
    count = len(weights) // (layers * len(directions))
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, training) if layer and dropout else x, []
        for number, turn in enumerate(directions, start=layer * len(directions)):
            own = [y[number] for y in first], weights[number * count : (number + 1) * count]
            mask = None if present is None else turn(present)[..., None]
            states = torch.ops.opweld.recur(cell, turn(x), *own, biased, mask)
            outputs.append(turn(states[0]))
            finals.append([y[-1] for y in states])
        x = torch.cat(outputs, 2)
    return x, [torch.stack(parts) for parts in zip(*finals, strict=True)]


def _suits_a_loop(x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """The loop runs in one dtype, and only its length and rows may vary."""
    widths = (n for y in weights for n in y.shape)
    is_plain = x.is_floating_point() and not torch.is_autocast_enabled(x.device.type)
    is_alike = all(y.dtype == x.dtype for y in (*first, *weights))
    return is_plain and is_alike and all(type(n) is int for n in widths)


def _suits_a_gpu(rows: int, hidden_weight: Tensor) -> bool:
    size = hidden_weight.numel() * hidden_weight.element_size()
    return size <= _GPU_WEIGHT_BYTES and rows * size <= _GPU_STEP_BYTES


def _as_loops(cell: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...] | None:
    """What PyTorch's function for the cell gives, or None to leave the call to it."""
    is_packed = x.ndim == 2
    state, weights, *settings = rest[1:] if is_packed else rest[:-1]
    first = [state] if isinstance(state, Tensor) else state
    axis = 0 if is_packed else int(rest[-1])
    if not is_packed and type(x.shape[axis]) is int and x.shape[axis] <= _LONGEST_UNROLLED:
        return None
    suits = _suits_a_loop(x, first, weights)
    if x.is_cuda and not (suits and _suits_a_gpu(first[0].shape[1], weights[1])):
        message = (
            "on a GPU, cuDNN is faster for a recurrent layer that is this large or under autocast"
        )
        raise Unsupported(f"{message}; call it outside the compiled function", current_source())
    if not suits:
        return None
    if is_packed:
        if not (packing := packing_of(rest[0])):
            return None
        padded = packing.pad(x, 0.0, packing.present.shape[0])
        y, finals = _stack_of_layers(cell, padded, packing.present, first, weights, *settings)
        return packing.pack(y), *finals
    private.check(x.shape[axis] > 0, lambda: f"{cell} needs at least one step")
    y, finals = _stack_of_layers(cell, x.transpose(0, axis), None, first, weights, *settings)
    return y.transpose(0, axis), *finals


def _substitute(cell: str) -> Callable[..., Any]:
    def layers(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and (results := _as_loops(cell, *args)):
            return results
        # On an input with no gradient, PyTorch would decompose an LSTM into an op of oneDNN's.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            y, *finals = getattr(torch, cell)(*args, **kwargs)
        # PyTorch 2.11 traces an LSTM's states with one more axis of 1.
        return y, *(x.squeeze(1) if x.ndim == 4 else x for x in finals)

    return layers


SUBSTITUTES = {getattr(torch, cell): _substitute(cell) for cell in CELLS}
