"""`training_model` against the same loop in plain PyTorch."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_same, assert_trains_like_eager
from torch import nn, optim

import opweld


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(7, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 3)
        )
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels)


def batch(size=12):
    return torch.randn(size, 7), torch.randint(3, (size,))


def grouped(kind, *settings):
    def make(model):
        parameters = list(model.parameters())[::-1]
        groups = [{"params": parameters[i :: len(settings)], **x} for i, x in enumerate(settings)]
        return kind(groups, lr=0.05)

    return make


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "make",
    [
        grouped(
            optim.SGD,
            {"weight_decay": 0.1},
            {"momentum": 0.9, "dampening": 0.3, "maximize": True},
            {"momentum": 0.5, "nesterov": True},
        ),
        grouped(
            optim.Adam,
            {"amsgrad": True, "betas": (0.8, 0.5)},
            {"weight_decay": 0.1, "maximize": True},
            {"lr": 0.01, "eps": 0.01},
        ),
        lambda model: optim.AdamW(model.parameters(), torch.tensor(0.02), fused=True),
    ],
)
def test_optimizers_follow_eager_under_a_schedule(make):
    def reschedule(optimizer):
        for group in optimizer.param_groups:
            group["lr"] *= 0.7
            group["weight_decay"] += 0.01

    step = assert_trains_like_eager(Classifier(), make, [batch() for _ in range(4)], reschedule)
    assert step.report().compilations == 1
    assert all(parameter.grad is None for parameter in step.parameters())


def test_changing_sizes_and_reloaded_state_compile_twice():
    def reload(optimizer):
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    batches = [batch(size) for size in (12, 5, 12, 31, 2)]
    step = assert_trains_like_eager(Classifier(), grouped(optim.Adam, {}), batches, reload)
    assert step.report().compilations == 2


def test_a_step_that_fails_changes_nothing():
    model, (x, labels) = Classifier(), batch()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = opweld.training_model(model, optimizer)
    for _ in range(2):
        before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
        with pytest.raises(IndexError, match="(?s)100.*cross_entropy"):
            step(x, labels + 100 - labels.min())
        assert_same((model.state_dict(), optimizer.state_dict()["state"]), before, 0)
        assert step(x, labels).isfinite()


def test_a_step_counts_for_schedulers_hooks_and_autograd():
    model, (x, labels), seen = nn.Linear(7, 3), batch(), []
    reference = copy.deepcopy(model)
    step = opweld.training_model(model, loss_fn=F.cross_entropy)
    scheduler = optim.lr_scheduler.StepLR(step.optimizer, 1)
    step.optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
    step.optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    stale = model.weight.square().sum()
    output, loss = step(x, labels)
    with warnings.catch_warnings(action="error"):
        scheduler.step()
    F.cross_entropy(reference(x), labels).backward()
    assert_same((output, loss), (reference(x), F.cross_entropy(reference(x), labels)))
    assert_same(model.weight, reference.weight - 0.01 * reference.weight.grad)
    assert seen == ["before", "after"]
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


@pytest.mark.parametrize(
    "arrange",
    [
        lambda loss, other: (other, loss),
        lambda loss, other: {"loss": loss, "other": other},
        lambda loss, other: (opweld.identity_loss(loss.expand(2), "mean"), other),
    ],
)
def test_the_loss_is_found(arrange):
    weight = nn.Parameter(torch.ones(2))
    opweld.training_model(lambda: arrange(weight.sum() * 3, weight.sum()))()
    assert_same(weight.detach(), torch.full((2,), 0.97))


def test_a_transposed_weight_and_a_clamp_under_no_grad():
    class Clamped(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 7).t())

        def forward(self, x, labels):
            with torch.no_grad():
                self.weight.clamp_(-0.5, 0.5)
            return F.cross_entropy(x @ self.weight, labels)

    assert_trains_like_eager(Clamped(), grouped(optim.Adam, {}), [batch(), batch()])


def test_mistakes_are_explained():
    model = nn.Linear(7, 3)
    with pytest.raises(opweld.Error, match="scalar.*identity_loss"):
        opweld.training_model(model)(torch.randn(2, 7))
    with pytest.raises(opweld.Error, match="freeze"):
        opweld.training_model(model, options=opweld.Options(freeze=True))
    step = opweld.training_model(model, loss_fn=F.mse_loss, options=STRICT)
    step(torch.randn(3, 7), torch.randn(3, 3))
    with pytest.raises(opweld.Error, match="shares memory"):
        step(model.weight.detach(), torch.randn(3, 3))
    with pytest.raises(opweld.Error, match="needs gradients"), torch.no_grad():
        step(torch.randn(3, 7), torch.randn(3, 3))


def test_a_batch_of_a_new_size_may_not_overlap_a_weight():
    memory = torch.ones(12, 2)
    weight = nn.Parameter(memory[11])
    step = opweld.training_model(lambda x: (x * weight).sum(), options=STRICT)
    for rows in (3, 4, 5):
        step(memory[:rows])
    with pytest.raises(opweld.Unsupported, match="shares memory"):
        step(memory[6:])
