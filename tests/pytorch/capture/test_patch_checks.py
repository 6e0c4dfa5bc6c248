"""On a PyTorch that is newer than any tested, a patch that fails costs a tier and no result."""

import contextlib
import copy
import inspect
import time
import warnings

import pytest
import torch
from eager import STRICT, assert_like_eager, assert_same, observe
from torch import nn

import opweld
from opweld.pytorch.capture import patch_checks, patches


def without_effect(*_):
    return contextlib.nullcontext()


def gone(*_):
    raise AttributeError("this release has no such name")


@pytest.fixture
def release(monkeypatch):
    """Sets PyTorch's version, as if in a new process."""

    def forget():
        patch_checks.fault_in_tracing.cache_clear()
        patch_checks.fault_in_cutting.cache_clear()

    forget()
    yield lambda text: monkeypatch.setattr(torch, "__version__", type(torch.__version__)(text))
    forget()


def test_every_patch_has_a_check():
    functions = dict(inspect.getmembers(patches, inspect.isfunction))
    own = {name for name, x in functions.items() if x.__module__ == patches.__name__}
    assert {x for x in own if x[0] != "_"} == {*patch_checks.TRACING, *patch_checks.CUTTING}


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_sound_patches_pass_in_any_mode_and_leave_no_mark(mode, release):
    release("2.100.0a0+git1234")
    state, validates = torch.get_rng_state(), torch.distributions.Distribution._validate_args
    with mode():
        assert patch_checks.fault_in_tracing() is None and patch_checks.fault_in_cutting() is None
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.distributions.Distribution._validate_args == validates


@pytest.mark.parametrize(("version", "count"), [("2.9.0", 0), ("2.16.3+cpu", 0), ("3.0.0", 1)])
def test_checks_run_once_and_only_on_a_newer_release(version, count, release, monkeypatch):
    release(version)
    runs = []
    monkeypatch.setitem(patch_checks.TRACING, "counted", lambda: runs.append(1) or True)
    for _ in range(2):
        assert_like_eager(nn.Linear(2, 2), (torch.randn(3, 2),))
    assert len(runs) == count


@pytest.mark.parametrize("name", patch_checks.TRACING)
def test_a_patch_without_effect_leaves_calls_to_pytorch(name, release, monkeypatch):
    release("3.0.0")
    monkeypatch.setattr(patches, name, without_effect)
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    reference, run = copy.deepcopy(model), opweld.compile(model)
    with pytest.warns(RuntimeWarning, match=f"leaves this call to PyTorch.*{name} .* 3.0.0"):
        assert_same(observe(model, run, (x,)), observe(reference, reference, (x,)), 0)
    with warnings.catch_warnings(action="error"):
        assert_same(observe(model, run, (x,)), observe(reference, reference, (x,)), 0)
    assert name in run.report().fallbacks[0].name and not run.report().kernels
    with pytest.raises(opweld.Unsupported, match=name):
        opweld.compile(model, options=STRICT)(x)


def test_a_step_still_trains_when_a_patch_raises(release, monkeypatch):
    release("3.0.0")
    monkeypatch.setattr(patches, "compiling", gone)
    model, x, y = nn.Linear(2, 2), torch.randn(3, 2), torch.randn(3, 2)
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, reference))
    with pytest.warns(RuntimeWarning, match="patch compiling"):
        opweld.training_model(model, ours, loss_fn=nn.functional.mse_loss)(x, y)
    nn.functional.mse_loss(reference(x), y).backward()
    theirs.step()
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("broken", [without_effect, gone])
# The back end for torch.compile leaves this off, in whichever test has used it.
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=True)
def test_a_patch_of_dynamo_costs_only_the_pieces(broken, release, monkeypatch):
    release("3.0.0")
    monkeypatch.setattr(patches, "dynamo_settings", broken)
    torch.compiler.reset()
    assert_like_eager(nn.Linear(2, 2), (torch.randn(3, 2),))
    run = opweld.compile(lambda x: x * 2 + (time.time() > 0))
    with pytest.warns(RuntimeWarning, match="leaves this call to PyTorch"):
        assert run(torch.ones(2)).tolist() == [3, 3]
    assert "dynamo_settings" in run.report().fallbacks[-1].name and not run.report().kernels
