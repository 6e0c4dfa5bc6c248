"""A product of rows that are sorted by group, with one weight for each group."""

from dataclasses import dataclass

import numpy as np

from opweld.ir import dtypes
from opweld.ir.graph import Op, Type, Value, reject
from opweld.ops.indexing.runs import check_offsets
from opweld.ops.indexing.search import searchsorted
from opweld.ops.math.scans import cumsum
from opweld.ops.primitives.indexing import take
from opweld.ops.primitives.pointwise import cast, minimum, where
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import expand_dims, narrow, reshape

# Each group is padded to whole tiles of 2**_TILE_BITS rows. A tile then has one weight.
_TILE_BITS = 6


@dataclass(frozen=True)
class GroupedMatmul(Op):
    """Rows `offsets[g]:offsets[g + 1]` of `x` times `weights[g]`. Other rows give zeros."""

    name = "grouped_matmul"

    def infer(self, x: Type, weights: Type, offsets: Type) -> Type:
        fits = len(x.shape) == 2 and len(weights.shape) == 3 and x.shape[1] == weights.shape[1]
        if not fits or x.dtype != weights.dtype or x.dtype == dtypes.BOOL:
            reject(
                self.name, "numbers of shapes [rows, k] and [groups, k, n]", f"{x} and {weights}"
            )
        if offsets.shape != (weights.shape[0] + 1,) or offsets.dtype not in dtypes.INTEGERS:
            reject(self.name, f"{weights.shape[0] + 1} integer offsets", offsets)
        return Type((x.shape[0], weights.shape[2]), x.dtype)

    def reference(self, x: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        result = np.zeros(
            (len(x), weights.shape[2]), np.float64 if x.dtype in dtypes.FLOATS else x.dtype
        )
        for weight, start, stop in zip(weights, offsets, offsets[1:], strict=False):
            result[start:stop] = Matmul().reference(x[start:stop], weight)
        return result

    def decompose(self, x: Value, weights: Value, offsets: Value) -> Value:
        (rows, _), (groups, _, columns), height = x.shape, weights.shape, 1 << _TILE_BITS
        if 0 in (rows, groups):
            return full((rows, columns), 0, x.dtype)
        starts, stops = (narrow(offsets, 0, first, groups) for first in (0, 1))
        own_tiles = (stops - starts + (height - 1)) >> _TILE_BITS
        tile_stops = cumsum(own_tiles, 0)
        # How far each group's rows move down when those before it are padded.
        shifts = (tile_stops - own_tiles) * height - starts

        tiles = rows // height + groups
        group = minimum(searchsorted(tile_stops, iota(tiles), right=True), groups - 1)
        row = reshape(iota(tiles * height), (tiles, height)) - expand_dims(take(shifts, group), 1)
        is_row = row < expand_dims(take(stops, group), 1)
        padded = where(expand_dims(is_row, 2), take(x, where(is_row, row, 0)), 0)
        products = reshape(Matmul()(padded, take(weights, group)), (tiles * height, columns))

        row = iota(rows)
        group = minimum(searchsorted(stops, row, right=True), groups - 1)
        is_row = (row >= take(starts, group)) & (row < take(stops, group))
        place = where(is_row, row + take(shifts, group), 0)
        return where(expand_dims(is_row, 1), take(products, place), 0)


def grouped_matmul(x: Value, weights: Value, offsets: Value) -> Value:
    """Rows `offsets[g]:offsets[g + 1]` of `x` times `weights[g]`. Rows in no group give zeros."""
    op = GroupedMatmul()
    op.infer(x.type, weights.type, offsets.type)
    offsets = check_offsets(op.name, cast(offsets, dtypes.INT64), x.shape[0], from_zero=False)
    return op(x, weights, offsets)
