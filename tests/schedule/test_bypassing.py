"""Results that go straight to memory have the same bits as those that go through the caches."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.backends.cpu.addresses import aligned_bytes
from opweld.backends.cpu.host import host_target
from opweld.ir.loop_text import format_program
from opweld.runtime.driver import Driver

CASES = {
    "sum": lambda x, y: x + y,
    "softmax": lambda x, y: ops.softmax(x * y, 1),
    "joined": lambda x, y: ops.concat([x, ops.exp(y)], 1),
    "read back": lambda x, y: (z := ops.tanh(x), ops.softmax(z + y, 1)),
    "a piece read back": lambda x, y: (z := ops.concat([ops.tanh(x), y], 1), ops.softmax(z, 1)),
}


def inputs(rows, dtype=np.float32):
    draw = np.random.default_rng(0).standard_normal
    return [draw((rows, 256), np.float32).astype(dtype) for _ in range(2)]


def run(monkeypatch, function, arrays, level3_bytes, offset=0, level1_bytes=32 << 10):
    """The bytes of the results, which start `offset` bytes into a cache line, and the loops."""
    host = host_target()
    machine = dataclasses.replace(
        host.machine, level1_bytes=level1_bytes, level2_bytes=256 << 10, level3_bytes=level3_bytes
    )
    target = dataclasses.replace(host, machine=machine)
    monkeypatch.setattr("opweld.runtime.backends.host_target", lambda: target)

    def allocate(position, shape, dtype):
        block = aligned_bytes(int(np.prod(shape)) * dtype.itemsize + offset)[offset:]
        return block, block.ctypes.data

    driver = Driver(opweld.trace(function, *arrays))
    results = driver.executable.run([x.ctypes.data for x in arrays], (), allocate)
    return [x.tobytes() for x in results], format_program(driver.program)


@pytest.mark.parametrize("bits", ["128", "256", "512"])
@pytest.mark.parametrize("name", CASES)
def test_the_bits_stay_wherever_a_result_starts(name, bits, monkeypatch):
    monkeypatch.setenv("OPWELD_VECTOR_BITS", bits)
    arrays = inputs(2501)
    expected, loops = run(monkeypatch, CASES[name], arrays, 1 << 30)
    assert "past the caches" not in loops
    for offset in (0, 4, 16):
        assert run(monkeypatch, CASES[name], arrays, 1 << 20, offset)[0] == expected


@pytest.mark.parametrize("level1_bytes", [32 << 10, 48 << 10])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_a_result_larger_than_the_last_cache_passes_it_by(dtype, level1_bytes, monkeypatch):
    x, y = inputs(4001, dtype)
    (found,), loops = run(monkeypatch, CASES["sum"], [x, y], 1 << 20, level1_bytes=level1_bytes)
    assert "past the caches" in loops
    assert found == (x + y).tobytes()


def test_a_kernel_reads_its_own_result_from_a_tile(monkeypatch):
    _, loops = run(monkeypatch, CASES["read back"], inputs(2501), 1 << 20)
    (line,) = (x for x in loops.splitlines() if "out0[" in x)
    assert "past the caches" in line


def test_a_result_that_no_kernel_reads_needs_less_data_to_go_past(monkeypatch):
    arrays = inputs(2048)
    level3_bytes = 5 * arrays[0].nbytes

    def read_later(x, y):
        return (z := x + y), ops.sum(z / ops.sum(z), 1)

    assert "past the caches" in run(monkeypatch, CASES["sum"], arrays, level3_bytes)[1]
    assert "past the caches" not in run(monkeypatch, read_later, arrays, level3_bytes)[1]
