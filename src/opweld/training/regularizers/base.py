"""What all regularizers share: two phases, and strengths that are run-time values."""

import copy
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np

from opweld.ir.dtypes import FLOATS, INT64, DType
from opweld.ir.graph import Value, reject
from opweld.ops.control.penalties import Penalty
from opweld.ops.indexing.row_sparse import distinct, put_rows
from opweld.ops.indexing.subscripts import flatten
from opweld.ops.primitives.indexing import check_index, take_slices
from opweld.ops.primitives.pointwise import Operand, as_value, cast, stop_gradient, widen

Strength = Any  # a number, or a scalar value in a graph


class Progress(NamedTuple):
    """`step` is an int64 scalar that is 1 on the first step. `lr` is the learning rate."""

    step: Value
    lr: Value


class Regularizer:
    """A subclass defines `on_loss`, `after_optimizer` or both, with `opweld.ops`.

    `strengths` names the attributes that may change between steps without a compilation. Inside
    the two methods they are scalar values. The penalty of a `proximal` regularizer is reported
    but not differentiated, because its `after_optimizer` does the work.
    """

    strengths: ClassVar[tuple[str, ...]] = ()
    proximal = False

    def on_loss(self, weight: Value, progress: Progress) -> Value | None:
        """The scalar penalty. A half-precision weight arrives as float32."""
        return None

    def after_optimizer(self, weight: Value, progress: Progress) -> Value | None:
        """The new weight. Under a sparse gradient, `weight` holds only the rows touched."""
        return None

    def validate(self) -> None:
        """Raises unless the attributes make sense. It runs again whenever one has changed."""
        for name in self.strengths:
            if not 0 <= self._number(name) < math.inf:
                self._reject(name, "finite and at least 0")

    def penalty(
        self, weight: Operand, rows: Operand | None = None, *, step: Operand = 1, lr: Operand = 1.0
    ) -> Value | None:
        """The penalty of `weight`, or of its listed `rows`, each once. None if there is none."""
        part, _ = self._select(weight, rows)
        found = self._in_dtype(part.dtype).on_loss(part, _progress(step, lr, part.dtype))
        if found is None:
            return None
        if not isinstance(found, Value) or found.shape or found.dtype not in FLOATS:
            reject(f"{type(self).__name__}.on_loss", "to return a floating scalar", repr(found))
        kind = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()
        marked = Penalty(kind)(cast(found, part.dtype))
        return stop_gradient(marked) if self.proximal else marked

    def constrain(
        self, weight: Operand, rows: Operand | None = None, *, step: Operand = 1, lr: Operand = 1.0
    ) -> Value | None:
        """`weight` with the constraint applied to it, or once to each of its listed `rows`.

        None if there is no constraint.
        """
        weight = as_value(weight)
        part, ids = self._select(weight, rows)
        new = self._in_dtype(part.dtype).after_optimizer(part, _progress(step, lr, part.dtype))
        if new is None:
            return None
        if not isinstance(new, Value) or new.shape != part.shape:
            reject(f"{type(self).__name__}.after_optimizer", f"to return a {part.type}", repr(new))
        new = cast(new, weight.dtype)
        return new if ids is None else put_rows(weight, ids, new)

    def __init_subclass__(cls) -> None:
        for caller, hook in (("penalty", "on_loss"), ("constrain", "after_optimizer")):
            if caller in vars(cls):
                reject(cls.__name__, f"to define {hook}, which {caller} calls", f"its own {caller}")

    def __post_init__(self) -> None:
        self.validate()

    def _select(self, weight: Operand, rows: Operand | None) -> tuple[Value, Value | None]:
        weight, name = as_value(weight), type(self).__name__
        if weight.dtype not in FLOATS or (rows is not None and not weight.ndim):
            reject(name, "a floating weight" + " with rows" * (rows is not None), weight.type)
        if rows is None:
            return widen(weight), None
        count = weight.shape[0]
        ids = distinct(flatten(check_index(name, _as_ids(rows), count)), count)
        return widen(take_slices(weight, ids, 0)), ids

    def _in_dtype(self, dtype: DType) -> Self:
        return with_strengths(self, {n: cast(x, dtype) for n, x in strengths_of(self).items()})

    def _number(self, name: str, unknown: float = 1.0) -> float:
        """An attribute as a float. A value in a graph cannot be checked, and gives `unknown`."""
        given = getattr(self, name, None)
        if isinstance(given, Value) and name in self.strengths and not given.shape:
            return unknown
        if not isinstance(given, numbers.Real):
            self._reject(name, "a number")
        return float(given)

    def _reject(self, name: str, needed: str) -> NoReturn:
        reject(type(self).__name__, f"{name} to be {needed}", repr(getattr(self, name, None)))


def strengths_of(regularizer: Regularizer) -> dict[str, Strength]:
    """The strengths by name, leaving out those that are None."""
    found = {name: getattr(regularizer, name) for name in regularizer.strengths}
    return {name: given for name, given in found.items() if given is not None}


def with_strengths(regularizer: Any, strengths: Mapping[str, Value]) -> Any:
    """A copy that reads its strengths from a graph."""
    bound = copy.copy(regularizer)
    vars(bound).update(strengths)
    return bound


def as_regularizers(owner: str, given: Any) -> tuple[Regularizer, ...]:
    """None, one regularizer or a list of them, as a tuple."""
    listed = () if given is None else given if isinstance(given, list | tuple) else (given,)
    for item in listed:
        if not isinstance(item, Regularizer):
            reject(owner, "a regularizer or a list of them", repr(item))
        kind = type(item)
        if all(getattr(kind, x) is getattr(Regularizer, x) for x in ("on_loss", "after_optimizer")):
            reject(kind.__name__, "to define on_loss or after_optimizer", "neither")
        item.validate()
    return tuple(listed)


def _progress(step: Operand, lr: Operand, dtype: DType) -> Progress:
    return Progress(cast(step, INT64), cast(lr, dtype))


def _as_ids(rows: Any) -> Value:
    if isinstance(rows, list | tuple | range):
        return as_value(np.asarray(rows, dtype=None if rows else INT64))
    return as_value(rows)
