"""Named arrays in safetensors files."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from opweld.errors import InvalidArgument
from opweld.ir.source import current_source


def save_arrays(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the whole file, or leaves the one that was there."""
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            file.write(safetensors.numpy.save(dense))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def load_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        message = f"cannot read {path} as a safetensors file: {error}"
        raise InvalidArgument(message, current_source()) from None
