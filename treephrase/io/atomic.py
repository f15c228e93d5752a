"""Atomic file writes, so that a partial file is never mistaken for a result, and validation of output paths."""

import errno
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from xopen import xopen

from moses_integration.runtime.io import StrPath
from treephrase.errors import ValidationError

_LINES_PER_WRITE = 4096
_PARTIAL_PREFIX = ".treephrase-partial-"
_STDOUT_DESCRIPTOR = 1
_MAX_SYMLINK_DEPTH = 40
_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


@contextmanager
def open_output(path: StrPath) -> Iterator[IO[bytes]]:
    """Open a temporary file that is renamed to `path` when the block exits without an error.

    Missing parent directories are created. A device, a pipe or an inherited file descriptor is written directly.

    Args:
        path: The output file, whose suffix selects the compression, or ``-`` for standard output.

    Yields:
        A binary stream.

    Raises:
        OSError: The file cannot be written. The error names `path`, not the temporary file.
    """
    if is_standard_output(path):
        if sys.stdout is None:
            raise OSError(errno.EBADF, "it is closed", "standard output")
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if (descriptor := _find_descriptor(path)) is not None:  # reopening would truncate a file that `>>` appends to
        with open(descriptor, "wb", closefd=False) as inherited_stream:
            yield inherited_stream
        return
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
    if target.exists() and not target.is_file():  # a device or a pipe cannot be replaced
        with target.open("wb") as device:
            yield device
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_path = target.with_name(f"{_PARTIAL_PREFIX}{secrets.token_hex(4)}-{target.name}")
    try:
        with xopen(partial_path, "wb", threads=0) as stream:
            if target.exists():
                shutil.copymode(target, partial_path)  # a private file stays private
            yield stream
        partial_path.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial_path)):
            error.filename = str(path)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def is_standard_output(path: StrPath) -> bool:
    """Return whether `path` is ``-`` or another name of standard output, such as /dev/stdout."""
    return path == "-" or _find_descriptor(path) == _STDOUT_DESCRIPTOR


def is_stream(path: StrPath) -> bool:
    """Return whether the output `path` is written directly, not atomically, and so has no usable parent directory."""
    return path == "-" or _find_descriptor(path) is not None or (Path(path).exists() and not Path(path).is_file())


def _find_descriptor(path: StrPath) -> int | None:
    """Return the open file descriptor that a `path` such as /dev/stdout or /dev/fd/3 names, or None."""
    current_path = Path(path).absolute()
    descriptor_directory = Path("/dev/fd").resolve()
    for _ in range(_MAX_SYMLINK_DEPTH):
        if (
            current_path.name.isdecimal()
            and current_path.parent.resolve() == descriptor_directory
            and current_path.exists()
        ):
            return int(current_path.name)
        if not current_path.is_symlink():
            break
        current_path = current_path.parent / current_path.readlink()
    return None


def remove_partial_files(path: Path) -> None:
    """Delete the temporary files of `open_output` that a killed process left.

    Args:
        path: An output file, or a directory to search recursively. No other process may be writing to it.
    """
    for partial_path in [*path.parent.glob(f"{_PARTIAL_PREFIX}*-{path.name}"), *path.rglob(f"{_PARTIAL_PREFIX}*")]:
        partial_path.unlink()


def join_lines(lines: Iterable[str]) -> bytes:
    """Return `lines` in UTF-8, each followed by LF."""
    return "\n".join([*lines, ""]).encode()


def escape_spreadsheet_cell(text: str) -> str:
    r"""Make text safe for a file that a spreadsheet program will open.

    Args:
        text: The content of one cell.

    Returns:
        The text on one line, after an apostrophe if it would be evaluated as a formula.

    >>> escape_spreadsheet_cell(" =1+1"), escape_spreadsheet_cell("a\tb")
    ("'=1+1", 'a b')
    """
    text = " ".join(text.split())
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


def write_lines(path: StrPath, lines: Iterable[str]) -> None:
    """Write `lines` to `path` with `open_output`, in UTF-8 and each followed by LF."""
    remaining_lines = iter(lines)
    with open_output(path) as stream:
        while batch := list(islice(remaining_lines, _LINES_PER_WRITE)):
            stream.write(join_lines(batch))


def write_blocks(path: StrPath, blocks: Iterable[bytes]) -> None:
    """Write the concatenation of `blocks` to `path` with `open_output`."""
    with open_output(path) as stream:
        for block in blocks:
            stream.write(block)


def to_path_list(paths: StrPath | Sequence[StrPath]) -> list[StrPath]:
    """Return `paths` as a list, whether it is one path or a sequence of them."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def validate_outputs_are_not_inputs(inputs: Iterable[StrPath | None], outputs: Iterable[StrPath | None]) -> None:
    """Reject an output that would overwrite an input, under any of its names. Call this before any work.

    Args:
        inputs: The files to read. None is skipped, and ``-`` is the file that standard input is redirected from.
        outputs: The files to write. None is skipped, and ``-`` is the file that standard output is redirected to.

    Raises:
        ValidationError: An output and an input are the same regular file.
    """
    input_ids = {_get_file_id(path, sys.stdin) for path in inputs if path} - {None}
    for output in outputs:
        if output and _get_file_id(output, sys.stdout) in input_ids:
            name = "standard output" if output == "-" else output
            raise ValidationError(f"{name} is also an input; choose another output path")


def _get_file_id(path: StrPath, standard_stream: IO[str] | None) -> tuple[int, int] | None:
    """Return the device and inode of `path` if it is a regular file. ``-`` stands for `standard_stream`."""
    try:
        status = os.fstat(standard_stream.fileno()) if path == "-" and standard_stream else Path(path).stat()
    except OSError, ValueError:  # the file does not exist, or the stream is closed or has no descriptor
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
