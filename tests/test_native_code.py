"""Compiled code against the NumPy references, at every vector width."""

import math

import ml_dtypes
import numpy as np
import pytest
from random_graphs import RandomGraph

import opweld
from opweld import ops, testing
from opweld.ops.pointwise import pointwise
from opweld.ops.routines import Argsort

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
    edges = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.9, -104.1, 1e-45]
    every = np.arange(0, 2**32, 65_521, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate([every, np.linspace(-12, 12, 40_001), edges], dtype=np.float32)
    results = run(lambda x: [pointwise(name, x) for name in exact], x)
    for (name, function), ours in zip(exact.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(ours[x == 0], expected[x == 0], name)
        np.testing.assert_array_equal(ours[~finite], expected[~finite], name)
        np.testing.assert_array_equal(np.signbit(ours[finite]), np.signbit(expected[finite]), name)
        np.testing.assert_array_max_ulp(
            ours[finite], expected[finite], 6 if name in "erf tanh" else 2
        )


@pytest.mark.parametrize("shape", [(3_000_000,), (2, 1_500_000), (750_000, 4)])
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
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_sorting_is_stable_at_any_length(descending, dtype):
    graph = opweld.trace(Argsort(descending), opweld.Spec((3, "n"), dtype))
    compiled = opweld.build(graph)
    for length in (1, 2, 7, 64, 1000):
        x = np.random.default_rng(length).integers(-9, 9, (3, length)).astype(dtype)
        x[0, ::5] = np.nan if dtype is np.float32 else -(2**62)
        np.testing.assert_array_equal(compiled(x), opweld.interpret(graph)(x))


def test_a_bad_vector_width_is_named(monkeypatch):
    monkeypatch.setenv("OPWELD_VECTOR_BITS", "wide")
    with pytest.raises(opweld.Error, match="OPWELD_VECTOR_BITS"):
        run(ops.exp, np.ones(3))
