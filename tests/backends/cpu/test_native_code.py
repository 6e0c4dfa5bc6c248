"""Compiled code against the NumPy references, at every vector width."""

import math

import ml_dtypes
import numpy as np
import pytest
from random_graphs import RandomGraph

import opweld
from opweld import ops, testing
from opweld.backends.cpu.jit import NativeCode
from opweld.ops.primitives.pointwise import pointwise
from opweld.ops.primitives.routines import Argsort

each_width = pytest.mark.parametrize("bits", ["512", "256", "32"])


def run(function, *arrays):
    return opweld.build(opweld.trace(function, *arrays))(*arrays)


@pytest.mark.parametrize("seed", range(36))
def test_a_random_graph_is_right_and_has_the_same_bits_with_symbolic_sizes(seed, monkeypatch):
    monkeypatch.setenv("OPWELD_VECTOR_BITS", ["512", "256", "32"][seed % 3])
    case = RandomGraph(seed, [5, 37, 301, 1201][seed % 4], [9, 5000][seed // 4 % 2])
    fixed, symbolic = case.compiled(symbolic=False), case.compiled(symbolic=True)
    for ours, again, expected in zip(fixed, symbolic, case.expected(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-9, strict=True)
        np.testing.assert_array_equal(ours, again)


@each_width
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_norms_and_products_at_each_width(bits, dtype, monkeypatch):
    def function(x, w):
        y = ops.layer_norm(x).output
        return y, x @ w, ops.softmax(x, 0), x[::-1, ::2] + 1, ops.transpose(x), x[x.shape[0] - 1]

    monkeypatch.setenv("OPWELD_VECTOR_BITS", bits)
    draw = np.random.default_rng(0).standard_normal
    testing.check_reference(
        function, draw((45, 71)).astype(dtype), (draw((71, 70)) / 8).astype(dtype)
    )


@each_width
def test_float32_functions_are_within_a_few_units_in_the_last_place(bits, monkeypatch):
    monkeypatch.setenv("OPWELD_VECTOR_BITS", bits)
    exact = {
        name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")
    }
    exact["erf"] = np.vectorize(math.erf)
    exact["normal_mass"] = lambda x: exact["erf"](x / math.sqrt(2)) / 2
    exact["log1p_exp"] = lambda x: np.logaddexp(x, 0)
    exact["logistic"] = lambda x: np.where(x < -88.72283, 0, 1 / (1 + np.exp(-x)))
    # Rounded multiples of a right angle leave the least after they are reduced.
    angles = np.arange(0, 700_000, 7) * (np.pi / 2)
    edges = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.9, -104.1, 1e-45]
    every = np.arange(0, 2**32, 65_521, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate([every, np.linspace(-12, 12, 40_001), angles, edges], dtype=np.float32)
    results = run(lambda x: [pointwise(name, x) for name in exact], x)
    for (name, function), ours in zip(exact.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(ours[x == 0], expected[x == 0], name)
        np.testing.assert_array_equal(ours[~finite], expected[~finite], name)
        np.testing.assert_array_equal(np.signbit(ours[finite]), np.signbit(expected[finite]), name)
        np.testing.assert_array_max_ulp(
            ours[finite],
            expected[finite],
            6 if name in ("erf", "normal_mass", "tanh", "logistic") else 2,
        )


@each_width
def test_rounding_to_bfloat16_keeps_subnormals_and_nans(bits, monkeypatch):
    monkeypatch.setenv("OPWELD_VECTOR_BITS", bits)
    every = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (every + np.array([0, 0x7FFF, 0x8000, 0x8001], np.uint32)).view(np.float32)
    x = np.random.default_rng(0).permutation(x.ravel())
    (found,) = run(lambda x: [ops.cast(x, "bfloat16")], x)
    with np.errstate(invalid="ignore"):
        expected = x.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_decay_is_exp_down_to_the_least_normal_number_and_then_reaches_zero(dtype):
    least = np.log(np.finfo(dtype).tiny)
    x = np.concatenate([np.linspace(least + 1e-3, 0, 20_001), [np.nan, 3, np.inf]], dtype=dtype)
    low = np.array([least - 1, 2 * least, -1e30, -np.inf], dtype)
    found, vanished = run(lambda *xs: [pointwise("decay", x) for x in xs], x, low)
    assert_within_units(found, np.exp(np.minimum(x, 0).astype(np.longdouble)).astype(dtype), 2)
    assert not vanished.any()


def assert_within_units(ours, expected, units):
    special = ~np.isfinite(expected) | (expected == 0)
    np.testing.assert_array_equal(ours[special], expected[special])
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(ours[is_number]), np.signbit(expected[is_number]))
    np.testing.assert_array_max_ulp(ours[~special], expected[~special], units)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf"])
def test_float64_functions_are_within_a_few_units_in_the_last_place(name):
    every = np.random.default_rng(0).integers(2**64, size=50_000, dtype=np.uint64).view(np.float64)
    edges = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 709.7, 709.8, -745.1, -745.2, 5e-324]
    x = np.concatenate([every, np.linspace(-7, 7, 50_001), np.linspace(-750, 750, 5001), edges])
    with np.errstate(all="ignore"):
        expected = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x)
    assert_within_units(run(lambda x: pointwise(name, x), x), expected, 4)


def test_float32_powers_are_rounded_once():
    edges = [0.0, 1e-45, 0.5, 1, 2, 2.5, 3, 10, 2**24 - 1, 2**24, 1e38, np.inf, np.nan]
    sizes = np.concatenate([edges, np.random.default_rng(0).lognormal(0, 2, 100)], dtype=np.float32)
    x, y = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(np.float64), y.astype(np.float64)).astype(np.float32)
    ours = run(lambda x, y: pointwise("power", x, y), x, y)
    assert_within_units(ours, expected, 1)
    assert (ours[(x == 10) & (y == 3)] == 1000).all()


