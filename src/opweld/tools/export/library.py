"""`opweld export`: checks that an archive can be a C library, and writes its two files."""

import re
from pathlib import Path

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir import sizes
from opweld.ir.loops import ReadSize
from opweld.process.files import replacing
from opweld.runtime.archives.contents import Contents, read_archive
from opweld.runtime.compiler_settings import compiler_settings
from opweld.tools.export.compiling import CompiledVersion
from opweld.tools.export.header import write_header
from opweld.tools.export.interface import Interface
from opweld.tools.export.limits import UNKNOWN, limit_of
from opweld.tools.export.linking import make_object
from opweld.tools.export.targets import NATIVE, target_for
from opweld.tools.export.weights import require_room

_LONGEST_NAME = 64
_KEYWORDS = frozenset(
    """auto break case char const continue default do double else enum extern float for goto if
    inline int long register restrict return short signed sizeof static struct switch typedef union
    unsigned void volatile while _Bool _Complex _Imaginary""".split()  # noqa: SIM905
)


def export(archive: Path, folder: Path, name: str | None = None, cpu: str = NATIVE) -> list[Path]:
    """The header and the object file. The name is the archive's, unless one is given."""
    name = _checked(re.sub(r"[-. ]", "_", archive.stem) if name is None else name)
    target, contents = target_for(cpu), read_archive(archive)
    interface = Interface(contents)
    _require_stateless(contents, interface)
    needed = {x.name for version in interface.versions for x in version.state}
    require_room(sum(contents.state[x].nbytes for x in needed))
    folder.mkdir(parents=True, exist_ok=True)
    with compiler_settings():
        versions = [CompiledVersion(x, contents.state, target) for x in interface.versions]
        read = (x.size for one in versions for x in one.program.steps if isinstance(x, ReadSize))
        has_most = any(UNKNOWN.leaves <= sizes.leaves(limit_of(size)) for size in read)
        code = make_object(name, interface, versions, target, has_most)
    header = write_header(name, interface, target.name if cpu == NATIVE else cpu, has_most)
    paths = [folder / f"{name}.h", folder / f"{name}.o"]
    with replacing(paths[0]) as header_file, replacing(paths[1]) as object_file:
        header_file.write(header.encode())
        object_file.write(code)
    return paths


def _checked(name: str) -> str:
    if (
        not (name.isascii() and name.isidentifier())
        or name in _KEYWORDS
        or len(name) > _LONGEST_NAME
    ):
        raise InvalidArgument(
            f"the library's name must be a C identifier of at most {_LONGEST_NAME} letters, digits "
            f"and underscores, and no keyword, got {name[:80]!r}; choose one with --name"
        )
    return name


def _require_stateless(contents: Contents, interface: Interface) -> None:
    if contents.kind == "training":
        raise Unsupported("a C library keeps no state, so it cannot train; save an inference_model")
    if written := sorted(name for version in interface.versions for name in version.written):
        raise Unsupported(
            f"a C library keeps no state, and this model changes {written[0]} on each call; "
            "call eval() before saving, or pass that tensor in and return its new value"
        )
