"""Convolution as matrix products over windows, which are views: no im2col is ever stored."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Node, Type, Value, reject
from opweld.ir.sizes import Shape, Size
from opweld.ops.nn.sliding import (
    PerAxis,
    Sliding,
    channels_first,
    channels_last,
    fixed,
    per_axis,
    slide,
)
from opweld.ops.primitives.pointwise import Operand, as_value, cast, result_dtype
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS, Matmul
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import as_rows, expand_dims, reshape, swap_axes, transpose

Role = Literal["input", "weight", "output"]
_ROLES: tuple[Role, ...] = ("input", "weight", "output")
_NAMES = {"input": "conv_transpose", "weight": "conv_weight_grad", "output": "conv"}


@dataclass(frozen=True)
class Convolution(Sliding):
    """Gives the `result` among these three tensors, from the other two in this order:

        input   [batch, *image, channels]
        weight  [*kernel, channels / groups, features]
        output  [batch, *positions, features]

    Each of the three ops is a derivative of `sum(conv(input, weight) * output)`, so the gradients
    of any one are the other two.
    """

    groups: Size
    result: Role
    memory_share: float | None = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return _NAMES[self.result]

    @property
    def given(self) -> list[Role]:
        return [role for role in _ROLES if role != self.result]

    def infer(self, first: Type, second: Type) -> Type:
        shapes = dict(zip(self.given, (first.shape, second.shape), strict=True))
        if all(len(shape) == self.rank + 2 for shape in shapes.values()) and self.groups != 0:
            batch = (shapes.get("input") or shapes["output"])[0]
            features = second.shape[-1]
            inner = shapes["weight"][-2] if "weight" in shapes else first.shape[-1] // self.groups
            wanted = {
                "input": (batch, *self.image, inner * self.groups),
                "weight": (*self.kernel, inner, features),
                "output": (batch, *self.positions, features),
            }
            numbers = first.dtype == second.dtype != dtypes.BOOL
            if numbers and all(wanted[role] == shape for role, shape in shapes.items()):
                return Type(wanted[self.result], first.dtype)
        needed = f"an {' and '.join(self.given)} of numbers that fit each other"
        return reject(self.name, needed, f"{first} and {second}")

    def reference(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        shape = self.infer(*(Type(x.shape, x.dtype) for x in (first, second))).shape
        wide = np.float64 if first.dtype in dtypes.FLOATS else first.dtype
        arrays = dict(zip(self.given, (first.astype(wide), second.astype(wide)), strict=True))
        arrays[self.result] = np.zeros(shape, wide)  # type: ignore[type-var]
        x, w, y = (arrays[role].reshape(self._grouped(arrays[role].shape)) for role in _ROLES)  # type: ignore[arg-type]
        for tap, positions, places in self.reference_taps():
            if self.result == "output":
                y[positions] += np.einsum("...gc,cgf->...gf", x[places], w[tap], optimize=True)
            elif self.result == "input":
                x[places] += np.einsum("...gf,cgf->...gc", y[positions], w[tap], optimize=True)
            else:
                rows = list(range(3, self.rank + 4))
                w[tap] = np.einsum(x[places], [*rows, 1, 0], y[positions], [*rows, 1, 2], [0, 1, 2])
        return {"input": x, "weight": w, "output": y}[self.result].reshape(shape)  # type: ignore[arg-type]

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        known = {**dict(zip(self.given, node.inputs, strict=True)), self.result: grad}
        others = [dataclasses.replace(self, result=role) for role in self.given]
        return [op(*(known[role] for role in op.given)) for op in others]

    def decompose(self, first: Value, second: Value) -> Value:
        rank, shape = self.rank, self.infer(first.type, second.type).shape
        inner = first.shape[-2] if self.result == "input" else first.shape[-1] // self.groups
        depthwise = inner == 1 and (self.groups != 1 or second.shape[-1] == 1)

        if self.groups == 1 and not depthwise and self._is_linear_layer:
            a, b = as_rows(first), as_rows(second)
            pairs = {"output": (a, b), "weight": (swap_axes(a), b), "input": (b, swap_axes(a))}
            return reshape(Matmul(self.memory_share)(*pairs[self.result]), shape)

        def contract(left: Value, right: Value, terms: int) -> Value:
            """[*rows, *terms, groups] by [*terms, *columns, groups]. The groups then become the
            leading part of the last column."""
            product = _multiply_and_sum if depthwise else self._matmul
            x = swap_axes(product(left, right, terms))
            return reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))

        if self.result == "output":
            return contract(self._split(self.windows(first)), self._split(second), rank + 1)
        if self.result == "weight":
            # [*kernel, channels, batch, *positions, groups]
            order = [*range(rank + 1, 2 * rank + 2), *range(rank + 1), -1]
            windows = transpose(self._split(self.windows(first)), order)
            return contract(windows, self._split(second), rank + 1)

        def flipped_convolution(weight: Value, output: Value) -> Value:
            # [*taps, features, *phases, channels, groups]
            order = [*range(rank, 2 * rank), -2, *range(rank), -3, -1]
            return contract(self._split(output), transpose(self._split(weight), order), rank + 1)

        return self.spread([second], first, shape[-1], flipped_convolution)

    def scale_channels(self, weight: Value, scale: Value) -> Value:
        """The weight that multiplies each channel of the result by its element of `scale`."""
        if self.result == "output":
            return weight * scale
        by_group = swap_axes(reshape(scale, (self.groups, weight.shape[-2])))
        scaled = reshape(weight, self._grouped(weight.shape)) * expand_dims(by_group, -1)
        return reshape(scaled, weight.shape)

    @property
    def _is_linear_layer(self) -> bool:
        """Whether each pixel's result is made of that pixel alone."""
        is_single = {*self.kernel, *self.stride} == {1}
        return is_single and not any(self.before) and self.image == self.positions

    def _grouped(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.groups, shape[-1] // self.groups)

    def _split(self, x: Value) -> Value:
        """Splits the last axis into [within a group, groups]."""
        return swap_axes(reshape(x, self._grouped(x.shape)))

    def _matmul(self, left: Value, right: Value, terms: int) -> Value:
        def matrices(x: Value, rows: int) -> Value:
            shape = (self.groups, sizes.product(x.shape[:rows]), sizes.product(x.shape[rows:-1]))
            return reshape(transpose(x, [-1, *range(x.ndim - 1)]), shape)

        rows = left.shape[: -1 - terms]
        # A pixel's channels would else come in short pieces, each from another far place.
        is_narrow = sizes.known_at_most(right.shape[-2] + 1, SHORTEST_MATRIX_AXIS)
        rows_first = is_narrow and self.groups != 1 and self.result != "weight"
        multiply = Matmul(self.memory_share, rows_first)
        product = multiply(matrices(left, len(rows)), matrices(right, terms))
        product = reshape(product, (self.groups, *rows, *right.shape[terms:-1]))
        return transpose(product, [*range(1, product.ndim), 0])


def _multiply_and_sum(left: Value, right: Value, terms: int) -> Value:
    """The product for groups of one channel, where only the groups can fill a vector."""
    rows, columns = left.ndim - 1 - terms, right.ndim - 1 - terms
    left = reshape(left, (*left.shape[:-1], *[1] * columns, left.shape[-1]))
    return reduce(left * right, "sum", range(rows, rows + terms))


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | Literal["same", "valid"] = 0,
    dilation: PerAxis = 1,
    groups: Size = 1,
) -> Value:
    """PyTorch's `conv1d`, `conv2d` or `conv3d`, by the rank of `x`: [batch, channels, *image].

    `weight` is [features, channels / groups, *kernel]. The padding "same" keeps the image's size,
    or with a stride its size divided by that, rounded up.
    """
    x, weight = _operands("conv", x, weight, groups)
    if x.shape[1] != weight.shape[1] * groups:
        needed = f"{weight.shape[1] * groups} channels for the weight {weight.shape}"
        reject("conv", needed, f"x of shape {x.shape}")
    image, kernel = x.shape[2:], weight.shape[2:]
    before, after = _margins(padding, image, kernel, stride, dilation)
    sliding = slide("conv", image, kernel, stride, dilation, before, after)
    op = Convolution(*sliding.geometry + (groups, "output"))
    return _with_bias("conv", op(channels_last(x), kernel_first(weight)), bias)


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: Size = 1,
) -> Value:
    """The gradient of `conv` for its input. `weight` is [channels, features / groups, *kernel]."""
    name = "conv_transpose"
    x, weight = _operands(name, x, weight, groups)
    if x.shape[1] != weight.shape[0]:
        needed = f"{weight.shape[0]} channels for the weight {weight.shape}"
        reject(name, needed, f"x of shape {x.shape}")
    rank, positions, kernel = x.ndim - 2, x.shape[2:], weight.shape[2:]
    steps, gaps = fixed(name, "stride", stride, rank, 1), fixed(name, "dilation", dilation, rank, 1)
    margins = fixed(name, "padding", padding, rank, 0)
    extra = per_axis(name, "output_padding", output_padding, rank, 0)
    image = tuple(
        (positions[a] - 1) * steps[a] + (kernel[a] - 1) * gaps[a] + 1 - 2 * margins[a] + extra[a]
        for a in range(rank)
    )
    if any(sizes.known_at_most(size, 0) for size in (*image, *kernel)):
        reject(name, "a kernel and padding that leave an image", image)
    op = Convolution(image, kernel, positions, steps, gaps, margins, margins, groups, "input")
    return _with_bias(name, op(kernel_first(weight), channels_last(x)), bias)


