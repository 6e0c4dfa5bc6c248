"""Sampling and matching in point clouds, as in `torch_cluster`."""

import itertools
import math

import torch
from torch import Tensor

from opweld.compat.poptorch.ops import for_loop
from opweld.ir.graph import reject


def fps(src: Tensor, ptr: list[int], ratio: float = 0.5, random_start: bool = False) -> Tensor:
    """In each cloud `src[ptr[i]:ptr[i + 1]]`, takes the point farthest from those taken so far."""
    if not isinstance(src, Tensor) or src.ndim != 2:
        reject("fps", "a tensor with a row for each point", type(src).__name__)
    if not isinstance(ptr, list) or len(ptr) < 2 or ptr != sorted(ptr) or ptr[-1] > len(src):
        reject("fps", "a rising list of two or more positions in src", repr(ptr))
    if not 0 < ratio <= 1:
        reject("fps", "a ratio above 0 and at most 1", ratio)
    clouds = ((start, src[start:stop].detach()) for start, stop in itertools.pairwise(ptr))
    taken = [
        _farthest(x, math.ceil(len(x) * ratio), random_start) + at for at, x in clouds if len(x)
    ]
    return torch.cat(taken).int() if taken else src.new_zeros(0, dtype=torch.int32)


def _farthest(points: Tensor, count: int, random_start: bool) -> Tensor:
    def take(taken: Tensor, gaps: Tensor) -> list[Tensor]:
        gaps = torch.minimum(gaps, (points - points[taken[-1:]]).square().sum(1))
        return [torch.cat([taken[1:], gaps.argmax(0, keepdim=True)]), gaps]

    first = torch.randint(len(points) if random_start else 1, (1,), device=points.device)
    start = [first.repeat(count), torch.full_like(points[:, 0], torch.inf)]
    return for_loop(count - 1, take, start)[0]


def nearest(
    x: Tensor,
    y: Tensor,
    batch_x: list[int] | Tensor | None = None,
    batch_y: list[int] | Tensor | None = None,
) -> Tensor:
    """For each point in `x`, the position of the closest point in `y` of the same sample."""
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        reject("nearest", "two tensors", f"{type(x).__name__} and {type(y).__name__}")
    gaps = (x.reshape(len(x), 1, -1) - y.reshape(1, len(y), -1)).square().sum(2)
    samples = [
        torch.as_tensor(z, device=x.device) for z in (batch_x, batch_y) if z is not None and len(z)
    ]
    if len(samples) == 1:
        reject("nearest", "both batch_x and batch_y, or neither", "one")
    if samples:
        gaps = gaps.masked_fill(samples[0][:, None] != samples[1], torch.inf)
    return gaps.argmin(1).int()
