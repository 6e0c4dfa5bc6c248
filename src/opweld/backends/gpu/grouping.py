"""Sorts positions by their keys, which keeps the order of those with equal keys."""

import torch
from torch import Tensor

from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.kernels import KernelText
from opweld.ir.dtypes import INT32

# Comparing every pair takes one kernel. Up to so many pairs, that beats a radix sort's dozen.
_MOST_PAIRS = 2**27
_ITEMS = 16

# An item is a position, whose rank is its place in the order, or else a key, whose rank is its offset.
_RANKS = KernelText(
    "opweld_group_by",
    f"""\
def opweld_group_by(keys, order, offsets, length: tl.int64, count: tl.int64):
    length, count = tl.full((), length, tl.int32), tl.full((), count, tl.int32)
    item = tl.program_id(0) * {_ITEMS} + tl.arange(0, {_ITEMS})
    is_position = item < length
    key = tl.where(is_position, tl.load(keys + item, is_position, 0), item - length)
    earlier = tl.where(is_position, item, 0)
    below = tl.full(({_ITEMS}, 512), 0, tl.int32)
    for start in range(0, length, 512):
        others = start + tl.arange(0, 512)[None, :]
        theirs = tl.load(keys + others, others < length, {2**31 - 1})
        below += (theirs < key[:, None] + (others < earlier[:, None]).to(tl.int32)).to(tl.int32)
    rank = tl.reduce(below, 1, add)
    tl.store(order + rank, item, is_position)
    tl.store(offsets + key, rank, (item >= length) & (key <= count))
""",
    (INT32, INT32, INT32),
    2,
    4,
)


def group_by(device: Device, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The order, and where each of `count` keys starts in it."""
    length = keys.shape[0]
    if length and length * (items := length + count + 1) <= _MOST_PAIRS:
        order, offsets = device.empty(length, INT32), device.empty(count + 1, INT32)
        device.launch(_RANKS, -(-items // _ITEMS), keys, order, offsets, length, count)
        return order, offsets
    # A radix sort takes a pass for each byte of its keys.
    dtype = next(x for x in (torch.uint8, torch.int16, keys.dtype) if count <= torch.iinfo(x).max)
    ordered, order = keys.to(dtype).sort(stable=True)
    every = torch.arange(count + 1, dtype=dtype, device=keys.device)
    return order, torch.searchsorted(ordered, every, out_int32=True)
