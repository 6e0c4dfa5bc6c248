import numpy as np

from op_table import Row, floats, integers
from opweld.ops.math import activations, arithmetic, elementary, error_function

ALL_FLOATS = ("float64", "float32", "float16", "bfloat16")
X, Y = floats(5), floats(5, seed=1)
POSITIVE, UNIT = floats(5, low=1.2, high=4), floats(5, low=-0.9, high=0.9)
WHOLE, DIVISORS = integers(9, low=-20, high=20), np.array([1, -1, 2, -2, 3, -3, 7, -7, 5])


def together(name, module, names, *inputs, **options):
    functions = [getattr(module, x) for x in names.split()]
    return Row(name, lambda *a: [f(*a) for f in functions], inputs, **options)


ROWS = [
    together(
        "smooth_activations",
        activations,
        "sigmoid silu gelu log_sigmoid softplus elu mish",
        X,
        order=2,
    ),
    together(
        "kinked_activations", activations, "relu leaky_relu hardtanh hardsigmoid hardswish", 2 * X
    ),
    together("half_activations", activations, "relu sigmoid silu gelu", X, dtypes=ALL_FLOATS),
    Row(
        "activation_constants",
        lambda x: (
            activations.gelu(x, "tanh"),
            activations.softplus(x, 2, 1),
            activations.elu(x, 0.5, 2, 3),
        ),
        (X,),
    ),
    together("on_all_reals", elementary, "atan sinh cosh asinh", X, order=2),
    together("erfc", error_function, "erfc", X, order=2),
    together("on_the_unit_range", elementary, "tan asin acos atanh", UNIT, order=2),
    together("logit", elementary, "logit", abs(UNIT), order=2),
    together("above_one", elementary, "acosh log2 log10", POSITIVE, order=2),
    together("of_two", elementary, "hypot logaddexp xlogy xlog1py", X, POSITIVE, order=2),
    together("roots", arithmetic, "square reciprocal rsqrt norm_root", POSITIVE, order=2),
    together("float_division", arithmetic, "floor_divide trunc_divide remainder fmod", 3 * X, Y),
    Row("copysign", arithmetic.copysign, (X, Y), np.copysign),
    Row(
        "integer_division",
        lambda a, b: (a // b, a % b, arithmetic.fmod(a, b), a // 3),
        (WHOLE, DIVISORS),
        lambda a, b: (a // b, a % b, np.fmod(a, b), a // 3),
        order=0,
    ),
    Row(
        "float_power",
        lambda a, b: (a**b, 2.0**b, *(a**n for n in (0, 1, 2, 3, -2, 0.5, -0.5, 1.7))),
        (POSITIVE, X),
        lambda a, b: (a**b, 2.0**b, *(a**n for n in (0, 1, 2, 3, -2, 0.5, -0.5, 1.7))),
        order=2,
    ),
    Row(
        "integer_power",
        lambda a, b: (a**b, a**5),
        (WHOLE, abs(DIVISORS)),
        lambda a, b: (a**b, a**5),
        order=0,
    ),
    Row(
        "clamp",
        lambda x, low: (
            arithmetic.clamp(x, low, 0.5),
            arithmetic.clamp(x, low),
            arithmetic.clamp(x, None, low),
        ),
        (X, Y),
        lambda x, low: (np.clip(x, low, 0.5), np.maximum(x, low), np.minimum(x, low)),
    ),
]
