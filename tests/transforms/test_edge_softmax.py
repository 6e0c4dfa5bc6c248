"""A sum that a softmax weighs is divided once for each destination."""

import pytest
import torch
from eager import STRICT, assert_like_eager, assert_same, assert_trains_like_eager
from hubs import WIDTH, graph
from torch import nn

import opweld


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def softmax(scores, index, count, epsilon=1e-16, shifts=True):
    zeros = scores.new_zeros(count, scores.shape[1])
    places = index[:, None].expand_as(scores)
    peak = zeros.scatter_reduce(0, places, scores.detach(), "amax", include_self=not shifts)
    terms = (scores - peak[index]).exp()
    return terms / (zeros.index_add(0, index, terms) + epsilon)[index]


class Attention(nn.Module):
    def __init__(self, heads, masks=False, epsilon=1e-16):
        super().__init__()
        self.heads, self.masks, self.epsilon = heads, masks, epsilon
        self.query, self.edge = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, pairs, attributes):
        values = (x[pairs[0]] + self.edge(attributes)).unflatten(1, (self.heads, -1))
        scores = (self.query(x)[pairs[1]].view_as(values) * values).sum(2)
        weights = softmax(scores, pairs[1], len(x), self.epsilon)
        if self.masks:
            weights = weights * (attributes[:, : self.heads] > 0)
        messages = (values * weights[:, :, None]).flatten(1)
        return x.index_add(0, pairs[1], messages).square().mean()


def rewrites(compiled):
    return [x.name for x in compiled.report().rewrites]


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("heads", [1, 2, WIDTH])
def test_a_step_matches(heads, masks):
    batches = graph(30, 2500), graph(90, 40)
    step = assert_trains_like_eager(
        Attention(heads, masks), lambda model: torch.optim.SGD(model.parameters(), 0.1), batches
    )
    assert "divide_after_sum" in rewrites(step)


def test_rows_without_edges_stay_finite_without_an_epsilon():
    x, *edges = graph(90, 40)
    assert_like_eager(Attention(2, epsilon=0), (x.requires_grad_(), *edges))


def test_no_edge_is_divided_and_the_backward_adds_no_sum_of_weights():
    step = opweld.training_model(Attention(2), options=STRICT)
    step(*graph(30, 2500))
    nodes = step.graph("optimized").nodes
    assert not [x for x in nodes if x.op.name == "divide" and x.outputs[0].shape[:1] == (2500,)]
    sums = (x for x in nodes if x.op.attributes.get("kind") == "sum" and "scatter" in x.op.name)
    assert [y.shape for x in sums for y in x.outputs].count((30, 2)) == 1


def test_terms_that_may_all_be_tiny_are_divided_first():
    def function(scores, values, index):
        weights = softmax(scores, index, 3, epsilon=0, shifts=False)
        return values.new_zeros(3, WIDTH).index_add(0, index, values * weights)

    inputs = torch.full((9, WIDTH), -80.0), torch.full((9, WIDTH), 1e-20), torch.arange(9) % 3
    found = opweld.inference_model(function, options=STRICT)(*inputs)
    assert_same(found * 1e20, torch.ones(3, WIDTH))


def test_a_sum_may_have_more_rows_than_the_softmax():
    def function(scores, choices):
        index = choices.argmax(1)
        return scores.new_zeros(7, WIDTH).index_add(0, index, scores * softmax(scores, index, 3))

    assert_like_eager(function, (torch.randn(20, WIDTH, requires_grad=True), torch.randn(20, 3)))
