"""Every gradient that eager autograd gives, a compiled call or step gives too."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import torchscript
from scripts import eager_step, falls_back, gradients, leaf, numbers, whole
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import opweld

X, Y = numbers(3, 4), numbers(3, 2, seed=1)


class Tripled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, grad: 3 * grad)


def sgd(*models):
    return torch.optim.SGD([x for model in models for x in model.parameters()], 0.1, 0.9)


@whole
def test_a_custom_backward_is_found_however_it_is_called(system):
    alias, bound = Tripled.apply, functools.partial(Tripled.apply)
    run = system.compile(lambda x: alias(x) + bound(x * 2) + sum(map(alias, [x * 3])))
    run(x := leaf(3)).sum().backward()
    return x.grad


@whole
def test_checkpoints_of_each_kind(system):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())

    def function(x):
        x = checkpoint(model, checkpoint(model, x, use_reentrant=True), use_reentrant=False)
        return checkpoint_sequential(model, 2, x, use_reentrant=False)

    system.compile(function)(x := leaf(3, 4)).sum().backward()
    return x.grad, gradients(model)


@whole
def test_a_write_into_a_detached_alias(system):
    def function(x):
        first, second = torch.autograd.Variable(torch.zeros(2, 3)), torch.ones(2, 3).detach()
        first[0], second[1] = x.sin(), x.cos()
        return first + second + x

    system.compile(function)(x := leaf(3)).sum().backward()
    return x.grad


@whole
def test_one_result_may_be_differentiated_by_another(system):
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def function(x):
        attention = []
        for layer in layers:
            attention.append(layer(x).softmax(1))
            x = x + attention[-1] * x
        return x, attention

    y, attention = system.compile(function)(x := leaf(3, 4))
    for weights in attention:
        weights.retain_grad()
    (y.square().sum() + attention[1].log().sum()).backward()
    return [weights.grad for weights in attention], x.grad, gradients(layers)


@whole
def test_results_that_share_no_work_go_backward_apart(system):
    actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
    results = system.compile(lambda x: (actor(x).tanh(), critic(x).tanh()))(leaf(3, 4))
    for result, model in zip(results, (actor, critic), strict=True):
        result.sum().backward()
        sgd(model).step()
    return actor.state_dict(), critic.state_dict()


@whole
def test_a_compiled_submodule_is_part_of_its_parent(system):
    model = nn.Sequential(system.compile(nn.Linear(4, 4)), nn.Tanh(), nn.Linear(4, 2))
    step = system.step(model, sgd(model), loss_fn=F.mse_loss)
    step(X, Y)
    model[0] = system.compile(nn.Identity())
    return step(X, Y), model.state_dict()


def test_a_compiled_module_has_its_models_class_and_attributes():
    compiled = opweld.compile(model := nn.Dropout(0.5))
    compiled.p = 1.0
    twin = copy.deepcopy(compiled.eval())
    assert isinstance(compiled, nn.Dropout) and model.p == 1.0 and not model.training
    assert not compiled.train()(X).any() and twin(X).equal(X)


@whole
def test_a_torchscript_submodule_trains(system):
    model = nn.Sequential(torchscript.script(nn.Linear(4, 2)), nn.Tanh())
    step = system.step(model, sgd(model), loss_fn=F.mse_loss)
    return [step(X, Y) for _ in range(4)], model.state_dict()


@falls_back("forward-mode")
def test_a_tangent_survives(system):
    with forward_ad.dual_level():
        y = system.compile(torch.sin)(forward_ad.make_dual(X, X * 2))
        return tuple(forward_ad.unpack_dual(y))


@falls_back("ops of its own")
def test_a_subclass_keeps_its_class(system):
    class Tagged(torch.Tensor):
        pass

    return type(system.compile(lambda x: x * 2)(X.as_subclass(Tagged))).__name__


@falls_back("register_hook")
def test_a_hook_that_stores_a_gradient_runs_in_the_backward(system):
    stored = []

    def function(x):
        (y := x * 2).register_hook(stored.append)
        return y.sin()

    result = system.compile(function)(leaf(3))
    count = len(stored)
    result.sum().backward()
    return count, stored


@whole
def test_a_step_trains_what_made_its_argument(system):
    encoder, head = nn.Linear(4, 4), nn.Linear(4, 2)
    step = system.step(head, sgd(encoder, head), loss_fn=F.mse_loss)
    return [step(encoder(X), Y) for _ in range(3)], encoder.state_dict(), head.state_dict()


@whole
def test_a_second_optimizer_trains_the_rest(system):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 2))
    step = system.step(model, sgd(model[2]), loss_fn=F.mse_loss)
    second = torch.optim.SGD(model[:2].parameters(), 0.1)
    for _ in range(3):
        second.zero_grad()
        step(torch.tensor([0, 3, 3]), Y)
        second.step()
    return model.state_dict()


@whole
def test_hooks_of_the_optimizer_and_of_parameters_take_effect(system):
    model, norms = nn.Linear(4, 2), []
    optimizer = sgd(model)
    step = system.step(model, optimizer, loss_fn=F.mse_loss)
    step(X, Y)
    model.bias.register_hook(torch.neg)
    step(X, Y)
    optimizer.register_step_pre_hook(lambda *_: model.weight.grad.clamp_(-0.1, 0.1) is None or None)
    optimizer.register_step_post_hook(lambda *_: norms.append(model.weight.grad.norm()))
    step(X, Y)
    return model.state_dict(), norms


def test_a_step_that_is_patched_later_runs():
    def script(make_step):
        torch.manual_seed(0)
        optimizer = sgd(model := nn.Linear(4, 2))
        step, original = make_step(model, optimizer, loss_fn=F.mse_loss), optimizer.step
        step(X, Y)
        optimizer.step = functools.wraps(original)(lambda: (original(), original()))
        step(X, Y)
        return model.state_dict()

    torch.testing.assert_close(script(opweld.training_model), script(eager_step))


def test_a_step_in_a_lower_tier_keeps_its_regularizers_and_clipping():
    class Sorted(nn.Linear):
        def forward(self, x, in_numpy):
            order = torch.from_numpy(x[:, 0].numpy().argsort()) if in_numpy else x[:, 0].argsort()
            return super().forward(x[order])

    def train(in_numpy):
        torch.manual_seed(0)
        step = opweld.training_model(
            model := Sorted(4, 2),
            loss_fn=F.mse_loss,
            regularizers={"weight": opweld.regularizers.L1Norm(0.1)},
            options=opweld.Options(max_grad_norm=0.1),
        )
        results = [step(X, in_numpy, Y) for _ in range(3)]
        assert model.weight.grad is None and not results[0][1].requires_grad
        return results, model.state_dict(), step.penalty

    with pytest.warns(RuntimeWarning, match="in pieces"):
        torch.testing.assert_close(train(True), train(False))


def test_a_last_element_that_is_only_a_part_is_an_error():
    model = nn.Linear(4, 2)

    def losses(x):
        fit, spread = model(x).square().mean(), model(x).std()
        return fit + spread, fit, spread

    with pytest.raises(opweld.InvalidArgument, match=r"result\[2\].*result\[0\].*identity_loss"):
        opweld.training_model(losses, sgd(model))(X)
    before = model.weight.detach().clone()
    opweld.training_model(lambda x: ((y := model(x).mean()).exp(), y), sgd(model))(X)
    assert not model.weight.equal(before)


def test_a_backward_does_not_use_a_setting_from_before_its_change():
    settings = {"strength": 1.0}

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, grad: -settings["strength"] * grad)

    run, x = opweld.compile(Reversed.apply), leaf(2)
    for settings["strength"] in (1.0, 2.0, 3.0):
        assert torch.autograd.grad(run(x).sum(), x)[0].tolist() == [-settings["strength"]] * 2
    result, settings["strength"] = run(x), 4.0
    with pytest.raises(opweld.Unsupported, match="strength, which has changed since the forward"):
        result.sum().backward()


@whole
def test_what_eager_does_not_keep_may_change_before_the_backward(system):
    memory, shift, weight = numbers(50, 3), numbers(4, 3), leaf(4, 3)
    run = system.compile(lambda ids: memory[ids] * weight + (shift + weight).sin())
    result = run(torch.tensor([7, 1, 7, 30]))
    memory.zero_()
    shift.zero_()
    result.sum().backward()
    return weight.grad
