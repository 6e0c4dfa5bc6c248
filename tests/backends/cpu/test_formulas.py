import itertools
from array import array

import pytest

from opweld.backends.cpu.calling import short_function
from opweld.backends.cpu.formulas import Formulas, evaluator_address, packed
from opweld.backends.cpu.frame import FrameLayout
from opweld.ir import sizes

A, B = sizes.symbol("a"), sizes.symbol("b", least=1)


def compute(write, a, b):
    layout = FrameLayout()
    given = [layout.word(x.atoms[0]) for x in (A, B)]
    formulas = Formulas(layout)
    wanted = write(formulas)
    frame = array("q", [0] * layout.length)
    frame[given[0]], frame[given[1]] = a, b
    rows = packed(formulas.rows)
    short_function(evaluator_address())(rows.buffer_info()[0], frame.buffer_info()[0])
    return [frame[word] for word in wanted]


def test_formulas_give_what_python_does():
    cases = 0, 7, A, (A - 9) // B, sizes.minimum(A * A - 3, B), sizes.maximum(A % B, 2) * -5 + B
    for a, b in itertools.product((0, 1, 8, 1000), (1, 2, 7)):
        expected = [sizes.evaluate(x, {A.atoms[0]: a, B.atoms[0]: b}) for x in cases]
        assert compute(lambda formulas: list(map(formulas.size, cases)), a, b) == expected


def test_blocks_start_on_lines_and_large_ones_apart_in_a_page():
    offsets = compute(lambda formulas: formulas.offsets([A, B, B, 0]), 65, 8192)
    assert offsets == [0, 128, 128 + 8192 + 320, *[128 + 2 * (8192 + 320)] * 2]


def test_a_size_never_wraps_round():
    with pytest.raises(MemoryError):
        compute(lambda formulas: [formulas.size(A * B)], 2**32, 2**32)
