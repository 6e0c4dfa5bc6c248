"""Random PyTorch programs, as Python text, so that a failing one can be read and run.

Each line is tried in PyTorch as it is drawn, and dropped if PyTorch rejects it. The numbers are
small multiples of 1/4, so most arithmetic is exact, and ties and zeros are common.
"""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies

FLOATS = ["float32", "float32", "float32", "float64", "bfloat16", "float16"]
DTYPES = [*FLOATS, "int64", "int32", "uint8", "bool"]
SIZES = [2, 3, 1, 4, 5, 2, 3, 7, 17, 33, 0]

# {x} is a tensor, {y} one that broadcasts with it, {d} and {e} axes of x, {n} a small number,
# {i} a position along d, {rows} a list of such positions and {index} a tensor of them, shaped as x.
VIEWS = """
{x}.transpose({d}, {e}); {x}.movedim({d}, {e}); {x}.unsqueeze({d}); {x}.squeeze({d}); {x}.flatten()
{x}.select({d}, {i}); {x}.narrow({d}, {i}, 1); {x}[{i}:]; {x}[..., ::2]; {x}[..., 1:-1]; {x}[1::3]
{x}.diagonal({n} - 2, {d}, {e}); {x}.unfold({d}, 2, {n}); {x}.chunk(2, {d})[-1]; {x}.detach()
{x}.unbind({d})[{i}]; {x}.reshape(-1, {x}.shape[{d}]); {x}.unsqueeze(0).expand({n}, *{x}.shape)
{x}.contiguous(); {x}.split([1, {x}.shape[{d}] - 1], {d})[1]; {x}.unflatten({d}, (2, -1))
"""
POINTWISE = """
{x} + {y}; {x} - {y}; {x} * {y}; {x} * {n}; {x} - 0.5; -{x}; {x}.abs()
{x}.relu(); torch.maximum({x}, {y}); torch.minimum({x}, {y}); {x}.clamp(-1, 1); {x}.to({dtype})
torch.where({x} > {y}, {x}, {y}); {x} == {y}; {x}.masked_fill({y} > 0, {n}); {x} % {n}; {x} // {n}
{x}.floor(); {x}.sign(); {x} ** 2; {x}.clone(); {x} & {y}; torch.add({x}, {y}, alpha={n})
{x}.unsqueeze({d}) * {x}.unsqueeze({e}); torch.lerp({x}, {y}, 0.25); {x} + {x}.shape[{d}]
"""
REDUCTIONS = """
{x}.sum({d}); {x}.sum(); {x}.sum(({d}, {e}), keepdim=True); {x}.amax({d}); {x}.amin({d}, True)
{x}.max({d}).values; {x}.argmin({d}); {x}.any({d}); {x}.all(); {x}.cumsum({d}); {x}.max()
{x} - {x}.sum({d}, keepdim=True); {x}.sort(dim={d}, stable=True).values; {x}.count_nonzero({d})
{x} @ {x}.mT; {x}.mT @ {y}; {x}.clamp(-1, 1).prod({d}); {x}.cummax({d}).values
"""
MOVES = """
torch.cat([{x}, {y}], {d}); torch.stack([{x}, {y}], {d}); {x}.flip({d}); {x}.roll({n}, {d})
{x}.repeat_interleave({n}, {d}); {x}.tile(2); {x}.tril(); torch.nn.functional.pad({x}, ({n}, -1))
"""
INDEXING = """
{x}.gather({d}, {index}); {x}.index_select({d}, {rows}); {x}.movedim({d}, 0)[{rows} - 1]
{x}.scatter_add({d}, {index}, {y}); {x}.scatter({d}, {index}, {n}); {x}[{y} > 0]
{x}.scatter_reduce({d}, {index}, {y}, {how}, include_self={flag}); {x}.index_fill({d}, {rows}, 1)
{x}.index_add({d}, {rows}, {y}.index_select({d}, {rows}.flip(0))); {x}[{y} > 0].sum()
torch.zeros_like({x}).scatter_add({d}, {rows_as_index}, {x}); {x}.nonzero()
"""
WRITES = """
{x}.add_({y}.clone()); {x}.mul_({n}); {x}.copy_({y}.clone()); {x}.zero_(); {x}.fill_({n})
{x}.clamp_(min=0); {x}.masked_fill_({y} > 0, -1); {x}.select({d}, {i}).neg_(); {x}[..., ::2].sub_(1)
{x}.scatter_add_({d}, {index}, {y}.clone()); {x}.index_fill_({d}, {rows}, 2); {x}.relu_()
{x}.index_put_(({y} > 0,), {x}.new_ones(())); {x}[1:].copy_({x}[:-1].clone()); {x}.mT.tril_()
{x}.diagonal(0, {d}, {e}).add_(1); torch.mul({x}.clone(), {y}.clone(), out={x})
"""
# These round, so they come last, where no comparison or floor can magnify a difference.
ROUNDING = """
{x}.tanh(); {x}.softmax({d}); {x}.mean({d}); {x}.var({d}); {x}.logsumexp({d}); {x}.sigmoid() * {y}
torch.nn.functional.gelu({x}); {x}.log_softmax({d}); {x} / (1 + {y}.abs())
{x}.norm(dim={d} % max(1, {x}.ndim))
{x}.scatter_reduce({d}, {index}, {y}, "mean"); torch.nn.functional.layer_norm({x}, {x}.shape[-1:], eps=0.1)
"""
EXACT = [VIEWS, VIEWS, POINTWISE, POINTWISE, REDUCTIONS, MOVES, INDEXING, WRITES, WRITES]


