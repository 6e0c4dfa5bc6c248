"""A native function gives what the same Python gives."""

import ast
import itertools
from array import array

import pytest

from opweld.backends.cpu.calling import short_function
from opweld.backends.cpu.native import WORD, increment_int32, int32, native
from opweld.errors import InternalError

LIMIT = 5


@native
def mixed(a, b, c):
    """Most kinds of expression."""
    a, b = b, a
    total = (a and b) + 10 * (a or b or c) + 100 * (not c) + (max(a, c) if b < 0 else -a * b)
    while (c := c - 1) > -LIMIT:
        if c & 1 and a != c:
            total += c ^ b
        elif c >= a or c == b:
            total -= (c | a) >> 1
        elif c <= -4:
            return total + 1000
    return total


@native
def doubled(x):
    return 2 * x


@native
def follow(words):
    """Through an address, and a function's address, in memory."""
    words[2] = doubled
    words[0][1] += words[2](words[0][-1])
    increment_int32(words + WORD)
    return int32(words[1])


def test_arithmetic_and_control_are_pythons():
    scope = {"LIMIT": LIMIT}
    exec(compile(ast.Module([mixed.tree()], []), __file__, "exec"), scope)  # noqa: S102
    compiled = short_function(mixed.address)
    for arguments in itertools.product(range(-4, 5), repeat=3):
        assert compiled(*arguments) == scope["mixed"](*arguments)


def test_words_are_read_and_written():
    data = array("q", [3, 0, 10])
    words = array("q", [data.buffer_info()[0] + WORD, (7 << 32) + 0xFFFFFFFE, 0])
    assert short_function(follow.address)(words.buffer_info()[0]) == -1
    assert list(data) == [3, 0, 16] and words[1] == (7 << 32) + 0xFFFFFFFF


def test_other_python_is_refused(tmp_path):
    (file := tmp_path / "other.py").write_text("@native\ndef halved(x):\n    return x / 2\n")
    exec(compile(file.read_text(), str(file), "exec"), scope := {"native": native})  # noqa: S102
    with pytest.raises(InternalError, match="cannot hold x / 2"):
        _ = scope["halved"].address
