"""What `verify` found, and how it judges one tensor."""

import math
from dataclasses import dataclass

import torch
from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from opweld.ir.source import Source
from opweld.runtime.report import plain_text, short_places

# Compiled code may be this many times as far from float64 as PyTorch is, or this many roundings.
_TIMES_EAGER, _ROUNDINGS = 8, 64
_HALF_ROUNDINGS = 4
# From this error on, rounding has cost PyTorch's own result most of its digits.
_MOST_DIGITS = 0.4


@dataclass(frozen=True)
class Comparison:
    """One tensor, with the largest error of each run as a share of float64's largest value.

    `op` is the ATen op that made it. For a gradient, it is the last op that read the source.
    """

    what: str
    op: str
    source: Source | None
    compiled_error: float
    eager_error: float
    allowed_error: float
    lost_digits: bool

    @property
    def ok(self) -> bool:
        return self.compiled_error <= self.allowed_error

    def __str__(self) -> str:
        errors = f"opweld is off by {self.compiled_error:.1e}, eager by {self.eager_error:.1e}"
        return f"{self.op or self.what}: {errors}" + (f"\n  {self.source}" if self.source else "")


@dataclass(frozen=True, repr=False)
class Verdict:
    """It is true if the compiled model is about as close to float64 as eager PyTorch is.

    `first` is the first op at which the runs part. If the verdict is true, that is where rounding
    costs both opweld and eager most of their digits, or None.
    """

    comparisons: tuple[Comparison, ...]
    first: Comparison | None

    @property
    def ok(self) -> bool:
        return all(x.ok for x in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def __rich__(self) -> Group:
        errors = (Column(name, justify="right") for name in ("opweld", "eager", "Allowed"))
        table = Table("Error from float64", *errors, "", "Where", box=box.SIMPLE_HEAD)
        for x in self.comparisons:
            numbers = (f"{n:.1e}" for n in (x.compiled_error, x.eager_error, x.allowed_error))
            cells = x.what, *numbers, "" if x.ok else "PARTS", short_places([x.source])
            table.add_row(*map(Text, cells))
        if not self.ok:
            summary = f"opweld parts from eager and float64, first at {self.first}"
        elif self.first:
            summary = f"opweld agrees with eager, but both part from float64, first at {self.first}"
        else:
            summary = "opweld agrees with eager and float64."
        return Group(Text(summary), table)

    def __repr__(self) -> str:
        return plain_text(self, width=160)


def compare(
    about: tuple[str, str, Source | None],
    compiled: Tensor,
    eager: Tensor,
    exact: Tensor,
    coarsest: torch.dtype,
    floor: float = 0.0,
) -> Comparison:
    """`coarsest` is the least precise dtype on the way. Errors are shares of at least `floor`."""
    ours, theirs = (_error(x, exact, floor) for x in (compiled, eager))
    if _error(compiled, eager, floor) == 0:
        return Comparison(*about, ours, theirs, ours, _has_lost_digits(theirs, coarsest))
    rounding = 0.0
    if eager.is_floating_point() or eager.is_complex():
        roundings = _HALF_ROUNDINGS if coarsest.itemsize == 2 else _ROUNDINGS
        rounding = roundings * torch.finfo(coarsest).eps
    allowed = max(rounding, _TIMES_EAGER * theirs)
    # Where eager overflows or changes a shape, float64 is no guide, and eager is.
    if math.isinf(theirs) and not _error(compiled, eager, floor) <= rounding:
        allowed = rounding
    return Comparison(*about, ours, theirs, allowed, _has_lost_digits(theirs, coarsest))


def magnitude(x: Tensor) -> float:
    finite = _numbers(x).nan_to_num(0, 0, 0).abs()
    return finite.max().item() if finite.numel() else 0.0


def _has_lost_digits(error: float, dtype: torch.dtype) -> bool:
    return error > torch.finfo(dtype).eps ** _MOST_DIGITS


def _error(x: Tensor, exact: Tensor, floor: float) -> float:
    """It is infinite if the shapes differ, or the places of NaN and infinity."""
    if x.shape != exact.shape:
        return math.inf
    x, exact = _numbers(x), _numbers(exact)
    gaps = torch.where((x == exact) | x.isnan() & exact.isnan(), 0, (x - exact).abs())
    worst = gaps.nan_to_num(math.inf, math.inf).max().item() if gaps.numel() else 0.0
    return worst / (max(magnitude(exact), floor) or 1.0)


def _numbers(x: Tensor) -> Tensor:
    x = x.detach().to_dense()
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()
