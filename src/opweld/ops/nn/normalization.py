"""The ops behind every norm: normalise over some axes, then scale and shift.

Statistics keep the rank of `x` and are float32 for halves. A weight and a bias have one shape,
which broadcasts to that of `x`. The functions that users call are in `norms`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.ir import sizes
from opweld.ir.graph import Node, Op, Value
from opweld.ir.sizes import Shape, Size
from opweld.ops.primitives.pointwise import cast, sqrt, widen
from opweld.ops.primitives.reductions import first_element, reduce
from opweld.ops.primitives.sources import zeros_like
from opweld.ops.primitives.views import reshape

# The one norm that divides by the root mean square, and subtracts nothing.
_UNCENTRED = "rms_norm"


@dataclass(frozen=True)
class Normalize(Op):
    """From `x` and the weight and bias it has, to the output, mean, variance and 1 / std."""

    norm: str
    axes: tuple[int, ...]
    eps: float
    has_weight: bool
    has_bias: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.norm

    def reference(self, x: np.ndarray, *affine: np.ndarray) -> tuple[np.ndarray, ...]:
        x = x.astype(np.float64)
        count = math.prod(x.shape[axis] for axis in self.axes)
        first = x[tuple(slice(1 if a in self.axes else None) for a in range(x.ndim))]
        first = first.sum(self.axes, keepdims=True)
        mean = first + (x - first).sum(self.axes, keepdims=True) / count
        if self.norm == _UNCENTRED:
            mean = np.zeros_like(mean)
        variance = np.square(x - mean).sum(self.axes, keepdims=True) / count
        inverse_std = 1 / np.sqrt(variance + self.eps)
        output = _affine(self, (x - mean) * inverse_std, [a.astype(np.float64) for a in affine])
        return output, mean, variance, inverse_std

    def decompose(self, x: Value, *affine: Value) -> tuple[Value, ...]:
        wide = widen(x)
        if self.norm == _UNCENTRED:
            variance = _sum(wide * wide, self.axes) / count_along(x, self.axes)
            mean = zeros_like(variance)
        else:
            # A group's channels are summed last, so that in either layout they can fill vectors.
            kept = [axis for axis in range(x.ndim) if axis not in self.axes]
            late = [kept[-1] + 1] if self.norm == "group_norm" else []
            mean, variance = moments(wide, self.axes, late)
        inverse_std = 1 / sqrt(variance + self.eps)
        normalised = _centre(self.norm, wide, mean) * inverse_std
        output = _affine(self, normalised, [cast(a, wide.dtype) for a in affine])
        return cast(output, x.dtype), mean, variance, inverse_std

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        (x, *affine), (_, mean, _, inverse_std) = node.inputs, node.outputs
        to_output, to_mean, to_variance, to_inverse_std = grads
        terms: list[Value] = []
        to_affine: list[Value | None] = [None] * len(affine)
        if to_output is not None:
            backward = NormalizeGradient(self.norm, self.axes, affine[0].shape if affine else ())
            weight = affine[: self.has_weight]
            to_x, to_weight, to_bias = backward(to_output, x, mean, inverse_std, *weight)
            terms.append(to_x)
            present = [to_weight] * self.has_weight + [to_bias] * self.has_bias
            to_affine = [cast(g, a.dtype) for g, a in zip(present, affine, strict=True)]
        count, centred = count_along(x, self.axes), _centre(self.norm, widen(x), mean)
        if to_mean is not None and self.norm != _UNCENTRED:
            terms.append(to_mean / count + zeros_like(centred))
        if to_variance is not None:
            terms.append(2 * to_variance / count * centred)
        if to_inverse_std is not None:
            slope = to_inverse_std * inverse_std * inverse_std / count
            terms.append(-slope * (centred * inverse_std))
        return [cast(sum(terms[1:], terms[0]), x.dtype) if terms else None, *to_affine]


@dataclass(frozen=True)
class NormalizeGradient(Op):
    """From the output's gradient, `x`, its mean and 1 / std, and an optional weight, to the
    gradients of `x`, the weight and the bias, all in the dtype of the statistics."""

    norm: str
    axes: tuple[int, ...]
    weight_shape: Shape

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.norm}_grad"

    def reference(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        grad, x, mean, inverse_std, *weight = (a.astype(np.float64) for a in arrays)
        count = math.prod(x.shape[axis] for axis in self.axes)
        normalised = (x - mean) * inverse_std
        scaled = grad * weight[0] if weight else grad
        to_x = scaled - normalised * (scaled * normalised).sum(self.axes, keepdims=True) / count
        if self.norm != _UNCENTRED:
            to_x -= scaled.sum(self.axes, keepdims=True) / count
        shared, shape = tuple(self._shared_axes(x.ndim)), self.weight_shape
        to_affine = [g.sum(shared).reshape(shape) for g in (grad * normalised, grad)]  # type: ignore[arg-type]
        return to_x * inverse_std, *to_affine

    def decompose(
        self, grad: Value, x: Value, mean: Value, inverse_std: Value, weight: Value | None = None
    ) -> tuple[Value, ...]:
        grad, count = widen(grad), count_along(x, self.axes)
        normalised = _centre(self.norm, widen(x), mean) * inverse_std

        def weighted(value: Value) -> Value:
            return value if weight is None else value * cast(weight, grad.dtype)

        # Axes along which the weight is constant are summed once, for all three gradients.
        shared = self._shared_axes(x.ndim)
        early = [axis for axis in self.axes if axis in shared]
        late = [axis for axis in self.axes if axis not in shared]
        total, aligned = _sum(grad, early), _sum(grad * normalised, early)
        if late:
            to_x = weighted(grad)
            total_share = _sum(weighted(total), late) / count
            along = weighted(aligned) if early else to_x * normalised
            aligned_share, factor = _sum(along, late) / count, inverse_std
        else:
            to_x, total_share, aligned_share = grad, total / count, aligned / count
            factor = weighted(inverse_std)
        to_x = (_centre(self.norm, to_x, total_share) - normalised * aligned_share) * factor
        rest = [axis for axis in shared if axis not in early]
        return to_x, *(reshape(_sum(g, rest), self.weight_shape) for g in (aligned, total))

    def _shared_axes(self, ndim: int) -> list[int]:
        """The axes of `x` along which one weight serves every element."""
        padded = (1,) * (ndim - len(self.weight_shape)) + self.weight_shape
        return [axis for axis, size in enumerate(padded) if size == 1]


@dataclass(frozen=True)
class NormalizeByStatistics(Op):
    """From `x`, a given mean and 1 / std, and the weight and bias it has, to the output."""

    norm: str
    has_weight: bool
    has_bias: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.norm

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, mean, inverse_std, *affine = (a.astype(np.float64) for a in arrays)
        return _affine(self, (x - mean) * inverse_std, affine)

    def decompose(self, x: Value, mean: Value, inverse_std: Value, *affine: Value) -> Value:
        normalised = (widen(x) - mean) * inverse_std
        return cast(_affine(self, normalised, [cast(a, mean.dtype) for a in affine]), x.dtype)


def count_along(x: Value, axes: Sequence[int]) -> Size:
    return sizes.product(x.shape[axis] for axis in axes)


def moments(x: Value, axes: Sequence[int], late: Sequence[int] = ()) -> tuple[Value, Value]:
    """The mean and the biased variance, with the reduced axes kept. `late` ones go last."""
    first = first_element(x, axes)
    distance, count = x - first, count_along(x, axes)
    early = [axis for axis in axes if axis not in late] or axes
    total, deviation = _sum(distance, early), reduce(distance, "deviation", early, keepdims=True)
    if rest := [axis for axis in axes if axis not in early]:
        between = reduce(total, "deviation", rest, keepdims=True) / count_along(x, early)
        total, deviation = _sum(total, rest), _sum(deviation, rest) + between
    return first + total / count, deviation / count


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return reduce(x, "sum", axes, keepdims=True)


def _centre(norm: str, x: Value, mean: Value) -> Value:
    return x if norm == _UNCENTRED else x - mean


def _affine(op: Normalize | NormalizeByStatistics, normalised: Any, affine: Sequence[Any]) -> Any:
    scaled = normalised * affine[0] if op.has_weight else normalised
    return scaled + affine[-1] if op.has_bias else scaled
