"""The LLVM instructions for each pointwise function, on scalars and vectors alike."""

from collections.abc import Sequence

from opweld.backends.cpu.writer import WIDE_VECTORS, Function, Register, Scope, suffix
from opweld.errors import InternalError
from opweld.ir import dtypes
from opweld.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, INT64, DType

# An instruction rounds as the CPU is set to.
_AS_SET = 4
# AVX-512's bits for these classes of float.
_NAN_OR_SUBNORMAL = 0xA1
_FLOAT_BINARY = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "equal": "fcmp oeq",
    "not_equal": "fcmp une",
    "less": "fcmp olt",
    "less_equal": "fcmp ole",
}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"}
_FLOAT_INTRINSICS |= {name: name for name in ("floor", "ceil", "trunc", "sqrt")}
_INTEGER_BINARY = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "equal": "icmp eq",
    "not_equal": "icmp ne",
    "less": "icmp {sign}lt",
    "less_equal": "icmp {sign}le",
}


def element_type(dtype: DType) -> str:
    """The type in a register. Halves are only moved and converted, so they stay bit patterns."""
    return {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def constant(f: Function, value: float, dtype: DType) -> Register:
    if dtype in HALVES:
        value = int(dtype.type(value).view("int16"))
    return f.constant(
        dtypes.convert(value, FLOAT32) if dtype == FLOAT32 else value, element_type(dtype)
    )


def operate(f: Function, function: str, operands: Sequence[Register], dtype: DType) -> Register:
    """`dtype` is that of the operands."""
    if function == "where":
        return f.select(*operands)
    if dtype in HALVES:
        raise InternalError(f"{function} in {dtype.name} reached the back end")
    if dtype in FLOATS:
        return _on_floats(f, function, operands)
    return _on_integers(f, function, operands, dtype)


def _on_floats(f: Function, function: str, operands: Sequence[Register]) -> Register:
    a = operands[0]
    if function in ("divide", "ratio"):  # which LLVM turns into a product if it sees a power of two
        return f.pin(f.binary("fdiv", *operands))
    if function in _FLOAT_BINARY:
        return f.binary(_FLOAT_BINARY[function], *_held(f, operands))
    if function == "fma":
        return f.pin(f.intrinsic("fma", *_held(f, operands)))
    if function in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[function], *_held(f, operands))
    if function == "negative":
        return f.pure(f"fneg {a}", a.element, a.lanes, a)
    if function in ("maximum", "minimum"):
        # The comparison lets a NaN in `b` through. With a constant as `a`, that is all it takes.
        a, b = operands if operands[1].name.startswith("%") else operands[::-1]
        x, y = _held(f, (a, b))
        best = f.select(f.binary("fcmp ogt" if function == "maximum" else "fcmp olt", x, y), x, y)
        return f.select(f.binary("fcmp uno", a, a), a, best)
    if function in ("sin_if", "cos_if"):
        return _patched(f, function[:3], *f.align(*operands))
    if function == "scale_if":
        return _scaled(f, f.align(*operands))
    return _library_call(f, {"power": "pow"}.get(function, function), f.align(*operands))


def _patched(f: Function, name: str, is_needed: Register, x: Register, usual: Register) -> Register:
    """The C library's value in the rare lanes that need it. Its calls stand once, out of the way."""
    intrinsic, own = f"llvm.{name}.{suffix(x.element, x.lanes)}", f"@{name}.{x.lanes}"
    call = f.call(x.type, intrinsic, Register("%x", x.element, x.lanes, f.root))
    head = f"define internal {x.type} {own}({x.type} %x) cold noinline {WIDE_VECTORS}"
    f.declarations[f"{head} {{\n%y = {call}\nret {x.type} %y\n}}"] = None

    def patch(scope: Scope) -> Register:
        exact = f.emit(scope, f"call {x.type} {own}({x})", x.element, x.lanes)
        return f.emit(scope, f"select {is_needed}, {exact}, {usual}", x.element, x.lanes)

    return f.rarely(any_lane(f, is_needed)[0], patch, usual)


