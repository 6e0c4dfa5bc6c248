"""Runs a model in plain PyTorch and in opweld, and compares all that a user can see."""

import copy
import sys

import torch
from torch.utils._pytree import tree_leaves

import opweld

STRICT = opweld.Options(strict=True)


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)


def observe(model, run, args):
    outputs = [y for y in tree_leaves(run(*args)) if torch.is_tensor(y)]
    generator = torch.Generator().manual_seed(1)
    if trained := [y for y in outputs if y.requires_grad]:
        seeds = [torch.randn(y.shape, generator=generator, dtype=y.dtype) for y in trained]
        torch.autograd.backward(trained, seeds)
    state = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    tensors = [x for x in (*tree_leaves(args), *state) if torch.is_tensor(x)]
    grads = [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    return [x.detach().clone() for x in (*outputs, *grads, *tensors)]


def python_calls(run):
    """How many functions of Python or C the interpreter enters during `run`."""
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        run()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def assert_like_eager(model, *batches):
    """Compares outputs, gradients, arguments and buffers after each call."""
    reference, compiled = copy.deepcopy(model), opweld.compile(model, options=STRICT)
    for batch in batches:
        expected = observe(reference, reference, copy.deepcopy(batch))
        assert_same(observe(model, compiled, batch), expected)
    return compiled


def assert_trains_like_eager(model, make_optimizer, batches, between=lambda optimizer: None):
    reference = copy.deepcopy(model)
    ours, theirs = make_optimizer(model), make_optimizer(reference)
    step = opweld.training_model(model, ours, options=STRICT)
    for batch in batches:
        theirs.zero_grad()
        loss = reference(*batch)
        loss.backward()
        theirs.step()
        assert_same(step(*batch), loss.detach(), 1e-3)
        between(ours)
        between(theirs)
    assert_same(model.state_dict(), reference.state_dict(), 1e-3)
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"], 1e-3)
    return step
