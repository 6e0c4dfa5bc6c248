"""Lets one test run in Triton's interpreter, and on a GPU where there is one."""

import functools

import pytest
import torch
from races import watched

from opweld.backends.gpu import toolchain
from opweld.backends.gpu.devices import Interpreter
from opweld.pytorch import devices
from opweld.runtime.devices import INTERPRETER, HostAddress, has_gpu

needs_gpu = pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU; see `make gpu-check`")
compile_for_hopper = functools.cache(functools.partial(toolchain.compile_ahead, capability=90))


@pytest.fixture(params=[INTERPRETER, pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """Whatever the interpreter runs is watched for races, and then compiled for sm_90."""
    if request.param != INTERPRETER:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield request.param
        return
    sources = {}

    def launcher(_, source):
        def launch(tasks, arguments):
            with watched(*arguments[: len(source.pointers)]):
                toolchain.interpreted(source)(tasks, arguments)

        sources[source] = None
        return launch

    monkeypatch.setattr(Interpreter, "launcher", launcher)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(request.config.cache.mkdir("triton")))
    yield INTERPRETER
    for source in sources:
        assembly = compile_for_hopper(source).asm["ptx"]
        atomics = [line for line in assembly.splitlines() if "atom." in line or "red.g" in line]
        assert all(".cas.b64" in line for line in atomics), "only the error flag is atomic"
        assert "assertfail" not in assembly


@pytest.fixture
def on_device(device, monkeypatch):
    """From now on, compiled models run on `device`. The function moves a tensor or module there."""

    def move(x):
        if device == INTERPRETER:
            monkeypatch.setattr(devices, "common_device", lambda tensors: INTERPRETER)
            monkeypatch.setattr(devices, "gpu_address", _with_scalars_on_host)
        return x.to(devices.memory_of(device))

    return move


def _with_scalars_on_host(tensor):
    return tensor.data_ptr() if tensor.ndim else HostAddress(tensor.data_ptr())
