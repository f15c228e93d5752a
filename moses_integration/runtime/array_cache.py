"""A disk cache of arrays that are derived from large files, so that they are memory-mapped instead of rebuilt.

An entry is a directory with one ``.npy`` file for each field of a record, and a manifest. Its key is the content of
the source files, so a changed source is never served from the cache, and a copied one is.

The manifest has each array file's digest and ``stat`` signature. Loading compares only the signatures, and hashes a
file only if its signature has changed. A corrupt entry is rebuilt.
"""

import atexit
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from platformdirs import user_cache_path

from moses_integration.runtime.filesystem import compute_file_digest, create_locked_directory

_FORMAT_VERSION = 2
"""Increment this when a cached record type, or the code that builds it, changes."""

_MIN_SOURCE_BYTES = 1_000_000  # smaller files are parsed about as quickly as their entry is loaded
_MAX_CACHE_BYTES = 10_000_000_000
_IN_USE_SECONDS = 3_600  # a more recently used entry is kept, or a large model would evict its own parts
_TIMESTAMP_RESOLUTION_SECONDS = 2  # the coarsest timestamp resolution of a file system

_MANIFEST_NAME = ".treephrase-entry.json"
_ENTRY_NAME_PATTERN = re.compile(r"\w+-[0-9a-f]{32}")


class _ArrayFile(msgspec.Struct):
    """The manifest's item for one ``.npy`` file."""

    digest: str
    signature: str


def get_cache_directory() -> Path:
    """Return the directory of the cache entries.

    Raises:
        FileNotFoundError: The user has no home directory, and no environment variable names another.
    """
    try:
        return Path(os.environ.get("TREEPHRASE_CACHE") or user_cache_path("treephrase"), "models")
    except RuntimeError as error:
        raise FileNotFoundError(str(error)) from None


def load_or_build[Record: NamedTuple](
    record_type: type[Record], build: Callable[[], Record], files: Sequence[Path], settings: object = ()
) -> Record:
    """Load a record of arrays from the cache, or build and store it. Without a writable cache, it is built each time.

    Args:
        record_type: The type of the record.
        build: Builds the record.
        files: The files that `build` reads.
        settings: Whatever else the record depends on. Its ``repr`` is part of the key.

    Returns:
        The record, whose arrays may be mapped copy-on-write.
    """
    if sum(file.stat().st_size for file in files) < _MIN_SOURCE_BYTES:
        return build()
    try:
        directory = get_cache_directory()
    except OSError:
        return build()

    def locate_entry() -> Path:
        key = repr((_FORMAT_VERSION, [_get_source_digest(file, directory) for file in files], settings))
        return directory / f"{record_type.__name__.strip('_')}-{xxhash.xxh3_128_hexdigest(key.encode())}"

    entry = locate_entry()
    with suppress(OSError, ValueError, KeyError, msgspec.DecodeError):
        return _load_entry(record_type, entry)
    record = build()
    with suppress(OSError, ValueError, msgspec.DecodeError):
        if entry == locate_entry():  # no file changed while it was read
            _store_entry(record, entry)
            return _load_entry(record_type, entry)
    return record


def write_cache_file(subdirectory: str, suffix: str, content: bytes) -> Path:
    """Store a small generated file under the hash of its content.

    Args:
        subdirectory: The directory for such files, beside that of the cache entries.
        suffix: The file name's extension, with its dot.
        content: The file's content.

    Returns:
        The file's path. Without a writable cache, it is in a temporary directory that lasts as long as the process.
    """
    name = xxhash.xxh3_64_hexdigest(content) + suffix
    try:
        return _write_if_different(get_cache_directory().with_name(subdirectory) / name, content)
    except OSError:
        return _write_if_different(_get_process_directory() / name, content)


def pack_words(words: Sequence[str]) -> np.ndarray:
    """Encode `words` as a uint8 array of LF-terminated UTF-8 strings, for a cached record."""
    return np.frombuffer("\n".join([*words, ""]).encode(), np.uint8)


def unpack_words(packed: np.ndarray) -> list[str]:
    """Return the words that `pack_words` encoded in `packed`."""
    return packed.tobytes().decode().split("\n")[:-1]


