"""Finding the lines of one source phrase in a text table. This needs no index, and loads no compiled code."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from moses_integration.runtime.io import MAX_LINE_BYTES, StrPath, iter_lines, open_input
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.escapes import escape, split_tokens, unescape

_BLOCK_BYTES = 1 << 19  # a block that fits the CPU cache is searched faster
_BYTE_ORDER_MARK = "\ufeff".encode()


@dataclass(frozen=True)
class TableLine:
    """One line of a table.

    Attributes:
        path: The table file.
        text: The line without its terminator.
    """

    path: StrPath
    text: str

    def get_field(self, index: int) -> str:
        """Return the field with the 0-based `index`, unescaped and with single spaces. A missing field is empty."""
        fields = self.text.split("|||")
        return unescape(" ".join(split_tokens(fields[index]))) if index < len(fields) else ""

    def parse_numbers(self, index: int, allowed_counts: Sequence[int] | None = None) -> list[float]:
        """Parse a field of scores or counts.

        Args:
            index: The field's index.
            allowed_counts: How many numbers the field may have, or None for at least one.

        Returns:
            The numbers.

        Raises:
            ValidationError: The field has another number of tokens, or one that is not a non-negative number.
        """
        try:
            numbers = [float(token) for token in self.get_field(index).split()]
        except ValueError:
            numbers = [-1.0]
        has_allowed_count = bool(numbers) if allowed_counts is None else len(numbers) in allowed_counts
        if has_allowed_count and all(0 <= number < float("inf") for number in numbers):
            return numbers
        line_number = next((number for number, line in enumerate(iter_lines(self.path), 1) if line == self.text), 0)
        expected = " or ".join(map(str, allowed_counts)) if allowed_counts else "one or more"
        raise ValidationError(
            f"{self.path}, line {line_number}: expected {expected} non-negative numbers in field {index + 1}: "
            f"{self.text[:120]!r}"
        )


def find_lines(path: Path, words: Sequence[str], annotation_separator: str | None = None) -> list[TableLine]:
    """Scan a phrase table or a reordering table, which need not be sorted, for a source phrase.

    Args:
        path: The text table, which may be compressed.
        words: The phrase's unescaped words. The table may have them escaped or not.
        annotation_separator: If given, a word also matches itself followed by this separator and any annotation.

    Returns:
        The matching lines in file order.

    Raises:
        ValidationError: The file is corrupt, or its lines end in a bare CR.
    """
    forms = [dict.fromkeys([escape(word).encode(), word.encode()]) for word in words]
    annotation = b"(?:%s[^ \t\n]*)?" % re.escape(annotation_separator.encode()) if annotation_separator else b""
    phrase = b"[ \t]+".join(b"(?:%s)%s" % (b"|".join(map(re.escape, word_forms)), annotation) for word_forms in forms)
    pattern = re.compile(rb"\n(%s[ \t]*\|\|\|[^\r\n]*)" % phrase)
    prefixes = [b"\n" + form for form in forms[0]]
    return [
        TableLine(path, line.decode(errors="replace"))
        for block in _read_raw_blocks(path)
        if any(prefix in block for prefix in prefixes)  # several times faster than the regular expression
        for line in pattern.findall(block)
    ]


def _read_raw_blocks(path: Path) -> Iterator[bytes]:
    """Yield blocks of complete lines, each preceded by LF. Validation, as in `read_blocks`, would double the time."""
    with open_input(path) as stream:
        block = stream.read(_BLOCK_BYTES).removeprefix(_BYTE_ORDER_MARK)
        if b"\n" not in block and b"\r" in block.rstrip():
            raise ValidationError(f"{path}: lines end in a bare CR; save the file with LF or CRLF")
        while block:
            yield b"".join([b"\n", block, stream.readline(MAX_LINE_BYTES)])
            block = stream.read(_BLOCK_BYTES)