@pytest.mark.parametrize("shape", [(3_000_000,), (2, 1_500_000), (750_000, 4), (2, 400_000, 4)])
def test_long_sums_do_not_drift(shape):
    x = np.full(shape, 0.1, np.float32)
    axis = int(np.argmax(shape))
    np.testing.assert_allclose(run(lambda x: ops.sum(x, axis), x), max(shape) * 0.1, rtol=2e-5)


def test_variance_over_chunks_survives_a_large_mean_and_a_first_outlier():
    x = (3000 + np.random.default_rng(0).standard_normal((5000, 20))).astype(np.float32)
    x[0, :10] = 1e5
    np.testing.assert_allclose(run(lambda x: ops.var(x, 0), x), x.astype(float).var(0), rtol=1e-4)


def test_a_hub_with_half_of_all_edges():
    numbers = np.random.default_rng(0)
    index = np.where(numbers.random(9000) < 0.5, 7, numbers.integers(30, size=9000))
    x, base = numbers.standard_normal((9000, 20)), np.zeros((31, 20))
    ours = run(lambda base, index, x: ops.scatter_slices(base, index, x), base, index, x)
    np.add.at(base, index, x)
    np.testing.assert_allclose(ours, base, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("dtype", "keep"), [(np.float32, None), (np.int64, None), (np.float32, 3)])
def test_sorting_is_stable_at_any_length(descending, dtype, keep):
    graph = opweld.trace(Argsort(descending, keep), opweld.Spec((5, "n"), dtype))
    compiled, numbers = opweld.build(graph), np.random.default_rng(0)
    for length in (1000, 0, 1, 2, 7, 96, 97):
        x = numbers.integers(-9, 9, (5, length)).astype(dtype)
        x[0, ::5] = np.nan if dtype is np.float32 else -(2**62)
        x[1], x[2], x[3] = 4, numbers.permutation(length), np.arange(length)
        expected = opweld.interpret(graph)(x)
        np.testing.assert_array_equal(compiled(x), expected)
        if length in (7, 1000):
            np.testing.assert_array_equal(run(Argsort(descending, keep), x), expected)


def test_a_bad_vector_width_is_named(monkeypatch):
    monkeypatch.setenv("OPWELD_VECTOR_BITS", "wide")
    with pytest.raises(opweld.Error, match="OPWELD_VECTOR_BITS"):
        run(ops.exp, np.ones(3))


@each_width
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (5, 2), (5, 3), (7, 4)])
def test_strided_windows_of_any_length_fill_the_lanes(bits, taps, stride, monkeypatch):
    def function(weight, *images):
        return [ops.conv(x, weight, stride=stride, groups=3) for x in images]

    monkeypatch.setenv("OPWELD_VECTOR_BITS", bits)
    draw = np.random.default_rng(0).standard_normal
    shapes = [(2, 3, taps + 2, taps + stride * (count - 1)) for count in (2, 9, 14, 17)]
    testing.check_reference(function, *(draw(x, np.float32) for x in [(3, 1, taps, taps), *shapes]))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_wide_convolution_and_its_gradients(stride):
    draw = np.random.default_rng(0).standard_normal
    x, weight = draw((2, 128, 12, 12), np.float32), draw((256, 128, 3, 3), np.float32) / 32
    graph = opweld.trace(lambda x, w: ops.conv(x, w, stride=stride, padding=1), x, weight)
    given = x, weight, opweld.interpret(graph)(x, weight) / 16
    for each, inputs in (graph, given[:2]), (opweld.vjp(graph), given):
        testing.assert_close(opweld.build(each)(*inputs), opweld.interpret(each)(*inputs))


def test_loaded_code_leaves_no_unwind_tables_with_the_c_runtime(monkeypatch):
    def load(self, code, target):
        loaded.extend(code)
        plain(self, code, target)

    plain, loaded = NativeCode.__init__, []
    monkeypatch.setattr(NativeCode, "__init__", load)
    monkeypatch.setenv("OPWELD_CACHE_MB", "0")
    run(lambda x: ops.sin(x @ x), np.ones((300, 300), np.float32))
    assert loaded and not any(b"eh_frame" in part for part in loaded)
