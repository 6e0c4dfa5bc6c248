"""The `opweld` command."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import opweld
from opweld.tools.cli import app

STEP = str(Path(__file__).parents[1] / "recorded" / "step_version_1.opweld")
X, TARGET = np.array([[1, 0], [0, 1], [1, 1], [0, 0]], "float32"), np.zeros((4, 1), "float32")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X), np.save("y.npy", TARGET), np.save("target.npy", TARGET)
    np.save("wide.npy", X.astype("float64")), np.save("other.npy", np.asfortranarray(X, ">f4"))
    np.save("objects.npy", np.array([{}]))
    np.savez("in order.npz", X, TARGET), np.savez("wrong.npz", input=X, labels=TARGET)
    np.savez_compressed("named.npz", target=TARGET, input=X)
    save_file({"input": X, "target": TARGET}, "named.SAFETENSORS")
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    for name in ("text.npz", "text.safetensors", "text.pt2", "x.csv"):
        Path(name).write_text("1,2\n")


def invoke(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.mark.parametrize(
    "inputs",
    [
        ["x.npy", "y.npy"],
        ["target.npy", "other.npy"],
        ["target=y.npy", "input=named.npz"],
        ["in order.npz"],
        ["named.npz"],
        ["named.SAFETENSORS"],
    ],
)
def test_run(inputs):
    assert "float32[4, 1]" in invoke("run", STEP, *inputs, "-o", "out.npz", "--save", "next.opweld")
    assert np.load("out.npz")["output.0"].ravel().tolist() == [1, 2, 3, 0]
    assert opweld.load("next.opweld").state["weight"].tolist() == [[0, 0.75]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.opweld"], "No such file"),
        (["missing.pt2"], "No such file"),
        (["x.npy"], "not an opweld archive"),
        (["text.pt2"], "as a torch.export file"),
        ([STEP, "x.npy"], "no array for 'target'"),
        ([STEP, "x.npy", "y.npy", "x.npy"], "3 arrays are given"),
        ([STEP, "named.npz", "target.npy"], "given twice"),
        ([STEP, "wrong.npz"], "gives 'labels', and the step takes input: float32[s0, 2], t"),
        ([STEP, "wide.npy", "y.npy"], "got float64[4, 2]"),
        ([STEP, "missing.npy"], "missing.npy: No such file"),
        *(([STEP, x], "cannot read") for x in ("cut.npy", "objects.npy", "text.npz")),
        ([STEP, "text.safetensors"], "cannot read"),
        ([STEP, "x.csv"], "must end in one of"),
        ([STEP, "named.npz", "-o", "out.npy"], "holds one array"),
        ([STEP, "named.npz", "-o", "nowhere/out.npz"], "no folder nowhere"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message):
    printed = invoke("run", *arguments, code=1)
    assert message in printed and "Traceback" not in printed and ".py:" not in printed


def test_profile():
    assert "Of bandwidth" in invoke("profile", STEP, "named.npz", "--html", "page.html")
    assert "<svg" in Path("page.html").read_text("utf-8")


def test_an_exported_program():
    class Model(torch.nn.Linear):
        def forward(self, x, scale, *, target):
            return {"error": super().forward(x) * scale - target}

    model, x, target, rows = (
        Model(2, 1),
        torch.randn(7, 2),
        torch.randn(7, 1),
        torch.export.Dim("n", max=9),
    )
    shapes = {"x": {0: rows}, "scale": None, "target": {0: rows}}
    program = torch.export.export(model, (x, 3), {"target": target}, dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    invoke("run", "model.pt2", "target.npy", "x.npy", "-o", "out.safetensors")
    expected = model(torch.from_numpy(X), 3, target=0)["error"]
    torch.testing.assert_close(torch.from_numpy(load_file("out.safetensors")["error"]), expected)
    line = Model.forward.__code__.co_firstlineno + 1
    assert f"test_cli.py:{line}" in invoke("profile", "model.pt2", "x.npy", "y.npy")
    assert "got float64" in invoke("run", "model.pt2", "wide.npy", "y.npy", code=1)
    np.savez("long.npz", np.ones((10, 2), "float32"), np.ones((10, 1), "float32"))
    assert "do not fit what was exported" in invoke("run", "model.pt2", "long.npz", code=1)
    assert "trust" in invoke("run", "--help")


def test_an_exported_program_with_no_lines_of_the_users():
    lookup = torch.export.export(torch.nn.Embedding(3, 2), (torch.zeros(4, dtype=torch.int64),))
    torch.export.save(lookup, "lookup.pt2")
    np.save("ids.npy", np.arange(4))
    printed = invoke("run", "lookup.pt2", "ids.npy", code=1)
    assert "[0, 3), got 3" in printed and "<exported graph>" in printed


def test_info_and_clearing_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    invoke("run", STEP, "named.npz")
    for text in ("CPU features", "Threads", "LLVM", "Triton", "2 entries", str(tmp_path / "cache")):
        assert text in invoke("info")
    assert "Removed 2 entries" in invoke("cache", "clear")
    assert "0 entries" in invoke("info")


def test_show_prints_the_loops_or_a_graph():
    def shown(*options):
        return CliRunner().invoke(app, ["show", STEP, *options])

    assert shown().output.startswith("program(in0: ") and "kernel0" in shown().output
    assert shown("--stage", "captured").output.startswith("graph(")
    assert shown("--stage", "other").exit_code == 1
