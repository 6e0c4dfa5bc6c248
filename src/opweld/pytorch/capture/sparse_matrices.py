"""Sparse matrices as lists of entries, so that their algebra is traced as gathers and scatters."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "amax", "amin": "amin"}
REDUCTIONS |= {"max": "amax", "min": "amin"}


@dataclass(frozen=True)
class Matrix:
    """It `is_coalesced` if each position is listed once, row by row. CSR may give its `starts`."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: torch.Size
    layout: torch.layout
    is_coalesced: bool
    starts: Tensor | None = None

    @staticmethod
    def from_csr(starts: Tensor, columns: Tensor, values: Tensor, width: Any) -> "Matrix":
        degrees = (starts[1:] - starts[:-1]).long()
        rows = torch.repeat_interleave(degrees, output_size=columns.shape[0])
        shape = torch.Size([starts.shape[0] - 1, width])
        return Matrix(rows, columns, values, shape, torch.sparse_csr, True, starts)

    def row_starts(self) -> Tensor:
        return _starts(self.rows, self.shape[0]) if self.starts is None else self.starts

    def in_layout(self, layout: torch.layout) -> "Matrix":
        ready = self.coalesced() if layout == torch.sparse_csr else self
        return dataclasses.replace(ready, layout=layout)

    def transposed(self) -> "Matrix":
        layout = torch.sparse_coo if self.layout == torch.sparse_coo else torch.sparse_csc
        shape = torch.Size(self.shape[::-1])
        return Matrix(self.columns.long(), self.rows, self.values, shape, layout, False)

    def coalesced(self, *, by_first_use: bool = False) -> "Matrix":
        """The sum at each position. They are sorted, or else in the order of their first terms."""
        if self.is_coalesced:
            return self
        keys, places = torch.unique(self.rows * self.shape[1] + self.columns, return_inverse=True)
        terms = torch.arange(places.shape[0], device=places.device)
        firsts = torch.zeros_like(keys).scatter_reduce(0, places, terms, "amin", include_self=False)
        sums = self.values.new_zeros(keys.shape).index_add(0, places, self.values)
        if by_first_use:
            firsts, order = firsts.sort(stable=True)
            sums = sums[order]
        return Matrix(self.rows[firsts], self.columns[firsts], sums, self.shape, self.layout, True)

    def with_rows(self, wanted: Tensor) -> "Matrix":
        order = self.rows.argsort(stable=True)
        rows, entries = _entries_of(_starts(self.rows, self.shape[0]), wanted)
        shape, entries = torch.Size([wanted.shape[0], self.shape[1]]), order[entries]
        return Matrix(rows, self.columns[entries], self.values[entries], shape, self.layout, False)

    def times(self, other: "Matrix") -> "Matrix":
        """A row lists its columns as it meets them, which is what PyTorch's CPU kernel does."""
        own, theirs = _entries_of(other.row_starts().long(), self.columns.long())
        parts = self.rows[own], other.columns[theirs], self.values[own] * other.values[theirs]
        shape = torch.Size([self.shape[0], other.shape[1]])
        return Matrix(*parts, shape, self.layout, False).coalesced(by_first_use=True)

    def times_dense(self, dense: Tensor, how: str) -> Tensor:
        along = (-1, *[1] * (dense.ndim - 1))
        messages = dense.index_select(0, self.columns) * self.values.view(along)
        zeros = dense.new_zeros(self.shape[0], *dense.shape[1:])
        index = self.rows.view(along).expand_as(messages)
        if how == "sum":
            return zeros.scatter_add(0, index, messages)
        return zeros.scatter_reduce(0, index, messages, REDUCTIONS[how], include_self=False)


def _starts(rows: Tensor, count: Any) -> Tensor:
    return rows.new_zeros(count + 1).index_add(0, rows + 1, torch.ones_like(rows)).cumsum(0)


def _entries_of(starts: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """For each entry of the wanted rows: which of those it is in, and its own position."""
    firsts, ends = (x.index_select(0, wanted) for x in (starts[:-1], starts[1:]))
    owners = torch.repeat_interleave(ends - firsts)
    steps = torch.arange(owners.shape[0], device=owners.device)
    return owners, steps + (ends - (ends - firsts).cumsum(0))[owners]