def kernel_first(weight: Value) -> Value:
    """From PyTorch's order of a weight's axes to that of `Convolution`."""
    return transpose(weight, [*range(2, weight.ndim), 1, 0])


def _operands(op: str, x: Operand, weight: Operand, groups: Size) -> tuple[Value, Value]:
    dtype = result_dtype(x, weight)
    x, weight = (cast(as_value(operand), dtype) for operand in (x, weight))
    if x.ndim != weight.ndim or not 3 <= x.ndim <= 5:
        got = f"{x.shape} and {weight.shape}"
        reject(
            op, "[batch, channels, *image] with 1 to 3 image axes, and a weight of that rank", got
        )
    (groups,) = per_axis(op, "number of groups", groups, 1, 1)
    if isinstance(rest := weight.shape[0] % groups, int) and rest:
        reject(op, f"a weight whose first axis divides into {groups} groups", weight.shape)
    return x, weight


def _margins(
    padding: PerAxis | str, image: Shape, kernel: Shape, stride: PerAxis, dilation: PerAxis
) -> tuple[PerAxis, PerAxis]:
    if not isinstance(padding, str):
        return padding, padding
    if padding not in ("same", "valid"):
        reject("conv", 'a padding of numbers, "same" or "valid"', repr(padding))
    if padding == "valid":
        return 0, 0
    steps = per_axis("conv", "stride", stride, len(image), 1)
    gaps = per_axis("conv", "dilation", dilation, len(image), 1)
    totals = [
        sizes.maximum((sizes.ceil_divide(size, step) - 1) * step + (taps - 1) * gap + 1 - size, 0)
        for size, taps, step, gap in zip(image, kernel, steps, gaps, strict=True)
    ]
    return [total // 2 for total in totals], [total - total // 2 for total in totals]


def _with_bias(op: str, y: Value, bias: Operand | None) -> Value:
    if bias is not None:
        bias = cast(as_value(bias), y.dtype)
        if bias.shape != y.shape[-1:]:
            reject(op, f"a bias of shape {y.shape[-1:]}", bias.shape)
        y = y + bias
    return channels_first(y)
