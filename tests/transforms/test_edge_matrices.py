"""A matrix that a linear layer makes for each edge is never computed, where nodes have many edges."""

import pytest
import torch
from eager import STRICT, assert_like_eager, assert_trains_like_eager
from hubs import WIDTH, graph
from torch import nn

import opweld

HIDDEN, RESULTS = 20, 24


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Conditioned(nn.Module):
    """The three widths differ, so no mistaken axis can fit."""

    def __init__(self, bias=True, is_turned=False):
        super().__init__()
        self.is_turned = is_turned
        self.embed, self.hidden = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, HIDDEN)
        self.matrices = nn.Linear(HIDDEN, WIDTH * RESULTS, bias=bias)

    def forward(self, x, pairs, attributes):
        flat = self.matrices(self.hidden(attributes).tanh())
        matrices = (
            flat.view(-1, RESULTS, WIDTH).mT if self.is_turned else flat.view(-1, WIDTH, RESULTS)
        )
        messages = (self.embed(x)[pairs[0]][:, None] @ matrices).squeeze(1)
        return (x.new_ones(len(x), RESULTS).index_add(0, pairs[1], messages) / 300).square().mean()


def has_matrices(compiled, edges):
    products = (x for x in compiled.graph("optimized").nodes if x.op.name == "matmul")
    return any(
        {edges, WIDTH * RESULTS} == set(y.shape) for x in products for y in (*x.inputs, *x.outputs)
    )


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_turned", [False, True])
def test_a_step_matches(bias, is_turned):
    batches = graph(30, 1500), graph(41, 700), graph(50, 60)
    assert_trains_like_eager(
        Conditioned(bias, is_turned),
        lambda model: torch.optim.SGD(model.parameters(), 0.1),
        batches,
    )


def test_gradients_of_the_inputs_match():
    x, pairs, attributes = graph(30, 900)
    assert_like_eager(Conditioned(), (x.requires_grad_(), pairs, attributes.requires_grad_()))


@pytest.mark.parametrize(("edges", "stays"), [(119, True), (120, False)])
def test_the_matrices_go_where_each_node_has_four_edges(edges, stays):
    step = opweld.training_model(Conditioned(), options=STRICT)
    step(*graph(30, edges))
    assert has_matrices(step, edges) == stays


def test_symbolic_sizes_give_the_bits_of_fixed_ones_on_either_side_of_the_choice():
    model = Conditioned()
    symbolic = opweld.inference_model(model, options=opweld.Options(dynamic=True))
    for batch in (graph(30, edges) for edges in (400, 100)):
        assert torch.equal(symbolic(*batch), opweld.inference_model(model)(*batch))
    assert symbolic.report().compilations == 2


def test_a_product_of_two_outer_products_matches():
    def function(x, pairs, a):
        first, second = (x[pairs[0], :, None] @ a[:, None], a[:, :, None] @ a[:, None].sin())
        return first.flatten(1).T @ second.flatten(1) / 100, second.flatten(1).T @ first.flatten(
            1
        ) / 100

    assert_like_eager(
        function, tuple(x.double() if x.is_floating_point() else x for x in graph(30, 200))
    )
