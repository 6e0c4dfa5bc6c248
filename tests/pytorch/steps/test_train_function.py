"""A user's own training function, with its backward and its optimizer, is one program."""

import pytest
import torch
import torch.nn.functional as F
from scripts import falls_back, gradients, numbers, whole
from torch import nn

import opweld

X, Y = numbers(6, 4), numbers(6, 2, seed=1)


def network():
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def trainer(model, optimizer, between=lambda: None):
    def train(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        found = between()
        optimizer.step()
        return loss.item(), found

    return train


def state_of(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"], gradients(model)


@whole(compilations=2)
def test_clipping_a_schedule_and_changing_sizes(system):
    optimizer = torch.optim.AdamW((model := network()).parameters(), 0.01, eps=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    train, seen = system.compile(trainer(model, optimizer, clip)), []
    for rows in (6, 6, 4, 5):
        seen.append(train(X[:rows], Y[:rows]))
        schedule.step()
    return seen, state_of(model, optimizer)


@whole
def test_state_may_be_loaded_and_settings_changed_between_calls(system):
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    train = system.compile(trainer(model, optimizer))
    train(X, Y)
    optimizer.param_groups[0]["momentum"] = 0.9
    train(X, Y)
    saved = optimizer.state_dict()
    saved["state"] = {
        i: {"momentum_buffer": x["momentum_buffer"] * 2} for i, x in saved["state"].items()
    }
    optimizer.load_state_dict(saved)
    model[0].weight.requires_grad_(False)
    return train(X, Y), state_of(model, optimizer)


@whole
def test_the_function_may_set_its_rate_and_step_its_schedule(system):
    models = network(), network()
    first, second = (torch.optim.Adam(x.parameters(), 0.01, eps=1e-3) for x in models)
    schedule, inner = torch.optim.lr_scheduler.StepLR(second, 2), trainer(models[1], second)

    def train(rate):
        first.param_groups[0]["lr"] = rate
        trainer(models[0], first)(X, Y)
        inner(X, Y)
        schedule.step()

    run = system.compile(train)
    for rate in (0.01, 0.02, 0.03, 0.04):
        run(rate)
    return state_of(models[0], first), state_of(models[1], second), schedule.get_last_lr()


@whole
def test_two_optimizers_take_turns(system):
    maker, judge = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
    makers, judges = (torch.optim.SGD(x.parameters(), 0.1, 0.9) for x in (maker, judge))

    @system.compile
    def train(noise, real):
        made = maker(noise)
        judges.zero_grad()
        (judge(made.detach()) - judge(real)).mean().backward()
        judges.step()
        makers.zero_grad()
        (-judge(made)).mean().backward()
        makers.step()

    for _ in range(3):
        train(Y, X)
    return state_of(maker, makers), state_of(judge, judges)


@whole
def test_gradients_accumulate_within_and_over_calls(system):
    optimizer = torch.optim.RMSprop((model := network()).parameters(), 0.01, eps=1e-2)

    @system.compile
    def train(update):
        for x, y in zip(X.chunk(2), Y.chunk(2), strict=True):
            F.mse_loss(model(x), y).backward()
        if update:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    for call in range(5):
        train(call % 2 == 1)
    return state_of(model, optimizer)


@whole
def test_an_optimizer_that_is_not_fused_and_hooks_are_traced(system):
    optimizer, calls = torch.optim.Adamax((model := network()).parameters(), 0.01, eps=1e-3), []
    optimizer.register_step_post_hook(lambda *_: calls.append(model[3].bias.detach().clone()))
    train = system.compile(trainer(model, optimizer))
    return [train(X, Y) for _ in range(3)], state_of(model, optimizer), calls


@whole
def test_a_sparse_gradient_stays_sparse(system):
    model = nn.Embedding(5, 2, sparse=True)
    train = system.compile(trainer(model, torch.optim.SparseAdam(model.parameters(), 0.1)))
    losses = [train(torch.tensor([0, 3, 3, 1, 0, 0]), Y) for _ in range(3)]
    return losses, model.state_dict(), model.weight.grad.is_sparse, model.weight.grad.to_dense()


@whole
def test_a_step_may_be_skipped_by_value(system):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 2)).parameters(), 0.1, 0.9)

    @system.compile
    def train(x):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), Y)).backward()
        if loss.isfinite():
            optimizer.step()
        return loss

    return [train(x).detach() for x in (X, X * torch.nan, X)], model.state_dict()


@falls_back("can step once")
def test_a_second_step_of_one_optimizer_is_not_lost(system):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 2)).parameters(), 0.1, 0.9)
    once = trainer(model, optimizer)
    return system.compile(lambda: [once(X, Y), once(X, Y)])(), state_of(model, optimizer)


def test_a_bad_label_changes_nothing():
    optimizer = torch.optim.Adam((model := nn.Linear(4, 2)).parameters())

    def train(labels):
        F.cross_entropy(model(X), labels).backward()
        optimizer.step()

    before = model.weight.detach().clone()
    with pytest.raises(opweld.IndexOutOfRange):
        opweld.compile(train, options=opweld.Options(strict=True))(torch.arange(6))
    assert model.weight.equal(before) and model.weight.grad is None and not optimizer.state
