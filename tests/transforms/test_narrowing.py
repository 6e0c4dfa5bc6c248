import numpy as np
import pytest

import opweld
from opweld import ops

RNG = np.random.default_rng(0)
X, WEIGHT, BIAS = (RNG.normal(size=shape) for shape in [(20, 6), (6, 12), (12,)])


@pytest.mark.parametrize(
    ("read", "shapes"),
    [
        (lambda y: y[:, 8:], [(20, 4)]),
        (lambda y: y[::-3], [(7, 12)]),
        (lambda y: y[:, :2] * y[:, 5:7], [(20, 2), (20, 2)]),
        (lambda y: y[:, :6] * y[:, 6:], [(20, 12)]),
        (lambda y: y[:, :4] + ops.sum(y), [(20, 12)]),
        (lambda y: ops.sum(y[:, :4]) + ops.sum(y[:3]), [(20, 12)]),
    ],
)
def test_a_product_computes_only_what_is_read(read, shapes):
    graph = opweld.trace(lambda x, w, b: read(ops.tanh(x @ w + b)), X, WEIGHT, BIAS)
    run = opweld.build(graph)
    np.testing.assert_allclose(run(X, WEIGHT, BIAS), opweld.interpret(graph)(X, WEIGHT, BIAS))
    products = [node for node in run.graph("optimized").nodes if node.op.name == "matmul"]
    assert [node.outputs[0].shape for node in products] == shapes
