"""PopTorch's marks for the PopVision tools. They are accepted, and have no effect."""

import contextlib
from typing import TypeVar

__all__ = ["Channel"]

T = TypeVar("T")


class Channel:
    def __init__(self, name: str) -> None:
        self.name = name

    def instrument(self, obj: T, *methods: str) -> T:
        return obj

    def tracepoint(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
