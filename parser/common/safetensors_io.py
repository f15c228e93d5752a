"""The container of all model files: safetensors with a JSON header, so that loading runs no code. It needs no torch.

The header's `version` is that of the model type, such as ``parser``, and `container` that of this module's format.
Container version 1 has no such key, and only `crc32`, the checksum of the array data. Version 2 adds `header_crc32`,
which covers the model type, the rest of the header, and each array's name, dtype and shape.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

CONTAINER_VERSION = 2


def dump_arrays(
    model_type: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], version: int = 1
) -> bytes:
    """Serialise a header and arrays, with checksums of both.

    Args:
        model_type: The type of model, such as ``parser``.
        header: JSON-serialisable settings and vocabularies.
        arrays: The arrays by name.
        version: The format version of `model_type`.

    Returns:
        The content of the file.
    """
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"version": version, "container": CONTAINER_VERSION, "crc32": _compute_data_checksum(arrays), **header}
    header["header_crc32"] = _compute_header_checksum(model_type, header, arrays)
    return save(arrays, {f"treephrase-{model_type}": json.dumps(header, ensure_ascii=False, separators=(",", ":"))})


@contextmanager
def open_arrays(
    path: Path, model_type: str, max_version: int = 1
) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """Read a model file and validate its versions and checksums.

    Args:
        path: The file.
        model_type: The expected type of model.
        max_version: The highest supported format version of `model_type`.

    Yields:
        The header, and the arrays by name.

    Raises:
        ValueError: The file has another type or a newer version, or is corrupt. A `KeyError` or `TypeError` in the
            `with` block counts as corruption.
    """
    try:
        with safe_open(path, "np") as file:
            header = json.loads(file.metadata()[f"treephrase-{model_type}"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["version"] > max_version:
            raise ValueError(f"{path} has {model_type} format {header['version']}; upgrade treephrase to read it")
        if "container" in header or "header_crc32" in header:
            if header["container"] > CONTAINER_VERSION:
                raise ValueError(f"{path} has container format {header['container']}; upgrade treephrase to read it")
            if header.pop("header_crc32") != _compute_header_checksum(model_type, header, arrays):
                raise ValueError(f"{path} is corrupt: its header does not match its checksum")
        if header["crc32"] != _compute_data_checksum(arrays):
            raise ValueError(f"{path} is corrupt: its weights do not match their checksum")
        yield header, arrays
    except SafetensorError, json.JSONDecodeError, KeyError, TypeError:
        raise create_corrupt_file_error(path, model_type) from None


def has_model_type(path: Path, model_type: str) -> bool:
    """Return whether `path` is a safetensors file with a header for `model_type`."""
    try:
        with safe_open(path, "np") as file:
            return f"treephrase-{model_type}" in (file.metadata() or {})
    except SafetensorError:
        return False


def create_corrupt_file_error(path: Path, model_type: str) -> ValueError:
    """Return the error for a file `path` that cannot be read as a `model_type`."""
    return ValueError(f"{path} is not a treephrase {model_type}, or is corrupt")


def _compute_header_checksum(model_type: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    return zlib.crc32(json.dumps([model_type, header, layout]).encode())


def _compute_data_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return checksum
