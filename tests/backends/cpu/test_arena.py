"""Scratch memory is shared between compiled graphs, and follows what calls need."""

import tracemalloc

import numpy as np
import pytest

import opweld
from opweld import Spec, ops
from opweld.backends.cpu.arena import Arena, idle_arenas

MEGABYTE = 1 << 20


@pytest.fixture
def held():
    """Gives the megabytes that have been allocated since the test began."""
    idle_arenas().clear()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0] / MEGABYTE
    tracemalloc.stop()


def with_scratch(scale):
    """It sorts, so it keeps a few times its argument."""
    graph = opweld.trace(
        lambda x: ops.sum(ops.sort(x * scale).values[::2]), Spec(("n",), "float32")
    )
    return opweld.build(graph)


def call(arena, *counts):
    addresses = [arena.take(count * MEGABYTE) for count in counts]
    arena.end_call()
    return addresses


def test_graphs_share_one_arena_which_shrinks_after_an_outlier(held):
    first, second = with_scratch(2), with_scratch(3)
    large, before = np.ones(10**6, "float32"), held()
    assert first(large) == 10**6
    one = held() - before
    assert second(large) == 1.5 * 10**6
    assert 20 < one and held() - before < 1.1 * one + 4
    for _ in range(4):
        assert first(large[:10]) == 10
    assert held() - before < 5


def test_a_size_that_keeps_coming_back_is_kept():
    arena, blocks = Arena(), []
    for _ in range(4):
        call(arena, 20)
        for _ in range(20):
            call(arena, 1)
        blocks.append(arena._block)
    assert blocks[1] is blocks[3] and len(blocks[3]) >= 20 * MEGABYTE


def test_parts_never_overlap_and_a_freed_one_is_used_again():
    arena = Arena()
    for _ in range(2):  # Only the second time does all fit in the block.
        a, b, c = sorted(call(arena, 1, 1, 1))
        assert min(b - a, c - b) >= MEGABYTE
    first, _ = arena.take(MEGABYTE), arena.take(MEGABYTE)
    arena.give_back(first)
    assert arena.take(MEGABYTE // 2) == first
    assert arena.end_call() == 2 * MEGABYTE
