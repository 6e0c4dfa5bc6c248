"""The Triton text of attention, which takes a block of scores at a time and never stores one.

Each gradient has programs of its own, which compute the weights again. So none needs an atomic.
Operands have the axes batch, head, row and column, and their strides count whole rows.
"""

import functools
import textwrap
from typing import NamedTuple

from opweld.backends.gpu.kernels import KernelText
from opweld.backends.gpu.writer import stored_as
from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, FLOAT32, INT64, DType

_LOG2_E = 1.4426950408889634
# Tensor cores take no shorter side.
_SHORTEST_SIDE = 16
# What the op `random_bits` makes of a position.
_RANDOM_BITS = (
    "bits += low",
    "bits = (bits ^ (bits >> 17)) * 0xED5AD4BB + high",
    "bits = (bits ^ (bits >> 11)) * 0xAC4C1B51",
    "bits = (bits ^ (bits >> 15)) * 0x31848BAB",
    "bits ^= bits >> 14",
)


class Variant(NamedTuple):
    """`mask` is its dtype, and `mask_steps` whether it varies with the query and with the key."""

    dtype: DType
    width: int
    value_width: int
    scale: float
    causal: bool
    mask: DType | None
    mask_steps: tuple[bool, bool]
    dropout: float


class Blocks(NamedTuple):
    """A program keeps so many of its `own` rows, and steps through the `others`."""

    own: int
    others: int
    warps: int
    stages: int


def blocks_for(variant: Variant) -> Blocks:
    """They fit the 99 KiB of shared memory that the smaller cards have."""
    row_bytes = _padded(max(variant.width, variant.value_width)) * variant.dtype.itemsize
    if variant.dtype == FLOAT32:
        return Blocks(64, 32, 4, 2) if row_bytes <= 256 else Blocks(32, 16, 4, 1)
    return Blocks(64, 64, 4, 2) if row_bytes <= 128 else Blocks(64, 32, 4, 2)


@functools.cache
def forward_text(variant: Variant) -> KernelText:
    """Gives the result, then the shift and the scale of each query's weights."""
    text, own = _Text(variant), blocks_for(variant).own
    body = f"""\
{text.choose_block("queries", "program")}
q = {text.load("q", "i")}
shift = tl.full(({own},), float("-inf"), tl.float32)
total = tl.full(({own},), 0, tl.float32)
result = tl.full(({own}, {_padded(variant.value_width)}), 0, tl.float32)
{text.over_keys()}
    k, v = {text.load("k", "j")}, {text.load("v", "j")}
{text.scores(by_key=False)}
    higher = tl.maximum(shift, tl.reduce(scores, 1, maximum))
    base = tl.where(higher == float("-inf"), 0.0, higher)
    weights = {text.exp("scores - base[:, None]")}
    fading = {text.exp("shift - base")}
    total = total * fading + tl.reduce(weights, 1, add)
    result = {text.dot(text.narrow(text.dropped("weights")), "v", "result * fading[:, None]")}
    shift = higher
scale = tl.where(total == 0, 0.0, 1 / tl.where(total == 0, 1.0, total))
{text.store("y", "i", "result * scale[:, None]")}
at = {text.rows("statistics", "i")} * 2
tl.store(statistics_start + at, tl.where(shift == float("-inf"), 0.0, shift), i < queries)
tl.store(statistics_start + at + 1, scale, i < queries)"""
    tensors = dict.fromkeys("qkvy", variant.dtype) | {"statistics": FLOAT32}
    return text.function("opweld_attention", tensors, body)


