"""The one table of tolerances, and the comparison that uses it."""

from types import MappingProxyType
from typing import Any

import numpy as np

from opweld.ir import dtypes
from opweld.ir.spec import leaves_of

# Each is both the relative and the absolute bound. Integers and booleans must be equal.
TOLERANCES = MappingProxyType(
    {"float64": 1e-11, "float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}
)


def assert_close(
    actual: Any, expected: Any, *, tolerance: float | None = None, what: str = "the result"
) -> None:
    """Requires arrays, or nests of them, to agree in shape, dtype and value. NaN equals NaN."""
    actual, expected = leaves_of(actual), leaves_of(expected)
    if len(actual) != len(expected):
        raise AssertionError(f"{what} has {len(actual)} arrays, expected {len(expected)}")
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        got, wanted = map(np.asarray, pair)
        label = f"{what}, array {position}"
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            types = f"{got.dtype}{list(got.shape)}, expected {wanted.dtype}{list(wanted.shape)}"
            raise AssertionError(f"{label}, is {types}")
        if got.dtype in dtypes.FLOATS:
            bound = TOLERANCES[got.dtype.name] if tolerance is None else tolerance
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_allclose(got, wanted, bound, bound, err_msg=label)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=label)
