"""What a signal's handler raises reaches the caller, and never makes a step run twice."""

import functools
import gc
import signal
import weakref

import pytest
import torch
from eager import STRICT
from torch import nn

import opweld
from opweld.backends.cpu.executable import CpuExecutable
from opweld.pytorch.calls import shortcut
from opweld.pytorch.capture import forward, recording

pytestmark = pytest.mark.filterwarnings("error:opweld")


def plain(number, frame):
    del number, frame
    raise TimeoutError


def once(reason, *details):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise TimeoutError(reason)


@pytest.fixture(params=[plain, functools.partial(once, "late")])
def send(request):
    before = signal.signal(signal.SIGTERM, request.param)
    yield functools.partial(signal.raise_signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


class Counting(nn.Linear):
    def __init__(self, width=4):
        super().__init__(width, width)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x).square().mean()


def then(function, send):
    def changed(*args, **kwargs):
        result = function(*args, **kwargs)
        send()
        return result

    return changed


@pytest.mark.parametrize("earlier", [1, shortcut.PATIENCE + 1])
def test_a_signal_after_the_run(earlier, send, monkeypatch):
    model, x, run, is_on = Counting(), torch.randn(3, 4), CpuExecutable.run, []
    monkeypatch.setattr(CpuExecutable, "run", then(run, lambda: is_on and send()))
    step = opweld.training_model(model)
    for _ in range(earlier):
        step(x)
    version = model.weight._version
    is_on.append(True)
    with pytest.raises(TimeoutError):
        step(x)
    assert model.calls == earlier + 1 and model.weight._version > version
    is_on.clear()
    step(x)
    assert model.calls == earlier + 2 and not step.report().fallbacks


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer")
def test_timeouts_at_any_moment_never_repeat_a_step():
    model, x = Counting(128), torch.randn(256, 128)
    step, raised, caught = opweld.training_model(model), [], 0
    before = signal.signal(signal.SIGALRM, lambda *given: raised.append(1) or plain(*given))
    for _ in range(12):
        step(x)
    gc.collect()
    try:
        for number in range(1, 200):
            calls = int(model.calls)
            try:
                signal.setitimer(signal.ITIMER_REAL, number * 5e-6)
                while len(raised) < number:
                    calls += 1
                    step(x)
            except TimeoutError:
                caught += 1
            assert calls - 1 <= model.calls <= calls
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    # Python itself drops an exception that meets a finalizer.
    assert caught > 190 and not step.report().fallbacks


@pytest.mark.parametrize("place", [(recording, "make_fx"), (forward, "import_graph")])
@pytest.mark.parametrize("options", [None, STRICT])
def test_a_signal_during_a_compilation(place, options, send, monkeypatch):
    model, x = Counting(), torch.randn(3, 4)
    step = opweld.training_model(model, options=options)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(*place, then(getattr(*place), send))
        step(x)
    step(x)
    assert model.calls == 1 and not step.report().fallbacks


def test_an_error_that_is_its_own_cause_is_no_signal():
    def function(x):
        try:
            raise ValueError("mine")
        except ValueError as error:
            raise error from error

    with pytest.raises(ValueError, match="mine"):
        opweld.inference_model(function)(torch.ones(2))


def test_a_guard_that_misses_keeps_nothing_of_its_caller():
    run = opweld.inference_model(lambda x: x["t"][0] + 1 if "t" in x else x["u"] - 1)

    def caller(batch):
        mine = torch.ones(2)
        run(batch)
        return weakref.ref(mine)

    batches = {"t": [torch.ones(2)]}, {"u": torch.ones(2)}
    list(map(run, batches))
    gc.disable()
    try:
        assert [caller(batch)() for batch in 2 * batches] == [None] * 4
    finally:
        gc.enable()
