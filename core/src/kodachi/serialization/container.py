"""The container of a model file: safetensors with a format version and a checksum."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from kodachi.arrays import AnyArray
from kodachi.errors import LimitError, ModelFileError
from kodachi.limits import MAX_MODEL_FILE_BYTES
from kodachi.runtime import write_atomically

FORMAT_VERSION = 2

_VERSION_KEY = "kodachi_format"
_CHECKSUM_TENSOR = "sha256"
_SUPPORTED_DTYPES = frozenset(
    {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"}
)


def make_corruption_error(reason: str) -> ModelFileError:
    return ModelFileError(f"The model file is damaged: {reason}.")


def write_arrays(path: Path, arrays: Mapping[str, AnyArray]) -> None:
    """Write `arrays` and their checksum to `path` atomically."""
    tensors = {name: _to_little_endian(name, array) for name, array in arrays.items()}
    with_checksum = tensors | {
        _CHECKSUM_TENSOR: np.frombuffer(_compute_checksum(tensors), np.uint8)
    }
    content = safetensors.numpy.save(with_checksum, {_VERSION_KEY: str(FORMAT_VERSION)})
    _check_size(len(content))
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    except OSError as error:
        raise ModelFileError(
            f"Cannot write {str(path)!r}: {error.strerror}. Any earlier file there is unchanged."
        ) from error


def read_arrays(path: Path) -> dict[str, AnyArray]:
    """Return the arrays in `path`, after verifying its size, version and checksum."""
    try:
        if not path.is_file():
            raise ModelFileError(
                "It is a directory." if path.is_dir() else "There is no such file."
            )
        _check_size(path.stat().st_size)
        with safetensors.safe_open(path, "numpy") as file:
            _check_version((file.metadata() or {}).get(_VERSION_KEY, ""))
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except LimitError:
        raise
    except OSError as error:
        raise ModelFileError(f"It cannot be read: {error}.") from error
    # NumPy raises one of the last three for an unsupported dtype or shape.
    except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise ModelFileError(
            f"It is truncated, damaged or not a kodachi model file ({str(error)[:200]!r})."
        ) from error
    # Once onnx is imported, NumPy also accepts types such as bfloat16.
    if any(array.dtype.str[1:] not in _SUPPORTED_DTYPES for array in arrays.values()):
        raise ModelFileError("It has an unsupported array type, so it is not a kodachi model file.")
    if arrays.pop(_CHECKSUM_TENSOR, np.empty(0)).tobytes() != _compute_checksum(arrays):
        raise make_corruption_error("its checksum does not match. Copy or save it again")
    for name, array in arrays.items():
        if array.dtype == np.bool_ and array.view(np.uint8).max(initial=0) > 1:
            raise make_corruption_error(f"a Boolean in {name!r} is neither 0 nor 1")
    return arrays


def _to_little_endian(name: str, array: AnyArray) -> AnyArray:
    if not isinstance(array, np.ndarray) or array.dtype.str[1:] not in _SUPPORTED_DTYPES:
        raise ModelFileError(f"A model file holds only arrays of numbers, and {name!r} is not one.")
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def _compute_checksum(arrays: Mapping[str, AnyArray]) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        shape = ",".join(map(str, array.shape))
        digest.update(f"{name}\0{array.dtype.str[1:]}\0{shape}\0".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_MODEL_FILE_BYTES:
        raise LimitError(
            f"The model file size is {byte_count:,} bytes; the limit is {MAX_MODEL_FILE_BYTES:,}. "
            "Fit fewer or smaller trees, or fewer rows for kNN."
        )


def _check_version(version: str) -> None:
    if not version.isdecimal() or int(version) < 1:
        raise ModelFileError("It is a safetensors file, but not a kodachi model file.")
    if int(version) > FORMAT_VERSION:
        raise ModelFileError(
            f"It has format {int(version)}, and this kodachi reads up to format {FORMAT_VERSION}. "
            "Upgrade kodachi."
        )
