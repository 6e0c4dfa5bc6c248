"""Once calls take the shortcut, every change to the model must still be seen."""

import contextlib
import copy
import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scripts import assert_plays_like_eager, numbers
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import opweld
from opweld.pytorch.calls import shortcut
from opweld.pytorch.calls.stand_ins import compiled_behind
from opweld.pytorch.calls.versions import Version
from opweld.pytorch.guards import tensor_seals, version_counters
from opweld.pytorch.guards.seal import Seal

STRICT = opweld.Options(strict=True)
CALLS = 2 * shortcut.PATIENCE + 2


class Scaled(nn.Linear):
    def forward(self, x):
        return 3 * super().forward(x)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(), nn.Linear(4, 4))


def taken(compiled):
    current = compiled_behind(compiled)._shortcuts.current
    return current.calls if current else 0


def enlarge(weight):
    weight.grad.mul_(5)


def with_data(make):
    return lambda model, _: setattr(model[0].weight, "data", make(model[0].weight.data))


MODEL_CHANGES = {
    "new memory": with_data(lambda x: x * 2),
    "other strides": with_data(torch.t),
    "another offset": with_data(lambda x: torch.cat([x, x + 1])[4:]),
    "shared memory": lambda model, _: model.share_memory(),
    "swapped": lambda model, _: torch.utils.swap_tensors(model[1].running_var, torch.ones(4) * 5),
    "new buffer": lambda model, _: setattr(model[1], "running_mean", torch.ones(4)),
    "new parameter": lambda model, _: setattr(model[0], "bias", nn.Parameter(torch.ones(4))),
    "no parameter": lambda model, _: setattr(model[3], "bias", None),
    "tied": lambda model, _: setattr(model[3], "weight", model[0].weight),
    "frozen": lambda model, _: model[0].requires_grad_(False),
    "number": lambda model, _: setattr(model[2], "negative_slope", 0.5),
    "mode": lambda model, _: model.eval(),
    "class": lambda model, _: setattr(model[0], "__class__", Scaled),
    "own forward": lambda model, _: setattr(model[2], "forward", torch.tanh),
    "hook": lambda model, _: model[2].register_forward_hook(lambda *x: x[2] + 1),
    "one more": lambda model, _: model.append(nn.Tanh()),
    "order": lambda model, _: model._modules.update({"0": model._modules.pop("0")}),
}
STEP_CHANGES = {
    "rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.3),
    "NumPy's rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=np.float64(0.3)),
    "whole rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=0),
    "decay": lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.3),
    "no momentum": lambda _, optimizer: optimizer.param_groups[0].update(momentum=0.0),
    "rule": lambda _, optimizer: optimizer.param_groups[0].update(nesterov=True),
    "fewer weights": lambda _, optimizer: optimizer.param_groups[0]["params"].pop(),
    "other weights": lambda model, optimizer: optimizer.param_groups[0].update(
        params=list(model[0].parameters())
    ),
    "state": lambda model, optimizer: optimizer.state[model[0].weight].update(
        momentum_buffer=torch.ones(4, 4)
    ),
    "state's memory": lambda model, optimizer: setattr(
        optimizer.state[model[0].weight]["momentum_buffer"], "data", torch.ones(4, 4).t()
    ),
    "no state": lambda _, optimizer: optimizer.state.clear(),
    "loaded": lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "gradient hook": lambda model, _: model[0].weight.register_hook(lambda grad: 5 * grad),
    "late hook": lambda model, _: model[0].weight.register_post_accumulate_grad_hook(enlarge),
    "step hook": lambda model, optimizer: optimizer.register_step_post_hook(
        lambda *_: model[3].bias.data.zero_()
    ),
}


