"""`torch.compile(model, backend="opweld")`."""

import copy

import pytest
import torch
from eager import assert_same, observe
from torch import nn
from torch.utils.checkpoint import checkpoint

import opweld
from opweld.pytorch.calls.binding import Binder


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    made, original = [], Binder._compile
    monkeypatch.setattr(Binder, "_compile", lambda *xs: made.append(1) or original(*xs))
    return made


def strictly(model, **settings):
    return torch.compile(model, backend="opweld", options={"strict": True}, **settings)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.norm(Reversed.apply(self.first(x)))
        if x.sum() > 0:
            return checkpoint(self.last, hidden.relu(), use_reentrant=False).view(x.shape[0] * 2)
        return hidden.sum(0)


def test_training_with_graph_breaks_and_changing_sizes(compilations):
    model = Branching()
    reference, compiled = copy.deepcopy(model), strictly(model)
    for rows, sign in [(4, 1), (4, -1), (5, 1), (7, 1), (6, 1)]:
        x = sign * torch.rand(rows, 3)
        assert_same(observe(model, compiled, (x,)), observe(reference, reference, (x,)), 1e-3)
    assert len(compilations) == 5


def test_python_numbers_may_change(compilations):
    def function(x, count, scale):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x[:count] * scale,))

    compiled, x = strictly(function, dynamic=True), torch.rand(9)
    for count, scale in [(2, 0.5), (3, 1.5), (5, 2.5)]:
        assert_same(compiled(x, count, scale), (x[:count] * scale).sin())
    assert len(compilations) == 1
    model, x = nn.Sequential(nn.LayerNorm(3), nn.LeakyReLU(), nn.Dropout(0.0)), torch.randn(4, 3)
    assert_same(strictly(model, dynamic=True)(x), model(x))


def test_views_and_grad_mode_survive_a_graph_break():
    @torch.compiler.disable
    def overwrite(row, left, right):
        row.zero_()
        right.add_(left)

    def function(x, weight):
        row, doubled = x[1].add_(1), x * 2
        left, right = doubled.split(2, dim=1)
        torch.set_grad_enabled(False)
        overwrite(row, left, right)
        return doubled * weight

    x, weight = torch.randn(2, 4), torch.ones(4, requires_grad=True)
    with torch.enable_grad():
        actual = strictly(function)(ours := x.clone(), weight)
        assert not torch.is_grad_enabled() and not actual.requires_grad
        assert_same((actual, ours), (function(x, weight), x))


def test_pytorch_runs_what_cannot_be_compiled_and_says_so():
    def function(a, b):
        return a.add_(1) * b

    x, expected = torch.arange(4.0), torch.arange(4.0)
    with pytest.warns(RuntimeWarning, match="shares memory"):
        found = torch.compile(function, backend="opweld")(x[:3], x[1:])
    assert_same(found, function(expected[:3], expected[1:]))
    with pytest.raises(opweld.Unsupported, match="shares memory"):
        strictly(function)(x[:3], x[1:])
