"""A network on edges' lengths runs once for equal ones, and its slope in forward mode."""

import copy
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from c_library import Library
from eager import STRICT, assert_like_eager, assert_same
from torch import nn

import opweld
from opweld.transforms.radial.lengths import share_lengths

BASES, WIDTH = 8, 48


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def waves(r):
    return torch.sin(r[:, None] * torch.arange(1, BASES + 1)) / r[:, None]


def bumps(r):
    return torch.exp(-((r[:, None] - torch.linspace(0, 2, BASES, dtype=r.dtype)) ** 2))


class Energy(nn.Module):
    def __init__(self, basis=waves, activation=F.silu, after=lambda w, r: w, width=WIDTH):
        super().__init__()
        self.basis, self.activation, self.after = basis, activation, after
        self.stretch = nn.Parameter(torch.ones(BASES))
        self.first, self.second = nn.Linear(BASES, WIDTH), nn.Linear(WIDTH, width)
        self.mix = nn.Linear(width, width)

    def forward(self, positions, pairs):
        r = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=1)
        hidden = self.activation(self.first(self.basis(r) * self.stretch))
        filters = self.after(self.second(hidden), r)
        x = positions.new_ones(len(positions), filters.shape[1])
        for _ in range(2):
            x = x + self.mix(torch.zeros_like(x).index_add(0, pairs[0], x[pairs[1]] * filters) / 8)
        return x.tanh().sum()


class Forces(nn.Module):
    def __init__(self, order=1, **settings):
        super().__init__()
        self.order, self.energy = order, Energy(**settings)

    def forward(self, positions, pairs):
        positions = positions.detach().requires_grad_()
        y = self.energy(positions, pairs)
        for _ in range(self.order):
            (y,) = torch.autograd.grad(y.square().sum(), positions, create_graph=True)
        return y


def atoms(count, dtype=torch.float64, positions=None):
    positions = 2 * torch.rand(count, 3, dtype=dtype) if positions is None else positions
    is_near = (positions[:, None] - positions).norm(dim=2) < 1.5
    return positions, is_near.fill_diagonal_(False).nonzero().T.contiguous()


def rewrites(compiled):
    return [x.name for x in compiled.report().rewrites]


def square_mean(y, target):
    return (y - target).square().mean()


def assert_steps_match(model, *batches):
    """The rate of 1 makes a step's change its gradient. In float64 only a wrong term shows."""
    reference = copy.deepcopy(model.double())
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    step = opweld.training_model(model, optimizer, loss_fn=square_mean, options=STRICT)
    for batch in batches:
        model.load_state_dict(reference.state_dict())
        expected = reference(*batch)
        target = torch.zeros_like(expected)
        weights = list(reference.parameters())
        grads = torch.autograd.grad(square_mean(expected, target), weights, materialize_grads=True)
        found = step(*batch, target)[0], list(model.parameters())
        wanted = expected, [w - g for w, g in zip(weights, grads, strict=True)]
        torch.testing.assert_close(found, wanted, rtol=1e-8, atol=1e-9, equal_nan=True)
    return step


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_step_matches_at_every_order(order):
    step = assert_steps_match(Forces(order), atoms(12), atoms(60))
    assert "radial_table" in rewrites(step)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": F.relu},
        {"basis": bumps, "activation": lambda x: F.softplus(x, 2, 1)},
        {"basis": lambda r: torch.cat([waves(r)[:, :3], bumps(r)[:, 3:]], 1)},
        {"basis": lambda r: waves(r.clamp(min=0.8))},
        {"basis": lambda r: waves(r) * (r < 1)[:, None]},
        {"basis": lambda r: bumps(r) / bumps(r).sum(1, keepdim=True)},
        {"basis": lambda r: waves(r) * r.detach()[:, None]},
        {"after": lambda w, r: w * (r.cos()[:, None] + 1)},
        {"after": lambda w, r: torch.where(r[:, None] < 1, w, 0)},
        {"after": lambda w, r: w.unflatten(1, (2, -1)).flip(1).flatten(1)},
        {"after": lambda w, r: w - w.mean(0)},
        {"after": lambda w, r: w @ (w.T @ w) / 1000},
        {"activation": lambda x: F.layer_norm(x, (WIDTH,))},
        {"activation": lambda x: x - x[:, :1]},
    ],
    ids=range(14),
)
def test_other_networks_match(settings):
    assert "radial_table" in rewrites(assert_steps_match(Forces(**settings), atoms(12)))


@pytest.mark.parametrize(
    "basis",
    [
        lambda r: bumps(r) * (1 - r).relu().sqrt()[:, None],
        lambda r: (bumps(r) - 0.5).clamp(min=0) ** 0.7,
        lambda r: torch.where(r[:, None] < 1, bumps(r) * (1 - r).abs().sqrt()[:, None], 0),
        lambda r: torch.where(
            r[:, None] < 1, bumps(r * (r < 1)) * (r * (r < 1)).sqrt()[:, None], 0
        ),
    ],
    ids=range(4),
)
def test_a_mask_beside_an_infinite_slope_gives_eagers_forces(basis):
    model, batch = Forces(basis=basis).double(), atoms(12)
    found = opweld.inference_model(model, options=STRICT)(*batch)
    torch.testing.assert_close(found, model(*batch), equal_nan=True)


