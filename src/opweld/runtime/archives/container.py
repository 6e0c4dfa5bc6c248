"""The archive as a file: an uncompressed zip with a checksum for each member."""

import hashlib
import json
import os
import stat
import zipfile
from collections.abc import Mapping
from typing import Any

from opweld.errors import require
from opweld.process.files import replacing

FORMAT, VERSION = "opweld.step", 1
HEADER, TENSORS = "opweld.json", "tensors.safetensors"
MAX_MEMBERS, MAX_HEADER_BYTES, MAX_TEXT_BYTES = 128, 2**20, 64 * 2**20
# Room for the zip's own records, beyond which a file holds something that is not listed.
_OVERHEAD_BYTES = 1024


def write_members(path: str | os.PathLike[str], members: Mapping[str, bytes]) -> None:
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    header = json.dumps({"format": FORMAT, "version": VERSION, "sha256": checksums}, indent=1)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {HEADER: header.encode(), **members}.items():
            # With no date, equal steps give equal files.
            archive.writestr(zipfile.ZipInfo(name), content)


def read_members(path: str | os.PathLike[str]) -> dict[str, bytes]:
    """Nothing is unpacked, so this never takes more memory than the file's size."""
    status = os.stat(path)
    require(stat.S_ISREG(status.st_mode), "it is not a file")
    require(zipfile.is_zipfile(path), "it is not an opweld archive, or its end is cut off")
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        require(HEADER in archive.namelist(), f"it is not an opweld archive: it has no {HEADER}")
        require(len(entries) <= MAX_MEMBERS, f"it has more than {MAX_MEMBERS} members")
        limits = {HEADER: MAX_HEADER_BYTES, TENSORS: status.st_size}
        for entry in entries:
            name, limit = entry.filename, limits.get(entry.filename, MAX_TEXT_BYTES)
            require(entry.file_size <= limit, f"{name} is larger than {limit} bytes")
            is_stored = entry.compress_type == zipfile.ZIP_STORED and not entry.flag_bits & 1
            require(is_stored, f"{name} is compressed or encrypted")
        spare = status.st_size - sum(entry.file_size for entry in entries)
        require(0 <= spare <= _OVERHEAD_BYTES * len(entries), "its size is not that of its members")

        checksums = _checksums(json.loads(archive.read(HEADER)))
        is_complete = sorted(archive.namelist()) == sorted([HEADER, *checksums])
        require(is_complete, "its members are not those that it lists")
        members = {name: archive.read(name) for name in checksums}
    for name, content in members.items():
        is_intact = hashlib.sha256(content).hexdigest() == checksums[name]
        require(is_intact, f"{name} was altered: its checksum does not match")
    return members


def _checksums(header: Any) -> dict[str, str]:
    require(header["format"] == FORMAT, f"its format is not {FORMAT!r}")
    require(
        header["version"] == VERSION,
        f"it has version {header['version']!r}, and this release reads version {VERSION}; "
        "a newer file needs a newer opweld",
    )
    return header["sha256"]
