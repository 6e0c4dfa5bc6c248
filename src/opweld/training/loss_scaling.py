"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

import functools
import math
from collections.abc import Sequence

from opweld.ir.dtypes import FLOAT32, FLOAT64
from opweld.ir.graph import Type, Value
from opweld.ops.normalization import widen
from opweld.ops.pointwise import cast, maximum, where
from opweld.ops.reductions import reduce
from opweld.ops.views import broadcast_to, concat, narrow
from opweld.transforms.autodiff import backpropagate

# The scale, then the number of finite steps in a row at that scale, or -1 after a skipped step.
FIRST_STATE = (2.0**16, 0.0)
GROWTH_INTERVAL = 2000
# Within these, the scale and its inverse are normal float32 numbers, so it can always recover.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-126, 2.0**126


def was_skipped(state: Sequence[float]) -> bool:
    return state[1] < 0


class ScaledGradients:
    """The gradients of the sum of `loss`, computed at a scale and divided by it again.

    `state` is a new graph input, which the step overwrites with `next_state`. The step must keep
    its old weights and optimizer state unless `finite` holds.
    """

    def __init__(self, loss: Value, weights: Sequence[Value]) -> None:
        self.state = Value(Type((2,), FLOAT64), name="loss_scale")
        scale, streak = narrow(self.state, 0, 0, 1), narrow(self.state, 0, 1, 1)
        seed = broadcast_to(cast(scale[0], loss.dtype), loss.shape)
        inverse = cast(1 / scale[0], FLOAT32)
        scaled = backpropagate([(loss, seed)], weights)
        self.gradients = [None if g is None else widen(g) * inverse for g in scaled]

        tests = (reduce(abs(g) < math.inf, "min") for g in self.gradients if g is not None)
        self.finite = functools.reduce(Value.__and__, tests, cast(True, "bool"))
        streak = where(self.finite, maximum(streak, 0) + 1, -1)
        grows = streak >= GROWTH_INTERVAL
        moved = where(grows, scale * 2, where(self.finite, scale, scale / 2))
        in_range = (moved >= _LEAST_SCALE) & (moved <= _GREATEST_SCALE)
        self.next_state = concat([where(in_range, moved, scale), where(grows, 0, streak)])