@functools.cache
def backward_text(variant: Variant) -> KernelText:
    """`g` is the result's gradient, and `mean` its product with the result, for each query."""
    text, own = _Text(variant), blocks_for(variant).own
    to_keys = f"""\
{text.choose_block("keys", "program")}
k, v = {text.load("k", "j")}, {text.load("v", "j")}
to_k = tl.full(({own}, {_padded(variant.width)}), 0, tl.float32)
to_v = tl.full(({own}, {_padded(variant.value_width)}), 0, tl.float32)
{text.over_queries()}
{textwrap.indent(text.load_queries(), "    ")}
{text.scores(by_key=True)}
    weights = {text.exp("scores - shift[None, :]")} * scale[None, :]
    to_v = {text.dot(text.narrow(text.dropped("weights")), "g", "to_v")}
    to_scores = weights * ({text.dropped(text.dot("v", "tl.trans(g)"))} - mean[None, :])
    to_k = {text.dot(text.narrow("to_scores"), "q", "to_k")}
{text.store("to_k", "j", f"to_k * {variant.scale!r}")}
{text.store("to_v", "j", "to_v")}
return"""
    body = f"""\
if program < matrices * ((keys + {own - 1}) // {own}):
{textwrap.indent(to_keys, "    ")}
{text.choose_block("queries", f"(program - matrices * ((keys + {own - 1}) // {own}))")}
{text.load_queries()}
to_q = tl.full(({own}, {_padded(variant.width)}), 0, tl.float32)
{text.over_keys()}
    k, v = {text.load("k", "j")}, {text.load("v", "j")}
{text.scores(by_key=False)}
    weights = {text.exp("scores - shift[:, None]")} * scale[:, None]
    to_scores = weights * ({text.dropped(text.dot("g", "tl.trans(v)"))} - mean[:, None])
    to_q = {text.dot(text.narrow("to_scores"), "k", "to_q")}
{text.store("to_q", "i", f"to_q * {variant.scale!r}")}"""
    tensors = dict.fromkeys("qkvg", variant.dtype) | dict.fromkeys(("statistics", "mean"), FLOAT32)
    tensors |= dict.fromkeys(("to_q", "to_k", "to_v"), variant.dtype)
    return text.function("opweld_attention_gradient", tensors, body)


