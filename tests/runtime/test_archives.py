"""`step.save` and `opweld.load`."""

import errno
import hashlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opweld
from opweld import ops
from opweld.ops.nn.normalization import Normalize
from opweld.runtime.array_files import from_safetensors, to_safetensors

# One step of SGD at 0.5 on the mean squared error of `x @ weight.T`, with weight [[1, 2]].
VERSION_1 = Path(__file__).parents[1] / "recorded" / "step_version_1.opweld"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.opweld"


def saved(function, path, *calls):
    predict = opweld.inference_model(function)
    for arguments in calls:
        predict(*arguments)
    predict.save(path)
    return opweld.load(path)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(20, 8), nn.LayerNorm(8), nn.Linear(8, 8)
        self.head.weight = nn.Parameter(torch.randn(8, 8).t())
        self.register_buffer("offset", torch.randn(1, 8).expand(3, 8))
        self.register_buffer("scale", torch.rand(8).bfloat16())
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, batch, mask, gain=1.0):
        self.calls += 1
        x = self.head(self.norm(self.table(batch["ids"]) + self.offset)) * self.scale * gain
        return {"states": x.transpose(0, 1), "kept": (x[mask], None)}


def test_inference_with_symbolic_sizes(path):
    def arguments(n):
        return {"ids": torch.randint(20, (n, 3))}, torch.rand(3, n).t() > 0.5, 2.0

    model = Encoder()
    step = saved(model, path, *map(arguments, (4, 6, 1)))
    assert list(step.inputs) == ["batch.ids", "mask"] and step.kind == "inference"
    np.testing.assert_array_equal(step.state["head.weight"], model.head.weight.detach())
    for n in (1, 2, 4, 33):
        batch, mask, gain = arguments(n)
        expected = model(batch, mask, gain)
        found = step({"ids": batch["ids"].numpy()}, mask=mask.numpy())
        for ours, theirs in [
            (found["states"], expected["states"]),
            (found["kept"][0], expected["kept"][0]),
        ]:
            torch.testing.assert_close(torch.from_numpy(ours), theirs)
    assert step.state["calls"] == model.calls == 7 and found["kept"][1] is None
    assert not step.state["head.weight"].flags.writeable

    ids, mask = np.zeros((5, 3), "int64"), np.ones((5, 3), bool)
    for call, message in [
        (lambda: step({"ids": ids}, mask, 3.0), "gain=2.0, as when it was saved"),
        (lambda: step({"ids": ids}), "the arrays batch.ids, mask, got batch.ids"),
        (lambda: step({"ids": ids}, mask, mask=mask), "mask twice"),
        (lambda: step({"ids": ids.astype("int32")}, mask), "int32"),
        (lambda: step({"ids": ids}, mask[:4]), "It was saved for"),
        (lambda: step({"ids": ids + 20}, mask), r"\[0, 20\), got 20(.|\n)*test_archives.py"),
    ]:
        with pytest.raises(opweld.Error, match=message):
            call()
    assert step.state["calls"] == 7


