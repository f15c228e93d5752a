r"""Arrays of strings in one byte buffer, to split, hash and join the lines of large files in compiled loops.

>>> source, target, rest = StringArray.from_lines(b"the law ||| la ley ||| 0.5\nwe ||| nos\n").split_fields(3)
>>> join_columns(target, b" <- ", source).to_strings()
['la ley <- the law', 'nos <- we']
>>> tokens, offsets = source.split_tokens()
>>> tokens.to_strings(), offsets.tolist()
(['the', 'law', 'we'], [0, 2, 3])
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from moses_integration.runtime.escape_codes import ESCAPED_CHARACTERS
from moses_integration.runtime.hashing import GOLDEN_RATIO, extend_hash, factorize_keys, mix_hash
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.runtime.ragged import compute_offsets

SPACE, _TAB, _NEWLINE, _BAR, _AMPERSAND, _SEMICOLON = b" \t\n|&;"
_SEPARATOR_BYTES = len("|||")
_MAX_ESCAPE_BYTES = max(map(len, ESCAPED_CHARACTERS))
_ESCAPE_CODES = np.array([int.from_bytes(code.encode()) for code in ESCAPED_CHARACTERS])  # as big-endian integers
_ESCAPED_BYTES = np.array([ord(character) for character in ESCAPED_CHARACTERS.values()])
_WORD_SEED = np.uint64(0xCBF29CE484222325)


@dataclass(frozen=True)
class StringArray:
    """An array of UTF-8 strings, where string k is ``data[starts[k]:ends[k]]``.

    Indexing and splitting return arrays that share `data` with the original.

    Attributes:
        data: uint8 [bytes].
        starts: int64 [strings].
        ends: int64 [strings].
    """

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_lines(cls, block: bytes) -> StringArray:
        """Split `block` into lines. Each line, including the last, must end in LF."""
        data = np.frombuffer(bytearray(block), np.uint8)
        ends = np.flatnonzero(data == _NEWLINE)
        return cls(data, np.append(0, ends + 1)[:-1], ends)

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> StringArray:
        """Encode `strings`, which must not contain LF."""
        return cls.from_lines("\n".join([*strings, ""]).encode())

    @classmethod
    def from_offsets(cls, data: np.ndarray, offsets: np.ndarray) -> StringArray:
        """Wrap the ragged array of bytes `data` with the row `offsets`."""
        return cls(data, offsets[:-1], offsets[1:])

    @classmethod
    def concatenate(cls, arrays: Sequence[StringArray]) -> StringArray:
        """Copy the strings of all `arrays` into one array, whose buffer has no unused bytes."""
        packed = [join_columns(array) for array in arrays]
        lengths = np.concatenate([array.lengths for array in packed])
        return cls.from_offsets(np.concatenate([array.data for array in packed]), compute_offsets(lengths))

    def __len__(self) -> int:
        """Return the number of strings."""
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> StringArray:
        """Select the strings at `rows`, which are indexes, a boolean mask or a slice."""
        return StringArray(self.data, self.starts[rows], self.ends[rows])

    @property
    def lengths(self) -> np.ndarray:
        """The length of each string in bytes."""
        return self.ends - self.starts

    def to_strings(self) -> list[str]:
        """Decode all strings."""
        return join_lines(self).decode().split("\n")[:-1]

    def split_fields(self, field_count: int) -> list[StringArray]:
        """Split each string at ``|||``, and strip spaces and tabs from the fields.

        Args:
            field_count: The number of fields. The last one contains the remainder, and missing ones are empty.

        Returns:
            One array for each field.
        """
        starts, ends = _split_fields(self.data, self.starts, self.ends, field_count)
        return [StringArray(self.data, starts[k], ends[k]) for k in range(field_count)]

    def split_tokens(self) -> tuple[StringArray, np.ndarray]:
        """Split each string at spaces and tabs.

        Returns:
            All tokens, and the offsets of each string's tokens, int64 [strings + 1].
        """
        capacity = int((self.lengths + 1).sum()) // 2  # a token and its delimiter take at least two bytes
        starts, ends, offsets = _split_tokens(self.data, self.starts, self.ends, capacity)
        return StringArray(self.data, starts, ends), offsets

    def compute_hashes(self) -> np.ndarray:
        """Return the phrase hash of each string, uint64 [strings]. It is independent of spacing and escaping."""
        return _hash_phrases(self.data, self.starts, self.ends, True)

    def factorize(self) -> tuple[np.ndarray, list[str]]:
        """Assign consecutive ids to the distinct strings of an array of tokens, in order of first occurrence.

        Returns:
            The id of each string, int32 [strings], and the token for each id.
        """
        ids, first_rows = factorize_keys(_hash_phrases(self.data, self.starts, self.ends, False))
        return ids, self[first_rows].to_strings()


def join_columns(first: StringArray, *others: StringArray | bytes) -> StringArray:
    """Concatenate string arrays element-wise.

    Args:
        first: The start of each string.
        *others: Arrays of the same length as `first`, or constant bytes that are appended to every string.

    Returns:
        The concatenated strings, in a new buffer without unused bytes.
    """
    columns: list[tuple[StringArray, bytes]] = []  # each array, with the constant bytes that follow it
    for operand in (first, *others):
        if isinstance(operand, StringArray):
            columns.append((operand, b""))
        else:
            column, suffix = columns.pop()
            columns.append((column, suffix + operand))
    offsets = compute_offsets(sum(column.lengths + len(suffix) for column, suffix in columns))
    data = np.empty(offsets[-1], np.uint8)
    cursors = offsets[:-1].copy()
    for column, suffix in columns:
        _scatter_strings(data, cursors, column.data, column.starts, column.ends, np.frombuffer(suffix, np.uint8))
    return StringArray.from_offsets(data, offsets)


def join_lines(first: StringArray, *others: StringArray | bytes) -> bytes:
    """Concatenate `first` and `others` as `join_columns` does, and return the strings as LF-terminated lines."""
    return join_columns(first, *others, b"\n").data.tobytes()


def merge_sorted(first: StringArray, second: StringArray) -> tuple[bytes, int]:
    """Merge one block of a sorted file with the additional lines that belong into it.

    Args:
        first: The block's lines, sorted by bytes.
        second: The additional lines, sorted by bytes. Only those that sort before the last of `first` are merged.

    Returns:
        The merged LF-terminated lines, and the number of lines that were consumed from `second`.
    """
    indexes = _find_insertion_points(first.data, first.starts, first.ends, second.data, second.starts, second.ends)
    if not len(indexes):
        return join_lines(first), 0
    order = np.insert(np.arange(len(first)), indexes, len(first) + np.arange(len(indexes)))
    return join_lines(StringArray.concatenate([first, second[: len(indexes)]])[order]), len(indexes)


def format_phrases(vocabulary: StringArray, ids: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> StringArray:
    """Convert spans of word ids to space-separated text.

    Args:
        vocabulary: The word for each id.
        ids: The word ids.
        starts: The start of each phrase in `ids`.
        ends: The exclusive end of each phrase in `ids`.

    Returns:
        One string for each phrase.
    """
    starts = starts.astype(np.int64)
    ends = ends.astype(np.int64)
    return StringArray.from_offsets(
        *_format_phrases(vocabulary.data, vocabulary.starts, vocabulary.ends, ids, starts, ends)
    )


@inline_kernel
def _is_blank(byte: int) -> bool:
    return byte in (SPACE, _TAB)


@inline_kernel
def _copy_bytes(out: np.ndarray, offset: int, data: np.ndarray, start: int, end: int) -> int:
    """Copy ``data[start:end]`` to `out` at `offset`, and return the offset after it."""
    for k in range(np.uint64(end - start)):  # unsigned indexes avoid numba's check for negative ones
        out[np.uint64(offset) + k] = data[np.uint64(start) + k]
    return offset + end - start


@kernel
def _scatter_strings(
    out: np.ndarray, cursors: np.ndarray, data: np.ndarray, starts: np.ndarray, ends: np.ndarray, suffix: np.ndarray
) -> None:
    """Write each string, followed by `suffix`, to `out` at its row's cursor, and advance that cursor."""
    for row in range(len(starts)):
        offset = _copy_bytes(out, cursors[row], data, starts[row], ends[row])
        cursors[row] = _copy_bytes(out, offset, suffix, 0, len(suffix))


