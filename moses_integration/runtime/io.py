"""Reading and validating text files as Moses reads them: UTF-8, with LF as the only line terminator."""

import codecs
import errno
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BufferedIOBase
from typing import IO, cast

from isal.igzip_lib import IsalError
from xopen import xopen

from moses_integration.runtime.validation import ValidationError

StrPath = str | os.PathLike[str]

_BLOCK_BYTES = 1 << 23
_EAGER_BLOCK_BYTES = 1 << 16
MAX_LINE_BYTES = 1 << 24
MAX_SENTENCE_CHARACTERS = 100_000

_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as text",
    rb"(?s:.{257})ustar(\x00|  \x00)": "a tar archive; unpack it, and give the files in it",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive; unpack it, and give the files in it",
    rb"\xd0\xcf\x11\xe0": "an office document; save it as text",
    rb"\xde\x12\x04\x95|\x95\x04\x12\xde": "a gettext MO file, which is not supported; convert it to TMX",
    rb'(?:\s*#.*\n)*+\s*(?:msgctxt|msgid) +"': "a gettext PO file, which is not supported; convert it to TMX",
    rb"PAR1\x15|ARROW1\x00": "a Parquet or Arrow file; export it as JSON Lines, as Dataset.to_json does",
    rb"\s*(?:%%.*\n\s*)*+#(?:FORMAT \d+|BOT [A-Z]+|BOS \d+)\s": (
        "in NEGRA export format, which is not supported; convert it to continuous bracketed trees or to CoNLL-U"
    ),
    rb"(?s)\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)*+<(?:sub)?corpus\b.*?<(?:annotation|terminals)>": (
        "in TIGER XML format, which is not supported; convert it to continuous bracketed trees or to CoNLL-U"
    ),
    rb"# Sentence pair \(\d+\) source length": (
        "in GIZA's A3 format; give plain text, or a word alignment such as '0-0 1-2', "
        "which Moses writes to model/aligned.*"
    ),
}
"""The description of each unsupported file format, by a pattern that matches the start of such a file."""


@contextmanager
def open_input(path: StrPath) -> Iterator[IO[bytes]]:
    """Open a file for reading, and decompress it if necessary.

    Args:
        path: The file, or ``-`` for standard input.

    Yields:
        A binary stream.

    Raises:
        OSError: The file cannot be read.
        ValidationError: The compressed data is corrupt or truncated.
    """
    if path == "-" and sys.stdin is None:
        raise OSError(errno.EBADF, "it is closed", "standard input")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else xopen(path, "rb", threads=0) as stream:
            yield stream
    except (EOFError, lzma.LZMAError, zlib.error, IsalError, OSError) as error:  # type: ignore[misc]
        if isinstance(error, OSError) and error.errno:
            raise
        raise ValidationError(f"{path}: the compressed file is corrupt or truncated ({error})") from None


def read_blocks(path: StrPath, eager: bool = False) -> Iterator[tuple[int, bytes]]:
    """Read a text file in blocks of complete lines.

    Args:
        path: The file, which may be compressed, or ``-`` for standard input.
        eager: Whether to yield the lines that are available without waiting for a full block, as a pipe needs.

    Yields:
        The 1-based number of the block's first line, and the block. It is valid UTF-8 without a byte-order mark, and
        each line ends in LF without CR.

    Raises:
        ValidationError: The file is not UTF-8 text, or a line is longer than `MAX_LINE_BYTES`.
    """
    line_number = 1
    with open_input(path) as stream:
        while block := _read_block(stream, eager):
            is_too_long = len(block) - block.rfind(b"\n", 0, -1) > MAX_LINE_BYTES + 1
            if line_number == 1:
                block = block.removeprefix(codecs.BOM_UTF8)
                _validate_text_format(block, path)
            if block and not block.endswith(b"\n"):
                block += b"\n"
            if b"\r" in block:
                block = b"\n".join(line.rstrip(b"\r") for line in block.split(b"\n"))
            if error := _find_invalid_byte(block, is_too_long):
                offset, message = error
                if eager and (end := block.rfind(b"\n", 0, offset) + 1):
                    yield line_number, block[:end]
                line_number += block.count(b"\n", 0, offset)
                raise ValidationError(f"{path}, line {line_number}: {message}")
            yield line_number, block
            line_number += block.count(b"\n")


