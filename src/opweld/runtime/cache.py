"""Compiled code on disk. Whatever goes wrong with it is a miss, and never an error."""

import contextlib
import hashlib
import importlib.util
import logging
import os
import tempfile
from pathlib import Path

import llvmlite
import numpy as np

from opweld.errors import InvalidArgument

FOLDER_VARIABLE, SIZE_VARIABLE = "OPWELD_CACHE_DIR", "OPWELD_CACHE_MB"
_USUAL_MEGABYTES = 512
# The folder may be one that holds other things, so only files with this ending are ever removed.
_SUFFIX = ".opweld-code"
_CHECKSUM_BYTES = 32

logger = logging.getLogger("opweld")


def _compiler_digest() -> str:
    """Our own source stands in for a version number, so that an edited checkout is safe too."""
    digest = hashlib.sha256()
    for place, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(x for x in names if x.endswith(".py")):
            with open(os.path.join(place, name), "rb", buffering=0) as file:
                digest.update(file.read() + b"\0")
    # Importing opt_einsum for its version would take as long as all of this.
    spec = importlib.util.find_spec("opt_einsum")
    installed = spec and spec.origin and os.stat(spec.origin).st_mtime_ns
    return f"{digest.hexdigest()} {llvmlite.__version__} {np.__version__} {installed}"


_COMPILER = _compiler_digest()


def key_of(*lines: str) -> str:
    """The name of what this compiler makes of the thing that `lines` describe."""
    return hashlib.sha256("\n".join([_COMPILER, *lines]).encode(errors="surrogatepass")).hexdigest()


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen))
    # Imported here so that benchmarks/gpu_check.py runs on stock PyTorch images, which lack it.
    import platformdirs

    return platformdirs.user_cache_path("opweld")


def limit() -> int:
    """The most bytes that the cache may hold. With 0 it is off."""
    given = os.environ.get(SIZE_VARIABLE, "").strip() or str(_USUAL_MEGABYTES)
    if not given.isdecimal():
        raise InvalidArgument(f"{SIZE_VARIABLE} needs a whole number of megabytes, got {given!r}")
    return int(given) * 10**6


def read(key: str) -> bytes | None:
    if not limit():
        return None
    path = folder() / f"{key}{_SUFFIX}"
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, content):
        logger.info("ignoring the damaged cache entry %s", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write(key: str, content: bytes) -> None:
    """Other processes see the whole entry or none. The least recently used make room for it."""
    room = limit() - len(content) - _CHECKSUM_BYTES
    if room < 0:
        return
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _shrink(room)
        # A draft that a killed process leaves behind counts as an entry, so it goes in its turn.
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", folder())
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(key, content), content])
            os.replace(draft, folder() / f"{key}{_SUFFIX}")
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        logger.info("compiled code is not cached: %s", error)


def entries() -> dict[Path, int]:
    """The size of each entry, from the least recently used."""
    found = {}
    for path in folder().glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process removed it
            found[path] = path.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda x: found[x].st_mtime_ns)}


def clear() -> None:
    for path in entries():
        path.unlink(missing_ok=True)


def _shrink(room: int) -> None:
    sizes = entries()
    excess = sum(sizes.values()) - room
    for path, size in sizes.items():
        if excess <= 0:
            return
        path.unlink(missing_ok=True)
        excess -= size


def _checksum(key: str, content: bytes) -> bytes:
    """It covers the key, so that an entry is of no use under another name."""
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()
