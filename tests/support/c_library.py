"""Exports an archive, and calls the outcome as its header says."""

import ctypes
import re
import subprocess

import numpy as np

from opweld.tools.export.library import export

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
_NUMBERS = {"int64_t": ctypes.c_int64, "uint64_t": ctypes.c_uint64, "size_t": ctypes.c_size_t}


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class Library:
    def __init__(self, archive, **options):
        header, self.object = export(archive, archive.parent / "out", **options)
        self.header, self.name, shared = header.read_text(), header.stem, header.with_suffix(".so")
        run(
            "cc", "-shared", "-Wl,-z,text", "-Wl,--fatal-warnings", self.object, "-lm", "-o", shared
        )
        self._loaded = ctypes.CDLL(str(shared))

    def parameters(self, function):
        text = re.sub(r"/\*.*?\*/", "", self.header, flags=re.DOTALL)
        listed = re.search(rf"{self.name}_{function}\((.*?)\);", text, re.DOTALL)[1]
        return {
            name: (kind, star)
            for kind, star, name in re.findall(r"(\w+) (\*?)(\w+)(?:,|\s*$)", listed)
        }

    def call(self, function, result, given):
        def convert(name, kind, star):
            value = given[name]
            if not star:
                return _NUMBERS[kind](value)
            return ctypes.c_void_p(value.ctypes.data if isinstance(value, np.ndarray) else value)

        native = getattr(self._loaded, f"{self.name}_{function}")
        native.restype = result
        return native(*(convert(name, *x) for name, x in self.parameters(function).items()))

    def scratch_bytes(self, **given):
        return self.call("scratch_bytes", ctypes.c_size_t, given)

    def run(self, **given):
        """The status and the message. The scratch starts askew, and is not written outside."""
        count = given.setdefault("scratch_bytes", self.scratch_bytes(**given))
        memory, message = np.full(count + 4099, 0xA5, np.uint8), np.full(512, 120, np.uint8)
        status = self.call("run", ctypes.c_int, {"scratch": memory[3:], "message": message} | given)
        assert (memory[:3] == 0xA5).all() and (memory[3 + count :] == 0xA5).all()
        return status, message.tobytes().partition(b"\0")[0].decode()
