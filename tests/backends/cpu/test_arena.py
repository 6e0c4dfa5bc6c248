"""Scratch memory is shared between compiled graphs, and follows what calls need."""

import ctypes
import random
import tracemalloc
from array import array

import numpy as np
import pytest

import opweld
from opweld import Spec, ops
from opweld.backends.cpu import arena as native
from opweld.backends.cpu.arena import PART_WORDS, Arena, Arenas

MEGABYTE = 1 << 20


@pytest.fixture
def held():
    """Gives the megabytes that have been allocated since the test began."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0] / MEGABYTE
    tracemalloc.stop()


def with_scratch(scale):
    """It sorts, so it keeps a few times its argument."""
    graph = opweld.trace(
        lambda x: ops.sum(ops.sort(x * scale).values[::2]), Spec(("n",), "float32")
    )
    return opweld.build(graph)


def in_python(function, *arguments):
    kind = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
    return kind(function.address)(*arguments)


class Call:
    """Takes parts as a run does."""

    def __init__(self, arena):
        self.arena, self.parts = arena, {}

    def take(self, count):
        part = array("q", [0] * PART_WORDS)
        address = in_python(native.take, self.arena.address, part.buffer_info()[0], count)
        self.parts[address] = part
        return address

    def give_back(self, address):
        part = self.parts.pop(address)
        in_python(native.give_back, self.arena.address, part.buffer_info()[0])

    def end(self):
        return in_python(native.end_call, self.arena.address)


def call(arena, *counts):
    running = Call(arena)
    addresses = [running.take(count * MEGABYTE) for count in counts]
    running.end()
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
    running = Call(arena)
    first, _ = running.take(MEGABYTE), running.take(MEGABYTE)
    running.give_back(first)
    assert running.take(MEGABYTE // 2) == first
    assert running.end() == 2 * MEGABYTE


def test_parts_keep_their_contents_in_any_order_of_taking_and_freeing():
    arena, draw = Arena(), random.Random(0)
    for _ in range(40):
        running, live, most = Call(arena), {}, draw.choice([4, 50, 3000])
        for mark in range(30):
            if live and draw.random() < 0.4:
                running.give_back(address := draw.choice(list(live)))
                del live[address]
            else:
                address = running.take(count := 64 * draw.randrange(1, most))
                ctypes.memset(address, mark, count)
                live[address] = bytes([mark]) * count
            assert all(ctypes.string_at(at, len(x)) == x for at, x in live.items())
        assert running.end() >= sum(map(len, live.values())) and not arena._extra


def test_calls_at_the_same_time_get_an_arena_each():
    arenas = Arenas()
    first, second = (in_python(native.begin_call, arenas.address) for _ in range(2))
    in_python(native.end_call, first)
    assert first != second and in_python(native.begin_call, arenas.address) == first