def test_what_the_trace_assumed_of_sizes_is_kept(path):
    def model(x):
        return x * 2 if x.shape[0] % 2 == 0 and x.shape[0] < 50 else -x

    step = saved(model, path, [torch.ones(4)], [torch.ones(6)])
    assert step(np.ones(48, "float32")).tolist() == [2] * 48
    for n in (7, 50, 1, 0):
        with pytest.raises(opweld.InvalidArgument, match="For other sizes"):
            step(np.ones(n, "float32"))


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_training_goes_on_as_it_would_have_without_torch(kind, path, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)
    )
    extra = {"momentum": 0.9, "dampening": 0.5} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **extra)
    penalties = {"3.weight": opweld.regularizers.L1Norm(0.01)}
    step = opweld.training_model(model, optimizer, loss_fn=F.cross_entropy, regularizers=penalties)
    x, y = torch.randn(12, 5), torch.randint(3, (12,))
    step(x[:6], y[:6]), step(x[:8], y[:8])
    optimizer.param_groups[0]["lr"] = 0.05
    model.eval()
    step.save(path)
    model.train()
    np.savez(tmp_path / "batch.npz", input=x, target=y)
    script = """
import sys; sys.modules["torch"] = None
import numpy as np, opweld
for _ in range(2):
    step = opweld.load("step.opweld")
    for _ in range(2):
        output, loss = step(**np.load("batch.npz"))
    step.save("step.opweld")
print(loss)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    for _ in range(4):
        _, loss = step(x, y)
    assert float(printed) == pytest.approx(loss.item(), rel=1e-5)
    state = opweld.load(path).state
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(torch.from_numpy(state[name]), tensor)
    optimizer.param_groups[0]["maximize"] = True
    with pytest.raises(opweld.Unsupported, match="optimizer or regularizers have changed"):
        step.save(path)


def test_the_work_of_loading_grows_only_in_step_with_depth():
    def blocks(x, depth):
        for _ in range(depth):
            x = ops.layer_norm(ops.reshape(x * 2, (2, 3, 4))).output
            x = ops.reshape(x, (6, 4))
        return x

    def decompositions(depth):
        text = opweld.to_json(opweld.trace(lambda x: blocks(x, depth), opweld.Spec((6, 4))))
        with mock.patch.object(Normalize, "decompose", autospec=True, side_effect=original) as spy:
            opweld.from_json(text)
        return spy.call_count

    original = Normalize.decompose
    assert 0 < decompositions(12) <= 4 * decompositions(4)


def test_random_ops_draw_anew_and_obey_the_seed(path):
    step, x = saved(nn.Dropout(), path, [torch.ones(200)]), np.ones(200, "float32")
    np.random.seed(1)
    first, second = step(x), step(x)
    np.random.seed(1)
    assert set(first) == {0, 2} and (first != second).any() and (step(x) == first).all()


def test_a_version_1_archive_still_runs():
    step = opweld.load(VERSION_1)
    x, target = np.array([[1, 0], [0, 1], [1, 1], [0, 0]], "float32"), np.zeros((4, 1), "float32")
    step.profile(x, target)
    output, loss = step(x, target)
    assert output.ravel().tolist() == [1, 2, 3, 0] and loss == 3.5
    assert step.state["weight"].tolist() == [[0, 0.75]]


@pytest.mark.parametrize(
    ("function", "count", "message"),
    [
        (lambda x: torch.linalg.inv(x), 1, r"linalg_inv(.|\n)*torch\.linalg\.inv\(x\)"),
        (lambda x: x.add_(1), 1, "changes its argument x in place"),
        (lambda x, y: x + y, 2, "one tensor as x and y"),
        (lambda x: (x + 1, "text"), 1, "returns a str"),
    ],
)
def test_what_cannot_be_saved_is_refused(function, count, message, path):
    with pytest.raises(opweld.Unsupported, match="not been called"):
        opweld.inference_model(function).save(path)
    with pytest.raises(opweld.Unsupported, match=message):
        saved(function, path, [torch.eye(2)] * count)
    assert not list(path.parent.iterdir())


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space.*step.opweld"):
        opweld.load(VERSION_1).save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_file_private_and_replaces_nothing_but_a_file(path, tmp_path):
    step, pipe = opweld.load(VERSION_1), tmp_path / "pipe"
    path.touch(0o600)
    step.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="Not a regular file"):
        step.save(pipe)
    assert pipe.is_fifo()


def repack(path, name, change, *, checksum=True, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(VERSION_1) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    members[name] = change(members.get(name))
    if checksum and name != "opweld.json":
        header = json.loads(members["opweld.json"])
        header["sha256"][name] = hashlib.sha256(members[name]).hexdigest()
        members["opweld.json"] = json.dumps(header)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for each, content in members.items():
            archive.writestr(each, content)


def replace(old, new):
    return lambda content: content.replace(old, new)


def with_weight(weight):
    return lambda content: to_safetensors(from_safetensors(content) | {"weight": weight})


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        ("opweld.json", replace(b'"version": 1', b'"version": 2'), {}, "needs a newer opweld"),
        ("opweld.json", lambda x: x + b" " * 2**20, {}, "larger than"),
        ("graph0.json", replace(b"multiply", b"subtract"), {"checksum": False}, "was altered"),
        ("graph0.json", replace(b'"Matmul"', b'"Opaque"'), {}, "there is no op 'Opaque'"),
        ("graph0.json", lambda _: b"[" * 10**5, {}, "nested more than 32 deep at offset 32"),
        ("graph0.json", lambda x: x, {"compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ("step.json", replace(b"2 <= s0", b"open('x')"), {}, "cannot hold `open"),
        ("step.json", replace(b"2 <= s0", b"9**9**9"), {}, "cannot hold"),
        ("step.json", lambda _: b"[]", {}, "malformed"),
        ("tensors.safetensors", with_weight(np.ones((1, 1), "float32")), {}, "the graph needs"),
        ("tensors.safetensors", lambda x: x[:-4], {}, "damaged"),
        ("model.pkl", lambda _: b"", {}, "does not use: model.pkl"),
    ],
)
def test_an_altered_archive_is_refused(name, change, options, message, path):
    repack(path, name, change, **options)
    with pytest.raises(opweld.InvalidArgument, match=f"cannot load .*step.opweld: .*{message}"):
        opweld.load(path)


def test_a_damaged_file_is_refused_or_loads_unchanged(path, tmp_path):
    good = VERSION_1.read_bytes()
    for content in (b"", b"text", good[:-1], good[: len(good) // 2], bytes(10**5) + good):
        path.write_bytes(content)
        with pytest.raises(opweld.InvalidArgument, match="cannot load"):
            opweld.load(path)
    for other in (tmp_path, tmp_path / "missing"):
        with pytest.raises(opweld.InvalidArgument, match="cannot load"):
            opweld.load(other)
    # Some bytes of a zip, such as its dates, mean nothing.
    for at in [*range(0, len(good), 97), *range(len(good) - 300, len(good), 3)]:
        path.write_bytes(good[:at] + bytes([good[at] ^ 0x55]) + good[at + 1 :])
        try:
            step = opweld.load(path)
        except opweld.InvalidArgument:
            continue
        step.save(path)
        assert path.read_bytes() == good


def test_a_warm_cache_gives_a_result_without_the_compiler(path):
    def top(x):
        return x[:3] * 2, {"rest": x.softmax(0)}

    x = np.arange(7, dtype="float32")
    wanted = saved(top, path, [torch.ones(4)], [torch.ones(5)])(x)
    script = f"""
