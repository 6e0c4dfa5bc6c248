import numpy as np

import opweld
from opweld import ops


def branches(x, index, *weights):
    return tuple(ops.cumsum(ops.tanh(x[index] @ weight), 0) for weight in weights)


def test_independent_routines_run_side_by_side():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(500, 24)), rng.integers(500, size=400), *rng.normal(size=(6, 24, 40))
    graph = opweld.trace(branches, *inputs)
    run = opweld.build(graph)
    np.testing.assert_allclose(run(*inputs), opweld.interpret(graph)(*inputs), atol=1e-9)
    assert run.graph("loops").count(" beside") >= 5


def test_a_long_mask_is_listed_in_parts():
    draws = np.random.default_rng(0).random(100_003)
    run = opweld.build(opweld.trace(lambda x: ops.nonzero(x), draws > 0))
    for mask in (draws < 0.3, draws < 0, draws >= 0, np.arange(len(draws)) > 100_000):
        np.testing.assert_array_equal(run(mask)[:, 0], np.flatnonzero(mask))
    assert "parallel for p in 1:" not in run.graph("loops")
