"""Hypothesis strategies for tensors. This module needs the `hypothesis` package."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies
from hypothesis.extra import numpy as numpy_strategies
from hypothesis.strategies import SearchStrategy

from opweld.ir import dtypes
from opweld.ir.dtypes import DType

__all__ = ["float_dtypes", "shapes", "tensors"]


def float_dtypes() -> SearchStrategy[DType]:
    """float64, float32, bfloat16 or float16."""
    return strategies.sampled_from(dtypes.FLOATS[::-1])


def shapes(
    min_rank: int = 1, max_rank: int = 4, min_size: int = 1, max_size: int = 6
) -> SearchStrategy[tuple[int, ...]]:
    return numpy_strategies.array_shapes(
        min_dims=min_rank, max_dims=max_rank, min_side=min_size, max_side=max_size
    )


def tensors(
    shape: Sequence[int] | SearchStrategy[tuple[int, ...]] | None = None,
    dtype: Any = "float32",
    *,
    low: float = -4,
    high: float = 4,
    special: bool = False,
) -> SearchStrategy[np.ndarray]:
    """Arrays with elements from `low` to `high`. `shape` and `dtype` may be strategies.

    `special` adds NaN, the infinities and -0.0 to floats.
    """

    def with_dtype(chosen: Any) -> SearchStrategy[np.ndarray]:
        chosen = dtypes.as_dtype(chosen)
        least, greatest = dtypes.limits(chosen)
        elements: SearchStrategy[float]
        if chosen in dtypes.FLOATS:
            elements = strategies.floats(low, high)
            if special:
                elements |= strategies.sampled_from([np.nan, np.inf, -np.inf, -0.0])
        else:
            elements = strategies.integers(int(max(low, least)), int(min(high, greatest)))
        wide = np.float64 if chosen in dtypes.FLOATS else np.int64
        drawn: Any = shapes() if shape is None else shape
        drawn = drawn if isinstance(drawn, SearchStrategy) else tuple(drawn)
        arrays = numpy_strategies.arrays(wide, drawn, elements=elements)
        return arrays.map(lambda array: array.astype(chosen))

    return dtype.flatmap(with_dtype) if isinstance(dtype, SearchStrategy) else with_dtype(dtype)