@kernel
def _format_phrases(
    data: np.ndarray,
    word_starts: np.ndarray,
    word_ends: np.ndarray,
    ids: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes and the offsets of the phrases ``ids[start:end]``, given the arrays of the vocabulary."""
    byte_count = 0
    for row in range(len(starts)):
        for k in range(starts[row], ends[row]):
            byte_count += word_ends[ids[k]] - word_starts[ids[k]] + 1
    out = np.empty(byte_count, np.uint8)
    offsets = np.zeros(len(starts) + 1, np.int64)
    offset = 0
    for row in range(len(starts)):
        for k in range(starts[row], ends[row]):
            offset = _copy_bytes(out, offset, data, word_starts[ids[k]], word_ends[ids[k]])
            out[offset] = SPACE
            offset += k + 1 < ends[row]  # the space after a phrase's last word is overwritten
        offsets[row + 1] = offset
    return out, offsets


@kernel
def _find_insertion_points(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    new_data: np.ndarray,
    new_starts: np.ndarray,
    new_ends: np.ndarray,
) -> np.ndarray:
    """Return the row before which each new string belongs, up to the first that belongs after all rows."""
    insertion_points = np.empty(len(new_starts), np.int64)
    row = new_row = 0
    while row < len(starts) and new_row < len(insertion_points):
        offset = starts[row]
        new_offset = new_starts[new_row]
        while offset < ends[row] and new_offset < new_ends[new_row] and data[offset] == new_data[new_offset]:
            offset += 1
            new_offset += 1
        is_new_smaller = offset < ends[row] and (new_offset == new_ends[new_row] or new_data[new_offset] < data[offset])
        if is_new_smaller:
            insertion_points[new_row] = row
            new_row += 1
        else:
            row += 1
    return insertion_points[:new_row]


@inline_kernel
def _find_separator(data: np.ndarray, offset: int, limit: int) -> int:
    """Return the offset of the next ``|||``, or `limit`."""
    while offset + 2 < limit and not (data[offset] == _BAR and data[offset + 1] == _BAR and data[offset + 2] == _BAR):
        offset += 1 if data[offset + 2] == _BAR else _SEPARATOR_BYTES  # any skipped match would include that byte
    return offset if offset + 2 < limit else limit


@kernel
def _split_fields(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, field_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and the ends of each string's fields, both int64 [fields, strings]."""
    field_starts = np.empty((field_count, len(starts)), np.int64)
    field_ends = np.empty((field_count, len(starts)), np.int64)
    for row in range(len(starts)):
        start = starts[row]
        limit = ends[row]
        for field in range(field_count):
            end = _find_separator(data, start, limit) if field < field_count - 1 else limit
            next_start = min(end + _SEPARATOR_BYTES, limit)
            while start < end and _is_blank(data[start]):
                start += 1
            while start < end and _is_blank(data[end - 1]):
                end -= 1
            field_starts[field, row] = start
            field_ends[field, row] = end
            start = next_start
    return field_starts, field_ends


@kernel
def _split_tokens(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, capacity: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the starts and the ends of all tokens, at most `capacity`, and the offsets of each string's tokens."""
    token_starts = np.empty(capacity, np.int64)
    token_ends = np.empty(capacity, np.int64)
    offsets = np.zeros(len(starts) + 1, np.int64)
    token_count = 0
    for row in range(len(starts)):
        offset = starts[row]
        limit = ends[row]
        while offset < limit:
            start = offset
            while offset < limit and not _is_blank(data[offset]):
                offset += 1
            if offset > start:
                token_starts[token_count] = start
                token_ends[token_count] = offset
                token_count += 1
            offset += 1
        offsets[row + 1] = token_count
    return token_starts[:token_count], token_ends[:token_count], offsets


@inline_kernel
def _read_escape(data: np.ndarray, offset: int, limit: int) -> tuple[int, int]:
    """Decode the escape code, or the literal ampersand, at `offset`. Returns the byte and the offset after it."""
    code = 0
    for end in range(offset, min(offset + _MAX_ESCAPE_BYTES, limit)):
        code = code * 256 + data[end]
        if data[end] == _SEMICOLON:
            for k in range(len(_ESCAPE_CODES)):
                if _ESCAPE_CODES[k] == code:
                    return _ESCAPED_BYTES[k], end + 1
    return _AMPERSAND, offset + 1


@kernel
def _hash_phrases(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, unescape: bool) -> np.ndarray:
    """Hash each word bytewise with a variant of FNV-1a, and combine the word hashes of each string."""
    hashes = np.zeros(len(starts), np.uint64)
    for row in range(len(starts)):
        offset = starts[row]
        limit = ends[row]
        while offset < limit:
            start = offset
            word_hash = _WORD_SEED
            while offset < limit and not _is_blank(data[offset]):
                if unescape and data[offset] == _AMPERSAND:
                    byte, offset = _read_escape(data, offset, limit)
                else:
                    byte = np.int64(data[offset])
                    offset += 1
                word_hash = (word_hash ^ np.uint64(byte)) * GOLDEN_RATIO
            if offset > start:
                hashes[row] = extend_hash(hashes[row], mix_hash(word_hash))
            offset += 1
    return hashes