class _Text:
    """The parts that the kernels share. `i` counts queries, and `j` keys."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.blocks = variant, blocks_for(variant)
        # Scores count doublings, unless a bias like the least float would then overflow.
        self._has_bias = variant.mask is not None and variant.mask != BOOL

    def exp(self, gap: str) -> str:
        return f"tl.exp2(({gap}) * {_LOG2_E})" if self._has_bias else f"tl.exp2({gap})"

    def function(self, name: str, tensors: dict[str, DType], body: str) -> KernelText:
        """It takes `tensors`, the mask and the random key, then their strides and four sizes."""
        variant, counts = self.variant, ("matrices", "heads", "queries", "keys")
        strides = [f"{x}_{axis}" for x in tensors for axis in ("batch", "head", "row")]
        if variant.mask is not None:
            tensors = tensors | {"mask": stored_as(BOOL) if variant.mask == BOOL else variant.mask}
            strides += [f"mask_{axis}" for axis in ("batch", "head", "row")]
        lines = [
            "program = tl.program_id(0)",
            *(f"{x} = tl.full((), {x}, tl.int32)" for x in counts),
        ]
        if variant.dropout:
            tensors = tensors | {"key": INT64}
            lines += ["key = tl.load(key_start)"]
            lines += ["low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)"]
        numbers = [f"{x}: tl.int64" for x in (*strides, *counts)]
        header = f"def {name}({', '.join([*(f'{x}_start' for x in tensors), *numbers])}):\n"
        text = header + textwrap.indent("\n".join([*lines, body]), "    ") + "\n"
        _, _, warps, stages = self.blocks
        return KernelText(name, text, tuple(tensors.values()), len(numbers), warps, stages)

    def choose_block(self, count: str, program: str) -> str:
        """Under a causal mask, the last queries and the first keys take longest, so they go first."""
        own, is_queries = self.blocks.own, count == "queries"
        number = f"{program} // matrices"
        block = f"(queries - 1) // {own} - {number}" if is_queries else number
        return (
            f"matrix, first = {program} % matrices, ({block}) * {own}\n"
            "batch, head = matrix // heads, matrix % heads\n"
            f"{'i' if is_queries else 'j'} = first + tl.arange(0, {own})"
        )

    def over_keys(self) -> str:
        stop = f"tl.minimum(keys, first + {self.blocks.own})" if self.variant.causal else "keys"
        return self._loop("j", "0", stop)

    def over_queries(self) -> str:
        return self._loop("i", "first" if self.variant.causal else "0", "queries")

    def _loop(self, name: str, start: str, stop: str) -> str:
        step = self.blocks.others
        return (
            f"for step in range({start}, {stop}, {step}):\n    {name} = step + tl.arange(0, {step})"
        )

    def rows(self, tensor: str, index: str) -> str:
        return f"(batch * {tensor}_batch + head * {tensor}_head + {index} * {tensor}_row)"

    def _block(self, tensor: str, index: str) -> tuple[str, str]:
        """Its addresses, and which of them are inside the tensor."""
        width = self.variant.width if tensor[-1] in "qk" else self.variant.value_width
        columns = f"tl.arange(0, {_padded(width)})[None, :]"
        inside = f"({index} < {'queries' if index == 'i' else 'keys'})[:, None]"
        inside += f" & ({columns} < {width})" if width != _padded(width) else ""
        return f"{tensor}_start + {self.rows(tensor, index)}[:, None] * {width} + {columns}", inside

    def load(self, tensor: str, index: str) -> str:
        return "tl.load({}, {}, 0)".format(*self._block(tensor, index))

    def store(self, tensor: str, index: str, value: str) -> str:
        addresses, inside = self._block(tensor, index)
        return f"tl.store({addresses}, {self.narrow(value)}, {inside})"

    def load_queries(self) -> str:
        """Past the last query, a scale of 0 leaves no weight."""
        return (
            f"q, g = {self.load('q', 'i')}, {self.load('g', 'i')}\n"
            f"at = statistics_start + {self.rows('statistics', 'i')} * 2\n"
            "shift, scale = tl.load(at, i < queries, 0), tl.load(at + 1, i < queries, 0)\n"
            f"mean = tl.load(mean_start + {self.rows('mean', 'i')}, i < queries, 0)"
        )

    def narrow(self, value: str) -> str:
        return f"({value}).to(tl.{self.variant.dtype.name})"

    def dot(self, *operands: str) -> str:
        """As in PyTorch's own kernel, three products of TF32 stand for one of float32."""
        precision = ['input_precision="tf32x3"'] * (self.variant.dtype == FLOAT32)
        return f"tl.dot({', '.join([*operands, *precision])})"

    def scores(self, *, by_key: bool) -> str:
        """The lines of a loop's body that give `scores`, and under dropout `kept`."""
        variant = self.variant
        i, j = ("i[None, :]", "j[:, None]") if by_key else ("i[:, None]", "j[None, :]")
        product = self.dot("k", "tl.trans(q)") if by_key else self.dot("q", "tl.trans(k)")
        lines = [f"scores = {product} * {variant.scale * (1 if self._has_bias else _LOG2_E)!r}"]
        if variant.mask is not None:
            by_query, by_column = variant.mask_steps
            row = i if by_query else f"(0 * {j})"
            column = j if by_column else f"(0 * {row})"
            at = f"mask_start + {self.rows('mask', row)} + {column}"
            mask = f"tl.load({at}, ({row} < queries) & ({column} < keys), 0)"
            if variant.mask == BOOL:
                lines.append(f'scores = tl.where({mask} != 0, scores, float("-inf"))')
            else:
                lines.append(f"scores += {mask}.to(tl.float32)")
        own, others = self.blocks[:2]
        index, count = (i, "queries") if by_key else (j, "keys")
        is_cut, seen = f"(step + {others} > {count})", f"({index} < {count})"
        if variant.causal:
            is_cut += f" | (step < first + {own})" if by_key else f" | (step + {others} > first)"
            seen += f" & ({j} <= {i})"
        lines += [f"if {is_cut}:", f'    scores = tl.where({seen}, scores, float("-inf"))']
        if variant.dropout:
            position = f"((matrix * queries + {i}) * keys + {j}).to(tl.uint32)"
            limit = round((1 - variant.dropout) * 2**32)
            lines += [f"bits = {position}", *_RANDOM_BITS, f"kept = bits.to(tl.int64) < {limit}"]
        return textwrap.indent("\n".join(lines), "    ")

    def dropped(self, value: str) -> str:
        rate = self.variant.dropout
        return f"{value} * tl.where(kept, {1 / (1 - rate)!r}, 0.0)" if rate else value


def _padded(width: int) -> int:
    return max(sizes.power_of_two(width), _SHORTEST_SIDE)
