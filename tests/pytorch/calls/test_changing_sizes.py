"""Which version runs, and what is compiled, while the sizes change from call to call."""

import copy

import pytest
import torch
from eager import STRICT, assert_same
from torch import nn

import opweld
from opweld.pytorch.calls import shortcut


def forces(positions, pairs):
    with torch.enable_grad():
        positions = positions.detach().requires_grad_()
        energy = (positions[pairs[0]] - positions[pairs[1]]).square().sum(1).neg().exp().sum()
        return torch.autograd.grad(energy, positions)[0]


def test_a_force_field_is_compiled_once_for_all_sizes():
    run = opweld.compile(forces, options=STRICT)
    for atoms, count in ((5, 20), (5, 23), (7, 31)):
        given = torch.randn(atoms, 3), torch.randint(atoms, (2, count))
        assert_same(run(*given), forces(*given))
    assert run.report().compilations == 1


@pytest.mark.parametrize("patience", [1, 100])
def test_changing_sizes_keep_one_version_and_steady_ones_get_their_own(monkeypatch, patience):
    monkeypatch.setattr(shortcut, "PATIENCE", patience)
    run = opweld.compile(lambda x: x.sin() * 2, options=STRICT)

    def version_for(length):
        assert_same(run(x := torch.randn(length)), x.sin() * 2)
        return run._latest.version

    fixed, symbolic = version_for(4), version_for(5)
    assert fixed is not symbolic
    with monkeypatch.context() as patch:
        patch.delattr(fixed, "guard")
        assert [version_for(length) for length in (6, 4, 7, 5, 4)] == [symbolic] * 5
    assert [version_for(4) for _ in range(4)][1:] == [fixed] * 3


def test_steps_of_new_sizes_follow_a_loaded_optimizer():
    def train(model, wrap):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        step = wrap(model, optimizer)
        for rows in range(2, 10):
            step(torch.randn(rows, 3), torch.randn(rows, 2))
            if rows == 3:
                saved = copy.deepcopy(optimizer.state_dict())
            elif rows == 6:
                optimizer.load_state_dict(saved)
        return model.state_dict(), optimizer.state_dict()["state"]

    def eager(model, optimizer):
        def step(x, y):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

        return step

    def compiled(*given):
        return opweld.training_model(*given, loss_fn=nn.functional.mse_loss, options=STRICT)

    model = nn.Linear(3, 2)
    assert_same(train(copy.deepcopy(model), compiled), train(model, eager))
