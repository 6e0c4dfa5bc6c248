"""A plugin that lets one test run in Triton's interpreter, and on a GPU where there is one."""

import re

import pytest
import torch
from races import watched
from torch.utils._python_dispatch import TorchDispatchMode

from opweld.backends.contract import HostAddress
from opweld.backends.gpu import toolchain
from opweld.backends.gpu.actions import Launching
from opweld.backends.gpu.cuda_graphs import Lanes
from opweld.backends.gpu.devices import Interpreter
from opweld.backends.gpu.expressions import STATUS_WORDS
from opweld.backends.gpu.frames import STATUS
from opweld.pytorch import placement
from opweld.runtime.backends import INTERPRETER, has_gpu
from opweld.runtime.driver import Driver
from opweld.schedule.memory import capacity

_compiled = set()


@pytest.fixture
def cuda(monkeypatch):
    if not has_gpu():
        pytest.skip("needs an NVIDIA GPU; see `make gpu-check`")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return "cuda"


@pytest.fixture(params=[INTERPRETER, "cuda"])
def device(request):
    return request.getfixturevalue("interpreter" if request.param == INTERPRETER else "cuda")


@pytest.fixture
def interpreter(request, monkeypatch):
    """Whatever the interpreter runs is watched for races, and then compiled for two cards."""
    sources, perform, launch, load = set(), Launching.perform, Interpreter.launch, Interpreter.load

    def watched_perform(action, frame, stream):
        rooms = {STATUS: 8 * STATUS_WORDS} | {
            x: frame.size(capacity(x)) for x in action.step.buffers
        }
        spans = [range(start := frame.words[x], start + room) for x, room in rooms.items()]
        assert not any(span.start % toolchain.ALIGNMENT for span in spans)
        with watched(*spans):
            perform(action, frame, stream)

    def watched_launch(device, source, tasks, *given):
        with watched(range(0), *(span_of(x) for x in given if torch.is_tensor(x))):
            launch(device, source, tasks, *given)

    monkeypatch.setattr(Launching, "perform", watched_perform)
    monkeypatch.setattr(Interpreter, "launch", watched_launch)
    monkeypatch.setattr(
        Interpreter, "load", lambda *given: sources.update(given[1]) or load(*given)
    )
    monkeypatch.setattr(Interpreter, "record", lambda _, work, lanes: WithoutHost().around(work))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(request.config.cache.mkdir("triton")))
    yield INTERPRETER
    new = list(sources - _compiled)
    for kernel in (*toolchain.compile_for(new, 80), *toolchain.compile_for(new, 90)):
        assembly = kernel.asm["ptx"]
        atomics = [line for line in assembly.splitlines() if re.search(r"\b(atom|red)\.", line)]
        assert all(".cas.b64" in line for line in atomics), "only the error flag is atomic"
        assert "assertfail" not in assembly
        assert kernel.metadata.shared <= 99 * 1024, "sm_86 has no more shared memory"
    _compiled.update(sources)


def span_of(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize)


class WithoutHost(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold: an op whose result the host must wait for."""

    WAITS = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert self.WAITS.isdisjoint(op.tags), f"{op} waits for the device"
        return op(*args, **kwargs or {})

    def around(self, work):
        def replay():
            with self, pytest.MonkeyPatch.context() as patch:
                for name in "upload", "download":
                    patch.setattr(Interpreter, name, None)
                work(Lanes())

        return replay


@pytest.fixture
def on_device(device, monkeypatch):
    """From now on, compiled models run on `device`. The function moves a tensor or module there."""

    def move(x):
        if device == INTERPRETER:
            monkeypatch.setattr(placement, "common_device", lambda tensors: INTERPRETER)
            monkeypatch.setattr(placement, "gpu_address", _with_scalars_on_host)
        return x.to(placement.memory_of(device))

    return move


def _with_scalars_on_host(tensor):
    return tensor.data_ptr() if tensor.ndim else HostAddress(tensor.data_ptr())


def driver_on(device, graph, **settings):
    return Driver(graph, device=device, **settings)
