"""The op table. Each module here lists `ROWS` for one family of ops; `test_ops.py` runs them."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Row:
    """`function` takes a value for each of `inputs`, whose floats are float64.

    `reference` is an independent NumPy version; by default each op's own reference stands in.
    `order` is how many times it is differentiated against finite differences. Use 0 where there is
    no true gradient to find, or where an output's size depends on data.
    `dtypes` lists the float types in which it is compiled.
    """

    name: str
    function: Callable
    inputs: tuple
    reference: Callable | None = None
    order: int = 1
    dtypes: tuple = ("float64", "float32")


def floats(*shape, low=-2.0, high=2.0, seed=0):
    """Reproducible float64 numbers. Give arrays of one shape different seeds."""
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape))


def integers(*shape, low=0, high=5, seed=0):
    """Reproducible int64 numbers in [low, high)."""
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape))


def all_rows():
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return [row for name in names for row in importlib.import_module(f"op_table.{name}").ROWS]


def inputs_in(row, dtype):
    return [x.astype(dtype) if x.dtype == np.float64 else x for x in map(np.asarray, row.inputs)]
