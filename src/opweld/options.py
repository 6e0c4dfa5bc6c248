"""The settings that every entry point takes."""

from dataclasses import dataclass

from opweld.errors import InvalidArgument


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is compiled.

    `strict` raises an error where an op would fall back to PyTorch. `freeze` lets an inference
    model snapshot its weights, so that work on them alone is done once. `scratch_limit` is the
    number of bytes that ops may spend on a faster schedule.

    `precision` turns on mixed precision in "bfloat16" or "float16". At `amp_level` "O1" that covers
    matrix products, and at "O2" all but statistics and sums.
    """

    strict: bool = False
    freeze: bool = False
    precision: str | None = None
    amp_level: str = "O1"
    scratch_limit: int | None = None

    def __post_init__(self) -> None:
        for name in ("strict", "freeze"):
            if not isinstance(given := getattr(self, name), bool):
                raise InvalidArgument(f"Options.{name} needs True or False, got {given!r}")
        choices = {"precision": (None, "float32", "bfloat16", "float16"), "amp_level": ("O1", "O2")}
        for name, allowed in choices.items():
            if (given := getattr(self, name)) not in allowed:
                raise InvalidArgument(f"Options.{name} needs one of {allowed}, got {given!r}")
        limit = self.scratch_limit
        if limit is not None and (type(limit) is not int or limit <= 0):
            raise InvalidArgument(f"Options.scratch_limit needs a positive integer, got {limit!r}")
