"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero.

Its state is the scale, then the number of finite steps in a row at that scale, or -1 after a
skipped step.
"""

import functools
import math
from collections.abc import Iterable, Sequence

from opweld.ir.graph import Value
from opweld.ops.primitives.pointwise import cast, maximum, where
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import broadcast_to, concat, narrow
from opweld.transforms.autodiff.backpropagation import backpropagate

FIRST_STATE = (2.0**16, 0.0)
GROWTH_INTERVAL = 2000
# Within these, the scale and its inverse are normal float32 numbers, so it can always recover.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-126, 2.0**126


def was_skipped(state: Sequence[float]) -> bool:
    return state[1] < 0


def scaled_gradients(loss: Value, weights: Sequence[Value], state: Value) -> list[Value | None]:
    """The gradients of the sum of `loss`, times the scale."""
    seed = broadcast_to(cast(state[0], loss.dtype), loss.shape)
    return backpropagate([(loss, seed)], weights, with_slopes=True)


def all_finite(gradients: Iterable[Value]) -> Value:
    """Unless this holds, the step must keep its old weights and optimizer state."""
    tests = (reduce(abs(grad) < math.inf, "min") for grad in gradients)
    return functools.reduce(Value.__and__, tests, cast(True, "bool"))


def next_state(state: Value, finite: Value) -> Value:
    scale, streak = narrow(state, 0, 0, 1), narrow(state, 0, 1, 1)
    streak = where(finite, maximum(streak, 0) + 1, -1)
    grows = streak >= GROWTH_INTERVAL
    moved = where(grows, scale * 2, where(finite, scale, scale / 2))
    in_range = (moved >= _LEAST_SCALE) & (moved <= _GREATEST_SCALE)
    return concat([where(in_range, moved, scale), where(grows, 0, streak)])
