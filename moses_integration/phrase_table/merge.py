"""Merging sorted tables in bounded memory.

An entry's *key* is the start of its line, ``source ||| target |||``. A table is sorted if its keys are in bytewise
order, as ``LC_ALL=C sort`` leaves them. The merge reads a block of each table at a time, and cuts the blocks into
windows, each of which has all tables' entries for one range of keys.
"""

import heapq
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np

from moses_integration.phrase_table.reader import EntryBlock, read_entries
from moses_integration.phrase_table.scoring import FIELD_SEPARATOR
from moses_integration.runtime.hashing import MISSING
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.runtime.string_array import StringArray, join_columns, join_lines
from moses_integration.text.corpus import Corpus

_KEY_SUFFIX = FIELD_SEPARATOR.rstrip()
_MAX_OPEN_RUNS = 100


class UnsortedTableError(Exception):
    """A table of a merge must go through `sort_table` first.

    Attributes:
        table: The table.
    """

    def __init__(self, table: TableFile) -> None:
        """Report that `table` is not sorted."""
        super().__init__(f"{table.path} is not sorted")
        self.table = table


@dataclass(frozen=True)
class TableFile:
    """A phrase table or a reordering table to merge.

    Attributes:
        path: The text file.
        score_count: The number of scores in each entry.
        has_targets: Whether its entries have a target phrase.
    """

    path: Path
    score_count: int
    has_targets: bool = True

    def read_blocks(self) -> Iterator[EntryBlock]:
        """Return the entries in file order."""
        return read_entries(self.path, has_targets=self.has_targets)


