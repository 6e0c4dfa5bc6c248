"""Element types. They are NumPy dtypes, with bfloat16 from ml_dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

from opweld.errors import InvalidArgument
from opweld.ir.source import current_source

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT32: DType = np.dtype(np.uint32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
INTEGERS = (UINT8, INT8, INT16, UINT32, INT32, INT64)
BY_NAME = {dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS)}
_OURS = {dtype: dtype for dtype in BY_NAME.values()}


def as_dtype(given: Any) -> DType:
    """The dtype for a name, a NumPy scalar type or a dtype."""
    if isinstance(given, np.dtype) and given in _OURS:  # NumPy is slow to give a name
        return _OURS[given]
    name = given if isinstance(given, str) else np.dtype(given).name
    if name not in BY_NAME:
        raise InvalidArgument(
            f"a dtype must be one of {', '.join(BY_NAME)}, got {name}", current_source()
        )
    return BY_NAME[name]


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats: a higher category wins a promotion."""
    return 2 if dtype in FLOATS else 1 if dtype in INTEGERS else 0


def promote(a: DType, b: DType) -> DType:
    """The common dtype, by PyTorch's rules: an integer never widens a float."""
    if a == b or category(a) != category(b):
        return max(a, b, key=category)
    if a in HALVES and b in HALVES:
        return FLOAT32
    return max(a, b, key=lambda dtype: dtype.itemsize) if a in FLOATS else np.promote_types(a, b)


def accumulator(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in HALVES else dtype


def limits(dtype: DType) -> tuple[float, float]:
    """The least and greatest values, which are infinite for floats."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def convert(number: Any, dtype: DType) -> Any:
    """The Python number that `dtype` holds for `number`, rounded or wrapped."""
    with np.errstate(all="ignore"):
        held = np.asarray(number).astype(dtype)
    return float(held) if dtype in FLOATS else held.item()
