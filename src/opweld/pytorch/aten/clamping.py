"""Ops that choose between a value and a bound.

Releases of PyTorch differ in who gets the gradient at a tie, and in what a bound outside an integer
type means. So the installed one is asked.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Value
from opweld.ops.math.arithmetic import clamp, isnan
from opweld.ops.primitives.pointwise import equal, maximum, minimum, stop_gradient, where
from opweld.pytorch import private
from opweld.pytorch.aten.pointwise import in_result_dtype
from opweld.pytorch.aten.table import lowers


@functools.cache
def _wins_ties(function: Callable[..., Any], has_tensor_bound: bool) -> bool:
    """Whether the first operand gets the whole gradient."""
    with private.real_tensors(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        return bool(
            torch.autograd.grad(function(x, x.detach() if has_tensor_bound else 0), x)[0] == 1
        )


def _in_range(x: Value, bound: Any, side: int) -> Any:
    """`side` is 0 for a lower bound. One that does not fit wraps, is dropped or raises."""
    ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    if not isinstance(bound, int) or ends[0] <= bound <= ends[1]:
        return bound
    with private.real_tensors():
        extremes = torch.from_numpy(np.array(ends, x.dtype))
        return int((extremes.clamp_max if side else extremes.clamp_min)(bound)[side])


def _to_numbers(x: Value, low: Any = None, high: Any = None) -> Value:
    if x.dtype.kind in "iu":
        return clamp(x, _in_range(x, low, 0), _in_range(x, high, 1))
    y = clamp(x, low, high)
    if x.dtype not in FLOATS or _wins_ties(torch.clamp_min, False):
        return y
    ties = [equal(x, bound) for bound in (low, high) if bound is not None]
    return where(ties[0] | ties[-1], stop_gradient(y), y)


def _to_tensors(x: Value, low: Any = None, high: Any = None) -> Value:
    y = clamp(x, low, high)
    if x.dtype not in FLOATS or _wins_ties(torch.clamp_min, True):
        return y
    if low is None or high is None:
        return maximum(x, low) if high is None else minimum(x, high)
    is_shut = (x < low) & equal(low, high)
    return where(low < high, minimum(maximum(x, low), high), where(is_shut, low, y))


def _ignoring_nan(a: Value, b: Value, is_greatest: bool) -> Value:
    y = where(((a >= b) if is_greatest else (a <= b)) | isnan(b), a, b)
    if a.dtype not in FLOATS or _wins_ties(torch.fmax, True):
        return y
    return where(equal(a, b), maximum(a, b), y)


def _register(overload: str, function: Callable[..., Value]) -> None:
    lowers(f"clamp.{overload}", f"clamp_min.{overload}")(in_result_dtype(function))
    lowers(f"clamp_max.{overload}")(in_result_dtype(lambda x, high: function(x, None, high)))


_register("default", _to_numbers)
_register("Tensor", _to_tensors)
lowers("fmax")(in_result_dtype(functools.partial(_ignoring_nan, is_greatest=True)))
lowers("fmin")(in_result_dtype(functools.partial(_ignoring_nan, is_greatest=False)))
