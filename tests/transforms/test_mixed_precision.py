"""Mixed precision in both front ends, loss scaling, and steps under torch.autocast."""

import copy

import numpy as np
import pytest
import torch
from op_table import floats
from torch import nn
from torch.testing import assert_close

import opweld
from opweld import Options, ops, testing
from opweld.training import loss_scaling
from opweld.transforms.precision.mixing import mix_precision

X, W, B = (x.astype("float32") for x in (floats(8, 16), floats(16, 4), floats(4)))


def network(x, w, b):
    hidden = ops.layer_norm(ops.tanh(x @ w + b), b, b)
    return ops.mean(ops.exp(hidden.output)), hidden.mean


@pytest.mark.parametrize(
    ("level", "low"), [("O1", {"matmul"}), ("O2", {"matmul", "add", "tanh", "layer_norm", "exp"})]
)
def test_each_level_lowers_its_own_ops(level, low):
    graph = opweld.trace(network, X, W, B)
    mixed = mix_precision(graph, "bfloat16", level)
    in_low = {node.op.name for node in mixed.nodes if node.outputs[0].dtype == "bfloat16"}
    assert in_low - {"cast", "broadcast"} == low
    run = opweld.build(graph, options=Options(precision="bfloat16", amp_level=level))
    testing.assert_close(run(X, W, B), opweld.interpret(graph)(X, W, B), tolerance=2e-2)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_the_operands_of_a_product_are_rounded(precision):
    graph = opweld.trace(lambda x, w: (x @ w, ops.einsum("ik,kj", x, w)), X, W)
    identity = np.eye(16, 4, dtype="float32")
    rounded = X[:, :4].astype(precision).astype("float32")
    results = opweld.build(graph, options=Options(precision=precision))(X, identity)
    testing.assert_close(results, (rounded, rounded), tolerance=0)


def test_o2_keeps_master_weights_large_constants_and_float64():
    def function(x, w, wide):
        return w - 1e-4 * (ops.transpose(x) @ (x @ w * 0 + 1)), (x @ w) * 1e9, wide @ wide

    arguments = np.ones_like(X), W, floats(3, 3)
    graph = opweld.trace(function, *arguments)
    updated, large, wide = opweld.interpret(mix_precision(graph, "float16", "O2"))(*arguments)
    testing.assert_close((updated, wide), (W - np.float32(8e-4), arguments[2] @ arguments[2]))
    assert np.isfinite(large).all()


def test_bad_options_are_refused():
    for bad in ({"precision": "int8"}, {"amp_level": "O3"}):
        with pytest.raises(opweld.InvalidArgument, match="needs one of"):
            Options(**bad)


def classifier():
    torch.manual_seed(0)
    layers = nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.BatchNorm1d(32), nn.Linear(32, 4)
    return nn.Sequential(*layers), torch.randn(64, 16), torch.randint(4, (64,))


def eager_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.parametrize(("precision", "level"), [("bfloat16", "O1"), ("float16", "O2")])
def test_training_follows_float32(precision, level):
    model, x, y = classifier()
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.5) for m in (model, reference))
    options = Options(strict=True, precision=precision, amp_level=level)
    step = opweld.training_model(model, ours, loss_fn=nn.CrossEntropyLoss(), options=options)
    for _ in range(10):
        assert_close(step(x, y)[1], eager_step(reference, theirs, x, y), atol=1e-2, rtol=0)
    assert_close(model.state_dict(), reference.state_dict(), atol=1e-2, rtol=0)
    assert precision in str(step.graph("captured"))


class Scaled(nn.Linear):
    def forward(self, x, factor):
        return super().forward(x).sum() * factor


def test_the_loss_scale_saves_small_gradients_skips_bad_steps_and_grows(monkeypatch):
    monkeypatch.setattr(loss_scaling, "GROWTH_INTERVAL", 3)
    model, x = Scaled(2, 2, bias=False), torch.ones(2, 2)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 2.0**29, momentum=0.5, dampening=0.5)
    step = opweld.training_model(model, optimizer, options=Options(precision="float16"))
    tiny, huge = torch.tensor(2.0**-30), torch.tensor(1e3)

    step(x, huge)
    assert step.loss_scale == 2**15 and not model.weight.any() and not optimizer.state
    step(x, tiny)
    assert (model.weight == -1).all()
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    step(x, torch.tensor(torch.nan))
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, atol=0, rtol=0)
    scales = [(step(x, tiny), step.loss_scale)[1] for _ in range(4)]
    assert scales == [2**14, 2**14, 2**15, 2**15]


def test_a_step_under_autocast_matches_pytorch():
    model, x, y = classifier()
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, reference))
    options = Options(strict=True)
    step = opweld.training_model(model, ours, loss_fn=nn.CrossEntropyLoss(), options=options)
    for enabled in (True, False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            output, loss = step(x, y)
            assert_close(loss, eager_step(reference, theirs, x, y), atol=1e-2, rtol=0)
        assert output.dtype == (torch.bfloat16 if enabled else torch.float32)
    assert_close(model.state_dict(), reference.state_dict(), atol=1e-2, rtol=0)
