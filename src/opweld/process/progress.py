"""Tells someone at a terminal that a long compilation is still going on."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

QUIET_SECONDS = 2.0
_showing = threading.Lock()


@contextlib.contextmanager
def shown_if_slow() -> Iterator[None]:
    """Only the outermost block shows a line, which is gone when the block ends."""
    stream = sys.stderr
    if not (stream and stream.isatty() and _showing.acquire(blocking=False)):
        yield
        return
    done = threading.Event()
    writer = threading.Thread(target=_show, args=(stream, done), daemon=True)
    try:
        writer.start()
        yield
    finally:
        done.set()
        _showing.release()
        writer.join()


def _show(stream: TextIO, done: threading.Event) -> None:
    start, line = time.monotonic(), ""
    while not done.wait(0.5 if line else QUIET_SECONDS):
        line = f"opweld is compiling, {time.monotonic() - start:.0f} s"
        print(f"\r{line}", end="", file=stream, flush=True)
    if line:
        print("\r", " " * len(line), "\r", sep="", end="", file=stream, flush=True)
