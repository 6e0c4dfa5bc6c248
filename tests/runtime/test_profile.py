"""`step.profile`: its figures, its page, and the causes that it gives for compilations."""

import copy
import html
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opweld

ODD_NAME = "<img src=x onerror=\"document.title='ran'\">[bold]&amp;</svg>"


@pytest.fixture(scope="module")
def profile():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({ODD_NAME.replace(".", "_"): nn.Linear(64, 32)})

        def forward(self, x, edges):
            (layer,) = self.layers.values()
            messages = layer(x)[edges[0]]  # <script>alert(1)</script>
            total = torch.zeros(len(x), 32).scatter_add(
                0, edges[1, :, None].expand(-1, 32), messages
            )
            return total - total.mean(0)

    Model.__name__ = ODD_NAME
    predict = opweld.inference_model(Model())
    predict(torch.randn(300, 64), torch.randint(300, (2, 900)))
    return predict.profile(torch.randn(400, 64), torch.randint(400, (2, 900)))


def test_the_work_is_counted():
    x, w = np.ones((130, 96), "float32"), np.ones((96, 64), "float32")
    product = opweld.build(opweld.trace(lambda x, w: x @ w, opweld.Spec(("n", 96)), w)).profile(
        x, w
    )
    assert sum(k.flops for k in product.kernels) == pytest.approx(2 * 130 * 96 * 64, rel=0.1)

    (scale,) = opweld.build(opweld.trace(lambda x: x * 2 + 1, x)).profile(x).kernels
    assert (scale.bytes, scale.flops) == (2 * x.nbytes, 2 * x.size)
    assert scale.bandwidth_share == pytest.approx(scale.bytes / scale.seconds / product.bandwidth)
    assert scale.peak_share == pytest.approx(scale.flops / scale.seconds / product.peak)
    assert [source.file for source in scale.sources] == [__file__]

    table, rows = np.ones((50_000, 16), "float32"), np.arange(10)
    lookup = opweld.build(opweld.trace(lambda t, i: t[i], table, rows)).profile(table, rows)
    assert 2 * 640 <= sum(k.bytes for k in lookup.kernels) < 2000


@pytest.mark.parametrize("accumulation", [1, 2])
def test_profiling_a_training_step_changes_nothing(accumulation):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
    optimizer, hooks = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    optimizer.register_step_pre_hook(lambda *_: hooks.append("called"))
    options = opweld.Options(gradient_accumulation=accumulation)
    step = opweld.training_model(model, optimizer, loss_fn=F.mse_loss, options=options)
    x, y = torch.randn(8, 4), torch.randn(8, 3)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    measured = step.profile(x, y)
    assert any("momentum_buffer" in name for k in measured.kernels for name in k.inputs)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and not hooks and torch.equal(torch.get_rng_state(), generator)
    step(x, y)
    assert not torch.equal(model[0].weight, before["0.weight"])


def test_a_layer_shows_its_backward_and_its_fallbacks():
    layer = opweld.compile(lambda x: torch.linalg.inv(x).sin())
    x = torch.eye(3, requires_grad=True)
    kernels = layer.profile(x).kernels
    assert any("sin" in k.summary for k in kernels) and any("cos" in k.summary for k in kernels)
    assert any(k.name == "fallback" and "inv" in k.summary for k in kernels)
    assert x.grad is None


def test_the_table(profile):
    lines = str(profile).splitlines()
    assert lines[0].split()[:5] == ["Kernel", "Time", "Predicted", "Share", "Bytes"]
    assert sum(line.count("%") == 3 for line in lines) == len(profile.kernels)
    assert "test_profile.py:" in str(profile) and "GB/s" in str(profile)


def test_the_page_stands_alone_and_keeps_names_as_text(profile):
    page = profile.html()
    assert profile.rewrites and any("at test_profile.py:" in x for x in profile.refusals)
    for text in (*profile.refusals, *profile.compilations, profile.rewrites[0].name, ODD_NAME):
        assert html.escape(text) in page
    assert "define void @kernel" in page and "&lt;script&gt;alert(1)" in page
    assert "<img" not in page and "<script" not in page
    assert all(link.startswith("#") for link in re.findall(r'href="([^"]*)"', page))
    (framed,) = re.findall(r'<iframe sandbox srcdoc="([^"<>]*)"', profile._repr_html_())
    assert html.unescape(framed).endswith(page[page.index("<body>") :])


@pytest.mark.skipif(
    not shutil.which("chromium") and "CI" not in os.environ, reason="there is no chromium on PATH"
)
def test_the_page_in_a_browser(profile, tmp_path):
    # The page forbids scripts, so a page around it measures it.
    probe = """const page = frames[0].document, all = (x) => [...page.querySelectorAll(x)];
        const boxes = all('.kernel .box').map((x) => x.getBoundingClientRect());
        const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right
            && a.top < b.bottom && b.top < a.bottom;
        document.body.innerText = [
            boxes.filter((x) => x.height > 20).length, all('tbody')[0].rows.length, all('img').length,
            boxes.some((a) => boxes.some((b) => meet(a, b))),
            all('a').every((x) => page.querySelector(x.getAttribute('href'))),
            page.documentElement.scrollWidth <= 1000, page.querySelector('h1').textContent,
        ].join('|')"""
    frame = f'srcdoc="{html.escape(profile.html())}" onload="{html.escape(probe)}"'
    (tmp_path / "outer.html").write_text(
        f'<meta charset="utf-8"><iframe width=1000 {frame}>', "utf-8"
    )
    command = ["chromium", "--headless", "--disable-gpu", "--no-first-run", "--dump-dom"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + ["--disable-component-update"]
    command += ["--disable-background-networking", f"--user-data-dir={tmp_path / 'browser'}"]
    shown = subprocess.check_output([*command, (tmp_path / "outer.html").as_uri()], timeout=120)
    found = html.unescape(re.search("<body>(.*)</body>", shown.decode())[1]).split("|")
    assert found == [*[str(len(profile.kernels))] * 2, "0", "false", "true", "true", ODD_NAME]


def test_each_compilation_has_its_cause():
    class Model(nn.Module):
        power = None

        def forward(self, x, scale=1):
            return x * scale * (self.power or 1)

    model = Model()
    predict, x = opweld.inference_model(model), torch.ones(4)
    predict(x, 1), predict(torch.ones(5), 1), predict(x.double(), 1), predict(x, 2)
    model.power = 3
    assert predict.profile(x, 2).compilations == (
        "the first call",
        "the shape of x changed from [4] to [5]",
        "the dtype of x changed from torch.float32 to torch.float64",
        "the argument scale changed from 1 to 2",
        "the attribute power changed from absent to 3",
    )


def test_kernels_appear_in_the_profiler_of_pytorch():
    predict, x = opweld.inference_model(lambda x: (x @ x).amax(0).softmax(0)), torch.randn(64, 64)
    expected = predict(x)
    with torch.profiler.profile() as recording:
        assert torch.equal(predict(x), expected)
    names = [event.name for event in recording.events() if event.name.startswith("opweld::")]
    assert names == [kernel.label for kernel in predict.report().kernels]
    assert any("matmul" in name for name in names)


def test_predicted_times_grow_with_the_work():
    def predicted(rows):
        x, w = np.ones((rows, 128), "float32"), np.ones((128, 128), "float32")
        run = opweld.build(opweld.trace(lambda x, w: x @ w, x, w))
        return max(kernel.predicted_seconds for kernel in run.profile(x, w).kernels)

    assert 4 < predicted(8192) / predicted(1024) < 16
