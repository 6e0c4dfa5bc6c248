"""Threads, forks, Ctrl-C, odd memory, huge sizes and long runs."""

import copy
import gc
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opweld
from opweld import Spec, ops
from opweld.backends.cpu.executable import CpuExecutable
from opweld.pytorch.calls import catalogue

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def trainer(model, kind=torch.optim.Adam, **options):
    optimizer = kind(model.parameters(), lr=0.01)
    return opweld.training_model(
        model, optimizer, loss_fn=F.mse_loss, options=opweld.Options(**options)
    )


def test_threads_share_a_model_from_its_first_call():
    model = nn.Sequential(nn.Linear(32, 256), nn.LayerNorm(256), nn.Linear(256, 8))
    predict = opweld.inference_model(model, options=opweld.Options(freeze=True))
    batches = [torch.randn(100 + 40 * (i % 3), 32) for i in range(120)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(batches, pool.map(predict, batches), strict=True):
            torch.testing.assert_close(y, model(x))


def test_threads_take_whole_training_steps():
    model, x, y = nn.Linear(256, 256), torch.randn(64, 256), torch.randn(64, 256)
    twin = copy.deepcopy(model)
    step, in_order = trainer(model), trainer(twin)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: step(x, y), range(100)))
    for _ in range(100):
        in_order(x, y)
    assert torch.equal(model.weight, twin.weight)


def test_forked_workers_run_and_compile():
    script = """
import torch, opweld
torch.set_num_threads(2)
x = torch.rand(512, 512)
warm, cold = (opweld.inference_model(lambda x: (x.exp() + 1).sum(1)) for _ in range(2))
expected = warm(x)

def collate(_):
    return warm(x), cold(x)

loader = torch.utils.data.DataLoader(
    range(4), num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=100
)
assert [torch.equal(y, expected) for pair in loader for y in pair] == [True] * 8
assert torch.equal(warm(x), expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_fork_while_another_thread_compiles_frees_code_or_steps():
    script = """
import os, signal, sys, threading, time, numpy as np, opweld
from llvmlite.binding import ffi
from opweld.runtime.compiler_settings import compiler_settings
x, step = np.ones((10**5, 2), "float32"), opweld.load(sys.argv[1])

def hold(lock, inside):
    with lock:
        inside.set()
        time.sleep(0.1)

for lock in (compiler_settings(), ffi.lib._lock, step._stepping):
    threading.Thread(target=hold, args=[lock, inside := threading.Event()]).start()
    inside.wait()
    if not os.fork():
        signal.alarm(60)
        os._exit(int(step(x, x[:, :1])[0].min() != 3))
    assert os.wait()[1] == 0