def _find_invalid_byte(block: bytes, is_too_long: bool) -> tuple[int, str] | None:
    """Return the offset of the first error in `block` and its description. `is_too_long` refers to the last line."""
    errors = []
    if is_too_long:
        errors.append((block.rfind(b"\n", 0, -1) + 1, f"this line is longer than {MAX_LINE_BYTES:,} bytes"))
    try:
        block.decode()
    except UnicodeDecodeError as error:
        errors.append((error.start, "the text is not UTF-8; save it as UTF-8"))
    if (offset := block.find(0)) >= 0:
        errors.append((offset, "the text has a NUL byte; remove it, or if the file is UTF-16, save it as UTF-8"))
    return min(errors, default=None)


def _read_block(stream: IO[bytes], eager: bool) -> bytes:
    """Read one block from `stream`, and the rest of its last line."""
    block = cast(BufferedIOBase, stream).read1(_EAGER_BLOCK_BYTES) if eager else stream.read(_BLOCK_BYTES)
    is_complete = not block or (eager and block.endswith(b"\n"))
    return block if is_complete else block + stream.readline(MAX_LINE_BYTES + 1)


def _validate_text_format(first_block: bytes, path: StrPath) -> None:
    """Raise an error that names the file's format if `first_block` shows that it is not line-based UTF-8 text."""
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, first_block):
            raise ValidationError(f"{path} is {description}")
    if first_block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValidationError(f"{path}, line 1: the text is not UTF-8 but UTF-16, or 'Unicode text'; save it as UTF-8")
    if b"\n" not in first_block and b"\r" in first_block.rstrip():
        raise ValidationError(f"{path}: lines end in a bare CR; save the file with LF or CRLF")


def read_bytes(path: StrPath) -> bytes:
    """Return the content of the file `path`, validated and normalised by `read_blocks`."""
    return b"".join(block for _, block in read_blocks(path))


def iter_lines(path: StrPath) -> Iterator[str]:
    """Yield the lines of the file `path` without their terminators, validated by `read_blocks`."""
    for _, block in read_blocks(path):
        yield from block.decode().split("\n")[:-1]


def read_lines(path: StrPath) -> list[str]:
    """Return the lines of the file `path` without their terminators, validated by `read_blocks`."""
    return list(iter_lines(path))


def validate_parallel(*files: tuple[StrPath, int], unit: str = "lines") -> None:
    """Check that parallel files have the same length.

    Args:
        *files: The name and the line count of each file.
        unit: What was counted, for the error message.

    Raises:
        ValidationError: Two counts differ.
    """
    first_name, expected = files[0]
    for name, count in files[1:]:
        if count != expected:
            raise ValidationError(
                f"{first_name} has {expected:,} {unit} but {name} has {count:,}; they must match one to one"
            )


def validate_length(length: int, max_length: int, name: StrPath, line_number: int, unit: str = "tokens") -> None:
    """Check the length of one line.

    Args:
        length: The line's length.
        max_length: The maximum length.
        name: The file's name, for the error message.
        line_number: The 1-based line number, for the error message.
        unit: The unit of both lengths.

    Raises:
        ValidationError: `length` exceeds `max_length`.
    """
    if length > max_length:
        raise ValidationError(
            f"{name}, line {line_number}: {length:,} {unit}, where the limit is {max_length:,}; "
            "put one sentence on each line"
        )


def validate_line_length(text: str, name: StrPath, line_number: int) -> None:
    """Check that a raw line is short enough to be a sentence, before it is tokenised.

    Args:
        text: The line.
        name: The file's name, for the error message.
        line_number: The 1-based line number, for the error message.

    Raises:
        ValidationError: `text` is longer than `MAX_SENTENCE_CHARACTERS`.
    """
    validate_length(len(text), MAX_SENTENCE_CHARACTERS, name, line_number, "characters")
