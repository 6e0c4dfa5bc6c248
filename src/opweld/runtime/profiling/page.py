"""A profile as one HTML page."""

from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from opweld.runtime.profiling.drawing import draw_graph
from opweld.runtime.profiling.markup import Markup, tag
from opweld.runtime.profiling.records import KernelProfile, Measurements
from opweld.runtime.profiling.units import duration, quantity, share
from opweld.runtime.report import short_places

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
# Without this, a link within a notebook's frame would load the notebook there.
_FRAME_BASE = Markup('<base href="about:srcdoc">')
_KINDS = {"compute": "nearer the peak", "memory": "nearer the bandwidth", "host": "run by PyTorch"}


def render_page(profile: Measurements, *, framed: bool = False) -> str:
    kernels = profile.kernels
    # Like layers share their code.
    codes = {code: at for at, code in enumerate(dict.fromkeys(x.code for x in kernels if x.code))}
    rewrites = (f"{x.name} at {x.source}" if x.source else x.name for x in profile.rewrites)
    sections = {
        "Time": _time_chart(profile),
        "Graph": tag("div", draw_graph(kernels), class_="scroll"),
        "Kernels": tag("div", _kernel_table(profile, codes), class_="scroll whole"),
        "Modules": _module_table(profile),
        "Rewrites": _notes(rewrites, "No rewrite applied."),
        "Refused fusions": _notes(profile.refusals, "No fusion was refused."),
        "Compilations": tag("ol", (tag("li", cause) for cause in profile.compilations)),
        "Code": [_code(kernels, code, number) for code, number in codes.items()],
    }
    anchors = {name: name.lower().replace(" ", "-") for name in sections}
    links = tag("nav", (tag("a", name, href=f"#{anchors[name]}") for name in sections))
    body = (
        tag("header", tag("h1", profile.title), links),
        _headline(profile),
        (tag("section", tag("h2", name), x, id=anchors[name]) for name, x in sections.items()),
    )
    style = Markup(resources.files(__package__).joinpath("page.css").read_text("utf-8"))
    title = tag("title", f"{profile.title}: opweld profile")
    head = tag("head", _HEAD, _FRAME_BASE if framed else "", title, tag("style", style))
    return "<!doctype html>" + tag("html", head, tag("body", body), lang="en")


def _headline(profile: Measurements) -> Markup:
    kernels = profile.kernels
    figures = {
        "in kernels": duration(profile.seconds),
        "kernels": sum(bool(x.code) for x in kernels),
        "fallbacks": sum(x.name == "fallback" for x in kernels),
        "moved": quantity(sum(x.bytes for x in kernels), "B"),
        "computed": quantity(sum(x.flops for x in kernels), "FLOP"),
        "threads": profile.threads,
        "machine's bandwidth": quantity(profile.bandwidth, "B/s"),
        "machine's peak": quantity(profile.peak, "FLOP/s"),
    }
    cards = (tag("div", tag("b", figure), name) for name, figure in figures.items())
    return tag("div", cards, class_="figures")


def _kind(kernel: KernelProfile) -> str:
    if not kernel.code:
        return "host"
    return "compute" if kernel.peak_share > kernel.bandwidth_share else "memory"


def _time_chart(profile: Measurements) -> list[Markup]:
    """The kernels in the order that they run, each as wide as its time."""
    total = profile.seconds
    bars = (
        tag(
            "a",
            kernel.name if kernel.seconds > total / 16 else "",
            href=f"#step{position}",
            class_=_kind(kernel),
            style=f"width:{kernel.seconds / total:.3%}",
            title=f"{kernel.name}, {duration(kernel.seconds)}: {kernel.summary}",
        )
        for position, kernel in enumerate(profile.kernels)
    )
    ticks = (tag("span", duration(total * quarter / 4) if quarter else "0") for quarter in range(5))
    used = set(map(_kind, profile.kernels))
    keys = (tag("span", tag("i", class_=kind), _KINDS[kind]) for kind in _KINDS if kind in used)
    parts = {"timeline": bars, "axis": ticks, "legend": keys}
    return [tag("div", content, class_=name) for name, content in parts.items()]


def _kernel_table(profile: Measurements, codes: dict[str, int]) -> Markup:
    def meter(text: str, fraction: float, kind: str) -> Markup:
        bar = tag("i", class_=kind, style=f"width:{min(fraction, 1):.1%}")
        return tag("td", text, tag("small", share(fraction)), tag("div", bar), class_="meter")

    def row(position: int, kernel: KernelProfile) -> Markup:
        name: Any = kernel.name
        name = tag("a", name, href=f"#code{codes[kernel.code]}") if kernel.code else name
        reads = [f"reads {', '.join(kernel.inputs)}"] if kernel.inputs else []
        lines = tag("pre", "\n".join([*map(str, kernel.sources), *reads]))
        where = tag("details", tag("summary", short_places(kernel.sources) or "inputs"), lines)
        return tag(
            "tr",
            tag("td", name),
            meter(duration(kernel.seconds), kernel.seconds / profile.seconds, "time"),
            tag("td", duration(kernel.predicted_seconds) if kernel.code else ""),
            meter(quantity(kernel.bytes, "B"), kernel.bandwidth_share, "memory"),
            meter(quantity(kernel.flops), kernel.peak_share, "compute"),
            tag("td", kernel.summary),
            tag("td", where),
            id=f"step{position}",
        )

    names = (
        "Kernel",
        "Time, of all",
        "Predicted",
        "Bytes, of bandwidth",
        "FLOPs, of peak",
        "Ops",
        "Your lines",
    )
    head = tag("thead", tag("tr", (tag("th", name) for name in names)))
    return tag("table", head, tag("tbody", (row(*pair) for pair in enumerate(profile.kernels))))


def _module_table(profile: Measurements) -> Markup:
    head = tag("thead", tag("tr", (tag("th", name) for name in ("Module", "Time", "Of all"))))
    cells = (
        (x, duration(took), share(took / profile.seconds)) for x, took in profile.modules.items()
    )
    return tag(
        "table", head, tag("tbody", (tag("tr", (tag("td", x) for x in row)) for row in cells))
    )


def _notes(notes: Iterable[str], otherwise: str) -> Markup:
    counts = Counter(notes).items()
    items = [tag("li", note if count == 1 else f"{note} ({count} times)") for note, count in counts]
    return tag("ul", items) if items else tag("p", otherwise)


def _code(kernels: Sequence[KernelProfile], code: str, number: int) -> Markup:
    users = ", ".join(kernel.name for kernel in kernels if kernel.code == code)
    summary = tag("summary", f"{users}: {len(code.splitlines())} lines of LLVM IR")
    return tag("details", summary, tag("pre", code, id=f"code{number}", class_="scroll"))
