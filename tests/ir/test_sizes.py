"""The algebra of sizes, against plain integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from opweld.ir import sizes
from opweld.ir.sizes import Variable

N, M = sizes.symbol("n", least=2), sizes.symbol("m", least=1)
ROW, COLUMN = Variable("row", N).size, Variable("column", 16).size
FUNCTIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul)),
    (sizes.minimum, min),
    (sizes.maximum, max),
]


@st.composite
def expressions(draw):
    """Pairs of a size and its value, and the values of the unknowns."""
    n, m = draw(st.integers(2, 9)), draw(st.integers(1, 9))
    unknowns = [
        (N, n),
        (M, m),
        (ROW, draw(st.integers(0, n - 1))),
        (COLUMN, draw(st.integers(0, 15))),
    ]
    constants = [(k, k) for k in (1, 2, 3, 4, 16, 64)]
    divisors, pool = [*constants, (N, n), (N * M, n * m), (N + M, n + m)], unknowns + constants
    for _ in range(draw(st.integers(1, 6))):
        a, x = draw(st.sampled_from(pool[::-1]))
        if draw(st.booleans()):
            (b, y), function = (
                draw(st.sampled_from(divisors)),
                draw(st.sampled_from([operator.floordiv, operator.mod])),
            )
            pool.append((function(a, b), function(x, y)))
        else:
            (b, y), (ours, plain) = draw(st.sampled_from(pool)), draw(st.sampled_from(FUNCTIONS))
            pool.append((ours(a, b), plain(x, y)))
    return pool, {size.atoms[0]: value for size, value in unknowns}


@settings(max_examples=400, derandomize=True, deadline=None)
@given(expressions())
def test_values_and_proofs_agree_with_integers(case):
    pool, values = case
    last, value = pool[-1]
    assert sizes.evaluate(last, values) == sizes.substitute(last, values) == value
    low, high = sizes.bounds(last)
    assert low is None or sizes.evaluate(low, values) <= value
    assert high is None or sizes.evaluate(high, values) >= value
    for other, number in pool:
        assert not sizes.known_at_most(last, other) or value <= number
        assert not sizes.known_at_most(other, last) or number <= value


def test_splitting_an_index_and_flattening_it_cancels():
    position = Variable("position", N * M * 4).size
    assert sizes.flatten(sizes.unflatten(position, (N, M, 4)), (N, M, 4)) == position
    assert sizes.unflatten(ROW * 16 + COLUMN, (N, 16)) == (ROW, COLUMN)
    assert (ROW * 16 + COLUMN) // 64 == ROW // 4
    assert (2 * N + 3) // 2 == N + 1
