"""Packed sequences. The trace remembers how each was packed, so that layers can pad it again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.pytorch import private

_ATTRIBUTE = "_opweld_packing"


@dataclass(frozen=True)
class Packing:
    """`present` is a mask of [steps, batch], and `places` lists its true elements."""

    lengths: Tensor
    present: Tensor
    places: Tensor

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def pad(self, data: Tensor, value: float, steps: int) -> Tensor:
        batch, rest = self.present.shape[1], data.shape[1:]
        padding = data.new_full((steps * batch, *rest), value)
        return padding.index_copy(0, self.places, data).view(steps, batch, *rest)


def packing_of(batch_sizes: Any) -> Packing | None:
    return getattr(batch_sizes, _ATTRIBUTE, None)


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    private.check(lengths.shape == (batch,), lambda: "each sequence needs one length")
    fit, descend = ((lengths > 0) & (lengths <= steps)).all(), (lengths[:-1] >= lengths[1:]).all()
    private.assert_all(fit, "pack_padded_sequence needs lengths from 1 to the padded length")
    private.assert_all(
        descend, "pack_padded_sequence needs falling lengths, or enforce_sorted=False"
    )
    present = torch.arange(steps)[:, None] < lengths
    packing, counts = Packing(lengths, present, present.flatten().nonzero()[:, 0]), present.sum(1)
    batch_sizes = counts[counts > 0]
    private.check(batch_sizes.shape[0] <= steps)
    setattr(batch_sizes, _ATTRIBUTE, packing)
    return packing.pack(x), batch_sizes


def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: Any) -> Any:
    if not (packing := packing_of(batch_sizes)):
        return private.pad_packed(data, batch_sizes, batch_first, value, length)
    padded = packing.pad(data, value, length)
    return padded.transpose(0, 1) if batch_first else padded, packing.lengths.clone()


SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    private.pack_padded: _pack,
    private.pad_packed: _pad,
}
