"""The Triton code for each pointwise function, conversion and reduction of a block."""

import math
from collections.abc import Sequence

import numpy as np

from opweld.backends.gpu.writer import Block, Function, type_name
from opweld.errors import InternalError
from opweld.ir import dtypes, scalar
from opweld.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOATS, HALVES, INT32, INT64, UINT32, DType

_ANY = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "where": "tl.where({}, {}, {})",
}
_FLOAT = {
    "abs": "tl.abs({})",
    "divide": "{} / {}",
    "ratio": "{} / {}",
    "fma": "fma({}, {}, {})",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
}
# Triton's plain forms of these are approximate.
_FLOAT32 = {"divide": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_LIBRARY_NAMES = {"power": "pow", "round": "rint"}


def constant(f: Function, value: float, dtype: DType) -> Block:
    value = dtypes.convert(value, dtype)
    # Triton's literals have no infinity, no NaN and no negative zero.
    is_special = not math.isfinite(value) or value == 0 and math.copysign(1, value) < 0
    if dtype in HALVES or is_special:
        bits = np.dtype(f"i{dtype.itemsize}")
        return bitcast(f, constant(f, int(np.array(value, dtype).view(bits)), bits), dtype)
    return f.pure(f"tl.full((), {value!r}, {type_name(dtype)})", dtype)


def bitcast(f: Function, x: Block, dtype: DType) -> Block:
    return _retype(f, x, dtype, ", bitcast=True")


def _retype(f: Function, x: Block, dtype: DType, options: str = "") -> Block:
    if type_name(x.dtype) == type_name(dtype):
        return Block(x.name, dtype, x.shape, x.scope)
    return f.pure(f"{{}}.to({type_name(dtype)}{options})", dtype, x)


def operate(f: Function, function: str, *given: Block | float) -> Block:
    """A row of the pointwise table. Numbers take the dtype of the other operands."""
    dtype = next(x.dtype for x in reversed(given) if isinstance(x, Block))
    operands = [x if isinstance(x, Block) else constant(f, x, dtype) for x in given]
    if dtype in HALVES and function != "where":
        raise InternalError(f"{function} in {dtype.name} reached the back end")
    if dtype == BOOL and function in scalar.COMPARISONS:
        operands = [convert(f, x, INT32) for x in operands]
    if dtype in FLOATS and function in scalar.COMPARISONS and not any(x.shape for x in operands):
        # Triton's interpreter would take this scalar for a float when it broadcasts it.
        return f.pure(f"({_ANY[function]}).to(tl.int32) != 0", BOOL, *operands)
    if function in _ANY:
        return f.pure(_ANY[function], BOOL if function in scalar.COMPARISONS else dtype, *operands)
    if function == "negative":
        return operate(f, "multiply", operands[0], -1)
    if dtype not in FLOATS:
        return _on_integers(f, function, operands[0], operands[-1])
    call = f"libdevice.{_LIBRARY_NAMES.get(function, function)}({', '.join(['{}'] * len(given))})"
    table = _FLOAT | _FLOAT32 if dtype == FLOAT32 else _FLOAT
    return f.pure(table.get(function, call), dtype, *operands)


def _on_integers(f: Function, function: str, a: Block, b: Block) -> Block:
    dtype, is_signed, bits = a.dtype, a.dtype.kind == "i", 8 * a.dtype.itemsize
    match function:
        case "maximum" | "minimum" if dtype == BOOL:
            return operate(f, "bitwise_or" if function == "maximum" else "bitwise_and", a, b)
        case "maximum" | "minimum":
            return f.pure(f"tl.{function}({{}}, {{}})", dtype, a, b)
        case "invert":
            return operate(f, "bitwise_xor", a, -1)
        case "abs":
            return operate(f, "maximum", a, operate(f, "negative", a)) if is_signed else a
        case "shift_left" | "shift_right":
            fits = operate(f, "equal", operate(f, "bitwise_and", b, -bits), 0)
            code = "{} << {}" if function == "shift_left" else "{} >> {}"
            shifted = f.pure(code, dtype, a, operate(f, "where", fits, b, bits - 1))
            keeps_sign = is_signed and function == "shift_right"
            return shifted if keeps_sign else operate(f, "where", fits, shifted, 0)
        case "quotient" | "fmod":
            # A divisor of 0, and the least integer over -1, are undefined in the compiler.
            minus_one = operate(f, "equal", b, -1 if is_signed else 0)
            undefined = operate(f, "bitwise_or", operate(f, "equal", b, 0), minus_one)
            divisor = operate(f, "where", undefined, 1, b)
            if function == "fmod":
                return f.pure("{} % {}", dtype, a, divisor)
            quotient = f.pure("{} // {}", dtype, a, divisor)
            return operate(f, "where", minus_one, operate(f, "negative", a), quotient)
    raise InternalError(f"no instruction for {function} in {dtype.name}")


def convert(f: Function, x: Block, target: DType) -> Block:
    if x.dtype == target:
        return x
    if x.dtype == BFLOAT16:
        bits = f.pure("{} << 16", INT32, _retype(f, x, INT32))
        return convert(f, bitcast(f, bits, FLOAT32), target)
    if x.dtype != FLOAT32 and target != FLOAT32 and (x.dtype in HALVES or target in HALVES):
        return convert(f, convert(f, x, FLOAT32), target)
    if target == BFLOAT16:
        return _round_to_bfloat16(f, x)
    if target == BOOL:
        return operate(f, "not_equal", x, 0)
    if x.dtype in FLOATS and target not in (*FLOATS, INT32, INT64):
        x = convert(f, x, INT64)
    return _retype(f, x, target)


def _round_to_bfloat16(f: Function, x: Block) -> Block:
    """In integers, because Triton's interpreter rounds to bfloat16 wrongly."""
    bits = bitcast(f, x, UINT32)
    rounded = f.pure("({0} + 0x7FFF + (({0} >> 16) & 1)) >> 16", UINT32, bits)
    kept = operate(f, "where", operate(f, "not_equal", x, x), 0x7FC0, rounded)
    return _retype(f, kept, BFLOAT16)


def reduce(f: Function, kind: str, x: Block, axes: Sequence[int]) -> Block:
    """Combines along `axes`, which stay with size 1. The order is fixed once it is compiled."""
    if not axes:
        return x
    if x.dtype == BOOL:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
        return convert(f, reduce(f, kind, convert(f, x, INT32), axes), BOOL)
    for axis in axes:
        code = f"tl.reduce({{}}, {axis}, {scalar.COMBINERS[kind]}, keep_dims=True)"
        if x.dtype in FLOATS and kind in ("max", "min"):
            # Triton's own max and min pass over a NaN.
            code = f"reduce_with_nan({{}}, {axis}, {kind}_or_nan, keep_dims=True)"
        x = f.pure(code, x.dtype, x, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return x


def pick(f: Function, x: Block, chosen: Block, axes: Sequence[int]) -> Block:
    """The bits of the one element along `axes` at which `chosen` holds."""
    if x.dtype not in FLOATS:
        return reduce(f, "sum", operate(f, "where", chosen, x, 0), axes)
    bits = bitcast(f, x, np.dtype(f"i{x.dtype.itemsize}"))
    return bitcast(f, pick(f, bits, chosen, axes), x.dtype)


def extreme(f: Function, kind: str, x: Block) -> Block:
    """The max or min of all of a block of integers, as a scalar."""
    code = f"tl.reduce({{}}, None, {scalar.COMBINERS[kind]})"
    return f.pure(code, x.dtype, x, shape=()) if x.shape else x
