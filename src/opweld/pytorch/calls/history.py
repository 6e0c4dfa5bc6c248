"""Says why each version of a model was compiled, and when that has happened too often."""

import logging
import reprlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opweld.pytorch.calls.versions import Version
from opweld.pytorch.capture.forward import describe
from opweld.pytorch.guards import kinds, places
from opweld.pytorch.guards.places import Place, Test
from opweld.pytorch.layouts import axis_order
from opweld.pytorch.survey import Call

# So many traces within so many calls cost more than they gain. New sizes are allowed more, as they
# tend to come again.
MOST_TRACES, MOST_FOR_SIZES, RECENT_CALLS = 16, 64, 256
UNNAMED = "the contents of a constant, or the optimizer's settings changed"
_SETTINGS = "gradient mode", "autocast", "the default dtype", "the default device"

logger = logging.getLogger("opweld")


class History:
    """`causes` has a sentence for each of the latest compilations. `calls` counts all calls."""

    def __init__(self) -> None:
        self.causes: deque[str] = deque(maxlen=100)
        self.calls = 0
        self._traces: deque[tuple[int, bool]] = deque(maxlen=MOST_FOR_SIZES)

    def note(self, cause: str) -> None:
        self.causes.append(cause)
        logger.info("compiled a version: %s", cause)

    def allows_trace(self, for_sizes: bool) -> bool:
        recent = [x for call, x in self._traces if call > self.calls - RECENT_CALLS]
        self._traces.append((self.calls, for_sizes))
        return len(recent) < MOST_FOR_SIZES and (for_sizes or recent.count(False) < MOST_TRACES)


def explain(versions: Sequence[Version], function: Any, call: Call, mode: Any) -> tuple[str, bool]:
    """What sets a call apart from the most alike of the versions, and whether that is only sizes."""
    if not versions:
        return "the first call", False
    found = (list(_differences(x, function, call, mode)) for x in versions[:-9:-1])
    changes = min(found, key=len)
    more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
    only_sizes = bool(changes) and all(x.startswith("the shape of") for x in changes)
    return "; ".join(changes[:3]) + more or "the values took another branch", only_sizes


def _differences(version: Version, function: Any, call: Call, mode: Any) -> Iterator[str]:
    for name, old, new in zip(_SETTINGS, version.mode, mode, strict=True):  # type: ignore[call-overload]
        if old != new:
            yield f"{name} changed from {_setting(old)} to {_setting(new)}"
    values, changed = version.guard.compare(function, *call)
    for place, value in changed:
        yield f"{_title(version, place, function)} changed from {_old(place)} to {_show(value)}"
    for place, old in zip(version.places, version.described, strict=True):
        if isinstance(tensor := values.get(place.number), Tensor) and not nn.parameter.is_lazy(
            tensor
        ):
            own = version.form.path_of(place)
            name = own if place.in_arguments else f"the model's {'.'.join(place.names())}"
            before = dict(_facts(old))
            for what, fact in _facts(describe(tensor)):
                if before[what] != fact:
                    yield f"{what} of {name} changed from {before[what]} to {fact}"


def _setting(value: Any) -> str:
    if isinstance(value, tuple):
        return str(next(filter(None, value), "off"))
    return "on" if value is True else str(value or "off")


def _title(version: Version, place: Place, function: Any) -> str:
    name = ".".join(place.names())
    if place.in_arguments:
        title = f"the argument {version.form.path_of(place)}"
    else:
        root = place
        while root.owner:
            root = root.owner
        is_attribute = root.number == 0 and isinstance(function, nn.Module)
        title = f"the {'attribute' if is_attribute else 'variable'} {name}"
    return f"the length of {title}" if place.fetch is places.length else title


def _old(place: Place) -> str:
    if place.test is Test.ALIAS:
        return f"the same object as {'.'.join(place.expected.names())}"
    return f"a {place.expected.__name__}" if place.test is Test.TYPE else _show(place.expected)


def _show(x: Any) -> str:
    is_brief = kinds.is_plain(x) or kinds.is_unique(x)
    return reprlib.repr(x) if is_brief else f"a {type(x).__name__}"


def _facts(description: tuple[Any, ...]) -> Iterator[tuple[str, str]]:
    shape, strides, (dtype, device, requires_grad, _) = description
    yield "the shape", str(list(shape))
    yield "the dtype", str(dtype)
    yield "the device", str(device)
    yield "requires_grad", str(requires_grad)
    if strides is None or torch.empty_strided(shape, strides, device="meta").is_contiguous():
        yield "the layout", "contiguous" if strides is not None else "sparse"
    else:
        yield "the layout", f"axes {list(axis_order(shape, strides))}, not contiguous"
