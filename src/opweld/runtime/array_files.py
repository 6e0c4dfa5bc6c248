"""Named arrays in safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from opweld.errors import InvalidArgument
from opweld.ir import dtypes
from opweld.ir.source import current_source
from opweld.process.files import replacing

# The library's own table for NumPy has no bfloat16.
_DTYPES = {
    "BOOL": dtypes.BOOL,
    "U8": dtypes.UINT8,
    "U32": dtypes.UINT32,
    "I8": dtypes.INT8,
    "I16": dtypes.INT16,
    "I32": dtypes.INT32,
    "I64": dtypes.INT64,
    "F16": dtypes.FLOAT16,
    "BF16": dtypes.BFLOAT16,
    "F32": dtypes.FLOAT32,
    "F64": dtypes.FLOAT64,
}


def to_safetensors(arrays: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in arrays.items()})


def from_safetensors(content: bytes) -> dict[str, np.ndarray]:
    arrays = {}
    for name, record in sorted(safetensors.deserialize(content)):
        if (kind := record["dtype"]) not in _DTYPES:
            message = f"the tensor {name!r} needs one of {', '.join(_DTYPES)}, got {kind}"
            raise InvalidArgument(message, current_source())
        arrays[name] = np.frombuffer(record["data"], _DTYPES[kind]).reshape(record["shape"])
    return arrays


def save_arrays(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the whole file, or leaves the one that was there."""
    with replacing(path) as file:
        file.write(to_safetensors(arrays))


def load_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    try:
        return from_safetensors(Path(path).read_bytes())
    except (safetensors.SafetensorError, OSError) as error:
        message = f"cannot read {path} as a safetensors file: {error}"
        raise InvalidArgument(message, current_source()) from None
