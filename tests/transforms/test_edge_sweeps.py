"""Messages that need a matmul are computed a tile of sorted edges at a time."""

import copy
import re

import pytest
import torch
from eager import STRICT, assert_like_eager, assert_same, assert_trains_like_eager
from hubs import WIDTH, graph
from torch import nn

import opweld


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Gated(nn.Module):
    def __init__(self, kind="sum", *, updates_edges=False):
        super().__init__()
        self.kind, self.updates_edges = kind, updates_edges
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.filters = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, pairs, attributes):
        x, index = self.embed(x), pairs[1, :, None].expand(-1, WIDTH)
        for layer in self.filters:
            messages = layer(attributes).tanh() * x[pairs[0]].sigmoid()
            if self.updates_edges:
                attributes = messages - messages.mean(0) + layer(messages * x[pairs[1]].tanh())
            x = x.scatter_reduce(0, index, messages / 8, self.kind)
        return attributes, x.square().mean() + attributes.square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1e-4)


@pytest.mark.parametrize("updates_edges", [False, True])
@pytest.mark.parametrize("kind", ["sum", "amax"])
def test_results_and_gradients_match_for_any_number_of_edges(kind, updates_edges):
    model = Gated(kind, updates_edges=updates_edges)
    assert_like_eager(model, graph(30, 1500), graph(41, 257), graph(900, 40))


class Loss(Gated):
    def forward(self, *inputs):
        return super().forward(*inputs)[1]


@pytest.mark.parametrize("updates_edges", [False, True])
def test_a_step_matches(updates_edges):
    batches = graph(30, 1500), graph(41, 700)
    assert_trains_like_eager(Loss(updates_edges=updates_edges), sgd, batches)


def test_no_edges_leave_the_base():
    run = opweld.inference_model(model := Gated(), options=STRICT)
    for edges in (900, 300, 0):
        inputs = graph(30, edges)
        torch.testing.assert_close(run(*inputs)[1], model(*inputs)[1].detach(), equal_nan=True)


def test_inference_keeps_no_row_for_each_edge():
    run, edges = opweld.inference_model(Loss(), options=STRICT), 40_000
    run(*graph(50, edges))
    assert run.report().scratch_bytes < edges * WIDTH * 4


def test_the_bits_depend_neither_on_threads_nor_on_symbolic_sizes():
    model, batch, threads = Loss(), graph(30, 3000), torch.get_num_threads()

    def weights(count, options):
        own = copy.deepcopy(model)
        torch.set_num_threads(count)
        try:
            opweld.training_model(own, sgd(own), options=options)(*batch)
        finally:
            torch.set_num_threads(threads)
        return own.state_dict()

    symbolic = opweld.Options(strict=True, dynamic=True)
    expected = weights(1, STRICT)
    for found in (weights(3, STRICT), weights(2, symbolic)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Equivariant(nn.Module):
    """Features are joined from scalars and vectors, each channel's three components together."""

    def __init__(self):
        super().__init__()
        self.radial, self.mix = nn.Linear(4, 3 * WIDTH), nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)
        self.register_buffer("table", torch.randn(3, 3, 3))

    def forward(self, scalars, positions, pairs):
        positions = positions.detach().requires_grad_()
        vectors = positions[pairs[1]] - positions[pairs[0]]
        weights = self.radial(torch.cat([vectors, vectors.square().sum(1, True)], 1).cos())
        x = torch.cat([scalars, (scalars[:, :, None] * positions[:, None]).flatten(1)], 1)
        for _ in range(2):
            (a, b, c), rows = weights.split(WIDTH, 1), x[pairs[0]]
            s, v = rows[:, :WIDTH], rows[:, WIDTH:].view(-1, WIDTH, 3)
            turned = torch.einsum(
                "eci,eik->eck", v, torch.einsum("ej,ijk->eik", vectors, self.table)
            )
            turned = turned * b[:, :, None] + (s * c)[:, :, None] * vectors[:, None]
            messages = torch.cat([a * torch.einsum("eci,ei->ec", v, vectors), turned.flatten(1)], 1)
            total = torch.zeros_like(x).index_add(0, pairs[1], messages) / 30
            mixed = torch.einsum("nci,cd->ndi", total[:, WIDTH:].view(-1, WIDTH, 3), self.mix)
            x = torch.cat([total[:, :WIDTH].tanh(), mixed.flatten(1)], 1) + x
        (forces,) = torch.autograd.grad(x.square().mean(), positions, create_graph=True)
        return forces.square().sum()


def test_a_force_field_trains_with_its_channels_in_the_lanes():
    batches = [
        (x, torch.rand(len(x), 3), pairs) for x, pairs, _ in (graph(40, 600), graph(40, 550))
    ]
    step = assert_trains_like_eager(Equivariant(), sgd, batches)
    assert f"in {WIDTH}, i2 in 3 in lanes" not in step.graph("loops")


def test_a_loop_over_types_shares_one_sort():
    def function(x, types):
        return [x[torch.where(types == number)[0]] * number for number in (0, 1, 2, 4, 5)]

    run = opweld.inference_model(function, options=STRICT)
    for rows in (200, 77):
        x, types = torch.randn(rows, 4), torch.randint(-2, 9, (rows, 2))
        types[types == 2] = 2**40
        assert_same(run(x, types), function(x, types))
    assert not any("nonzero" in kernel.ops for kernel in run.report().kernels)


class Filtered(nn.Module):
    """A network on each edge's offset scales its neighbour, and the loss is on the forces."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(20, 64), nn.SiLU(), nn.Linear(64, 64))

    def forward(self, x, positions, pairs):
        positions = positions.detach().requires_grad_()
        offsets = (positions[pairs[1]] - positions[pairs[0]] + 1).sum(1, keepdim=True)
        messages = x[pairs[0]] * self.filter(torch.sin(offsets * torch.arange(20)))
        energy = (torch.zeros_like(x).index_add(0, pairs[1], messages) / 100).tanh().sum()
        return torch.autograd.grad(energy, positions, create_graph=True)[0].square().mean()


def test_training_on_forces_keeps_only_the_results_of_products():
    batch = torch.randn(300, 64), torch.rand(300, 3), torch.randint(300, (2, 20_000))
    loops = assert_trains_like_eager(Filtered(), sgd, [batch]).graph("loops")
    edges = re.search(r"int64\[\w+, (\w+)\]", loops)[1]
    assert 0 < loops.count(f"float32[{edges}, 64]") <= 3
