"""The errors that a user can cause. A fault in the compiler itself is an `InternalError`."""


class Error(Exception):
    """Base of opweld's errors. `source` is the user's line, shown under the message."""

    def __init__(self, message: str, source: object = None) -> None:
        super().__init__(f"{message}\n  {source}" if source else message)
        self.message, self.source = message, source


class InvalidArgument(Error, ValueError):
    """A shape, axis, dtype, name or value that an op or a call does not accept."""


class IndexOutOfRange(Error, IndexError, RuntimeError):
    """An index, label or id outside the tensor that it points into.

    PyTorch raises one or the other of its two bases, by the op.
    """


class DivisionByZero(Error, ZeroDivisionError, RuntimeError):
    """An integer divided by zero."""


class Unsupported(Error):
    """Valid code that opweld cannot compile faithfully. The message gives a way out."""


class RankFailed(Error, RuntimeError):
    """Another process of a data-parallel run has raised an error, died or fallen out of step."""


class InternalError(RuntimeError):
    """A broken invariant of the compiler: our bug, not the user's."""


class Refused(Exception):
    """Why a stored graph or step is not one that we load. Its reader words the error."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Refused(problem)


# A traceback shows the name that users catch an error by.
for _public in (Error, *Error.__subclasses__()):
    _public.__module__ = "opweld"
