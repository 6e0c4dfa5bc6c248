"""A backward's sum by destination is made in the forward's pass over the edges."""

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_like_eager, assert_same, assert_trains_like_eager
from hubs import WIDTH, graph
from torch import nn

import opweld

MESSAGES = {
    "silu": lambda a, b: F.silu(a),
    "gelu": lambda a, b: F.gelu(a),
    "relu": lambda a, b: a.relu() * b.tanh(),
    "gate": lambda a, b: a.sigmoid() * F.softplus(b, threshold=1),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Network(nn.Module):
    def __init__(self, message, *, reads_edges=False):
        super().__init__()
        self.message, self.reads_edges = MESSAGES[message], reads_edges
        self.layers = nn.ModuleList(nn.Linear((2 + reads_edges) * WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, pairs, attributes):
        for first, second in (self.layers[:2], self.layers[2:]):
            joined = torch.cat([x[pairs[1]], x[pairs[0]], *[attributes] * self.reads_edges], 1)
            messages = self.message(first(joined), second(joined))
            x = torch.zeros_like(x).index_add(0, pairs[1], messages) / 500
        return x.square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize("reads_edges", [False, True])
@pytest.mark.parametrize("message", MESSAGES)
def test_a_step_matches(message, reads_edges):
    batches = graph(30, 2500), graph(41, 700)
    assert_trains_like_eager(Network(message, reads_edges=reads_edges), sgd, batches)


def test_a_layer_passes_over_its_edges_once_in_each_direction():
    step = opweld.training_model(Network("silu"), options=STRICT)
    step(*graph(100, 20_000))
    # Each pass has two loops: a hub's later edges go in one of their own.
    assert step.graph("loops").count("logistic(") == 2 * 2 * 2


def test_a_gate_keeps_one_row_for_each_product():
    step = opweld.training_model(Network("gate", reads_edges=True), options=STRICT)
    step(*graph(100, 20_000))
    _, kernels = step.graph("loops").split("\n", 1)
    assert kernels.count(f"float32[20000, {WIDTH}]") == 2 * 2


def twice(x, scale, index, slope):
    """The second sum has a factor that waits for the first."""
    gate = x.sigmoid()
    rows = torch.zeros_like(scale).index_add(0, index, gate) + 1
    return torch.zeros_like(scale).index_add(0, index, slope((rows * scale)[index], gate, x))


@pytest.mark.parametrize(
    ("slope", "scale", "x"),
    [
        (lambda row, gate, x: row * gate, torch.inf, 1.0),
        (lambda row, gate, x: row * gate * x * x, 0.0, 1e30),
        (lambda row, gate, x: torch.where(x > 0, row * gate, 0), torch.inf, -1.0),
    ],
    ids=["a row without edges", "factors that would overflow", "masked rows"],
)
def test_no_nan_appears_where_eager_has_none(slope, scale, x):
    inputs = torch.full((200, WIDTH), x), torch.full((9, WIDTH), scale), torch.arange(200) % 8
    expected = twice(*inputs, slope)
    assert not expected.isnan().any()
    run = opweld.inference_model(lambda *tensors: twice(*tensors, slope), options=STRICT)
    assert_same(run(*inputs), expected)


def test_a_sum_of_a_destinations_own_rows_is_a_count():
    def function(x, base, index):
        return base.index_add(0, index, x[index])

    inputs = torch.randn(9, WIDTH, requires_grad=True), torch.randn(9, WIDTH), torch.arange(200) % 8
    assert_like_eager(function, inputs)
    run = opweld.inference_model(function, options=STRICT)
    run(*inputs)
    assert "sum(" not in run.graph("loops")
