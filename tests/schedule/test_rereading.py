"""A sum over data that are in cache asks for inputs, and that changes no bit."""

import dataclasses

import pytest
import torch
from eager import assert_same
from torch import nn

import opweld
from opweld.backends.cpu.host import host_target


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(24)

    def forward(self, x, y):
        return nn.functional.mse_loss(self.norm(x).relu(), y)


def first_step(monkeypatch, inputs, dynamic):
    """The loss and the new weights, and the loops."""
    host = host_target()
    machine = dataclasses.replace(host.machine, level2_bytes=1 << 20, level3_bytes=4 << 20)
    target = dataclasses.replace(host, machine=machine)
    monkeypatch.setattr("opweld.runtime.backends.host_target", lambda: target)
    model, options = Scored(), opweld.Options(strict=True, dynamic=dynamic)
    step = opweld.training_model(model, torch.optim.SGD(model.parameters(), 1.0), options=options)
    return [step(*inputs), *model.state_dict().values()], step.graph("loops")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_batch_norm_keeps_its_bits(layout, dynamic, monkeypatch):
    torch.manual_seed(0)
    inputs = [torch.randn(19, 24, 53, 47).contiguous(memory_format=layout) for _ in range(2)]
    results, loops = first_step(monkeypatch, inputs, dynamic)
    assert "and prefetch" in loops
    assert_same(results[0], Scored()(*inputs), 1e-5)

    # The cache of compiled code does not know of the patch.
    monkeypatch.setenv("OPWELD_CACHE_MB", "0")
    monkeypatch.setattr("opweld.schedule.tile.assembly.prefetch_during_sums", lambda x, *_: x)
    plain, loops = first_step(monkeypatch, inputs, dynamic)
    assert "and prefetch" not in loops
    assert all(map(torch.equal, results, plain))