@cache
def _get_process_directory() -> Path:
    """Return a temporary directory that is removed when the process exits."""
    directory = tempfile.mkdtemp(prefix="treephrase-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def _write_if_different(path: Path, content: bytes) -> Path:
    """Replace the file `path` atomically unless it has `content` already, and return `path`."""
    if not path.is_file() or path.read_bytes() != content:
        with create_locked_directory(path.parent, "partial-") as staging:
            (staging / "content").write_bytes(content)
            (staging / "content").replace(path)
    return path


def _get_signature(file: Path) -> str:
    """Return the inode, size and timestamps of `file`."""
    status = file.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _has_stable_signature(file: Path) -> bool:
    """Return whether the next write must change the signature, which is not guaranteed within one timestamp tick."""
    status = file.stat()
    return time.time() > max(status.st_mtime, status.st_ctime) + _TIMESTAMP_RESOLUTION_SECONDS


def _get_source_digest(file: Path, directory: Path) -> str:
    """Return the digest of `file`, which is memoised in the cache `directory` until the file's signature changes."""
    digest_file = (
        directory / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(f"{file.resolve()}:{_get_signature(file)}"))
    )
    with suppress(OSError, ValueError):
        if digest := digest_file.read_text("ascii"):
            return digest
    is_stable = _has_stable_signature(file)
    digest = compute_file_digest(file, xxhash.xxh3_128)
    if is_stable:
        with suppress(OSError):
            digest_file.parent.mkdir(parents=True, exist_ok=True)
            digest_file.write_text(digest, "ascii")
    return digest


def _load_entry[Record: NamedTuple](record_type: type[Record], entry: Path) -> Record:
    """Verify and map the arrays of `entry`. Raises `ValueError` if one was modified."""
    manifest = msgspec.json.decode((entry / _MANIFEST_NAME).read_bytes(), type=dict[str, _ArrayFile])
    arrays = []
    has_new_signatures = False
    for name in record_type._fields:
        file = entry / f"{name}.npy"
        expected = manifest[name]
        if (signature := _get_signature(file)) != expected.signature:
            is_stable = _has_stable_signature(file)
            if compute_file_digest(file, xxhash.xxh3_128) != expected.digest:
                raise ValueError(f"{file} was modified")
            if is_stable:  # the cache was copied or restored, and need not be hashed again
                expected.signature = signature
                has_new_signatures = True
        # Copy-on-write gives writable arrays, the type that the kernels were compiled for.
        arrays.append(np.asarray(np.load(file, "c")))
    with suppress(OSError):
        if has_new_signatures:
            _write_if_different(entry / _MANIFEST_NAME, msgspec.json.encode(manifest))
        os.utime(entry)
    return record_type._make(arrays)


def _store_entry(record: NamedTuple, entry: Path) -> None:
    """Write `record` to the directory `entry` atomically, after evicting entries to make space."""
    with create_locked_directory(entry.parent, "partial-") as staging:
        shutil.rmtree(entry, ignore_errors=True)  # it has this record's key as its name, and failed to load
        _evict_entries(entry.parent, sum(array.nbytes for array in record))
        staged = staging / entry.name
        staged.mkdir(0o700)
        manifest = {name: _save_array(staged / f"{name}.npy", array) for name, array in record._asdict().items()}
        (staged / _MANIFEST_NAME).write_bytes(msgspec.json.encode(manifest))
        staged.rename(entry)


def _save_array(file: Path, array: np.ndarray) -> _ArrayFile:
    """Write `array` to `file`, and return its manifest item."""
    np.save(file, array)
    backdated = time.time() - _TIMESTAMP_RESOLUTION_SECONDS  # so that even an immediate write changes the signature
    os.utime(file, (backdated, backdated))
    return _ArrayFile(compute_file_digest(file, xxhash.xxh3_128), _get_signature(file))


def _evict_entries(directory: Path, required_bytes: int) -> None:
    """Remove the least recently used entries until `required_bytes` fit. Only files in a manifest are counted."""
    entries = [
        path for path in directory.iterdir() if _ENTRY_NAME_PATTERN.fullmatch(path.name) and not path.is_symlink()
    ]
    total_bytes = required_bytes
    for entry in sorted(entries, key=os.path.getmtime, reverse=True):
        with suppress(OSError, ValueError, msgspec.DecodeError):
            manifest = msgspec.json.decode((entry / _MANIFEST_NAME).read_bytes(), type=dict[str, _ArrayFile])
            files = [file for file in entry.glob("*.npy") if file.stem in manifest]
            total_bytes += sum(file.stat().st_size for file in files)
            if total_bytes > _MAX_CACHE_BYTES and time.time() > entry.stat().st_mtime + _IN_USE_SECONDS:
                for file in [*files, entry / _MANIFEST_NAME]:
                    file.unlink()
                entry.rmdir()
