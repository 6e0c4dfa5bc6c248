"""What a script meets when one line of it changes: TorchScript, open sizes, forces, progress."""

import io
import sys
import time

import pytest
import torch
import torch.nn.functional as F
import torchscript
from eager import assert_same
from scripts import gradients, leaf, numbers, whole
from torch import nn

import opweld
from opweld.process import progress


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), 2.0

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None, repeats: int = 2):
        parts = []
        for layer in self.layers:
            parts.append(layer(x).tanh())
        for step in range(repeats):
            parts[0] = parts[0] * self.scale + step
        if mask is not None:
            parts[1] = parts[1] * mask.to(x.dtype)
        return torch.cat(parts, 1).reshape(x.shape[:1] + (2, -1)) / x.size(0), len(parts)


@whole(compilations=3)
def test_a_scripted_module_has_symbolic_sizes_and_gradients(system):
    run, seen = system.compile(model := torchscript.script(Scripted())), []
    for rows in (2, 3, 4, 5):
        if rows == 5:
            model.scale = 3.0
        seen.append(run(leaf(rows, 4), mask=numbers(4) > 0))
        seen[-1][0].square().sum().backward()
    return seen, gradients(model)


@whole
def test_a_traced_module_and_a_scripted_function_train(system):
    @torchscript.script
    def swish(x):
        return x * x.sigmoid()

    layer = torchscript.trace(nn.Linear(4, 2), numbers(4))
    step = system.step(lambda x: swish(layer(x)).mean(), torch.optim.SGD(layer.parameters(), 0.1))
    return [step(numbers(3, 4)) for _ in range(4)], layer.state_dict()


def test_an_inference_model_gives_forces():
    layer = nn.Linear(3, 1)

    def forces(positions):
        if not torch.compiler.is_compiling():
            positions.requires_grad_()
        return -torch.autograd.grad(layer(positions).tanh().sum(), positions)[0]

    found = opweld.inference_model(forces, options=opweld.Options(strict=True))(numbers(5, 3))
    assert_same(found, forces(numbers(5, 3)))


def test_dynamic_sizes_compile_once_and_include_one(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Softmax(1))
    predict = opweld.inference_model(model, options=opweld.Options(dynamic=True))
    for shape in (3, 5), (4, 4), (1, 1):
        assert_same(predict(ids := torch.randint(9, shape)), model(ids).detach())
    assert predict.report().causes == ("the first call",)
    predict.save(tmp_path / "model.opweld")
    found = opweld.load(tmp_path / "model.opweld")((ids := torch.randint(9, (1, 7))).numpy())
    assert_same(torch.from_numpy(found), model(ids).detach())


@pytest.mark.parametrize(
    "function", [lambda x, y: x.squeeze() * 2, torch.add, lambda x, y: x * (len(x) == 1) + y.sum()]
)
def test_a_dynamic_size_of_one_keeps_its_meaning(function):
    compiled = opweld.compile(function, options=opweld.Options(dynamic=True, strict=True))
    for shapes in [((3, 2), (3, 2)), ((1, 2), (3, 2)), ((3, 2), (3, 1)), ((1, 1), (1, 1))]:
        assert_same(compiled(*(args := list(map(torch.randn, shapes)))), function(*args))


@whole(compilations=2)
def test_keys_and_values_grow_together(system):
    run = system.infer(F.scaled_dot_product_attention)
    return [run(*(numbers(1, 2, n, 4) for n in (1, count, count))) for count in range(3, 7)]


@whole(compilations=1 if torch.__version__ >= "2.13" else 3)  # An older tracer asks about more.
def test_data_may_decide_the_rows_that_are_written(system):
    def by_kind(x, starts):
        out = torch.zeros_like(x)
        for kind in range(2):
            out[starts[kind] : starts[kind + 1]] = x[starts[kind] : starts[kind + 1]] * (kind + 2)
        return out

    run = system.compile(by_kind)
    return [run(leaf(5, 2), torch.tensor(x)) for x in ([0, 2, 5], [0, 4, 5], [0, 0, 3])]


def test_a_profile_names_modules_and_lines():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 2)))
    profile = opweld.compile(model).profile(numbers(4, 8))
    assert all("test_drop_in.py:" in kernel.name for kernel in profile.kernels)
    assert {"0", "1.1"} <= profile.modules.keys() and "1.1" in profile.html()
    assert sum(profile.modules.values()) == pytest.approx(profile.seconds)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_slow_compilation_shows_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    shown.isatty = lambda: is_terminal
    with progress.shown_if_slow(), progress.shown_if_slow():
        while is_terminal and not shown.getvalue():
            time.sleep(0.01)
    assert shown.getvalue().startswith("\ropweld is compiling") == is_terminal
    assert shown.getvalue().endswith(" \r") == is_terminal