"""
    archive = Path(__file__).parents[1] / "recorded" / "step_version_1.opweld"
    settings = os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script, archive], check=True, timeout=300, env=settings)


@pytest.fixture
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_ctrl_c_leaves_a_whole_step_or_none(accumulation, monkeypatch, ctrl_c_interrupts):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
    twin, x, y = copy.deepcopy(model), torch.randn(8, 4), torch.randn(8, 4)
    step, calm = (trainer(m, gradient_accumulation=accumulation) for m in (model, twin))
    run = CpuExecutable.run

    def before(*arguments):
        signal.raise_signal(signal.SIGINT)
        return run(*arguments)

    def after(*arguments):
        results = run(*arguments)
        signal.raise_signal(signal.SIGINT)
        return results

    taken = 0
    for interrupted in (after, before, after, after, before):
        version = model[0].weight._version
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CpuExecutable, "run", interrupted)
            step(x, y)
        if model[1].num_batches_tracked > taken * accumulation:
            taken += 1
            calm(x, y)
            assert model[0].weight._version > version
        states = [(s.state_dict(), s.optimizer.state_dict()["state"]) for s in (step, calm)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    assert taken >= 3


def test_an_allocation_that_fails_raises_and_does_no_harm():
    def outer(x):
        return x[:, None, None] * x[:, None] * x

    small, huge = np.ones(2, "float32"), np.ones(2**16, "float32")
    for function in (outer, lambda x: ops.cumsum(outer(x), 0)[-1, -1]):
        run = opweld.build(opweld.trace(function, Spec(("n",))))
        expected = run(small)
        with pytest.raises(MemoryError):
            run(huge)
        np.testing.assert_array_equal(run(small), expected)
    with pytest.raises(RuntimeError, match="alloc"):
        opweld.inference_model(outer)(torch.from_numpy(huge))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_arrays_in_odd_memory():
    base = np.arange(400, dtype="float32")
    read_only = base[:120].reshape(6, 20).copy()
    read_only.flags.writeable = False
    arrays = {
        "with gaps": base.reshape(10, 40)[:6, ::2],
        "transposed": base[:120].reshape(20, 6).T,
        "overlapping": np.lib.stride_tricks.sliding_window_view(base[:25], 20),
        "repeated": np.broadcast_to(base[:20], (6, 20)),
        "off a vector": base[1:121].reshape(6, 20),
        "misaligned": np.frombuffer(b"\0" + read_only.tobytes(), "float32", offset=1).reshape(
            6, 20
        ),
        "read-only": read_only,
    }

    def function(a, b):
        return a * b + a[:1]

    run, predict = (
        opweld.build(opweld.trace(function, read_only, read_only)),
        opweld.compile(function),
    )
    for name, x in arrays.items():
        np.testing.assert_array_equal(run(x, x[::-1]), function(x, x[::-1]), name)
        np.testing.assert_array_equal(predict(*map(torch.from_numpy, (x, x))), function(x, x), name)


def test_more_than_2_to_the_31_elements():
    # Pages of zeros that are only read take no memory.
    x, last = np.zeros((2**16 + 1, 2**15), "uint8"), 2**31 + 2**15 - 1
    x[-1, -1], x[1, 0] = 7, 3

    def function(x, at):
        return ops.amax(x, 1), ops.reshape(x, (-1,))[at]

    at = np.array([last, 2**15, 2**31])
    greatest, taken = opweld.build(opweld.trace(function, x, at))(x, at)
    assert taken.tolist() == [7, 3, 0] and np.flatnonzero(greatest).tolist() == [1, 2**16]


@needs_proc
def test_100_000_steps_take_no_more_memory():
    step, x, y = trainer(nn.Linear(4, 2)), torch.randn(3, 4), torch.randn(3, 2)
    for _ in range(1000):
        step(x, y)
    before = resident_megabytes()
    for _ in range(100_000):
        step(x, y)
    assert resident_megabytes() - before < 2


@needs_proc
def test_1000_discarded_models_take_no_more_memory():
    def use(count):
        for _ in range(count):
            weight = np.ones(10_000, "float32")
            opweld.build(opweld.trace(lambda x: x * weight, weight))(weight)  # noqa: B023

    use(200)
    before = resident_megabytes()
    use(1000)
    assert resident_megabytes() - before < 8


def test_a_discarded_model_frees_its_weights_and_code():
    model = nn.Linear(4, 2)
    step = trainer(model)
    step(torch.randn(3, 4), torch.randn(3, 2))
    parts = (
        model.weight,
        step._latest.runnable.launcher.driver,
        step.graph("captured").outputs[0],
    )
    watched = list(map(weakref.ref, parts))
    del model, step, parts
    gc.collect()
    assert [x() for x in watched] == [None] * 3


def test_versions_are_bounded_and_a_warning_names_the_cause(monkeypatch):
    monkeypatch.setattr(catalogue, "MAX_VERSIONS", 4)
    predict, versions = opweld.inference_model(lambda x, name: x * len(name)), []

    def call_with_each_name():
        for count in range(18):
            assert predict(torch.ones(2), "a" * count).tolist() == [count] * 2
            versions.extend(map(weakref.ref, filter(None, [predict._latest])))

    with pytest.warns(RuntimeWarning, match="compiled anew.*the argument name changed from 'a+"):
        call_with_each_name()
    assert len(versions) == 16
    gc.collect()
    assert sum(x() is not None for x in versions) == 4
