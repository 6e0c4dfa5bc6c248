"""Products leave the edges of models that keep each node's neighbours along an axis."""

import copy
import math

import pytest
import torch
from eager import STRICT, assert_like_eager, observe
from torch import nn

import opweld

WIDTH = 16


def own(x, index):
    return x[:, :, None].expand(*index.shape, -1)


def by_gather(x, index):
    flat = index.flatten(1)[..., None].expand(-1, -1, x.shape[-1])
    return x.gather(1, flat).unflatten(1, index.shape[1:])


def by_subscript(x, index):
    return x[torch.arange(x.shape[0])[:, None, None], index]


class Joined(nn.Module):
    def __init__(self, gather=by_gather):
        super().__init__()
        self.gather, self.layer = gather, nn.Linear(2 * WIDTH + 1, 24)

    def forward(self, x, index):
        joined = [own(x, index), self.gather(x, index), index[..., None] / 8]
        return self.layer(torch.cat(joined, -1).to(x.dtype)).tanh().sum(2)


class Differences(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(2 * WIDTH, 24, 1)

    def forward(self, x, index):
        centre = x[:, :, None].repeat(1, 1, index.shape[2], 1)
        joined = torch.cat([by_subscript(x, index) - centre, centre], 3)
        return self.layer(joined.permute(0, 3, 1, 2)).tanh().sum(-1)


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 24)

    def forward(self, x, index):
        return self.layer((by_gather(x, index) * own(x, index)).tanh()).mean(2)


MODELS = Joined, lambda: Joined(by_subscript), Differences, Averaged


def inputs(batch=3, nodes=11, neighbours=5, dtype=torch.float64):
    torch.manual_seed(0)
    x = torch.randn(batch, nodes, WIDTH, dtype=dtype, requires_grad=True)
    return x, torch.randint(1, nodes, (batch, nodes, neighbours))


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.first, self.model = nn.Linear(WIDTH, WIDTH), model

    def forward(self, x, index):
        return self.model(self.first(x), index).square().sum()


@pytest.mark.parametrize("make", MODELS)
def test_results_and_gradients_match(make):
    assert_like_eager(make().double(), inputs(), inputs(2, 7, 6), inputs(1, 4, 1))


@pytest.mark.parametrize("make", MODELS)
def test_no_wide_product_runs_on_the_edges(make):
    step = opweld.training_model(Loss(make()), options=STRICT)
    step(*inputs(dtype=torch.float32))
    products = [x for x in step.graph("optimized").nodes if x.op.name == "matmul"]
    assert products and all(3 * 11 * 5 not in x.shape for y in products for x in y.inputs)


@pytest.mark.parametrize("make", MODELS)
def test_second_gradients_match(make):
    def curvature(run, model):
        x, index = inputs()
        (slope,) = torch.autograd.grad(run(x, index).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    model = make().double()
    compiled = opweld.compile(model, options=STRICT)
    torch.testing.assert_close(curvature(compiled, model), curvature(model, model))


@pytest.mark.parametrize("make", MODELS)
def test_symbolic_sizes_give_the_same_bits(make):
    def results(dynamic):
        own = copy.deepcopy(model)
        compiled = opweld.compile(own, options=opweld.Options(strict=True, dynamic=dynamic))
        return observe(own, compiled, inputs(dtype=torch.float32))

    model = make()
    torch.testing.assert_close(results(True), results(False), rtol=0, atol=0)


@pytest.mark.parametrize("gather", [by_gather, by_subscript])
def test_a_row_that_is_no_neighbour_may_be_infinite(gather):
    class Model(nn.Linear):
        def forward(self, x, index):
            return super().forward(gather(x, index)).tanh()

    x, index = inputs()
    with torch.no_grad():
        x[:, 0] = math.inf
    assert_like_eager(Model(WIDTH, 24).double(), (x, index))


def test_a_bad_neighbour_is_refused_even_if_the_next_batch_has_that_row():
    x, index = inputs()
    index[0, 0, 0] = x.shape[1]
    with pytest.raises(opweld.IndexOutOfRange):
        opweld.inference_model(Joined().double(), options=STRICT)(x, index)


def test_a_bare_difference_of_near_rows_keeps_its_digits():
    class Model(nn.Linear):
        def forward(self, x, index):
            return super().forward(by_gather(x, index) - own(x, index))

    x, index = inputs(dtype=torch.float32)
    assert_like_eager(Model(WIDTH, 24), (x.detach() + 1e5, index))


def test_rows_that_are_needed_anyway_are_summed_as_they_are():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y - y.mean(1, keepdim=True)

    run = opweld.inference_model(Model(WIDTH, 24), options=STRICT)
    run(torch.randn(3, 11, WIDTH))
    assert run.graph("optimized").op_names().count("matmul") == 1


def test_an_empty_sum_of_products_is_zero_whatever_the_weight():
    class Model(nn.Linear):
        def forward(self, x, kept):
            return super().forward(x[:, kept]).sum(1)

    model, x = Model(WIDTH, 24), torch.randn(3, 11, WIDTH)
    with torch.no_grad():
        model.weight[0] = math.inf
    run = opweld.inference_model(model, options=STRICT)
    assert not run(x, torch.zeros(11, dtype=torch.bool)).any()
    assert "matmul_after_scatter" in [x.name for x in run.report().rewrites]