def _scaled(f: Function, operands: Sequence[Register]) -> Register:
    """AVX-512's instruction. A lane that it masks cannot underflow, which would be slow."""
    lanes = operands[0].lanes
    holds, m, n = (_repeated(f, x, 16) for x in operands)
    given = m, n, f.constant(0, "float", 16), any_lane(f, holds)[1], f.constant(_AS_SET, "i32")
    code = f.call(m.type, "llvm.x86.avx512.mask.scalef.ps.512", *given)
    return f.shuffle(range(lanes), f.pure(code, "float", 16, *given))


def _repeated(f: Function, x: Register, lanes: int) -> Register:
    return (
        f.splat(x, lanes) if x.lanes == 1 else f.shuffle([at % x.lanes for at in range(lanes)], x)
    )


def _held(f: Function, operands: Sequence[Register]) -> list[Register]:
    return [f.hold(x, f.deepest(operands)) for x in f.align(*operands)]


def _library_call(f: Function, function: str, operands: Sequence[Register]) -> Register:
    """A function of the C library, lane by lane."""
    first = operands[0]
    name = function + "f" * (first.element == "float")
    if first.lanes == 1:
        return f.pure(f.call(first.element, name, *operands), first.element, 1, *operands)
    result = Register("poison", first.element, first.lanes, f.root)
    for lane in range(first.lanes):
        one = _library_call(f, function, [f.shuffle([lane], x) for x in operands])
        code = f"insertelement {result}, {one}, i32 {lane}"
        result = f.pure(code, first.element, first.lanes, result, one)
    return result


def _on_integers(
    f: Function, function: str, operands: Sequence[Register], dtype: DType
) -> Register:
    a, b = operands[0], operands[-1]
    sign, bits = "s" if dtype.kind == "i" else "u", 8 * dtype.itemsize
    zero = f.constant(0, a.element)
    if function in _INTEGER_BINARY:
        return f.binary(_INTEGER_BINARY[function].format(sign=sign), a, b)
    # LLVM does not fold a test of constants that stands outside the loop.
    is_short_shift = b.name.isdigit() and int(b.name) < bits
    match function:
        case "maximum" | "minimum":
            return f.intrinsic(sign + function[:3], a, b)
        case "invert":
            return f.binary("xor", a, -1)
        case "negative":
            return f.binary("sub", zero, a)
        case "abs":
            return f.intrinsic("smax", a, f.binary("sub", zero, a)) if sign == "s" else a
        case "shift_right" if sign == "s":
            most = f.constant(bits - 1, a.element)
            return f.binary("ashr", a, b if is_short_shift else f.intrinsic("umin", b, most))
        case "shift_left" | "shift_right":
            shifted = f.binary("shl" if function == "shift_left" else "lshr", a, b)
            if is_short_shift:
                return shifted
            return f.select(f.binary("icmp ult", b, bits), shifted, zero)
        case "quotient" | "fmod":
            # The hardware traps on a divisor of 0, and on the least integer over -1.
            minus_one = f.binary("icmp eq", b, -1 if sign == "s" else 0)
            traps = f.binary("or", f.binary("icmp eq", b, 0), minus_one)
            divisor = f.select(traps, f.constant(1, a.element), b)
            if function == "fmod":
                return f.binary(f"{sign}rem", a, divisor)
            return f.select(minus_one, f.binary("sub", zero, a), f.binary(f"{sign}div", a, divisor))
    raise InternalError(f"no instruction for {function} in {dtype.name}")


