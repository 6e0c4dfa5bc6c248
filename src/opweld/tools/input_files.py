"""The arrays that the command line reads and writes: .npy, .npz and .safetensors files."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np

from opweld.errors import InvalidArgument
from opweld.ir import dtypes
from opweld.ir.spec import Spec
from opweld.process.files import replacing
from opweld.runtime.array_files import load_arrays, to_safetensors

SUFFIXES = (".npy", ".npz", ".safetensors")
_UNREADABLE = (EOFError, ValueError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read_inputs(items: Sequence[str], names: Mapping[str, Spec]) -> dict[str, np.ndarray]:
    """An array for each of `names`, from items that are `FILE` or `NAME=FILE`.

    An array goes by its name, or its .npy file's, if an input has that. Arrays that have no name
    of their own fill the other inputs in order.
    """
    named: dict[str, np.ndarray] = {}
    unnamed: list[np.ndarray] = []
    for item in items:
        for name, array in _read_item(item, names):
            if name is None:
                unnamed.append(array)
            elif name not in names:
                raise InvalidArgument(f"{item} gives {name!r}, and {_listed(names)}")
            elif name in named:
                raise InvalidArgument(f"the input {name!r} is given twice")
            else:
                named[name] = array
    others = [name for name in names if name not in named]
    if len(unnamed) < len(others):
        raise InvalidArgument(f"there is no array for {others[len(unnamed)]!r}: {_listed(names)}")
    if len(unnamed) > len(others):
        raise InvalidArgument(f"{len(named) + len(unnamed)} arrays are given, and {_listed(names)}")
    return named | dict(zip(others, unnamed, strict=True))


def _listed(inputs: Mapping[str, Spec]) -> str:
    types = (f"{name}: {x.dtype}[{', '.join(map(str, x.shape))}]" for name, x in inputs.items())
    return f"the step takes {', '.join(types) or 'no arrays'}"


def _read_item(item: str, names: Container[str]) -> list[tuple[str | None, np.ndarray]]:
    if "=" in item and not Path(item).exists():
        name, file = item.split("=", 1)
        arrays = _read_file(Path(file).expanduser())
        if len(arrays) != 1 and name not in arrays:
            raise InvalidArgument(f"{file} needs one array, or one named {name!r}")
        return [(name, arrays[name] if name in arrays else arrays.popitem()[1])]
    arrays = _read_file(Path(item))
    # np.savez calls its positional arrays arr_0, arr_1 and so on.
    is_alone = len(arrays) == 1
    return [
        (None if name not in names and (is_alone or name.startswith("arr_")) else name, array)
        for name, array in arrays.items()
    ]


def _read_file(path: Path) -> dict[str, np.ndarray]:
    if _suffix(path) == ".safetensors":
        return load_arrays(path)
    try:
        with path.open("rb") as file:
            found = np.load(file, allow_pickle=False)
            arrays = {path.stem: found} if isinstance(found, np.ndarray) else dict(found)
    except _UNREADABLE:
        message = f"cannot read {path}: it is damaged, or not plain arrays that NumPy saved"
        raise InvalidArgument(message) from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InvalidArgument(f"cannot read {path}: {name} in it is not an array")
    return {name: x.astype(x.dtype.newbyteorder("="), copy=False) for name, x in arrays.items()}


def check_output(path: Path) -> None:
    _suffix(path)
    if not path.parent.is_dir():
        raise InvalidArgument(f"cannot write {path}: there is no folder {path.parent}")


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    suffix, content = _suffix(path), io.BytesIO()
    if suffix == ".safetensors":
        content.write(to_safetensors(arrays))
    elif any(array.dtype == dtypes.BFLOAT16 for array in arrays.values()):
        raise InvalidArgument(f"a {suffix} file cannot hold bfloat16; use .safetensors")
    elif suffix == ".npz":
        np.savez(content, **arrays)  # type: ignore[arg-type]
    elif len(arrays) == 1:
        np.save(content, next(iter(arrays.values())))
    else:
        raise InvalidArgument(f"a .npy file holds one array, and there are {len(arrays)}; use .npz")
    with replacing(path) as file:
        file.write(content.getbuffer())


def _suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InvalidArgument(f"a file of arrays must end in one of {', '.join(SUFFIXES)}: {path}")
    return suffix