def training_function(system, model, optimizer):
    @system.compile
    def train(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


WRAPS = {
    "inference": lambda system, model, _: system.infer(lambda x, y: model(x) + y),
    "step": lambda system, model, optimizer: system.step(model, optimizer, loss_fn=F.mse_loss),
    "function": training_function,
}


@pytest.mark.filterwarnings("ignore:opweld")
@pytest.mark.parametrize(
    ("wrap", "change"),
    [(wrap, name) for wrap in ("inference", "step") for name in MODEL_CHANGES]
    + [("function", name) for name in ("new memory", "new parameter", "frozen")]
    + [(wrap, name) for wrap in ("step", "function") for name in STEP_CHANGES],
)
def test_a_change_ends_the_shortcut(wrap, change):
    def script(system):
        model, results = network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
        run = WRAPS[wrap](system, model, optimizer)
        for number in range(2 * CALLS):
            if number == CALLS:
                assert not system.made or taken(run)
                (MODEL_CHANGES | STEP_CHANGES)[change](model, optimizer)
            results.append(run(torch.randn(6, 4), torch.randn(6, 4)))
        return results, model.state_dict()

    assert_plays_like_eager(script, None)


def test_new_sizes_take_the_shortcut_and_other_arguments_do_not(monkeypatch):
    model = network().eval()
    predict = opweld.inference_model(model, options=STRICT)
    for rows in range(2, 2 + CALLS):
        predict(torch.randn(rows, 4))
    with monkeypatch.context() as patch:
        patch.delattr(Version, "fetch")
        for x in (torch.randn(rows, 4) for rows in (50, 3, 700)):
            torch.testing.assert_close(predict(x), model(x))
    before = taken(predict)
    for x in (torch.randn(4, 9).T, torch.randn(1, 4), torch.randn(9, 8)[:, ::2], numbers(0, 4)):
        torch.testing.assert_close(predict(x), model(x))
    with pytest.raises((RuntimeError, opweld.Error)):
        predict(torch.randn(5, 3))
    assert taken(predict) == before > 0


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:opweld")
@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu"),
        lambda: default_dtype(torch.float64),
        lambda: FlopCounterMode(display=False),
        forward_ad.dual_level,
        torch.enable_grad,
        torch.profiler.profile,
    ],
)
def test_a_call_under_other_settings_of_the_thread_goes_the_long_way(setting):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)

    def function(x):
        return model(x) + torch.ones(4, dtype=torch.int64) / 3

    run = opweld.compile(function)
    with torch.no_grad():
        for _ in range(CALLS):
            run(x)
        before = taken(run)
        with setting():
            found, expected = run(x), function(x)
        assert found.requires_grad == expected.requires_grad and taken(run) == before > 0
        torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
        run(x)
    assert taken(run) == before + 1


def test_another_dtype_of_autocast_is_seen_on_the_shortcut():
    predict, x = opweld.inference_model(nn.Linear(4, 4), options=STRICT), torch.randn(3, 4)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert {predict(x).dtype for _ in range(CALLS)} == {dtype}
        assert taken(predict)


def test_a_default_device_keeps_the_shortcut():
    predict, x = opweld.inference_model(nn.Linear(4, 4), options=STRICT), torch.randn(3, 4)
    for _ in range(CALLS):
        with torch.device("cpu"):
            predict(x)
    assert taken(predict) > 1


def test_a_backward_from_before_a_step_on_the_shortcut_is_refused():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    step = opweld.training_model(model, loss_fn=F.mse_loss, options=STRICT)
    for _ in range(CALLS):
        step(x, x)
    loss, version = model.weight.square().sum(), model.weight._version
    step(x, x)
    assert taken(step) and model.weight._version == version + 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_found", [True, False])
def test_versions_rise_with_and_without_the_counters_place(is_found, monkeypatch):
    assert version_counters._position() is not None
    if not is_found:
        monkeypatch.setattr(version_counters, "_position", lambda: None)
    with torch.inference_mode():
        uncounted = torch.zeros(2)
    whole, other = torch.zeros(4), nn.Parameter(torch.zeros(2))
    raise_versions = version_counters.version_raiser([whole[:2], uncounted, other, whole[2:]])
    raise_versions()
    assert (whole._version, other._version) == (2, 1)


