"""Numbers as people read them."""


def quantity(number: float, unit: str = "") -> str:
    prefixes = ["", "k", "M", "G", "T"]
    while number >= 999.5 and prefixes[1:]:
        number, prefixes = number / 1000, prefixes[1:]
    return f"{number:.3g} {prefixes[0]}{unit}".strip()


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def share(fraction: float) -> str:
    return f"{fraction:.0%}"
