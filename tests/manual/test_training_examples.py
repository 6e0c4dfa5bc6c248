"""The examples on real data end with checks of their own."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["lasso", "group_lasso"])
def test_an_example_meets_its_own_checks_and_compiles_once(name):
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"))["step"].report().compilations == 1
