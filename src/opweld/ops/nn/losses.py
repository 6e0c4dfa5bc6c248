"""Loss functions, with PyTorch's arguments. Halves are computed in float32."""

from dataclasses import dataclass

import numpy as np

from opweld.errors import IndexOutOfRange, InvalidArgument
from opweld.ir import sizes
from opweld.ir.dtypes import FLOATS, INT32, INT64, INTEGERS, DType
from opweld.ir.graph import Node, Op, Type, Value, reject
from opweld.ir.sizes import Size
from opweld.ops.math.activations import log_sigmoid, sigmoid
from opweld.ops.math.arithmetic import square
from opweld.ops.math.formulas import as_floats, formula
from opweld.ops.math.statistics import Pick, positions
from opweld.ops.nn.softmaxes import LogSoftmax, Softmax, log_softmax
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.indexing import Take
from opweld.ops.primitives.pointwise import (
    cast,
    equal,
    log,
    log1p,
    maximum,
    not_equal,
    where,
    widen,
)
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import broadcast_to, expand_dims, replace_axis, reshape, squeeze


@dataclass(frozen=True)
class CrossEntropy(Op):
    """Minus the log-softmax along `axis` at a trusted label, which has size 1 there."""

    axis: int
    name = "cross_entropy"

    def infer(self, logits: Type, labels: Type) -> Type:
        return Take(self.axis).infer(logits, labels)

    def reference(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return -np.take_along_axis(LogSoftmax(self.axis).reference(logits), labels, self.axis)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        logits, labels = node.inputs
        chances = Softmax(self.axis)(logits)
        labelled = equal(positions(logits, self.axis), labels)
        return [grad * where(labelled, chances - 1, chances), None]

    def decompose(self, logits: Value, labels: Value) -> Value:
        return -Pick(self.axis)(LogSoftmax(self.axis)(logits), labels)


def reduce_loss(losses: Value, reduction: str, dtype: DType, count: Size | None = None) -> Value:
    """Applies `none`, `sum` or `mean`. The mean is over `count`, by default over all elements."""
    if reduction not in ("none", "sum", "mean"):
        reject("a loss", 'a reduction of "none", "sum" or "mean"', repr(reduction))
    if reduction != "none":
        count = sizes.product(losses.shape) if count is None else count
        losses = reduce(losses, "sum")
        losses = losses / count if reduction == "mean" else losses
    return cast(losses, dtype)


def mse_loss(x: Value, target: Value, *, reduction: str = "mean") -> Value:
    x, target = as_floats("mse_loss", x, target)
    return reduce_loss(square(widen(x) - widen(target)), reduction, x.dtype)


def l1_loss(x: Value, target: Value, *, reduction: str = "mean") -> Value:
    x, target = as_floats("l1_loss", x, target)
    return reduce_loss(abs(widen(x) - widen(target)), reduction, x.dtype)


def huber_loss(
    x: Value, target: Value, *, reduction: str = "mean", delta: float = 1.0, scale: float = 1.0
) -> Value:
    """Quadratic up to a distance of `delta` and linear beyond, times `scale`."""
    x, target = as_floats("huber_loss", x, target)
    gap = widen(x) - widen(target)
    near = abs(gap) < delta
    far = (abs(gap) - 0.5 * delta) * (delta * scale)
    losses = where(near, square(where(near, gap, 0)) * (0.5 * scale), far)
    return reduce_loss(losses, reduction, x.dtype)


_binary_entropy = formula(
    "binary_cross_entropy",
    lambda p, t: (t - 1) * np.maximum(np.log1p(-p), -100) - t * np.maximum(np.log(p), -100),
    lambda p, t: (t - 1) * maximum(log1p(-p), -100) - t * maximum(log(p), -100),
    lambda g, y, p, t: [g * (p - t) / maximum((1 - p) * p, 1e-12), g * (log1p(-p) - log(p))],
    inputs=2,
)
_logit_entropy = formula(
    "binary_cross_entropy_with_logits",
    lambda x, t: (1 - t) * x + np.logaddexp(0, -x),
    lambda x, t: (1 - t) * x - log_sigmoid(x),
    lambda g, y, x, t: [g * (sigmoid(x) - t), -g * x],
    inputs=2,
)


def binary_cross_entropy(
    chances: Value, target: Value, weight: Value | None = None, *, reduction: str = "mean"
) -> Value:
    """Logarithms are cut off at -100. A chance or a target outside [0, 1] fails the call."""
    chances, target = as_floats("binary_cross_entropy", chances, target)
    valid = (chances >= 0) & (chances <= 1) & (target >= 0) & (target <= 1)
    message = "binary_cross_entropy needs values in [0, 1], got another at position {position}"
    passed = check(cast(valid, INT32), valid, InvalidArgument, message) > 0
    losses = where(passed, _binary_entropy(widen(chances), widen(target)), 0)
    return reduce_loss(losses if weight is None else losses * weight, reduction, chances.dtype)


def binary_cross_entropy_with_logits(
    logits: Value,
    target: Value,
    weight: Value | None = None,
    pos_weight: Value | None = None,
    *,
    reduction: str = "mean",
) -> Value:
    logits, target = as_floats("binary_cross_entropy_with_logits", logits, target)
    losses = _logit_entropy(widen(logits), widen(target))
    if pos_weight is not None:
        losses = losses - (widen(pos_weight) - 1) * target * log_sigmoid(widen(logits))
    return reduce_loss(losses if weight is None else losses * weight, reduction, logits.dtype)


class _Labels:
    """Checked class numbers. Each tensor here has the scores' rank, and size 1 along `axis`."""

    def __init__(
        self, op: str, scores: Value, labels: Value, weight: Value | None, ignore_index: Size
    ) -> None:
        self.axis, self.dtype = _class_axis(op, scores, weight), widen(scores).dtype
        wanted = scores.shape[: self.axis] + scores.shape[self.axis + 1 :]
        if scores.ndim == 1 and labels.shape == (1,):
            labels = squeeze(labels, [0])
        if labels.dtype not in INTEGERS or labels.shape != wanted:
            reject(op, f"integer labels of shape {wanted}", labels.type)
        classes, labels = scores.shape[self.axis], expand_dims(cast(labels, INT64), self.axis)
        self.counted = not_equal(labels, ignore_index)
        labels = where(self.counted, labels, 0)
        message = f"{op} needs labels in [0, {{bound}}), got {{value}} at position {{position}}"
        valid = (labels >= 0) & (labels < classes)
        self.index = check(labels, valid, IndexOutOfRange, message, classes)
        self.weight = None
        if weight is not None:
            lines = broadcast_to(_along_classes(weight, scores, self.axis), scores.shape)
            self.weight = Take(self.axis)(lines, self.index)

    def weigh(self, losses: Value) -> Value:
        return losses if self.weight is None else losses * self.weight

    def reduce(self, losses: Value, reduction: str, dtype: DType) -> Value:
        """Leaves out ignored labels. The mean is over the weights of the others."""
        losses = squeeze(where(self.counted, losses, 0), [self.axis])
        if reduction != "mean":
            return reduce_loss(losses, reduction, dtype)
        shares = self.weigh(cast(self.counted, self.dtype))
        return cast(reduce(losses, "sum") / reduce(shares, "sum"), dtype)


def _class_axis(op: str, scores: Value, weight: Value | None) -> int:
    if scores.dtype not in FLOATS or not scores.ndim:
        reject(op, "floating scores with at least one axis", scores.type)
    axis = min(1, scores.ndim - 1)
    if weight is not None and weight.shape != (scores.shape[axis],):
        reject(op, f"one weight for each of {scores.shape[axis]} classes", weight.type)
    return axis


def _along_classes(weight: Value, scores: Value, axis: int) -> Value:
    return reshape(widen(weight), replace_axis((1,) * scores.ndim, axis, scores.shape[axis]))


def nll_loss(
    log_chances: Value,
    labels: Value,
    weight: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: Size = -100,
) -> Value:
    """Classes lie along axis 1, or along the only axis."""
    target = _Labels("nll_loss", log_chances, labels, weight, ignore_index)
    losses = -widen(Pick(target.axis)(log_chances, target.index))
    return target.reduce(target.weigh(losses), reduction, log_chances.dtype)


def cross_entropy(
    logits: Value,
    target: Value,
    weight: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: Size = -100,
    label_smoothing: float = 0.0,
) -> Value:
    """`target` holds class numbers, or a probability for each class."""
    op = "cross_entropy"
    if not 0 <= label_smoothing <= 1:
        reject(op, "label_smoothing in [0, 1]", label_smoothing)
    axis = _class_axis(op, logits, weight)
    classes, surprise = logits.shape[axis], -log_softmax(widen(logits), axis)
    if weight is not None:
        surprise = surprise * _along_classes(weight, logits, axis)
    if target.dtype in FLOATS:
        if target.shape != logits.shape:
            reject(op, f"probabilities of shape {logits.shape}", target.type)
        chances = widen(target)
        if label_smoothing:
            chances = (
                chances * (1 - label_smoothing) + cast(label_smoothing, chances.dtype) / classes
            )
        dtype = as_floats(op, logits, target)[0].dtype
        return reduce_loss(reduce(surprise * chances, "sum", axis), reduction, dtype)
    labels = _Labels(op, logits, target, weight, ignore_index)
    losses = labels.weigh(CrossEntropy(axis)(widen(logits), labels.index))
    if label_smoothing:
        uniform = reduce(surprise, "sum", axis, keepdims=True) / classes
        losses = losses * (1 - label_smoothing) + uniform * label_smoothing
    return labels.reduce(losses, reduction, logits.dtype)
