"""What only a card would run, with stand-ins for CUDA's driver and for `torch.cuda`."""

import ctypes
import re
import struct
import threading
from unittest import mock

import pytest
import torch
from gpu_fixtures import driver_on

import opweld
from opweld import ops
from opweld.backends.gpu import cuda_driver, toolchain
from opweld.backends.gpu.devices import Cuda, Interpreter
from opweld.runtime.backends import INTERPRETER

pytest_plugins = ["gpu_fixtures"]
FLOATS, STREAM = opweld.Spec((160, 160), "float32"), 77


def three_products(x):
    return ops.exp(x @ x @ x @ x)


def test_a_kernel_is_launched_by_address_through_the_driver(interpreter, monkeypatch):
    graph = opweld.trace(ops.exp, opweld.Spec(("n",), "float32"))
    symbols = graph.inputs[0].shape[0].atoms
    (action,) = driver_on(interpreter, graph, symbols=symbols).executable.runner.actions
    source, library = action.step.source, mock.Mock()
    for name in "ModuleLoadData", "ModuleGetFunction", "FuncSetAttribute", "LaunchKernelEx":
        getattr(library, f"cu{name}").return_value = 0
    monkeypatch.setattr(cuda_driver, "_library", lambda: library)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda place: (9, 0))

    (launch,) = (card := Cuda("cuda:3")).load([source])
    assert card.load([source]) == [launch]
    (loading,) = library.cuModuleLoadData.call_args_list
    assert loading.args[1].startswith(b"\x7fELF")
    given = [2**47, 2**46, 2**45, 1, 2**40]
    launch(STREAM, 5, given)
    config, _, parameters, _ = library.cuLaunchKernelEx.call_args.args
    assert struct.unpack_from("6I", config) == (5, 1, 1, 32 * source.warps, 1, 1)
    assert struct.unpack_from("Q", config, 32) == (STREAM,)
    (kernel,) = toolchain.compile_for([source], 90)
    count = len(re.findall(r"^\s*\.param \.u64", kernel.asm["ptx"], re.MULTILINE))
    words = [ctypes.c_int64.from_address(x).value for x in parameters[:count]]
    assert words[:5] == given and not any(words[5:])

    library.cuLaunchKernelEx.return_value = 701
    with pytest.raises(RuntimeError, match="status 701"):
        launch(STREAM, 5, given)


def test_a_copy_hands_the_driver_whole_addresses_and_the_current_stream(monkeypatch):
    def called(name):
        def function(*words):
            seen.append((name, *words))
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * counts[name])(function)

    seen, counts = [], {"cuMemcpyAsync": 4, "cuStreamSynchronize": 1}
    # Like those of a loaded library, these pointers know nothing of their parameters.
    functions = {name: called(name) for name in counts}
    bare = {name: ctypes.cast(x, ctypes.CFUNCTYPE(ctypes.c_int)) for name, x in functions.items()}
    monkeypatch.setattr(cuda_driver, "_library", lambda: mock.Mock(**bare))
    monkeypatch.setattr(Cuda, "stream", lambda _: 2**45)
    (card := Cuda("cuda:0")).copy(2**46, 2**47, 2**33)
    card.wait()
    assert seen == [("cuMemcpyAsync", 2**46, 2**47, 2**33, 2**45), ("cuStreamSynchronize", 2**45)]


def test_streams_keep_their_order_and_the_memory_that_they_use(monkeypatch):
    current, tensor, card = mock.Mock(cuda_stream=STREAM), mock.Mock(), Cuda("cuda:0")
    monkeypatch.setattr(Cuda, "stream", lambda _: STREAM)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda place: current)
    assert card.follow(card.follow(None), [tensor]) is current
    assert not current.wait_stream.called and not tensor.record_stream.called
    card.follow(earlier := mock.Mock(), [tensor])
    current.wait_stream.assert_called_once_with(earlier)
    tensor.record_stream.assert_called_once_with(current)


def test_a_thread_runs_plainly_before_it_records(interpreter):
    driver = driver_on(interpreter, opweld.trace(three_products, FLOATS))
    x, counts = torch.zeros(FLOATS.shape), []

    def call_twice():
        for _ in range(2):
            driver.run([x.data_ptr()])
            counts.append(driver.executable.replay.recordings)

    driver.run([x.data_ptr()])
    (thread := threading.Thread(target=call_twice)).start()
    thread.join()
    assert counts == [0, 1]


def test_a_capture_of_the_users_takes_only_calls_that_need_no_host(interpreter, monkeypatch):
    x, index = torch.zeros(FLOATS.shape), torch.zeros(2, dtype=torch.int64)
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
