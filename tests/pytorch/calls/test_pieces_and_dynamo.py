"""A function that runs in pieces settles on a few, and Dynamo sees none of our own code."""

import os
import random

import pytest
import torch
from torch._dynamo import convert_frame

import opweld

pytestmark = pytest.mark.filterwarnings("ignore:opweld")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("order", [1, 2])
def test_a_backward_between_pieces_is_not_traced(order, monkeypatch):
    traced, trace = [], convert_frame._compile
    monkeypatch.setattr(
        convert_frame, "_compile", lambda *x, **y: traced.append(x[0].co_filename) or trace(*x, **y)
    )
    x = torch.randn(5, requires_grad=True)

    @opweld.compile
    def step():
        random.getrandbits(8)
        y = x.sin().sum()
        random.getrandbits(8)
        if order == 2:
            y = torch.autograd.grad(y, x, create_graph=True)[0].sum()
        y.backward()

    step()
    torch.testing.assert_close(x.grad, x.cos() if order == 1 else -x.sin())
    ours = os.path.dirname(opweld.__file__)
    assert __file__ in traced and not [name for name in traced if name.startswith(ours)]


def test_sampled_numbers_need_no_new_versions():
    def sample():
        return torch.tensor(random.sample(range(30), 10))

    x = torch.arange(30.0)
    run = opweld.compile(lambda: x[sample()] * 2)
    for seed in range(25):
        random.seed(seed)
        found = run()
        random.seed(seed)
        assert torch.equal(found, x[sample()] * 2)
    assert run.report().kernels and run.report().compilations <= 4
