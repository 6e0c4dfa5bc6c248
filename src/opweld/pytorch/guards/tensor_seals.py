"""Seals a tensor's address, sizes, strides, dtype and tables of hooks, by the words that hold them.

Their positions are measured, and then tried on each way to change a tensor. With a PyTorch that
fails this trial, no tensor is sealed.
"""

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.backends.cpu.calling import words_at
from opweld.backends.cpu.native import WORD
from opweld.pytorch import private
from opweld.pytorch.guards.seal import Seal

# With more axes, the sizes are kept elsewhere.
_MOST_AXES = 5
# A record starts with its class and its counts of references, and is shorter than this.
_HEAD, _LONGEST = 2, 32
# The data's address is followed by what frees it, which tells of a copy on write.
_DATA_WORDS = 3
_CHANGES: tuple[Callable[[Tensor], Any], ...] = (
    lambda x: x.as_strided_((2, 3), (1, 2)),
    lambda x: x.as_strided_((2, 2), (3, 1)),
    lambda x: x.as_strided_((2, 3), (3, 1), 1),
    lambda x: x.untyped_storage().resize_(1 << 10),
    lambda x: setattr(x, "data", x.clone()),
    lambda x: setattr(x, "data", x.view(torch.int32)),
    lambda x: torch.utils.swap_tensors(x, torch.zeros(2, 3, device="cpu")),
    *private.HIDDEN_CHANGES,
)


class _Positions(NamedTuple):
    """In words: the record in a Python object, the record's last word, and the data in a storage."""

    record: int
    last: int
    data: int


def seal_tensor(seal: Seal, x: Tensor) -> bool:
    """False if it cannot be done."""
    if (positions := _positions()) is None or x.ndim > _MOST_AXES or x.layout != torch.strided:
        return False
    _seal_at(seal, x, positions)
    return True


def _seal_at(seal: Seal, x: Tensor, positions: _Positions) -> None:
    record, storage = private.records_of(x)
    seal.kind(x)
    seal.memory(id(x) + WORD * positions.record, private.TENSOR_BYTES // WORD - positions.record)
    seal.memory(record + WORD * _HEAD, positions.last + 1 - _HEAD)
    seal.memory(storage + WORD * positions.data, _DATA_WORDS)


@functools.cache
def _positions() -> _Positions | None:
    def sample() -> Tensor:
        return torch.zeros(7, dtype=torch.float32, device="cpu").resize_(2, 3)

    def find(address: int, value: int) -> int:
        words = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))
        return next((at for at in range(_LONGEST) if words[at] == value), -1)

    with torch.inference_mode(False):
        record, storage = private.records_of(x := sample())
        places = (id(x), record), (record, private.key_bits(x)), (storage, x.data_ptr())
        found = _Positions(*(find(*place) for place in places))
        if min(found) < _HEAD:
            return None
        for name in private.GRADIENT_HOOKS:
            setattr(x := sample().requires_grad_(), name, hooks := OrderedDict[int, Any]())
            if id(hooks) not in words_at(id(x), private.TENSOR_BYTES // WORD)[found.record :]:
                return None
        for change in _CHANGES:
            _seal_at(seal := Seal(), x := sample(), found)
            is_whole = (holds := seal.checker())()
            change(x)
            if holds() or not is_whole:
                return None
    return found