def tensor(shape, dtype, layout, seed, requires_grad=False):
    """An argument. `layout` is "dense", "transposed", "gaps", "offset" or "expanded"."""
    generator = torch.Generator().manual_seed(seed)
    last = {"gaps": lambda n: 2 * n, "offset": lambda n: n + 1, "expanded": lambda n: min(n, 1)}
    stored = [*shape[:-1], last[layout](shape[-1])] if layout in last and shape else list(shape)
    numbers = torch.randint(
        -8, 9, stored[::-1] if layout == "transposed" else stored, generator=generator
    )
    x = (
        numbers / 4
        if dtype.is_floating_point
        else numbers.abs() // 2
        if dtype in (torch.uint8, torch.bool)
        else numbers
    ).to(dtype)
    x.requires_grad_(requires_grad)
    views = {
        "transposed": lambda x: x.permute(*reversed(range(x.ndim))),
        "gaps": lambda x: x[..., ::2],
        "offset": lambda x: x[..., 1:],
        "expanded": lambda x: x.expand(shape),
    }
    return x, views[layout](x.clone()) if layout in views and shape else x.clone()


def positions(shape, bound, seed):
    """Indices below `bound`, made by arithmetic so that they may be traced with any sizes."""
    count = math.prod(shape)
    return ((torch.arange(count) * (2 * seed + 1) + seed) // 2 % bound).reshape(shape)


@dataclass
class Program:
    arguments: list
    lines: list
    results: list
    grows: bool = False  # whether it is as well defined on larger arguments

    def __repr__(self):
        return f"Program({self.arguments}, {self.lines}, {self.results}, {self.grows})"

    def function(self):
        names = ", ".join(f"v{i}" for i in range(len(self.arguments)))
        body = "\n    ".join([*self.lines, f"return [{', '.join(self.results)}]"])
        scope = {"torch": torch, "positions": positions}
        exec(f"def function({names}):\n    {body}", scope)  # noqa: S102
        return scope["function"]

    def make_arguments(self, grow=0):
        """The leaves, and the arguments made from them. Sizes above 1 are `grow` larger."""
        made = [
            tensor([n + grow * (n > 1) for n in shape], getattr(torch, dtype), *rest)
            for shape, dtype, *rest in self.arguments
        ]
        return [leaf for leaf, _ in made], [view for _, view in made]

    def observe(self, run, grow=0):
        """The results, the arguments after the call, and the gradients of all of those."""
        leaves, arguments = self.make_arguments(grow)
        outputs = [*run(*arguments), *arguments]
        ends = [y for y in outputs if y.requires_grad]
        seeds = [tensor(y.shape, y.dtype, "dense", i)[1] for i, y in enumerate(ends)]
        torch.autograd.backward(ends, seeds)
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
        return [y.detach() for y in outputs], grads


@strategies.composite
def programs(draw):
    return make_program(lambda choices: draw(strategies.sampled_from(choices)))


def make_program(pick, longest=10):
    shape = [pick(SIZES) for _ in range(pick([2, 3, 1, 2, 4, 0]))]
    shape = shape if math.prod(shape) < 3000 else shape[:2]
    usual, arguments = pick(FLOATS), []
    for seed in range(pick([2, 1, 3])):
        own = [pick([n, n, n, 1]) for n in shape[pick([0, 0, 1]) :]] if seed else shape
        dtype = pick([usual, usual, pick(DTYPES)])
        layout = pick(["dense", "dense", "transposed", "gaps", "offset", "expanded"])
        arguments.append((own, dtype, layout, seed, dtype in FLOATS and pick([True, True, False])))

    program = Program(arguments, [], [f"v{i}" for i in range(len(arguments))])
    values = program.function()(*program.make_arguments()[1])
    names, grows = program.results, True
    for kind in [*(pick(EXACT) for _ in range(pick(range(3, longest + 1)))), ROUNDING]:
        template = pick([x.strip() for x in kind.replace("\n", ";").split(";") if x.strip()])
        if _needs_known_sizes(template) and any(map(_sizes_by_data, program.lines)):
            continue
        x = pick(range(len(names))[::-1])
        name = f"v{len(names)}"
        line = f"{name} = {_fill(template, x, values, pick)}"
        longer = Program(arguments, [*program.lines, line], [*names, name])
        traits = {"is_write": kind is WRITES, "rounds": kind is ROUNDING}
        if (found := _run(longer, **traits)) is not None:
            program, values, names = longer, found, longer.results
            grows = grows and _run(longer, **traits, grow=1) is not None
    kept = [name for name in names[len(arguments) : -1] if pick([False, False, True])]
    return Program(arguments, program.lines, [*kept, names[-1]], grows)


def _needs_known_sizes(template):
    return ".unbind(" in template or ".roll(" in template


def _sizes_by_data(line):
    return "> 0]" in line or ".nonzero()" in line


def _fill(template, position, values, pick):
    x, name = values[position], f"v{position}"
    axes = range(-x.ndim, x.ndim) or [0]
    d, seed = pick(axes), pick(range(4))
    size = f"{name}.shape[{d}]"
    partners = [f"v{i}" for i, y in enumerate(values) if _broadcasts(x.shape, y.shape)]
    along = [-1 if axis == d % max(x.ndim, 1) else 1 for axis in range(x.ndim)]
    return template.format(
        x=name,
        y=pick(partners[::-1]),
        d=d,
        e=pick(axes),
        n=pick([2, 1, 3]),
        i=pick([0, 1, -1]),
        rows=f"positions([{pick([3, 1, 6, 0])}], {size}, {seed})",
        index=f"positions({name}.shape, {size}, {seed})",
        rows_as_index=f"positions([{size}], {size}, {seed}).view({along}).expand_as({name})",
        dtype=f"torch.{pick(DTYPES)}",
        how=repr(pick(["sum", "amax", "amin"])),
        flag=pick([True, False]),
    )


def _broadcasts(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def _run(program, is_write, rounds, grow=0):
    """All values of a program, or None unless its last line is valid, small and well defined."""
    try:
        values = program.function()(*program.make_arguments(grow)[1])
        program.observe(program.function(), grow)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    last, given = values[-1].detach(), program.make_arguments(grow)[1]
    if any(x.shape != y.shape for x, y in zip(given, values, strict=False)):
        return None  # `out=` has resized an argument, which is refused.
    # A write to any part of an expanded argument is refused.
    memory = last.untyped_storage()
    written = [
        last,
        *(x for x in values[: len(program.arguments)] if x.untyped_storage() is memory),
    ]
    if last.numel() > 20_000 or is_write and any(map(_overlaps_itself, written)):
        return None
    # Halves hold few digits, and compiled code keeps more of them than PyTorch does.
    exact = all(_is_short(x.detach()) for x in values[: -1 if rounds else None])
    return values if exact else None


def _overlaps_itself(x):
    offsets = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return offsets.unique().numel() < x.numel()


def _is_short(x):
    """Whether the values are multiples of a power of two that their dtype holds with room to spare."""
    if not x.is_floating_point():
        return True
    digits = 2**5 if x.element_size() == 2 else 2**14
    return torch.equal(x.double().frexp().mantissa * digits % 1, torch.zeros(x.shape).double())