def convert(f: Function, x: Register, source: DType, target: DType) -> Register:
    element = element_type(target)
    if source == target:
        return x
    if source in HALVES:
        return convert(f, _widen_half(f, x, source), FLOAT32, target)
    if target in HALVES:
        return _round_to_half(f, convert(f, x, source, FLOAT32), target)
    if target == BOOL:
        return f.binary("fcmp une" if source in FLOATS else "icmp ne", x, 0)
    if source in FLOATS and target in FLOATS:
        return f.convert("fpext" if target == FLOAT64 else "fptrunc", x, element)
    if target in FLOATS and source == BOOL:
        one, zero = (f.hold(f.constant(n, element, x.lanes), x.scope) for n in (1, 0))
        return f.select(x, one, zero)
    if target in FLOATS:
        return f.convert("sitofp" if source.kind == "i" else "uitofp", x, element)
    if source in FLOATS:
        # Out of range the result is unspecified, but it has to be one number.
        through = target if target == dtypes.INT32 else INT64
        loose = f.convert("fptosi", x, element_type(through))
        return convert(f, f.pure(f"freeze {loose}", loose.element, x.lanes, loose), through, target)
    if source != BOOL and source.itemsize >= target.itemsize:
        return f.convert("trunc", x, element)
    return f.convert("sext" if source.kind == "i" else "zext", x, element)


def _widen_half(f: Function, x: Register, source: DType) -> Register:
    if source == FLOAT16:
        return f.convert("fpext", f.convert("bitcast", x, "half"), "float")
    return f.convert("bitcast", f.binary("shl", f.convert("zext", x, "i32"), 16), "float")


def _round_to_half(f: Function, x: Register, target: DType) -> Register:
    if target == FLOAT16:
        return f.convert("bitcast", f.convert("fptrunc", x, "half"), "i16")
    assert target == BFLOAT16
    if x.lanes != 16 or "avx512bf16" not in f.features:
        return _round_by_bits(f, x)
    # The instruction flushes a subnormal to zero, and gives a NaN other bits.
    code = f.call("<16 x bfloat>", "llvm.x86.avx512bf16.cvtneps2bf16.512", x)
    usual = f.convert("bitcast", f.pure(code, "bfloat", 16, x), "i16")
    test = f.call(
        "<16 x i1>", "llvm.x86.avx512.fpclass.ps.512", x, f.constant(_NAN_OR_SUBNORMAL, "i32")
    )
    return f.rarely(
        any_lane(f, f.pure(test, "i1", 16, x))[0],
        lambda scope: _round_by_bits(f, f.emit(scope, f"freeze {x}", x.element, x.lanes)),
        usual,
    )


def _round_by_bits(f: Function, x: Register) -> Register:
    bits = f.convert("bitcast", x, "i32")
    one, almost_half = (f.hold(f.constant(n, "i32", x.lanes), x.scope) for n in (1, 0x7FFF))
    to_even = f.binary("and", f.binary("lshr", bits, 16), one)
    rounded = f.binary("add", f.binary("add", bits, almost_half), to_even)
    # All ones is a NaN, and the mask of a comparison already holds it.
    kept = f.select(f.binary("fcmp uno", x, x), f.constant(-1, "i32"), rounded)
    return f.convert("trunc", f.binary("lshr", kept, 16), "i16")


def add_pairs(f: Function, total: Register, a: Register, b: Register) -> Register:
    """Adds the two products of the bfloat16 pairs in `a` and `b`."""
    lanes = max(4, total.lanes)
    wide, *pairs = (_repeated(f, x, lanes) for x in (total, a, b))
    pairs = [
        f.pure(f"bitcast {x} to <{2 * lanes} x bfloat>", "bfloat", 2 * lanes, x) for x in pairs
    ]
    code = f.call(wide.type, f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", wide, *pairs)
    return f.shuffle(range(total.lanes), f.pure(code, "float", lanes, wide, *pairs))


def any_lane(f: Function, flags: Register) -> tuple[Register, Register]:
    """Whether any flag is set, and the flags as the bits of an integer."""
    bits = f.pure(f"bitcast {flags} to i{flags.lanes}", f"i{flags.lanes}", 1, flags)
    return f.binary("icmp ne", bits, 0), bits
