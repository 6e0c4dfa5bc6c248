import math

import numpy as np

from op_table import Row, floats, integers
from opweld.ops.primitives import views
from opweld.ops.primitives.indexing import ScatterReduce, check_index, take
from opweld.ops.primitives.pointwise import cast, pointwise, stop_gradient
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.routines import Argsort, Nonzero, Scan
from opweld.ops.primitives.sources import as_size, constant, full, iota

X, Y, POSITIVE = floats(2, 3), floats(2, 3, seed=1), floats(2, 3, low=0.2)
WHOLE, DIVISOR = integers(2, 9, low=-9, high=9), integers(2, 9, low=1)
INDEX = np.array([[2, 0, 2], [1, 1, 0]])


def family(name, functions, *inputs, order=2):
    """One row for the pointwise functions that take the same inputs."""
    return Row(
        name, lambda *xs: [pointwise(f, *xs) for f in functions.split()], inputs, order=order
    )


def scatter(kind):
    def function(base, index, source):
        return ScatterReduce(kind, 1)(base, check_index("scatter", index, 3), source)

    index = np.array([[2, 0, 1], [1, 2, 0]]) if kind == "set" else INDEX
    return Row(f"scatter_reduce_{kind}", function, (X, index, Y))


def nonzero(mask):
    return Nonzero(as_size(reduce(cast(mask, "int64"), "sum")))(mask)


ROWS = [
    family("unary", "negative abs exp expm1 tanh sin cos", X),
    family("rounding", "floor ceil trunc round", X),
    family("positive", "sqrt log log1p", POSITIVE),
    family("binary", "add subtract multiply atan2 maximum minimum", X, Y),
    family("division", "divide fmod", X, POSITIVE),
    family("power", "power", POSITIVE, Y),
    family("fma", "fma", X, Y, POSITIVE),
    family("where", "where", X > 0, X, Y),
    family("comparisons", "equal not_equal less less_equal", X.round(), Y.round(), order=0),
    family("integers", "quotient fmod shift_left shift_right", WHOLE, DIVISOR, order=0),
    family("bits", "bitwise_and bitwise_or bitwise_xor", WHOLE, DIVISOR, order=0),
    family("invert", "invert", WHOLE, order=0),
    Row("erf", lambda x: pointwise("erf", x), (X,), np.vectorize(math.erf), order=2),
    Row(
        "cast",
        lambda x: [cast(x, dtype) for dtype in ("int32", "bool", "float16", "bfloat16")],
        (X,),
        order=0,
    ),
    Row("stop_gradient", stop_gradient, (X,), lambda x: x, order=0),
    Row(
        "sources",
        lambda x: x * constant(Y) + iota(3) + full((2, 1), 0.5, x.dtype),
        (X,),
        lambda x: x * Y + np.arange(3) + 0.5,
        dtypes=("float64",),
    ),
    Row(
        "views",
        lambda x: [
            views.broadcast_to(x, (2, 2, 3)),
            views.reshape(views.transpose(x), (2, 3)),
            views.slice_axis(x, 1, None, None, -2),
            views.concat([x, x], 1),
        ],
        (X,),
        lambda x: [np.stack([x, x]), x.T.reshape(2, 3), x[:, ::-2], np.hstack([x, x])],
    ),
    Row(
        "reduce",
        lambda x: [reduce(x, kind, (0, 2)) for kind in ("sum", "prod", "max", "min", "deviation")],
        (floats(2, 2, 3),),
        lambda x: [*(f(x, (0, 2)) for f in (np.sum, np.prod, np.max, np.min)), 6 * x.var((0, 2))],
        order=2,
    ),
    Row("matmul", lambda a, b: a @ b, (floats(2, 2, 3), floats(3, 4)), np.matmul, order=2),
    Row("batched_matmul", lambda a, b: a @ b, (floats(2, 2, 3), floats(2, 3, 2)), np.matmul),
    Row("take", lambda x, i: take(x, i, 1), (X, INDEX), lambda x, i: x[:, i], order=2),
    *map(scatter, ("sum", "prod", "max", "min", "set")),
    Row("scan", Scan("sum"), (floats(2, 4, 2),), lambda x: x.cumsum(1), order=0),
    Row("argsort", Argsort(False), (X,), lambda x: x.argsort(1), order=0),
    Row("nonzero", nonzero, (X.ravel() > 0,), np.flatnonzero, order=0),
]
