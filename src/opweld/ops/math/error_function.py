"""The tail of the error function, which screens charges in Ewald sums. `1 - erf` has no digits there."""

import math

import numpy as np

from opweld.ir.dtypes import FLOAT32, FLOAT64
from opweld.ir.graph import Value
from opweld.ops.math.formulas import formula
from opweld.ops.primitives.pointwise import exp, minimum, pointwise, where

# (x + c) exp(x²) erfc(x) is a polynomial in (x - c) / (x + c), up to where erfc vanishes. Each dtype
# has c, that end, and the coefficients of a Chebyshev fit.
_FITS = {
    FLOAT32: (2, 10.1, (
        1.0215827, -0.687160938, 0.279472628, -0.036435608, -0.0215135476, 0.00643105644,
        0.00307681041, -0.000707082202, -0.000563434307, -7.22638467e-05,
    )),
    FLOAT64: (4, 27.3, (
        1.095995661000491, -0.9765487290808863, 0.7732087022652354, -0.5408538313128134,
        0.3308515878781148, -0.17401093725218386, 0.0763815149056814, -0.02637005317739002,
        0.0061120557204757545, -0.0002809600500492737, -0.000455053292770383,
        0.00017681792695719198, -3.6319339153264603e-06, -1.887433791933221e-05,
        4.6842764451206355e-06, 1.445468749322006e-06, -8.275390650785494e-07,
        -9.417212214954095e-08, 1.05109435968989e-07, 7.934880305302535e-09, -6.442906458775312e-09,
    )),
}  # fmt: skip


def _erfc(x: Value) -> Value:
    centre, end, coefficients = _FITS[x.dtype]
    size = minimum(abs(x), end)
    ratio = (size - centre) / (size + centre)
    scaled = ratio * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        scaled = scaled * ratio + coefficient
    # exp would magnify the rounding of x². The square of a number with few digits is exact.
    short = pointwise("floor", size * 256) / 256
    tail = scaled / (size + centre) * exp((short - size) * (short + size)) * exp(-short * short)
    return where(x < 0, 2 - tail, where(x > 0, tail, 1 + x))


erfc = formula(
    "erfc",
    np.vectorize(math.erfc, otypes=[np.float64]),
    _erfc,
    lambda g, y, x: g * exp(-x * x) * (-2 / math.sqrt(math.pi)),
)
