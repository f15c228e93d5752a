"""File digests, path containment, and temporary directories that are cleaned up even after a kill."""

import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

lazy from filelock import FileLock, Timeout

from moses_integration.runtime.validation import ValidationError

KEEP_MARKER = ".in-use"
"""A temporary directory that contains this file is not removed, because another file refers to its content."""

_LOCK_FILE = ".lock"
_OWNER_MARKER = ".treephrase-temporary"


def compute_file_digest(path: Path, algorithm: str | Callable[[], Any] = "sha256") -> str:
    """Hash the content of a file.

    Args:
        path: The file to read.
        algorithm: A `hashlib` algorithm name, or the constructor of a hash object.

    Returns:
        The hexadecimal digest.
    """
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def is_safe_relative_path(name: str) -> bool:
    """Check that a stored file name cannot leave its directory on any operating system.

    Args:
        name: A path from a manifest or another untrusted list of files.

    Returns:
        Whether `name` is non-empty and has no root, drive, NUL character or ``..`` component.

    >>> [is_safe_relative_path(name) for name in ("corpus/train.en", "../notes.txt", "/etc/hosts", "C:notes", ".")]
    [True, False, False, False, False]
    """
    path = PureWindowsPath(name)  # splits at both kinds of separator
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def is_inside(path: Path, directory: Path) -> bool:
    """Check that no symbolic link or ``..`` component takes a path out of a directory.

    Args:
        path: The path to check. It need not exist.
        directory: The directory that should contain it.

    Returns:
        Whether both the directory entry `path` and its target are below `directory`.
    """
    root = directory.resolve()
    return path.parent.resolve().is_relative_to(root) and path.resolve().is_relative_to(root)


def read_file_inside(path: Path, directory: Path) -> bytes:
    """Read a file of an untrusted directory, in order to copy it.

    Args:
        path: The file.
        directory: The directory that must contain it.

    Returns:
        The file's content.

    Raises:
        ValidationError: `path` leads out of `directory` through a symbolic link.
    """
    if not is_inside(path, directory):
        raise ValidationError(
            f"{path} is a symbolic link to {path.resolve()}, outside {directory}; if that file is meant to be copied, "
            "replace the link with a copy of it"
        )
    return path.read_bytes()


@contextmanager
def create_locked_directory(parent: Path, prefix: str, mode: int = 0o700) -> Iterator[Path]:
    """Create a temporary directory that is locked while in use, after removing those of killed processes.

    Args:
        parent: The directory in which to create it. Missing parents are created.
        prefix: The start of its name.
        mode: Its permission bits, before the umask.

    Yields:
        The absolute path of the new directory. It is removed on exit unless it contains `KEEP_MARKER`.
    """
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_directories(parent, prefix)
    directory = parent.absolute() / f"{prefix}{secrets.token_hex(6)}"
    directory.mkdir(mode)
    try:
        with FileLock(directory / _LOCK_FILE):
            (directory / _OWNER_MARKER).touch()  # other processes test the lock only once this file exists
            yield directory
    finally:
        _remove_unless_kept(directory)


def find_temporary_directories(parent: Path, prefix: str) -> list[Path]:
    """List the directories that `create_locked_directory` created.

    Args:
        parent: The directory to search.
        prefix: The start of their names.

    Returns:
        Those that carry its marker file. Symbolic links and other programs' directories are excluded.
    """
    candidates = (path for path in parent.iterdir() if path.name.startswith(prefix) and not path.is_symlink())
    return [path for path in candidates if (path / _OWNER_MARKER).is_file() and not (path / _LOCK_FILE).is_symlink()]


def remove_abandoned_directories(parent: Path, prefix: str) -> list[Path]:
    """Remove the temporary directories that no process has locked, except those with `KEEP_MARKER`.

    Args:
        parent: The directory to search.
        prefix: The start of their names.

    Returns:
        The directories that are locked by a running process.
    """
    locked = []
    for directory in find_temporary_directories(parent, prefix):
        with suppress(OSError):  # it belongs to another user, or was removed concurrently
            try:
                FileLock(directory / _LOCK_FILE).acquire(blocking=False).lock.release()
            except Timeout:
                locked.append(directory)
            else:
                _remove_unless_kept(directory)
    return locked


def _remove_unless_kept(directory: Path) -> None:
    if not (directory / KEEP_MARKER).exists():
        shutil.rmtree(directory, ignore_errors=True)
