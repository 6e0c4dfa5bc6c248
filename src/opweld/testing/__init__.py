"""Checks for ops: ours, and those made with `define_op`. A failed check raises AssertionError.

Each takes a function of values and the arrays to try it on. `opweld.testing.strategies` draws
such arrays for Hypothesis.
"""

from opweld.testing.checks import (
    check_decomposition,
    check_devices,
    check_golden,
    check_reference,
    devices,
)
from opweld.testing.comparison import TOLERANCES, assert_close
from opweld.testing.finite_differences import check_gradients

__all__ = [
    "TOLERANCES",
    "assert_close",
    "check_decomposition",
    "check_devices",
    "check_golden",
    "check_gradients",
    "check_reference",
    "devices",
]
