"""Small programs give the schedules in `golden/`, on a machine that is described here.

After a change that is meant, `WRITE_GOLDEN=1 pytest tests/schedule` rewrites them. Read the diff.
"""

import dataclasses
import math
import os
from pathlib import Path

import pytest

import opweld
from opweld import Spec, ops
from opweld.backends.contract import Job
from opweld.backends.cpu.backend import CpuBackend
from opweld.backends.cpu.target import Target
from opweld.ir import sizes
from opweld.ir.loop_text import format_program
from opweld.ir.loops import Kernel
from opweld.runtime.driver import compile_job
from opweld.runtime.signature import Signature
from opweld.schedule.machine import Machine

MACHINE = Machine(64, 32, 32 << 10, 1 << 20, 32 << 20, cores=8)


def floats(*shape):
    return Spec(shape, "float32")


def integers(*shape):
    return Spec(shape, "int64")


def scheduled(function, *specs, backward=False, machine=MACHINE, scratch_limit=None):
    graph = opweld.trace(function, *specs)
    graph = opweld.vjp(graph) if backward else graph
    job = Job(graph, tuple(Signature(graph.inputs).symbols), {}, (), scratch_limit)
    return compile_job(job, CpuBackend(Target("x86-64", frozenset(), machine))).program


def summed(base, index, rows):
    return ops.scatter_slices(base, index, rows, kind="sum")


def eight_of(scatter):
    return lambda base, index, *sources: tuple(scatter(base, index, x) for x in sources)


def batch_norm(x, mean, variance):
    return ops.batch_norm(x, mean, variance, training=True, layout="NHWC").output


PROGRAMS = {
    "pointwise": lambda: scheduled(lambda x, y: ops.tanh(x * y + 1), floats("n", 64), floats(64)),
    "softmax": lambda: scheduled(lambda x: ops.softmax(x * 2, -1), floats(4096, 300)),
    "layer_norm_backward": lambda: scheduled(
        lambda x, w: ops.layer_norm(x, w).output, floats(4096, 256), floats(256), backward=True
    ),
    "batch_norm": lambda: scheduled(batch_norm, floats(64, 1024, 32), floats(32), floats(32)),
    "linear_relu": lambda: scheduled(
        lambda x, w, b: ops.relu(x @ w + b), floats(2048, 256), floats(256, 256), floats(256)
    ),
    "narrow_product": lambda: scheduled(
        lambda x, w: ops.transpose(x) @ w, floats(200, 4096), floats(200, 3)
    ),
    "attention": lambda: scheduled(ops.attention, *[floats(8, 1024, 64)] * 3),
    "message_passing": lambda: scheduled(
        lambda x, sources, targets: summed(x, targets, ops.take(x, sources)),
        *(floats(200, 64), integers(1000), integers(1000)),
    ),
    "masked_rows": lambda: scheduled(lambda x, y: x[y > 0] * 2, floats(5000, 16), floats(5000)),
    "eight_scatters": lambda: scheduled(
        eight_of(lambda *parts: ops.scatter(*parts, kind="sum")),
        *(floats(500, 4), integers(9000, 4), *[floats(9000, 4)] * 8),
    ),
    "eight_row_scatters": lambda: scheduled(
        eight_of(summed), floats(100, 32), integers(1000), *[floats(1000, 32)] * 8
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_schedule_is_the_golden_one(name):
    path, text = Path(__file__).parent / "golden" / f"{name}.txt", format_program(PROGRAMS[name]())
    if os.environ.get("WRITE_GOLDEN"):
        path.write_text(text + "\n")
    assert text + "\n" == path.read_text()


@pytest.mark.parametrize("name", ["eight_scatters", "eight_row_scatters"])
def test_eight_scatters_pass_over_their_index_once(name):
    program = PROGRAMS[name]()
    sources, nests = set(program.inputs[2:]), (x for step in program.steps for x in step.nests)
    read = [found for nest in nests if (found := sources & {x.buffer for x in nest.loads})]
    assert read == [sources]


def test_a_product_makes_no_copy_over_its_share_of_the_scratch_limit():
    def copies(share):
        program = scheduled(
            lambda x, w: ops.set_available_memory(x @ w, share),
            *(floats(512, 512), floats(512, 512)),
            scratch_limit=4 << 20,
        )
        return sum(len(step.nests) for step in program.steps) - 1

    assert (copies(0.5), copies(0.1)) == (1, 0)


def test_tiles_follow_the_description_of_the_machine():
    def tile_bytes(level1_bytes):
        machine = dataclasses.replace(MACHINE, level1_bytes=level1_bytes)
        (kernel,) = scheduled(
            lambda x: ops.softmax(x, -1), floats(65536, 64), machine=machine
        ).steps
        assert isinstance(kernel, Kernel)
        return max(buffer.bytes for buffer in kernel.private)

    assert tile_bytes(16 << 10) < tile_bytes(64 << 10) <= 64 << 10


@pytest.mark.parametrize("rows", [100, 150, 197])
def test_rows_just_past_a_tile_are_shared_evenly(rows):
    program = scheduled(
        lambda x, first, second: ops.relu(x @ first) @ second,
        *(floats(rows, 64), floats(64, 256), floats(256, 64)),
        machine=dataclasses.replace(MACHINE, cores=2),
    )
    loops = program.steps[-1].grid + program.steps[-1].tiles
    tiles = math.prod(sizes.estimate(loop.count) for loop in loops)
    height = sizes.estimate(program.steps[-1].nests[-1].loops[0].count)
    assert tiles > 1 and tiles * height < rows + tiles


def test_a_product_is_cut_into_blocks_whose_panels_stay_in_cache():
    def products(level2_bytes):
        machine = dataclasses.replace(MACHINE, level2_bytes=level2_bytes)
        program = scheduled(ops.matmul, floats(256, 6000), floats(6000, 512), machine=machine)
        return format_program(program).count("dot(")

    assert (products(4 << 20), products(1 << 20)) == (1, 3)


def test_a_tall_product_keeps_the_rows_of_the_norm_after_it():
    def joined_heads(heads, weight):
        rows = ops.reshape(
            ops.transpose(ops.tanh(heads) @ heads[..., :32, :], (0, 2, 1, 3)), (4, 64, 384)
        )
        return ops.layer_norm(rows @ weight).output

    machine = dataclasses.replace(MACHINE, level1_bytes=48 << 10, cores=2)
    program = scheduled(joined_heads, floats(4, 12, 64, 32), floats(384, 384), machine=machine)
    assert {"matmul", "sqrt"} <= {node.op.name for node in program.steps[-1].nodes}
