"""What only a card would run, with stand-ins for Triton's driver and for `torch.cuda`."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from gpu_fixtures import driver_on
from triton.backends.compiler import GPUTarget

import opweld
from opweld import ops
from opweld.backends.gpu.devices import Cuda, Interpreter
from opweld.backends.gpu.kernels import Launch
from opweld.runtime.backends import INTERPRETER

pytest_plugins = ["gpu_fixtures"]
FLOATS, STREAM = opweld.Spec((4, 4), "float32"), 77


def three_products(x):
    return ops.exp(x @ x @ x @ x)


def test_a_kernel_is_launched_by_address_on_the_current_stream(interpreter, monkeypatch):
    graph = opweld.trace(ops.exp, opweld.Spec(("n",), "float32"))
    (action,) = driver_on(
        interpreter, graph, symbols=graph.inputs[0].shape[0].atoms
    ).executable.runner.actions
    assert isinstance(action.step, Launch)
    driver = mock.Mock()
    driver.get_current_device.return_value, driver.get_current_stream.return_value = 3, STREAM
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 2**17}
    driver.utils.load_binary.return_value = "module", "function", 32, 0, 1024
    monkeypatch.setattr("triton.compiler.compiler.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda place: (9, 0))

    (launch,) = Cuda("cuda:3").load([action.step.source])
    _, binary, _, card = driver.utils.load_binary.call_args.args
    assert binary.startswith(b"\x7fELF") and card == 3
    tensors = [torch.zeros(4) for _ in action.step.source.pointers]
    launch(5, tensors, [1, 2**40])
    given = driver.launcher_cls.return_value.call_args.args
    assert given[:5] == (5, 1, 1, STREAM, "function")
    assert list(given[-5:]) == [*(x.data_ptr() for x in tensors), 1, 2**40]
    signature = driver.launcher_cls.call_args.args[0].signature
    assert list(signature.values()) == ["*i64", "*fp32", "*fp32", "i64", "i64"]
    triton.compiler.compiler.max_shared_mem.cache_clear()


def test_streams_keep_their_order_and_the_memory_that_they_use(monkeypatch):
    current, tensor, card = mock.Mock(), mock.Mock(), Cuda("cuda:0")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda place: current)
    assert card.follow(card.follow(None), [tensor]) is current
    assert not current.wait_stream.called and not tensor.record_stream.called
    card.follow(earlier := object(), [tensor])
    current.wait_stream.assert_called_once_with(earlier)
    tensor.record_stream.assert_called_once_with(current)


def test_a_thread_runs_plainly_before_it_records(interpreter):
    driver = driver_on(interpreter, opweld.trace(three_products, FLOATS))
    x, counts = torch.zeros(4, 4), []

    def call_twice():
        for _ in range(2):
            driver.run([x.data_ptr()])
            counts.append(driver.executable.replay.recordings)

    driver.run([x.data_ptr()])
    (thread := threading.Thread(target=call_twice)).start()
    thread.join()
    assert counts == [0, 1]


def test_a_capture_of_the_users_takes_only_calls_that_need_no_host(interpreter, monkeypatch):
    x, index = torch.zeros(4, 4), torch.zeros(2, dtype=torch.int64)
    plain, unused, checked = (
        opweld.build(opweld.trace(*parts), device=INTERPRETER)
        for parts in (
            (three_products, FLOATS),
            (three_products, FLOATS),
            (ops.take, FLOATS, opweld.Spec((2,), "int64")),
        )
    )
    plain(x), checked(x, index)
    monkeypatch.setattr(Interpreter, "is_recording", lambda _: True)
    monkeypatch.setattr(Interpreter, "record", None)
    assert torch.equal(plain(x), x + 1)
    for run, *arguments in (unused, x), (checked, x, index):
        with pytest.raises(opweld.Error, match="cannot be part of your CUDA graph"):
            run(*arguments)