def test_lengths_may_be_all_alike_all_different_zero_nan_or_none():
    lattice = torch.cartesian_prod(*[torch.arange(7, dtype=torch.float64) * 1.2] * 3)
    positions, pairs = atoms(12)
    one_way, loops = pairs[:, pairs[0] < pairs[1]], torch.cat([pairs, pairs[[0, 0], :3]], 1)
    spoiled = positions.index_fill(0, torch.tensor([5]), torch.nan)
    batches = [(positions, x) for x in (one_way, loops, pairs[:, :1], pairs[:, :0])]
    assert_steps_match(Forces(basis=bumps), atoms(0, positions=lattice), *batches, (spoiled, pairs))


@pytest.mark.parametrize(("unit", "dtype"), [(1, "float32"), (1e-20, "float32"), (1e4, "float64")])
def test_nearly_all_pairs_share_a_row_in_any_unit(unit, dtype):
    draw = np.random.default_rng(0)
    once = [*(unit * draw.uniform(1, 25, 5000)), 0, np.inf, np.nan, 1e30]
    lengths = draw.permutation(np.array(once * 2, dtype))
    table, index = opweld.build(opweld.trace(lambda x: tuple(share_lengths(x)), lengths))(lengths)
    np.testing.assert_array_equal(table[index], lengths)
    assert len(table) < 0.55 * len(lengths)


def test_a_gradient_of_the_users_own_is_kept():
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-0.01, 0.01)

    assert_steps_match(Forces(activation=lambda x: Clipped.apply(x).tanh()), atoms(12))
    assert_steps_match(Forces(after=lambda w, r: Clipped.apply(w)), atoms(12))


def test_positions_get_their_gradient_beside_the_weights():
    model, (positions, pairs) = Energy().double(), atoms(12)
    (expected,) = torch.autograd.grad(model(positions.requires_grad_(), pairs), positions)
    opweld.training_model(model, options=STRICT)(positions, pairs)
    assert_same(positions.grad, expected, 1e-9)


def test_a_layer_matches():
    assert_like_eager(Forces().double(), atoms(12), atoms(40))


def test_a_layer_gives_positions_their_gradient_from_a_table():
    batches = [(x.requires_grad_(), pairs) for x, pairs in (atoms(12), atoms(40))]
    assert rewrites(assert_like_eager(Energy().double(), *batches)).count("radial_table") == 2


def test_a_layer_survives_a_change_of_its_positions_before_the_backward():
    model, (positions, pairs) = Energy().double(), atoms(12)
    expected = torch.autograd.grad(model(positions, pairs), list(model.parameters()))
    energy = opweld.compile(model, options=STRICT)(positions, pairs)
    positions.mul_(2)
    assert_same(torch.autograd.grad(energy, list(model.parameters())), expected, 1e-9)


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
def test_a_layer_may_return_a_part_of_its_branch(used):
    class Both(Energy):
        def forward(self, positions, pairs):
            r = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=1)
            return super().forward(positions, pairs), self.first(waves(r) * self.stretch)

    def gradients(run):
        results = run(positions, pairs)
        loss = sum(results[at].square().sum() for at in used)
        return torch.autograd.grad(loss, [positions, model.first.weight, model.stretch])

    model, (positions, pairs) = Both().double(), atoms(12)
    positions.requires_grad_()
    assert_same(gradients(opweld.compile(model, options=STRICT)), gradients(model), 1e-9)


def test_forces_take_half_the_products():
    def flops(options):
        run = opweld.inference_model(model, options=options)
        run(*batch)
        return sum(kernel.flops for kernel in run.profile(*batch).kernels)

    model, batch = Forces(), atoms(100, torch.float32)
    assert flops(STRICT) < 0.7 * flops(opweld.Options(strict=True, scratch_limit=2**30))


def test_long_rows_get_no_table():
    run = opweld.inference_model(Forces(width=300), options=STRICT)
    run(*atoms(12, torch.float32))
    assert "radial_table" not in rewrites(run)


def test_the_bits_depend_neither_on_threads_nor_on_symbolic_sizes():
    model, threads = Forces(), torch.get_num_threads()
    batch = *atoms(110, torch.float32), torch.zeros(110, 3)

    def weights(count, options):
        own = copy.deepcopy(model)
        torch.set_num_threads(count)
        try:
            opweld.training_model(own, loss_fn=square_mean, options=options)(*batch)
        finally:
            torch.set_num_threads(threads)
        return own.state_dict()

    expected = weights(1, STRICT)
    for found in (weights(3, STRICT), weights(2, opweld.Options(strict=True, dynamic=True))):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="links on Linux")
def test_neighbours_found_in_the_model_export_to_c_with_no_limit_given(tmp_path):
    class Whole(Forces):
        def forward(self, positions):
            distances = (positions[:, None] - positions).norm(dim=2)
            return super().forward(positions, ((distances < 1.5) & (distances > 0)).nonzero().T)

    model, positions = Whole(), 2 * torch.rand(12, 3)
    run = opweld.inference_model(model, options=STRICT)
    assert_same(expected := run(positions), model(positions), 1e-3)
    assert "radial_table" in rewrites(run)
    run.save(tmp_path / "m.opweld")
    out = np.zeros((12, 3), "float32")
    assert Library(tmp_path / "m.opweld").run(in_positions=positions.numpy(), out=out)[0] == 0
    np.testing.assert_array_equal(out, expected)