def test_a_bad_index_on_the_shortcut_changes_nothing():
    model = nn.Embedding(5, 3)
    step = opweld.training_model(model, loss_fn=F.mse_loss, options=STRICT)
    for _ in range(CALLS):
        step(torch.tensor([1, 2]), torch.ones(2, 3))
    weight, version = model.weight.clone(), model.weight._version
    with pytest.raises(IndexError):
        step(torch.tensor([1, 5]), torch.ones(2, 3))
    assert torch.equal(model.weight, weight) and model.weight._version == version
    step(torch.tensor([1, 4]), torch.ones(2, 3))
    assert taken(step) and model.weight._version > version


def test_an_argument_that_overlaps_a_weight_is_refused_on_the_shortcut():
    model = nn.Linear(4, 4)
    step = opweld.training_model(model, loss_fn=F.mse_loss, options=STRICT)
    for _ in range(CALLS):
        step(torch.randn(4, 4), torch.randn(4, 4))
    assert taken(step)
    with pytest.raises(opweld.Error, match="shares memory"):
        step(torch.randn(4, 4), model.weight.detach())


def test_a_model_that_keeps_changing_is_seldom_sealed(monkeypatch):
    made, make = [], shortcut._make
    monkeypatch.setattr(shortcut, "_make", lambda *x: made.append(1) or make(*x))
    model = nn.Linear(4, 4)
    predict = opweld.inference_model(model, options=STRICT)
    for _ in range(200):
        model.weight.data = torch.randn(4, 4)
        torch.testing.assert_close(predict(x := torch.randn(2, 4)), model(x))
    assert 0 < len(made) <= 6


def test_a_pytorch_that_hides_a_change_gets_no_seal(monkeypatch):
    assert tensor_seals._positions.__wrapped__()
    monkeypatch.setattr(tensor_seals, "_CHANGES", [torch.Tensor.zero_])
    assert tensor_seals._positions.__wrapped__() is None


@pytest.mark.parametrize(
    ("container", "change"),
    [
        ({"a": 1, "b": 2}, lambda x: x.update(a=x.pop("a"))),
        ({"a": 1}, lambda x: x.update(a=2)),
        ({}, lambda x: x.update(a=2)),
        ([1, 2], list.reverse),
        ([1, 2], list.clear),
        ({1, 2}, lambda x: x.symmetric_difference_update({2, 3})),
    ],
)
def test_a_seal_sees_other_contents(container, change):
    (seal := Seal()).contents(container)
    holds = seal.checker()
    assert holds()
    change(container)
    assert not holds()


def test_a_seal_sees_each_word():
    words = (ctypes.c_int64 * 5)()
    (seal := Seal()).memory(ctypes.addressof(words), 4)
    holds = seal.checker()
    for at in range(5):
        words[at] = 1
        assert holds() == (at == 4)
        words[at] = 0


class Holder:
    def set(self, value):
        self.kept = value


def test_a_seal_looks_again_at_a_dict_that_has_changed():
    holder = Holder()
    # Python tunes a store that has run often, and the tuned one must be seen too.
    for _ in range(100):
        holder.set(1)
        vars(holder)
    (seal := Seal()).attribute(holder, "__dict__")
    seal.entry(vars(holder), "kept")
    seal.entry(vars(holder), "absent")
    holds = seal.checker()
    for change, undo in [
        (lambda: holder.set(2), lambda: holder.set(1)),
        (lambda: setattr(holder, "absent", 0), lambda: delattr(holder, "absent")),
        (vars(holder).clear, lambda: holder.set(1)),
    ]:
        holder.other = object()
        assert holds() and holds()
        change()
        assert not holds() and not holds()
        undo()
    assert holds()
    holder.__dict__ = {"kept": 1}
    assert not holds()


@pytest.mark.parametrize(
    ("name", "new"),
    [
        ("__code__", (lambda x=1: 2).__code__),
        ("__defaults__", (2,)),
        ("__kwdefaults__", {}),
        ("__name__", "other"),
        ("__dict__", {}),
    ],
)
def test_a_seal_sees_another_part_of_a_function(name, new):
    def function(x=1):
        return x

    (seal := Seal()).attribute(function, name)
    holds = seal.checker()
    assert holds()
    setattr(function, name, new)
    assert not holds()
