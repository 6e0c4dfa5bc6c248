"""Tells autograd that tensors have been overwritten, with one native loop over their counters.

A counter's place is measured, and then tried. With a PyTorch that fails the trial, PyTorch counts.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from opweld.backends.cpu.calling import short_function, words_at
from opweld.backends.cpu.native import WORD, Word, increment_int32, native, prefetch
from opweld.pytorch import private

# A counter follows its object's class and counts of references.
_COUNT_AT = 2 * WORD
_WORDS_SEARCHED = 8


def version_raiser(tensors: Sequence[Tensor]) -> Callable[[], object]:
    """As `increment_version`, for as long as the tensors are sealed."""
    if (position := _position()) is None:
        return functools.partial(increment_version, tensors)
    return _raiser([x for x in tensors if not x.is_inference()], position)


def _raiser(tensors: Sequence[Tensor], position: int) -> Callable[[], object]:
    owners = list(map(_owner_of_counter, tensors))
    table = array("q", [*(_words(x)[position] + _COUNT_AT for x in owners), 0])
    return short_function(_raise.address, table.buffer_info()[0], keeps=(table, owners))


def _owner_of_counter(x: Tensor) -> Tensor:
    """It keeps the tensor's counter alive, and not its data."""
    with private.NoTorchFunction(), torch.inference_mode(False):
        owner = x.detach()
        owner.data = x.new_empty(0)
    return owner


def _words(x: Tensor) -> list[int]:
    return list(words_at(private.records_of(x)[0], _WORDS_SEARCHED))


@functools.cache
def _position() -> int | None:
    """The word of a tensor's record that points to its counter."""
    with torch.inference_mode(False):
        x, other = (torch.zeros(2, device="cpu") for _ in range(2))
        x.add_(1).add_(1).add_(1)
        owner = _owner_of_counter(x)
        pairs = zip(_words(x), _words(owner), _words(other), strict=True)
        shared = [at for at, (own, same, unrelated) in enumerate(pairs) if own == same != unrelated]
        if len(shared) != 1 or (address := _words(x)[shared[0]]) % WORD or address < 1 << 16:
            return None
        if ctypes.c_int32.from_address(address + _COUNT_AT).value != x._version:
            return None
        _raiser([x], shared[0])()
        return shared[0] if x._version == 4 else None


@native
def _raise(counters: Word) -> None:
    """The loop of atomic additions would wait for each counter in turn."""
    at = 0
    while counters[at]:
        prefetch(counters[at])
        at += 1
    while counters[0]:
        increment_int32(counters[0])
        counters += WORD
