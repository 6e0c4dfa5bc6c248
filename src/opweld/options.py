"""The settings that every entry point takes."""

import numbers
from dataclasses import dataclass

from opweld.errors import InvalidArgument


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is compiled.

    `strict` raises an error where an op would fall back to PyTorch. `dynamic` makes the sizes of
    the arguments symbolic from the first call. `freeze` lets an inference
    model snapshot its weights, so that work on them alone is done once. `scratch_limit` is the
    number of bytes that ops may spend on a faster schedule.

    `precision` turns on mixed precision in "bfloat16" or "float16". At `amp_level` "O1" that covers
    matrix products, and at "O2" all but statistics and sums.

    A call cuts its batch for `device_iterations` updates, each of which averages the gradients of
    `gradient_accumulation` micro-batches and clips their joint 2-norm to `max_grad_norm`.
    """

    strict: bool = False
    dynamic: bool = False
    freeze: bool = False
    precision: str | None = None
    amp_level: str = "O1"
    device_iterations: int = 1
    gradient_accumulation: int = 1
    max_grad_norm: float | None = None
    scratch_limit: int | None = None

    def __post_init__(self) -> None:
        for name in ("strict", "dynamic", "freeze"):
            if not isinstance(given := getattr(self, name), bool):
                raise InvalidArgument(f"Options.{name} needs True or False, got {given!r}")
        choices = {"precision": (None, "float32", "bfloat16", "float16"), "amp_level": ("O1", "O2")}
        for name, allowed in choices.items():
            if (given := getattr(self, name)) not in allowed:
                raise InvalidArgument(f"Options.{name} needs one of {allowed}, got {given!r}")
        for name in ("device_iterations", "gradient_accumulation"):
            self._keep_positive(name, int)
        if self.scratch_limit is not None:
            self._keep_positive("scratch_limit", int)
        if self.max_grad_norm is not None:
            self._keep_positive("max_grad_norm", float)

    def _keep_positive(self, name: str, kind: type[int | float]) -> None:
        """Stores a plain number, also for one of NumPy's."""
        given = getattr(self, name)
        family, word = (numbers.Integral, "integer") if kind is int else (numbers.Real, "number")
        if isinstance(given, bool) or not isinstance(given, family) or not float(given) > 0:
            raise InvalidArgument(f"Options.{name} needs a positive {word}, got {given!r}")
        object.__setattr__(self, name, kind(getattr(self, name)))
