"""What can be checked of Windows, macOS and containers on another system."""

import ctypes
import ctypes.util
import dataclasses
import re
import subprocess
import sys
import threading
import types

import llvmlite.binding as llvm
import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.backends.contract import Job
from opweld.backends.cpu import executable, pools, threads
from opweld.backends.cpu.backend import CpuBackend
from opweld.backends.cpu.jit import generate_object, target_machine
from opweld.backends.cpu.planning import Planner
from opweld.process.quota import cpu_quota
from opweld.runtime.driver import compile_job
from opweld.tools.export.targets import target_for

X = np.random.default_rng(0).random((600, 256), "float32")
GRAPH = opweld.trace(
    lambda x: ops.argsort(ops.softmax(x @ ops.transpose(x, (1, 0)), 1) ** x[:, :1], 1),
    opweld.Spec(X.shape, "float32"),
)
WORD = ctypes.c_void_p


def test_it_runs_without_fork_and_without_a_global_c_library():
    script = """
import ctypes, os, sys, llvmlite.binding, numpy as np, platformdirs, threadpoolctl, random, logging
import concurrent.futures.thread, rich.console
class Library(ctypes.CDLL):
    def __init__(self, name, *rest, **options):
        assert name is not None
        super().__init__(name, *rest, **options)
threadpoolctl.ThreadpoolController()
del os.register_at_fork, os.fork
ctypes.CDLL, real, sys.platform = Library, sys.platform, "win32"
import opweld.runtime.driver
sys.platform = real
graph = opweld.trace(lambda x: x + 1, opweld.Spec((2**21,), "float32"))
assert (opweld.build(graph)(np.ones(2**21, "float32")) == 2).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def dispatch(used):
    def apply(count, queue, context, work):
        call = ctypes.CFUNCTYPE(None, WORD, ctypes.c_size_t)(work)
        workers = [threading.Thread(target=call, args=(context, n)) for n in range(count)]
        used.append(count)
        [worker.start() for worker in workers], [worker.join() for worker in workers]

    return {"dispatch_apply_f": ctypes.CFUNCTYPE(None, ctypes.c_size_t, WORD, WORD, WORD)(apply)}


def windows(used):
    work, workers = [], []

    def create(callback, context, environment):
        work[:] = ctypes.CFUNCTYPE(None, WORD, WORD, WORD)(callback), context
        return 7

    def submit(handle):
        workers.append(threading.Thread(target=work[0], args=(None, work[1], handle)))
        workers[-1].start()

    def close(handle):
        used.append(handle == 7 and not any(x.is_alive() for x in workers) and len(workers) + 1)
        workers.clear()

    wait = ctypes.CFUNCTYPE(None, WORD, ctypes.c_int)(
        lambda *_: [x.join() for x in workers] and None
    )
    return {
        "CreateThreadpoolWork": ctypes.CFUNCTYPE(WORD, WORD, WORD, WORD)(create),
        "SubmitThreadpoolWork": ctypes.CFUNCTYPE(None, WORD)(submit),
        "WaitForThreadpoolWorkCallbacks": wait,
        "CloseThreadpoolWork": ctypes.CFUNCTYPE(None, WORD)(close),
    }


@pytest.mark.parametrize(("pool", "mock"), [(pools.DISPATCH, dispatch), (pools.WINDOWS, windows)])
def test_kernels_run_on_a_mock_of_the_systems_pool(pool, mock, monkeypatch):
    compiled, used = opweld.build(GRAPH), []
    wanted, library = compiled(X), types.SimpleNamespace(**mock(used))
    team = threads.on_pool("mock", library, pool, lambda: 5)
    monkeypatch.setattr(executable, "team", lambda: team)
    np.testing.assert_array_equal(compiled(X), wanted)
    assert set(used) == {5}


@pytest.mark.skipif(not ctypes.util.find_library("omp"), reason="needs LLVM's OpenMP")
def test_kernels_run_through_intels_entry_point(monkeypatch):
    library, wanted = ctypes.CDLL(ctypes.util.find_library("omp")), opweld.build(GRAPH)(X)
    team = threads.on_pool("Intel", library, pools.INTEL_OPENMP, lambda: 2)
    monkeypatch.setattr(executable, "team", lambda: team)
    np.testing.assert_array_equal(opweld.build(GRAPH)(X), wanted)


@pytest.mark.parametrize(
    ("cpu", "triple", "start", "first_argument"),
    [
        # On Windows, LLVM's loader takes ELF, with the system's calling convention.
        ("x86-64-v3", "x86_64-pc-windows-msvc-elf", b"\x7fELF", r"\(%rcx\)"),
        ("x86-64-v3", "x86_64-apple-darwin", b"\xcf\xfa\xed\xfe\x07", r"\(%rdi\)"),
        ("armv8-a", "arm64-apple-darwin", b"\xcf\xfa\xed\xfe\x0c", r"\[x0[],]"),
    ],
)
def test_objects_for_other_systems(cpu, triple, start, first_argument):
    target, job = dataclasses.replace(target_for(cpu), triple=triple), Job(GRAPH, (), {}, (), None)
    compilation = compile_job(job, CpuBackend(target))
    texts = Planner(job, compilation, target, lambda text, _: text.encode()).plan().code
    assert all(generate_object(text.decode(), target).startswith(start) for text in texts)
    called = set()
    for text in texts:
        module = llvm.parse_assembly(text.decode())
        module.triple = triple
        assembly = target_machine(target).emit_assembly(module)
        called |= set(re.findall(r"\n\t(?:callq|bl)\t_?([A-Za-z_]\w+)", assembly))
    # A kernel is handed one pointer, and needs only what the system's C library has.
    assert {
        x for x in called if not re.match("kernel|nest|fail|launch|prepare|start|claim|wave", x)
    } <= {
        "powf",
        "_chkstk",
    }
    reading = "define i64 @first(ptr %p) {\n%x = load i64, ptr %p\nret i64 %x\n}"
    assert re.search(
        first_argument, target_machine(target).emit_assembly(llvm.parse_assembly(reading))
    )
    for pool in (pools.INTEL_OPENMP, pools.DISPATCH, pools.WINDOWS):
        library = types.SimpleNamespace(**dict.fromkeys(pool.functions, 2**40))
        assert generate_object(pool.bound_to(library), target).startswith(start)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, None),
        ({"cgroup": "0::/\n", "cpu.max": "max 100000\n"}, None),
        ({"cgroup": "0::/\n", "cpu.max": "250000 100000\n"}, 3),
        ({"cgroup": "0::/a/b:c\n", "a/cpu.max": "200000 100000", "a/b:c/cpu.max": "9 1"}, 2),
        ({"cgroup": "2:cpuset:/\n1:cpu,cpuacct:/docker/a\n", "cpu/cpu.cfs_quota_us": "50\n"}, 1),
        ({"cgroup": "1:cpu:/\n0::/\n", "cpu/cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_a_containers_quota(tmp_path, files, wanted):
    for name, text in (files | {"cpu/cpu.cfs_period_us": "100\n"}).items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert cpu_quota(tmp_path) == wanted


@pytest.mark.parametrize(("variable", "wanted"), [("", 3), ("64", 64)])
def test_the_quota_limits_the_threads_unless_their_number_is_set(monkeypatch, variable, wanted):
    monkeypatch.setattr(threads, "_find_team", lambda: threads.Team("mock", 1, lambda: 64))
    monkeypatch.setattr(threads, "cpu_quota", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads.team.__wrapped__().size() == wanted
