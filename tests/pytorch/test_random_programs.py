"""Random programs give PyTorch's results, gradients and changes to their arguments.

For a longer search: `RANDOM_PROGRAMS=2000 pytest tests/pytorch/test_random_programs.py --hypothesis-seed=1`
"""

import os

import torch
from eager import STRICT
from hypothesis import HealthCheck, Phase, given, settings
from random_programs import programs

import opweld

LONG = int(os.environ.get("RANDOM_PROGRAMS", "0"))


def assert_matches(program, grow=0, compiled=None):
    function = program.function()
    compiled = compiled or opweld.compile(function, options=STRICT)
    actual, expected = program.observe(compiled, grow), program.observe(function, grow)
    text = str(program)
    has_halves = "float16" in text
    for got, wanted in zip(actual, expected, strict=True):
        for x, y in zip(got, wanted, strict=True):
            tolerance = (0.03 if has_halves else 1e-4) * y.is_floating_point()
            scale = max([1.0, *y.double().nan_to_num(0, 0, 0).abs().flatten().tolist()])
            torch.testing.assert_close(x, y, rtol=0, atol=tolerance * scale, equal_nan=True)
    return compiled


@settings(
    max_examples=LONG or 15,
    # Shrinking compiles hundreds of programs.
    phases=list(Phase) if LONG else [Phase.generate],
    derandomize=not LONG,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs())
def test_a_random_program_matches_pytorch(program):
    compiled = assert_matches(program)
    if program.grows:  # The second call makes the sizes symbolic.
        assert_matches(program, 1, compiled)
