"""Each patch of PyTorch does what it is there for, and is gone after its block."""

import contextlib
import signal
import sys
import threading

import pytest
import torch
from eager import STRICT, assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import opweld
from opweld.pytorch.capture import patches
from opweld.pytorch.capture.decisions import DecidingShapes
from opweld.pytorch.capture.recording import Request, record


def nothing(*_):
    return contextlib.nullcontext()


def traced_ops(function, *args):
    recording = record(function, (args, {}), Request(gradients=True))
    assert recording.error is None
    return {str(node.target) for node in recording.module.graph.nodes}


def seen_in_a_trace(ask):
    return opweld.inference_model(lambda: ask(), options=STRICT)()


@torch.library.custom_op("opweld_tests::rounded", mutates_args=())
def rounded(x: torch.Tensor) -> torch.Tensor:
    return x.round()


rounded.register_fake(torch.empty_like)
rounded.register_autograd(lambda context, grad: 3 * grad)


def test_a_composite_op_stays_whole_and_has_a_history():
    x, weight = torch.randn(2, 3), torch.randn(3, 4, requires_grad=True)
    ops = traced_ops(lambda x, w: torch.einsum("ij,jk->ik", x, w), x, weight)
    assert "aten.einsum.default" in ops and "aten.detach.default" not in ops


def test_only_pytorch_is_told_of_a_trace_and_cudnn_is_off():
    assert not seen_in_a_trace(torch.compiler.is_compiling)
    with patches.compiling():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()
    assert not seen_in_a_trace(torch._C._get_cudnn_enabled) and torch.backends.cudnn.enabled


def test_modules_are_as_they_are_outside():
    assert seen_in_a_trace(lambda: nn.Module.__call__) is nn.Module.__call__


def test_cond_does_not_go_to_dynamo():
    def branch(x):
        return x + torch.compiler.is_dynamo_compiling()

    run = opweld.compile(lambda x: torch.cond(x.sum() > 0, branch, branch, (x,)), options=STRICT)
    assert run(torch.ones(2)).tolist() == [1, 1]


def test_a_custom_ops_gradient_is_seen():
    before, x = vars(torch.autograd.Function)["apply"], torch.randn(3, requires_grad=True)
    run = opweld.compile(lambda x: rounded(x) + x)
    assert torch.autograd.grad(run(x).sum(), x)[0].tolist() == [4] * 3
    assert [x.name for x in run.report().fallbacks] == ["opweld_tests.rounded.default"]
    assert vars(torch.autograd.Function)["apply"] is before


def test_a_patch_without_effect_loses_no_gradient(monkeypatch):
    monkeypatch.setattr(patches, "functions_applied_by", nothing)
    x, run = torch.randn(3, requires_grad=True), opweld.compile(lambda x: rounded(x) + x)
    with pytest.raises(opweld.Unsupported, match="a gradient that the trace did not see"):
        opweld.compile(lambda x: rounded(x) + x, options=STRICT)(x)
    with pytest.warns(RuntimeWarning, match="did not see"):
        assert torch.autograd.grad(run(x).sum(), x)[0].tolist() == [4] * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_a_region(reentrant):
    x = torch.randn(3, requires_grad=True)
    ops = traced_ops(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant), x)
    assert "opweld.end_checkpoint.default" in ops


def test_another_thread_is_left_alone():
    started, finished, found = threading.Event(), threading.Event(), []
    layer, x = nn.Linear(2, 2), torch.randn(2, requires_grad=True)

    def work():
        started.wait()
        found.append(torch.autograd.grad(rounded(layer(x)).sum(), x)[0])
        finished.set()

    @torch.library.custom_op("opweld_tests::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    waits.register_fake(lambda x: (started.set(), finished.wait(), torch.empty_like(x))[2])
    (thread := threading.Thread(target=work)).start()
    assert "aten.linear.default" not in traced_ops(waits, torch.ones(2))
    thread.join()
    assert_same(found[0], 3 * layer.weight.detach().sum(0))


def test_ctrl_c_ends_a_trace_that_would_not_end():
    log, before = [], sys.gettrace()

    def endless(x):
        log.append(x)
        while True:
            x = x + 1

    opweld.inference_model(torch.neg)(torch.ones(2))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            opweld.inference_model(endless)(torch.ones(2))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not log and sys.gettrace() is before
    assert opweld.inference_model(torch.neg, options=STRICT)(torch.ones(1)).tolist() == [-1]


def test_pytorchs_errors_about_sizes_have_a_line_to_name():
    place, _ = DecidingShapes(may_guess=True)._get_stack_summary()
    assert "decisions.py:" in str(place)
