"""Python that branches on the values of tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from scripts import falls_back, gradients, leaf, numbers, whole
from torch import nn

import opweld


@whole(compilations=2)
def test_each_side_is_compiled_when_it_comes(system):
    model = nn.Linear(3, 3)
    run = system.compile(lambda x: model(x).sin() if x.sum() > 0 else model(x).exp())
    for sign in (1, -1, 1, 1, -1):
        run(sign * torch.rand(2, 3)).sum().backward()
    return gradients(model)


@whole(compilations=2)
def test_the_check_comes_before_any_write(system):
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            y = super().forward(x)
            taken.append(is_large := bool(x.mean() > 0))
            return (y * x).sum() if is_large else (y + 1).square().sum()

    taken, model = [], Model(3)
    step = system.step(model, torch.optim.Adam(model.parameters(), 0.1))
    return [step(numbers(4, 3) + shift) for shift in (5, -5, 5, -5)], model.state_dict(), taken


@whole
def test_a_branch_may_guard_an_index_or_give_no_tensor(system):
    table = torch.arange(4.0)
    look_up = system.infer(lambda i: table[i] if i.max() < len(table) else -table[:2])
    judge = system.infer(lambda x: "high" if x.sum() > 0 else "low")
    ids = [torch.tensor(x) for x in ([0, 3], [1, 9], [2, 2])]
    return list(map(look_up, ids)), judge(table), judge(-table), judge(table)


@whole
def test_values_may_count_loops_and_choose_layers(system):
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

    def function(x, choice):
        for _ in range(int(choice.max())):
            x = layers[choice[0]](x)
        while x.norm() < 4:
            x = x * 4
        return x * math.exp(-x.abs().mean().item()), [y.sum() for y in x[choice[:2] > 0]]

    run = system.infer(function)
    return [run(numbers(2, 2), torch.tensor(x)) for x in ([0, 2], [1, 1], [2, 0], [0, 2])]


@whole
def test_squeeze_asks_whether_a_size_is_one(system):
    run = system.infer(lambda x: x[x > 0].squeeze() * 2)
    return [run(torch.tensor(x)) for x in ([1.0, 2.0, -1.0], [1.0, -2.0, -1.0], [1.0, 2.0, 3.0])]


def test_a_bad_index_behind_a_branch_is_still_an_error():
    table = torch.arange(4.0)
    run = opweld.inference_model(lambda i: table[i] if i.sum() > 0 else -table)
    run(torch.tensor([1]))
    with pytest.raises(opweld.IndexOutOfRange, match="test_branches.py"):
        run(torch.tensor([7]))
    assert run(torch.tensor([2])).tolist() == [2] and run.report().compilations == 1


@falls_back("ways by the values")
def test_too_many_ways_drop_a_tier(system):
    def function(x, count):
        for _ in range(count):
            x = x.sin()
        return x

    run = system.infer(function)
    return [run(numbers(3), torch.tensor(count)) for count in range(1, 12)]


def test_a_test_for_nan_after_dropout_is_whole():
    def function(x):
        y = F.dropout(x).square()
        return y.nan_to_num() if y.isnan().any() or torch.rand(()) < 0.0 else y

    run = opweld.compile(function, options=opweld.Options(strict=True))
    assert not torch.equal(run(leaf(64)), run(leaf(64)))


def test_a_rare_random_branch_keeps_its_odds():
    def function(x):
        noise = torch.rand(())
        for _ in range(20):  # too much work for the trace to try many draws
            noise = noise + 0
        return x + 1 if noise < 0.2 else x * 0

    torch.manual_seed(0)
    run = opweld.inference_model(function)
    with pytest.warns(RuntimeWarning, match="random numbers"):
        taken = sum(run(torch.zeros(())) for _ in range(300))
    assert 40 < taken < 80


@falls_back("positive-definite")
def test_the_models_except_sees_an_error_that_data_causes(system):
    def factor(kernel):
        try:
            return torch.linalg.cholesky(kernel)
        except torch.linalg.LinAlgError:
            return kernel * 0

    run = system.compile(factor)
    return run(torch.eye(2)), run(-torch.eye(2)), run(2 * torch.eye(2))


@whole
def test_a_branch_on_a_float_is_checked(system):
    def function(x):
        total = x.sum().item()
        return x.sin() if total > 0.5 else x.cos() if not total < -3 else -x

    run = system.infer(function)
    return [run(torch.full((2,), value)) for value in (1.0, 0.0, 1.0, -5.0, math.nan, math.inf)]


@falls_back("needs a float")
def test_a_float_that_an_op_needs_is_fixed_until_it_changes(system):
    slope = torch.tensor(0.25)
    run = system.infer(lambda x: x * math.gamma(slope.item()))
    seen = [run(numbers(1, 1, 4)) for _ in range(2)]
    assert not system.made or run.report().kernels and not run.report().fallbacks
    slope.fill_(0.5)
    return seen, run(numbers(1, 1, 4))


@whole
def test_a_loop_may_halve_a_size_that_data_decides(system):
    def function(x):
        x = x[x > 0]
        while len(x) > 1:
            x = F.pad(x, (0, len(x) % 2)).view(-1, 2).amax(1)
        return x

    run = system.infer(function)
    return [run(numbers(40, seed=seed)) for seed in range(2)]


@falls_back("numbers out of tensors")
def test_python_that_walks_through_a_tensor_is_left_to_pytorch(system):
    names = [f"row {number}" for number in range(100)]
    run = system.compile(lambda x: [names[at] for at in x.argsort().tolist()])
    return run(torch.arange(100) % 3)


@whole
def test_a_size_from_a_ratio_of_data(system):
    run = system.compile(lambda x, n: x[: math.floor(int(n.max()) / 2) * 2].view(-1, 2).sum(1))
    return [run(numbers(12), torch.tensor([n])) for n in (5, 9)]
