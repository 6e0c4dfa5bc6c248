"""`opweld.verify` passes right code, and finds the op and line of a fault that is planted."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opweld
from opweld.pytorch.capture import importer


def miscompile(monkeypatch, target, change):
    find = importer.find_lowering

    def faulty(op):
        return (lambda x, site: change(find(op)(x, site=site), x)) if op is target else find(op)

    monkeypatch.setattr(importer, "find_lowering", faulty)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.first(x.float()))
        x = torch.tanh(x)
        return {"scores": self.last(x), "best": x.argmax(1)}


def test_right_code_passes_and_nothing_changes():
    torch.manual_seed(0)
    model = Model()
    before = copy.deepcopy(model.state_dict())
    verdict = opweld.verify(model, torch.randn(16, 6))
    assert verdict and verdict.first is None and "agrees" in str(verdict)
    compared = {x.what for x in verdict.comparisons}
    assert {"result.scores", "new norm.running_var", "gradient of first.weight"} <= compared
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_it_names_the_first_op_that_is_wrong(factor, monkeypatch):
    miscompile(monkeypatch, torch.ops.aten.tanh.default, lambda y, x: y * factor)
    verdict = opweld.verify(opweld.inference_model(Model().eval()), torch.randn(16, 6))
    assert not verdict and verdict.first.op == "aten.tanh.default"
    assert "x = torch.tanh(x)" in str(verdict)


def test_it_finds_a_wrong_gradient(monkeypatch):
    def steeper(y, x):
        return y + (x - opweld.ops.stop_gradient(x))

    miscompile(monkeypatch, torch.ops.aten.tanh.default, steeper)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    step = opweld.training_model(model, loss_fn=F.mse_loss)
    verdict = opweld.verify(step, torch.randn(8, 4), torch.randn(8, 2))
    parted = {x.what for x in verdict.comparisons if not x.ok}
    assert parted == {"gradient of 0.weight", "gradient of 0.bias"}
    assert verdict.first.what in parted


def test_it_shows_where_rounding_costs_both_their_digits():
    def model(x):
        shifted = x.exp() + 1e7
        back = shifted - 1e7
        return back.sin()

    verdict = opweld.verify(model, torch.linspace(0, 1, 50))
    assert verdict.ok and "back = shifted - 1e7" in str(verdict.first)


def test_it_refuses_random_numbers():
    with pytest.raises(opweld.Unsupported, match=r"model\.eval\(\)"):
        opweld.verify(nn.Dropout(), torch.ones(4))
