"""Reading text phrase tables and reordering tables in blocks of entries."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np

from moses_integration.runtime.float_format import parse_numbers
from moses_integration.runtime.hashing import find_rows
from moses_integration.runtime.io import StrPath, iter_lines, read_blocks
from moses_integration.runtime.string_array import StringArray
from moses_integration.runtime.validation import ValidationError

SOURCE_FIELD, TARGET_FIELD, SCORES_FIELD, ALIGNMENT_FIELD, COUNTS_FIELD = range(5)
"""Indexes into `EntryBlock.fields`."""

_BINARY_NAME = re.compile(r"\.(minphr|minlexr|binphr|binlexr)\b")
_SAMPLE_ENTRY_COUNT = 200


@dataclass(frozen=True)
class EntryBlock:
    """A block of table entries, which are parsed on demand. A malformed entry raises `ValidationError` then.

    Attributes:
        path: The table file, for error messages.
        line_numbers: The line number of each entry, from 1.
        lines: The text of each entry.
        has_targets: False for a reordering table that is conditioned on the source phrase only.
    """

    path: StrPath
    line_numbers: np.ndarray
    lines: StringArray
    has_targets: bool = True

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, indexes: np.ndarray | slice) -> EntryBlock:
        selected = EntryBlock(self.path, self.line_numbers[indexes], self.lines[indexes], self.has_targets)
        if isinstance(indexes, slice) and "fields" in vars(self):  # slicing cached fields is free, unlike splitting
            vars(selected)["fields"] = [field[indexes] for field in self.fields]
        return selected

    @property
    def scores_and_remainder(self) -> StringArray:
        """The text of each entry from its first score to the end of the line."""
        return StringArray(self.lines.data, self.fields[SCORES_FIELD].starts, self.lines.ends)

    @cached_property
    def fields(self) -> list[StringArray]:
        """The source, target, scores, alignment, counts and remainder of each entry. A missing field is empty."""
        fields = self.lines.split_fields(6)
        if not self.has_targets:
            fields.insert(TARGET_FIELD, StringArray(self.lines.data, self.lines.starts, self.lines.starts))
        syntax = "source ||| target ||| scores" if self.has_targets else "source ||| scores"
        is_invalid = (fields[SOURCE_FIELD].lengths == 0) | (fields[SCORES_FIELD].lengths == 0)
        self._validate_entries(is_invalid, f"expected {syntax}")
        return fields

    @property
    def source(self) -> StringArray:
        """The source phrases."""
        return self.fields[SOURCE_FIELD]

    @property
    def target(self) -> StringArray:
        """The target phrases."""
        return self.fields[TARGET_FIELD]

    def count_field_tokens(self, field_index: int) -> int:
        """Return the number of tokens in the field `field_index` of the first entry."""
        return len(self.fields[field_index][:1].split_tokens()[0])

    def parse_scores(self, expected_count: int) -> np.ndarray:
        """Return the scores, [entries, `expected_count`]. Raise `ValidationError` if an entry is malformed."""
        return self._parse_field(SCORES_FIELD, expected_count, "scores")

    def parse_counts(self, expected_count: int) -> np.ndarray:
        """Return the counts, [entries, `expected_count`]. Raise `ValidationError` if an entry is malformed."""
        return self._parse_field(COUNTS_FIELD, expected_count, "counts")

    def _parse_field(self, field_index: int, expected_count: int, field_name: str) -> np.ndarray:
        """Parse `expected_count` non-negative numbers from one field of each entry."""
        tokens, offsets = self.fields[field_index].split_tokens()
        self._validate_entries(np.diff(offsets) != expected_count, f"expected {expected_count} {field_name}")
        values = parse_numbers(tokens).reshape(len(self), expected_count)
        is_invalid = np.count_nonzero(values >= 0, axis=1) < expected_count
        self._validate_entries(is_invalid, f"the {field_name} must be numbers, and not negative")
        return values

    def _validate_entries(self, is_invalid: np.ndarray, message: str) -> None:
        """Raise `message` for the first entry where `is_invalid` is True, if there is one."""
        if is_invalid.any():
            self.raise_error(int(is_invalid.argmax()), message)

    def raise_error(self, index: int, message: str) -> NoReturn:
        """Raise a `ValidationError` with `message` and the file, line number and text of the entry at `index`."""
        text = self.lines[index : index + 1].to_strings()[0]
        raise ValidationError(f"{self.path}, line {self.line_numbers[index]}: {message}: {text[:120]!r}")


def is_text_table(path: Path) -> bool:
    """Return whether `path` is a readable file whose first line is a table entry."""
    try:
        return path.is_file() and not is_binarized(path) and "|||" in next(iter_lines(path), "")
    except OSError, ValueError:
        return False


def is_table(path: StrPath) -> bool:
    """Return whether `path` is a text or binarised table rather than a moses.ini. An empty file is a table."""
    return is_binarized(path) or "|||" in next(filter(str.strip, iter_lines(path)), "|||")


def is_binarized(path: StrPath) -> bool:
    """Return whether `path` is a table in one of Moses' binary formats, judging by file names."""
    return (
        Path(path, "probing_hash.dat").exists()
        or Path(path, "Misc.dat").exists()
        or bool(_BINARY_NAME.search(Path(path).name))
    )


def read_entries(
    path: StrPath, source_filter: np.ndarray | None = None, has_targets: bool = True
) -> Iterator[EntryBlock]:
    """Stream the entries of a text table.

    Args:
        path: A phrase table or a reordering table.
        source_filter: A hash index of the source phrases to keep, or None for all.
        has_targets: Whether the entries have a target field.

    Yields:
        Non-empty blocks of entries, in file order.

    Raises:
        ValidationError: The table is binarised, hierarchical or factored.
    """
    if is_binarized(path):
        raise ValidationError(f"{path} is a binarised table; give the text table that it was made from")
    for first_line_number, block in read_blocks(path):
        lines = StringArray.from_lines(block)
        entries = EntryBlock(path, first_line_number + np.arange(len(lines)), lines, has_targets)[lines.lengths > 0]
        if first_line_number == 1:
            _validate_plain_phrases(entries[:_SAMPLE_ENTRY_COUNT])
        if source_filter is not None:
            source_hashes = entries.lines.split_fields(2)[SOURCE_FIELD].compute_hashes()
            entries = entries[find_rows(source_filter, source_hashes) >= 0]
        if len(entries):
            yield entries


def _validate_plain_phrases(entries: EntryBlock) -> None:
    """Reject `entries` if all phrases of one side end in a non-terminal, or all have factors."""
    if not len(entries):
        return
    for phrases in (entries.source.to_strings(), entries.target.to_strings()):
        if all(re.search(r" \[[^ ]+\]$", phrase) for phrase in phrases):
            entries.raise_error(0, "this is a hierarchical model's rule table, and only phrase tables are supported")
        if all(re.search(r"[^ ]\|[^ ]", phrase) for phrase in phrases):
            entries.raise_error(0, "this is a factored table, and only plain words are supported")
