"""Draws the graph as SVG: kernels from left to right, and each one's ops from top to bottom."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

from opweld.runtime.profiling.markup import Markup, tag
from opweld.runtime.profiling.records import KernelProfile
from opweld.runtime.profiling.units import duration

_OP_WIDTH, _OP_HEIGHT, _ROW, _ACROSS, _MOST_ROWS = 62, 15, 22, 2, 7
_HEADER, _PAD, _GAP, _HEIGHT = 30, 6, 26, 340
_WIDTH = _ACROSS * (_OP_WIDTH + _PAD) + _PAD + 10


def draw_graph(kernels: Sequence[KernelProfile]) -> Markup:
    slowest = max(kernel.seconds for kernel in kernels)
    groups, corners = [], []
    columns: list[int] = []  # of each kernel
    filled: defaultdict[int, int] = defaultdict(lambda: 1)  # the height of each column
    for position, kernel in enumerate(kernels):
        shapes, height = _draw_kernel(kernel, kernel.seconds / slowest)
        # The first column that has room, to the right of all that the kernel reads.
        first = max((columns[before] + 1 for before in kernel.after), default=0)
        column = next(at for at in itertools.count(first) if filled[at] + height <= _HEIGHT)
        x, y = 1 + column * (_WIDTH + _GAP), filled[column]
        group = tag("g", shapes, class_="kernel", transform=f"translate({x} {y})")
        groups.append(tag("a", group, href=f"#step{position}"))
        columns.append(column)
        corners.append((x, y, height))
        filled[column] += height + _PAD * 2
    bottom = max(filled.values())

    def edge(before: int, after: int) -> Markup:
        (x, y, tall), (end_x, end_y, end_tall) = corners[before], corners[after]
        x, y, end_y = x + _WIDTH, y + tall // 2, end_y + end_tall // 2
        # An edge that skips columns dips, to show in the gaps apart from the short ones.
        dip = min(bottom - max(y, end_y), (end_x - x - _GAP) // 4)
        curve = f"M{x} {y}C{x + _GAP} {y + dip} {end_x - _GAP} {end_y + dip} {end_x} {end_y}"
        return tag("path", d=curve, class_="far" if end_x - x > _GAP else "flow")

    edges = [edge(before, at) for at, kernel in enumerate(kernels) for before in kernel.after]
    width = len(filled) * (_WIDTH + _GAP) - _GAP + 2
    return tag("svg", edges, groups, width=width, height=bottom, aria_label="The graph")


def _draw_kernel(kernel: KernelProfile, heat: float) -> tuple[list[Markup], int]:
    layers = _layers(op.operands for op in kernel.ops)
    rows = [layer[at : at + _ACROSS] for layer in layers for at in range(0, len(layer), _ACROSS)]
    hidden, rows = sum(map(len, rows[_MOST_ROWS:])), rows[:_MOST_ROWS]
    centres = {
        position: (_WIDTH / 2 + (at - (len(row) - 1) / 2) * (_OP_WIDTH + _PAD), _HEADER + y * _ROW)
        for y, row in enumerate(rows)
        for at, position in enumerate(row)
    }
    height = _HEADER + (len(rows) + bool(hidden)) * _ROW
    links, ops = [], []
    for position, (x, y) in centres.items():
        op = kernel.ops[position]
        for from_x, from_y in map(centres.__getitem__, op.operands):
            links.append(tag("path", d=f"M{from_x} {from_y + _OP_HEIGHT}L{x} {y}", class_="flow"))
        pill = tag("rect", x=x - _OP_WIDTH / 2, y=y, width=_OP_WIDTH, height=_OP_HEIGHT, rx=7)
        name = op.name if len(op.name) <= 10 else f"{op.name[:9]}…"
        tip = tag("title", f"{op.name}: {op.type}\n{op.source or ''}")
        ops.append(tag("g", tip, pill, tag("text", name, x=x, y=y + 11), class_="op"))
    frame = {"width": _WIDTH, "height": height, "rx": 8}
    more = f"and {hidden} more" if hidden else ""
    return [
        tag("title", textwrap.fill(f"{kernel.name}: {kernel.summary}")),
        tag("rect", class_="box", **frame),
        tag("rect", class_="heat", opacity=f"{0.35 * heat:.2f}", **frame),
        tag("text", _last_part(kernel.modules[0] or kernel.name), x=_PAD + 2, y=18, class_="name"),
        tag("text", duration(kernel.seconds), x=_WIDTH - _PAD - 2, y=18, text_anchor="end"),
        *links,
        *ops,
        tag("text", more, x=_WIDTH / 2, y=height - 11, text_anchor="middle"),
    ], height


def _layers(parents: Iterable[Sequence[int]]) -> list[list[int]]:
    """Puts each item in the layer after that of its last parent. Parents come first."""
    depths: list[int] = []
    for own in parents:
        depths.append(max((depths[parent] + 1 for parent in own), default=0))
    layers: list[list[int]] = [[] for _ in set(depths)]
    for position, depth in enumerate(depths):
        layers[depth].append(position)
    return layers


def _last_part(name: str) -> str:
    """As much of a name as fits beside a time."""
    return name if len(name) <= 12 else f"…{name[-11:]}"
