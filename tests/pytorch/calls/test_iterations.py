"""The micro-batches of `device_iterations` run one after another in native code."""

import copy
import os
import signal
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_same, python_calls
from torch import nn

import opweld
from opweld.backends.cpu import series
from opweld.backends.cpu.executable import CpuExecutable
from opweld.training.regularizers.penalties import L2Norm


def iterations(count):
    return replace(STRICT, device_iterations=count)


@pytest.fixture(autouse=True)
def single_runs(monkeypatch):
    """Has an entry for each run that Python has started by itself."""
    torch.manual_seed(0)
    runs, run = [], CpuExecutable.run

    def counted(*args, **kwargs):
        runs.extend([] if "series" in kwargs else [1])
        return run(*args, **kwargs)

    monkeypatch.setattr(CpuExecutable, "run", counted)
    return runs


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.out = nn.Embedding(9, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, ids, target):
        scores = self.out(F.dropout(self.norm(self.table(ids)), 0.3))
        return scores, F.cross_entropy(scores, target)


def batch(count):
    return torch.randint(9, (4 * count,)), torch.randint(3, (4 * count,))


def trainer(model, count):
    optimizer, penalties = torch.optim.Adam(model.parameters(), 0.1), {"out.weight": L2Norm(0.1)}
    return opweld.training_model(
        model, optimizer, options=iterations(count), regularizers=penalties
    )


def assert_same_training(many, one):
    for side in (lambda x: x.state_dict(), lambda x: x.optimizer.state_dict()["state"]):
        torch.testing.assert_close(side(many), side(one), rtol=0, atol=0)
    assert many.penalty == one.penalty


@pytest.mark.parametrize("stretch", [0, 10**15])
def test_updates_have_the_bits_of_single_steps(stretch, single_runs, monkeypatch):
    monkeypatch.setattr(series, "_LONGEST_STRETCH", stretch)
    model = Tagger()
    many, one = trainer(model, 5), trainer(copy.deepcopy(model), 1)
    for number, (ids, target) in enumerate([batch(5) for _ in range(3)]):
        torch.manual_seed(number)
        expected = [one(*part) for part in zip(ids.chunk(5), target.chunk(5), strict=True)][-1]
        torch.manual_seed(number)
        single_runs.clear()
        assert all(map(torch.equal, many(ids, target), expected))
        assert_same_training(many, one)
        for step in (many, one):
            step.optimizer.param_groups[0]["lr"] /= 2
    assert not single_runs


@pytest.mark.parametrize(
    "wrap", [trainer, lambda x, n: opweld.inference_model(x, options=iterations(n))]
)
def test_python_does_no_more_for_many_iterations_than_for_few(wrap, monkeypatch):
    monkeypatch.setattr(series, "_LONGEST_STRETCH", 10**15)

    def count(length):
        run, given = wrap(Tagger(), length), batch(length)
        run(*given)
        return [python_calls(lambda: run(*given)) for _ in range(2)][-1]

    assert count(4) == count(200)


@pytest.mark.parametrize("failing", [0, 2, 4])
def test_the_updates_before_a_failure_stay(failing):
    model = Tagger()
    many, one = trainer(model, 5), trainer(copy.deepcopy(model), 1)
    ids, target = batch(5)
    bad = ids.clone()
    bad[4 * failing] = 55
    torch.manual_seed(1)
    parts = list(zip(ids.chunk(5), target.chunk(5), strict=True))
    for part in parts + parts[:failing]:
        one(*part)
    torch.manual_seed(1)
    many(ids, target)
    with pytest.raises(IndexError, match=r"(?s)55.*self\.table\(ids\)"):
        many(bad, target)
    assert_same_training(many, one)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale: {"y": x.sin() * scale, "sum": x.sum(), "none": x[:0] + 1},
        lambda x, scale: (x * scale).permute(1, 0, 2),
        lambda x, scale: (x, x[:, 0], (x + scale)[1:], scale),
    ],
)
def test_inference_joins_the_results(function, single_runs):
    predict = opweld.inference_model(function, options=iterations(4))
    for _ in range(2):
        x, scale = torch.randn(8, 3, 2), torch.randn(())
        parts = [torch.utils._pytree.tree_leaves(function(part, scale)) for part in x.chunk(4)]
        expected = [
            torch.cat([torch.atleast_1d(y) for y in alike]) for alike in zip(*parts, strict=True)
        ]
        single_runs.clear()
        assert_same(torch.utils._pytree.tree_leaves(predict(x, scale)), expected)
    assert not single_runs


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sin() if x.sum() > 0 else x.cos(),
        lambda x: x[x > 0],
        lambda x: x.mul_(2) + 1,
    ],
)
def test_micro_batches_that_need_python_still_get_it(function):
    predict = opweld.inference_model(function, options=iterations(5))
    for _ in range(3):
        ours = torch.rand(10) * torch.tensor([1, 1, 1, -1, 1]).repeat_interleave(2)
        theirs = ours.clone()
        assert_same(predict(ours), torch.cat([function(x) for x in theirs.chunk(5)]))
        assert_same(ours, theirs)


def test_an_argument_that_comes_back_holds_every_micro_batch():
    predict = opweld.inference_model(lambda given: (given, given["x"] * 2), options=iterations(3))
    for x in torch.randn(3, 6):
        assert_same(predict({"x": x, "unread": -x}), ({"x": x, "unread": -x}, x * 2))


def test_a_later_micro_batch_may_not_overlap_a_weight():
    memory = torch.ones(4, 2)
    weight = nn.Parameter(memory[3])
    step = opweld.training_model(lambda x: (x * weight).sum(), options=iterations(4))
    step(torch.ones(4, 2))
    with pytest.raises(opweld.Unsupported, match="shares memory"):
        step(memory)


def test_a_hook_that_comes_later_sees_every_update():
    step, given, seen = trainer(Tagger(), 3), batch(3), []
    step(*given)
    step(*given)
    step.optimizer.register_step_post_hook(lambda *_: seen.append(1))
    step(*given)
    assert len(seen) == 3


def test_ctrl_c_stops_the_iterations(monkeypatch):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
            self.register_buffer("table", torch.ones(2**20))

        def forward(self, x):
            self.calls += 1
            return (self.table * x).sin().sum()

    model, count = Counting(), 10**6
    predict = opweld.inference_model(model, options=iterations(count))
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    run = series.Series.run
    monkeypatch.setattr(series.Series, "run", lambda *x: timer.start() or run(*x))
    with pytest.raises(KeyboardInterrupt):
        predict(torch.ones(count))
    timer.join()
    assert 1 < model.calls < count
