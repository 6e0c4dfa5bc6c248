"""A weight's gradient has the side in its lanes that fills them."""

import numpy as np
import pytest

import opweld
from opweld.schedule.cost import GraphCosts
from opweld.schedule.machine import Machine
from opweld.transforms.orientation import turn_products

COSTS = GraphCosts(Machine(32, 16, 32 << 10, 512 << 10, 32 << 20, cores=2))


@pytest.mark.parametrize(
    ("rows", "columns", "computed"), [(64, 20, (20, 64)), (20, 64, (20, 64)), (64, 40, (64, 40))]
)
def test_a_gradient_is_turned_only_where_it_would_waste_lanes(rows, columns, computed):
    draw = np.random.default_rng(0).standard_normal
    grad, x = draw((300, rows), np.float32), draw((300, columns), np.float32)
    graph = opweld.to_prim(opweld.trace(lambda g, x: opweld.ops.transpose(g, (1, 0)) @ x, grad, x))
    turned = turn_products(graph, COSTS)
    assert [x.outputs[0].shape for x in turned.nodes if x.op.name == "matmul"] == [computed]
    np.testing.assert_allclose(opweld.build(turned)(grad, x), grad.T @ x, atol=1e-3)