import sys, numpy as np, opweld
step = opweld.load({str(path)!r})
print(step(np.arange(7, dtype="float32")))
assert not {{"opweld.ops", "opweld.schedule.pipeline", "rich"}} & sys.modules.keys()
try:
    step(np.ones(1, "float32"))
except opweld.InvalidArgument:
    print(len(step.report().kernels) > 0, step.graph("captured").inputs[0].name)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.stdout == f"{wanted}\nTrue x\n", done.stderr


def test_every_op_that_can_be_saved_is_known_to_a_program_that_only_loads():
    script = """
import importlib, pkgutil
from opweld.transforms.serialization import op_classes
known = op_classes()
from opweld import ops
for module in pkgutil.walk_packages(ops.__path__, "opweld.ops."):
    importlib.import_module(module.name)
assert op_classes() == known
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_flag_that_is_put_back_is_no_state(tmp_path):
    """Models of transformers set one around each call."""

    class Flagged(nn.Module):
        def __init__(self, afterwards):
            super().__init__()
            self.is_running, self.afterwards = False, afterwards

        def forward(self, x):
            self.is_running = True
            y = x * 2
            self.is_running = self.afterwards
            return y

    path, x = tmp_path / "flagged.opweld", torch.ones(3)
    assert saved(Flagged(False), path, [x])(x.numpy()).tolist() == [2, 2, 2]
    with pytest.raises(opweld.Unsupported, match="assigns to an attribute"):
        saved(Flagged(None), path, [x])
