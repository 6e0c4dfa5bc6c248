"""Calls that native code makes from their arguments to their results."""

import copy
import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager import STRICT
from torch import nn

import opweld
from opweld.backends.cpu import pacing
from opweld.backends.cpu.addresses import allocate_array
from opweld.backends.cpu.executable import CpuExecutable
from opweld.backends.cpu.frame import THREAD_COUNT
from opweld.pytorch.calls import shortcut
from opweld.pytorch.calls.stand_ins import compiled_behind
from opweld.pytorch.steps.settings import Settings
from opweld.runtime.driver import Driver

CALLS = 2 * shortcut.PATIENCE + 4


@pytest.fixture(autouse=True)
def in_python(monkeypatch):
    """Lists the runs that Python starts. None is made for the sake of the clock."""
    runs, run = [], CpuExecutable.run
    monkeypatch.setattr(pacing, "FIRST", 10**9)
    monkeypatch.setattr(CpuExecutable, "run", lambda *x, **y: runs.append(1) or run(*x, **y))
    return runs


def warm(run, *arguments):
    for _ in range(CALLS):
        run(*arguments)
    return run


def trainer(model, kind=torch.optim.SGD):
    optimizer = kind(model.parameters(), 0.1)
    return opweld.training_model(model, optimizer, loss_fn=F.mse_loss, options=STRICT)


def test_a_step_has_the_bits_of_one_without_a_shortcut(in_python, monkeypatch):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 2))
        step = trainer(model, torch.optim.Adam)
        schedule, results = torch.optim.lr_scheduler.StepLR(step.optimizer, 3), []
        for _ in range(40):
            results.append(step(torch.randn(6, 4), torch.randn(6, 2)))
            schedule.step()
        return results, model.state_dict(), [x._version for x in model.parameters()]

    found, count = train(), len(in_python)
    monkeypatch.setattr(shortcut, "PATIENCE", 100)
    torch.testing.assert_close(found, train(), rtol=0, atol=0)
    assert count <= CALLS and len(in_python) == count + 40


def test_a_plain_step_skips_the_optimizer_until_gradients_are_off(monkeypatch):
    step, x = trainer(nn.Linear(4, 4)), torch.randn(3, 4)
    before = warm(step, x, x)(x, x)[1]
    with monkeypatch.context() as patch:
        patch.delattr(Settings, "follow")
        assert step(x, x)[1] < before
    with torch.no_grad(), pytest.raises(opweld.Error, match="needs gradients"):
        step(x, x)


def test_sizes_from_data_may_grow_and_shrink(in_python):
    def function(x):
        kept = x[x > 0]
        return kept.sort().values.cumsum(0)[kept.sort().values < 0.9], kept.sum()

    run, x = opweld.inference_model(function, options=STRICT), torch.rand(400_000).double()
    warm(run, x - 0.999)
    in_python.clear()
    for shift in (0.5, 2, 0, 0.999, *[0.9999] * 8, 0.2):
        torch.testing.assert_close(run(x - shift), function(x - shift))
    assert not in_python


def test_a_fallback_runs_between_native_phases(in_python):
    def function(x):
        return torch.special.airy_ai(x + 1) * x

    run = warm(opweld.inference_model(function), torch.randn(5))
    in_python.clear()
    torch.testing.assert_close(run(x := torch.randn(5)), function(x))
    assert not in_python and run.report().fallbacks


def test_other_arguments_are_not_taken(in_python):
    model = nn.Linear(4, 4)
    step = warm(trainer(model), torch.randn(4, 4), torch.randn(4, 4))
    for overlapping in (model.weight.detach(), model.weight.detach().T.T):
        with pytest.raises(opweld.Error, match="shares memory"):
            step(torch.randn(4, 4), overlapping)
    predict = warm(opweld.inference_model(torch.sin, options=STRICT), torch.randn(4, 4))
    for x in (torch.randn(4, 4).T, torch.randn(4, 4).double(), torch.randn(4, 5)):
        torch.testing.assert_close(predict(x), x.sin())


def test_an_argument_beside_a_weight_is_taken_and_one_inside_it_is_not(in_python):
    memory, model = torch.randn(12), nn.Linear(4, 1, bias=False)
    model.weight.data, y = memory[4:8].view(1, 4), torch.ones(1)
    step = warm(trainer(model), torch.randn(4), y)
    in_python.clear()
    step(memory[:4], y), step(memory[8:], y)
    assert not in_python
    for start in (1, 7):
        with pytest.raises(opweld.Error, match="shares memory"):
            step(memory[start : start + 4], y)
        warm(step, torch.randn(4), y)