@dataclass(frozen=True)
class MergeWindow:
    """All tables' entries for one range of keys. The *rows* are the distinct keys in order.

    Attributes:
        blocks: The entries of each table, which may be none.
        block_keys: Their keys, which are strictly increasing within each table.
    """

    blocks: Sequence[EntryBlock]
    block_keys: Sequence[StringArray]

    @cached_property
    def _keys(self) -> StringArray:
        return _stack_strings(self.block_keys)

    @cached_property
    def indexes(self) -> np.ndarray:
        """Each row's index among the concatenated `blocks`, or `MISSING` if a table lacks it: int64 [tables, rows]."""
        offsets = compute_offsets([len(block) for block in self.blocks])
        return _merge_keys(self._keys.data, self._keys.starts, self._keys.ends, offsets)

    @cached_property
    def is_present(self) -> np.ndarray:
        """Whether each table has each row, bool [tables, rows]."""
        return self.indexes != MISSING

    @cached_property
    def first_tables(self) -> np.ndarray:
        """The index of the first table that has each row."""
        return self.is_present.argmax(axis=0)

    @cached_property
    def _first_indexes(self) -> np.ndarray:
        return self.indexes[self.first_tables, np.arange(len(self.first_tables))]

    @property
    def keys(self) -> StringArray:
        """The key of each row."""
        return self._keys[self._first_indexes]

    def select_first_strings(self, strings: Sequence[StringArray]) -> StringArray:
        """Return each row's string from the first table that has it, given the `strings` of each of `blocks`."""
        return _stack_strings(strings)[self._first_indexes]

    def select_first_values(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Return each row's values from the first table that has it, given the `values` of each of `blocks`."""
        return np.concatenate(values).take(self._first_indexes, axis=0)

    def sum_values(self, values: Sequence[np.ndarray], weights: Iterable[float]) -> np.ndarray:
        """Sum the values of each row over the tables that have it.

        Args:
            values: For each of `blocks`, [entries, columns].
            weights: The factor of each table.

        Returns:
            float64 [rows, columns].
        """
        weighted = [weight * table_values for weight, table_values in zip(weights, values, strict=True)]
        stacked = np.concatenate([*weighted, np.zeros((1, values[0].shape[1]))])  # `MISSING` selects the zeros
        return stacked.take(self.indexes, axis=0).sum(axis=0)


class TableMerge:
    """A merge of sorted tables. Of a table's entries with the same key, only the first is used.

    Args:
        tables: The tables.
        by_source: Whether keys consist of the source phrase only.

    Attributes:
        tables: The tables.
        duplicate_counts: The number of entries of each table that have been skipped for their repeated key.
    """

    def __init__(self, tables: Sequence[TableFile], by_source: bool = False) -> None:
        self.tables = tables
        self._by_source = by_source
        self.duplicate_counts = [0] * len(tables)

    def iter_windows(self) -> Iterator[MergeWindow]:
        """Read all tables once.

        Yields:
            Non-empty windows in key order.

        Raises:
            UnsortedTableError: A table is not sorted.
            ValidationError: An entry is malformed.
        """
        readers = [self._read_keyed_blocks(index) for index in range(len(self.tables))]
        no_keys = StringArray.from_strings([])
        blocks = [EntryBlock(table.path, np.empty(0, np.int64), no_keys, table.has_targets) for table in self.tables]
        keys = [no_keys] * len(readers)
        while True:
            for index, reader in enumerate(readers):
                if not len(blocks[index]):
                    blocks[index], keys[index] = next(reader, (blocks[index], no_keys))
            last_keys = [_get_bytes(table_keys, -1) for table_keys in keys if len(table_keys)]
            if not last_keys:
                return
            ends = [_count_keys_up_to(table_keys, min(last_keys)) for table_keys in keys]
            yield MergeWindow(
                [block[:end] for block, end in zip(blocks, ends, strict=True)],
                [table_keys[:end] for table_keys, end in zip(keys, ends, strict=True)],
            )
            blocks = [block[end:] for block, end in zip(blocks, ends, strict=True)]
            keys = [table_keys[end:] for table_keys, end in zip(keys, ends, strict=True)]

    def _read_keyed_blocks(self, index: int) -> Iterator[tuple[EntryBlock, StringArray]]:
        """Yield the non-empty blocks of the table `index` with their keys, without duplicates."""
        table = self.tables[index]
        previous_key = b""
        for entries in table.read_blocks():
            keys = _format_keys(entries, self._by_source)
            first_key = _get_bytes(keys, 0)
            signs = _compare_adjacent(keys.data, keys.starts, keys.ends)
            signs[0] = (first_key > previous_key) - (first_key < previous_key)
            if (signs < 0).any():
                raise UnsortedTableError(table)
            previous_key = _get_bytes(keys, -1)
            distinct = slice(None) if signs.all() else signs > 0
            self.duplicate_counts[index] += len(signs) - int(np.count_nonzero(signs))
            if signs.any():
                yield entries[distinct], keys[distinct]


def sort_table(table: TableFile, directory: Path, escaped: bool | None = None) -> TableFile:
    """Write a sorted copy of a table by an external merge sort. Entries with equal keys keep their order.

    Args:
        table: The table.
        directory: The directory for the copy and for temporary files.
        escaped: Whether to write the words with all of Moses' escapes or with the fewest, or None to keep them.

    Returns:
        The copy.

    Raises:
        ValidationError: An entry is malformed.
    """

    def get_key(line: bytes) -> bytes:
        return FIELD_SEPARATOR.join([*line.split(FIELD_SEPARATOR, 2)[: 1 + table.has_targets], b""])

    def write_run(lines: Iterable[bytes]) -> Path:
        path = directory / secrets.token_hex(8)
        with path.open("wb") as stream:
            stream.writelines(lines)
        return path

    def merge_runs(paths: Sequence[Path]) -> Path:
        with ExitStack() as stack:
            merged = write_run(heapq.merge(*(stack.enter_context(path.open("rb")) for path in paths), key=get_key))
        for path in paths:
            path.unlink()
        return merged

    runs = []
    for entries in table.read_blocks():
        entries.parse_scores(table.score_count)  # here an error has the line number in the user's file
        keys = _format_keys(entries, by_source=False, escaped=escaped)
        lines = join_lines(keys, b" ", entries.scores_and_remainder).split(b"\n")[:-1]
        runs.append(write_run(line + b"\n" for line in sorted(lines, key=get_key)))
    while len(runs) > 1:
        runs = [merge_runs(paths) for paths in batched(runs, _MAX_OPEN_RUNS, strict=False)]
    return replace(table, path=runs[0]) if runs else table


def _format_keys(entries: EntryBlock, by_source: bool, escaped: bool | None = None) -> StringArray:
    """Return the key of each of `entries`. See `TableMerge` for `by_source`, and `sort_table` for `escaped`."""
    source, target = (
        phrases if escaped is None else Corpus.from_columns([phrases]).format_lines(escaped)
        for phrases in (entries.source, entries.target)
    )
    if by_source or not entries.has_targets:
        return join_columns(source, _KEY_SUFFIX)
    return join_columns(source, FIELD_SEPARATOR, target, _KEY_SUFFIX)


def _get_bytes(strings: StringArray, index: int) -> bytes:
    return strings.data[strings.starts[index] : strings.ends[index]].tobytes()


def _count_keys_up_to(keys: StringArray, max_key: bytes) -> int:
    return bisect_right(range(len(keys)), max_key, key=lambda index: _get_bytes(keys, index))


def _stack_strings(arrays: Sequence[StringArray]) -> StringArray:
    """Concatenate `arrays` whose strings are in buffer order. One copy for each is faster than one for each string."""
    ranges = [(array.starts[0], array.ends[-1]) if len(array) else (0, 0) for array in arrays]
    buffers = [array.data[start:end] for array, (start, end) in zip(arrays, ranges, strict=True)]
    shifts = compute_offsets([len(buffer) for buffer in buffers])[:-1] - [start for start, _ in ranges]
    return StringArray(
        np.concatenate(buffers),
        np.concatenate([array.starts + shift for array, shift in zip(arrays, shifts, strict=True)]),
        np.concatenate([array.ends + shift for array, shift in zip(arrays, shifts, strict=True)]),
    )


@inline_kernel
def _compare_strings(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, first: int, second: int) -> int:
    """Return a negative number, 0 or a positive number if the string `first` sorts before, with or after `second`."""
    first_length = ends[first] - starts[first]
    second_length = ends[second] - starts[second]
    first_start = np.uint64(starts[first])
    second_start = np.uint64(starts[second])
    for k in range(np.uint64(min(first_length, second_length))):
        if data[first_start + k] != data[second_start + k]:
            return -1 if data[first_start + k] < data[second_start + k] else 1
    return first_length - second_length


@kernel
def _compare_adjacent(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return `_compare_strings` of each string and the previous one. The first element is uninitialised."""
    signs = np.empty(len(starts), np.int64)
    for row in range(1, len(starts)):
        signs[row] = _compare_strings(data, starts, ends, row, row - 1)
    return signs


@kernel
def _merge_keys(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Compute `MergeWindow.indexes`. Table k has the keys from ``offsets[k]`` to ``offsets[k + 1]``."""
    table_count = len(offsets) - 1
    indexes = np.empty((table_count, len(starts)), np.int64)
    cursors = offsets[:-1].copy()
    row = consumed_count = 0
    while consumed_count < len(starts):
        min_table = -1
        for table in range(table_count):
            indexes[table, row] = MISSING
            if cursors[table] < offsets[table + 1]:
                sign = -1 if min_table < 0 else _compare_strings(data, starts, ends, cursors[table], cursors[min_table])
                if sign < 0:
                    min_table = table
                if sign <= 0:
                    indexes[table, row] = cursors[table]
        for table in range(table_count):
            if table < min_table:  # its key was the smallest only among the tables before `min_table`
                indexes[table, row] = MISSING
            elif indexes[table, row] != MISSING:
                cursors[table] += 1
                consumed_count += 1
        row += 1
    return indexes[:, :row]
