"""What graph passes ask of the cost model. The driver hands them the scheduler's answers."""

from collections.abc import Iterable
from typing import Protocol


class Costs(Protocol):
    """Each answer is a time in cycles. It may steer only choices that change no bit of a result."""

    def product(self, rows: int, terms: int, columns: int) -> float: ...

    def transpose(self, elements: int) -> float: ...

    def compute_row(self, functions: Iterable[tuple[str, int]]) -> float: ...

    def fetch_row(self, row_bytes: int, rows: int) -> float: ...

    def store_row(self, row_bytes: int, rows: int) -> float: ...