def test_a_failed_check_changes_nothing_and_later_calls_go_on(in_python):
    model, y = nn.Embedding(5, 3), torch.ones(2, 3)
    step = warm(trainer(model), torch.tensor([1, 2]), y)
    twin = copy.deepcopy(model)
    with pytest.raises(IndexError, match="got 5"):
        step(torch.tensor([1, 5]), y)
    warm(step, torch.tensor([3, 4]), y), warm(trainer(twin), torch.tensor([3, 4]), y)
    assert torch.equal(model.weight, twin.weight)
    in_python.clear()
    step(torch.tensor([3, 4]), y)
    assert not in_python


def test_another_number_of_threads_is_seen():
    run, before = opweld.inference_model(torch.sin, options=STRICT), torch.get_num_threads()
    warm(run, x := torch.randn(10))
    code = compiled_behind(run)._latest.runnable.launcher.driver.executable
    try:
        for count in (3, 1):
            torch.set_num_threads(count)
            run(x)
            assert code.latest_frame()[THREAD_COUNT] == count
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_does_not_use_the_parents_threads(in_python):
    run = warm(opweld.inference_model(torch.sin, options=STRICT), x := torch.randn(10))
    in_python.clear()
    if not (child := os.fork()):
        run(x)
        os._exit(len(in_python) + 10)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11


def test_threads_share_one_model():
    def function(x):
        return (x @ x).sort().values[x > 0].sum()

    inputs = [torch.randn(size, size) for size in (*[48] * 7, 40)]
    run = opweld.inference_model(function, options=opweld.Options(strict=True, dynamic=True))
    expected, interval = [warm(run, x)(x) for x in inputs], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(run, (inputs[:7] * 20 + inputs) * 8))
    finally:
        sys.setswitchinterval(interval)
    assert found == (expected[:7] * 20 + expected) * 8


def test_no_reference_is_kept_or_lost():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(3, 4)
    step = warm(trainer(model), x, x)
    gc.collect()
    watched = x, None, True
    counts, blocks = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    for _ in range(2000):
        result = weakref.ref(step(x, x)[0])
    assert result() is None and sys.getallocatedblocks() < blocks + 500
    assert list(map(sys.getrefcount, watched)) == pytest.approx(counts, abs=100)


def test_state_that_was_replaced_is_freed():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    step = warm(trainer(model, torch.optim.Adam), x, x)
    old = weakref.ref(step.optimizer.state[model.weight]["exp_avg"])
    step.optimizer.load_state_dict(copy.deepcopy(step.optimizer.state_dict()))
    step(x, x)
    gc.collect()
    assert old() is None


def test_the_heap_can_be_walked_during_a_run():
    graph, lengths = opweld.trace(lambda x: (x + 1, x * 2), np.ones(2, "float32")), []

    def allocate(*request):
        lengths.extend(len(list(x)) for x in gc.get_objects() if type(x) is list)
        return allocate_array(*request)

    x = np.ones(2, "float32")
    first, second = Driver(graph).run([x.ctypes.data], (), allocate)
    assert lengths and [*first, *second] == [2] * 4


@pytest.mark.parametrize("kind", [float, np.float64])
def test_each_groups_rate_may_change_at_every_step(kind, monkeypatch):
    def optimizer_of(model):
        groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.5}]
        return torch.optim.AdamW(groups)

    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    twin = copy.deepcopy(model)
    step = opweld.training_model(model, optimizer_of(model), loss_fn=F.mse_loss, options=STRICT)
    plain = optimizer_of(twin)
    for number in range(2 * CALLS):
        if number == CALLS:
            monkeypatch.delattr(Settings, "follow")
        for first, second in (step.optimizer.param_groups, plain.param_groups):
            first["lr"], second["lr"] = kind(0.1 / (1 + number)), kind(0.003 * number)
            second["weight_decay"] = kind(0.1 * (number % 3))
        step(x, x)
        plain.zero_grad()
        F.mse_loss(twin(x), x).backward()
        plain.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1,),
        lambda x: (y := x + 1, x * 2, y),
        lambda x: (x, x + 1),
        lambda x: ((y := x + 1)[0], y, x * 2),
        lambda x: (x + 1, None),
        lambda x: (x + 1, (x * 2).sum().item()),
        lambda x: [x + 1, x * 2],
        lambda x: x.max(0),
    ],
)
def test_results_are_put_together_as_the_model_does(function):
    x = torch.arange(3.0)
    found, expected = warm(opweld.inference_model(function), x)(x), function(x)
    torch.testing.assert_close(found, expected)
    assert type(found) is type(expected)
    assert [[a is b for a in (x, *found)] for b in found] == [
        [a is b for a in (x, *expected)] for b in expected
    ]
