"""The entries of a model's phrase tables in flat arrays, with a hash index of their source phrases.

Entry indices run through all tables in order. A *group* is the entries that one table has for one source phrase. They
are contiguous, and keep the order of the file.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.config.reader import MosesConfig
from moses_integration.phrase_table.reader import read_entries
from moses_integration.runtime.array_cache import load_or_build, pack_words, unpack_words
from moses_integration.runtime.float_format import format_numbers
from moses_integration.runtime.hashing import MISSING, build_index, factorize_keys, find_rows, hash_pairs, hash_spans
from moses_integration.runtime.ragged import compute_offsets, take_rows
from moses_integration.runtime.string_array import StringArray
from moses_integration.text.corpus import Corpus, WordIds

MIN_LOG_SCORE = -100.0
"""Moses' floor for a log score, which is also its score of an unknown word."""


class _PhraseTables(NamedTuple):
    """The cached arrays of all phrase tables. The class name and the field names are file names in the array cache.

    Attributes:
        groups_by_key: A hash index of `keys`.
        keys: uint64 [groups], the hash of each group's source phrase plus the index of its table.
        group_offsets: int64 [groups + 1], the range of entries of each group.
        table_offsets: int64 [tables + 1], the range of entries of each table.
        scores: float32, the log scores [entries, scores] of each table, flattened and concatenated.
        target_ids: int32, the concatenated word ids of all target phrases.
        target_offsets: int64 [entries + 1], the range of each entry in `target_ids`.
        target_words: The target vocabulary, from `pack_words`.
        source_words: The source phrases of one word, from `pack_words`.
    """

    groups_by_key: np.ndarray
    keys: np.ndarray
    group_offsets: np.ndarray
    table_offsets: np.ndarray
    scores: np.ndarray
    target_ids: np.ndarray
    target_offsets: np.ndarray
    target_words: np.ndarray
    source_words: np.ndarray


class SpanMatches(NamedTuple):
    """The groups that match the spans of a text, sorted by start, end and table.

    Attributes:
        starts: int64 [matches], the start of each span as an index into the text's `ids`.
        ends: int64 [matches], its exclusive end.
        groups: int64 [matches], the index of the group. It is `MISSING` for an unknown word, which is one that no
            table has as a source phrase.
    """

    starts: np.ndarray
    ends: np.ndarray
    groups: np.ndarray


class PhraseIndex:
    """The entries of all phrase tables of a configuration, indexed by source phrase.

    Args:
        config: A configuration whose phrase tables are all text files.
        filter_text: If given, only entries whose source phrase occurs in it are read, and the array cache is not used.

    Attributes:
        source_filter: A hash index of the phrases of `filter_text`, or None without one.
        group_offsets: int64 [groups + 1], the range of entries of each group.
        table_offsets: int64 [tables + 1], the range of entries of each table.
        targets: The target phrase of each entry.

    Raises:
        ValueError: If a table has an invalid line.
    """

    def __init__(self, config: MosesConfig, filter_text: Corpus | None = None) -> None:
        self._max_phrase_length = config.max_phrase_length
        self._paths = [config.get_file(table) for table in config.tables]
        self._score_counts = [config.get_score_count(table) for table in config.tables]
        self.source_filter = None if filter_text is None else filter_text.build_phrase_index(self._max_phrase_length)
        self._tables = self.load_derived_arrays(
            _PhraseTables, lambda: _read_tables(self._paths, self._score_counts, self.source_filter)
        )
        self.group_offsets = self._tables.group_offsets
        self.table_offsets = self._tables.table_offsets
        target_words = unpack_words(self._tables.target_words)
        self.targets = Corpus(target_words, self._tables.target_ids, self._tables.target_offsets)

    def load_derived_arrays[Record: NamedTuple](
        self, record_type: type[Record], build_record: Callable[[], Record], *paths: Path, format_name: str = ""
    ) -> Record:
        """Load or build arrays that are computed from these tables. They are cached unless the tables are filtered.

        Args:
            record_type: A named tuple of arrays.
            build_record: Computes the arrays.
            *paths: The files that `build_record` reads, besides the phrase tables.
            format_name: The format in which it reads `paths`, which becomes part of the cache key.

        Returns:
            The arrays.
        """
        if self.source_filter is not None:
            return build_record()
        settings = [*self._score_counts, format_name] if format_name else self._score_counts
        return load_or_build(record_type, build_record, [*self._paths, *paths], settings)

    def list_source_words(self) -> list[str]:
        """Return the source words that have an entry of their own in some table."""
        return unpack_words(self._tables.source_words)

    def get_table_scores(self, table_index: int) -> np.ndarray:
        """Return the log scores of the table `table_index`, as float32 [its entries, its scores]."""
        entry_counts = np.diff(self.table_offsets)
        offsets = compute_offsets(entry_counts * self._score_counts)
        scores = self._tables.scores[offsets[table_index] : offsets[table_index + 1]]
        return scores.reshape(entry_counts[table_index], self._score_counts[table_index])

    def get_table_indices(self, groups: np.ndarray) -> np.ndarray:
        """Return the index of the table that contains each of `groups`."""
        return np.searchsorted(self.table_offsets, self.group_offsets[groups], side="right") - 1

    def compute_source_hashes(self) -> np.ndarray:
        """Return the hash of each entry's source phrase, as uint64 [entries]."""
        groups = np.arange(len(self._tables.keys))
        return np.repeat(
            self._tables.keys - self.get_table_indices(groups).astype(np.uint64), np.diff(self.group_offsets)
        )

    def compute_pair_hashes(self) -> np.ndarray:
        """Return the hash of each entry's phrase pair, as uint64 [entries]."""
        return hash_pairs(self.compute_source_hashes(), hash_phrases(self.targets))

    def find_entries(self, source_hashes: np.ndarray, target_hashes: np.ndarray | None) -> np.ndarray:
        """Look up phrase pairs in all tables.

        Args:
            source_hashes: The hash of each source phrase.
            target_hashes: The hash of each target phrase, or None to accept any target.

        Returns:
            int64 [pairs], the index of an entry with the pair, or `MISSING`.
        """
        keys = np.unique(source_hashes)[:, None] + np.arange(len(self._paths), dtype=np.uint64)
        groups = find_rows(self._tables.groups_by_key, keys.ravel())
        groups = groups[groups != MISSING]
        group_sizes = self.group_offsets[groups + 1] - self.group_offsets[groups]
        entries = concatenate_ranges(self.group_offsets[groups], group_sizes)
        entry_keys = np.repeat(
            self._tables.keys[groups] - self.get_table_indices(groups).astype(np.uint64), group_sizes
        )
        query_keys = source_hashes
        if target_hashes is not None:
            entry_keys = hash_pairs(entry_keys, hash_phrases(PhrasePairBatch(self, entries).targets))
            query_keys = hash_pairs(source_hashes, target_hashes)
        matches = find_rows(build_index(entry_keys), query_keys)
        return np.append(entries, MISSING)[np.where(matches == MISSING, len(entries), matches)]

    def match_spans(self, text: Corpus) -> SpanMatches:
        """Look up every span of `text` up to the maximum phrase length, in every table."""
        positions = np.arange(len(text.ids))
        remaining_lengths = np.repeat(text.offsets[1:], text.lengths) - positions
        span_counts = np.minimum(remaining_lengths, self._max_phrase_length)
        starts = np.repeat(positions, span_counts)
        ends = concatenate_ranges(positions + 1, span_counts)

        table_count = len(self._paths)
        keys = hash_spans(text.hash_tokens(), starts, ends)[:, None] + np.arange(table_count, dtype=np.uint64)
        groups = find_rows(self._tables.groups_by_key, keys.ravel()).reshape(len(starts), table_count)
        is_match = groups != MISSING
        is_unknown = (ends - starts == 1) & ~is_match.any(axis=1)
        is_match[is_unknown, 0] = True
        spans, tables = np.nonzero(is_match)
        return SpanMatches(starts[spans], ends[spans], groups[spans, tables])


class ForcedPairs(NamedTuple):
    """The phrase pairs that constraints add.

    Attributes:
        source_hashes: uint64 [pairs], the hash of each source phrase.
        targets: The target phrase of each pair.
        log_probabilities: float32 [pairs].
        is_copy: bool [pairs], whether the pair counts as an unknown word.
    """

    source_hashes: np.ndarray
    targets: Corpus
    log_probabilities: np.ndarray
    is_copy: np.ndarray


@dataclass(frozen=True)
class PhrasePairBatch:
    """Phrase pairs to score. Pair indices run through `entries`, then `copied_words`, then `forced`.

    Attributes:
        phrase_index: The phrase tables.
        entries: int64, indices of entries of `phrase_index`.
        copied_words: Unknown words, each of which forms a pair with itself.
        forced: The pairs that constraints add, if any.
    """

    phrase_index: PhraseIndex
    entries: np.ndarray
    copied_words: Sequence[str] = ()
    forced: ForcedPairs | None = None

    def __len__(self) -> int:
        return self.forced_offset + (len(self.forced.targets) if self.forced else 0)

    @property
    def forced_offset(self) -> int:
        """The index of the first forced pair."""
        return len(self.entries) + len(self.copied_words)

    @property
    def is_copy(self) -> np.ndarray:
        """Whether each pair copies an unknown word."""
        is_copy = np.arange(self.forced_offset) >= len(self.entries)
        return np.append(is_copy, self.forced.is_copy) if self.forced else is_copy

    @cached_property
    def target_lengths(self) -> np.ndarray:
        """The number of target tokens of each pair."""
        offsets = self.phrase_index.targets.offsets
        lengths = np.append(
            offsets[self.entries + 1] - offsets[self.entries], np.ones(len(self.copied_words), np.int64)
        )
        return np.append(lengths, self.forced.targets.lengths) if self.forced else lengths

    @cached_property
    def copied_phrases(self) -> Corpus:
        """A phrase of one token for each of `copied_words`."""
        word_count = len(self.copied_words)
        return Corpus(self.copied_words, np.arange(word_count, dtype=np.int32), np.arange(word_count + 1))

    @cached_property
    def targets(self) -> Corpus:
        """The target phrase of each pair, with a vocabulary of only the words that occur."""
        table_targets = self.phrase_index.targets
        table_ids = table_targets.ids[
            concatenate_ranges(table_targets.offsets[self.entries], self.target_lengths[: len(self.entries)])
        ]
        ids, first_indices = factorize_keys(table_ids.astype(np.uint64))
        vocabulary = WordIds()
        vocabulary.encode(map(table_targets.words.__getitem__, table_ids[first_indices].tolist()))
        ids = np.append(ids, vocabulary.encode(self.copied_words))
        if self.forced:
            ids = np.append(ids, vocabulary.encode(self.forced.targets.words)[self.forced.targets.ids])
        return Corpus(list(vocabulary), ids, compute_offsets(self.target_lengths))


def hash_phrases(phrases: Corpus) -> np.ndarray:
    """Return the hash of each row of `phrases`, as uint64 [phrases]."""
    return hash_spans(phrases.hash_tokens(), phrases.offsets[:-1], phrases.offsets[1:])


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of the integer ranges that have the given `starts` and `lengths`.

    >>> concatenate_ranges(np.array([7, 2]), np.array([3, 2])).tolist()
    [7, 8, 9, 2, 3]
    """
    offsets = compute_offsets(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def compute_floored_log(probabilities: np.ndarray) -> np.ndarray:
    """Return the natural logarithms of `probabilities` as float32, with a floor of `MIN_LOG_SCORE`."""
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(probabilities), MIN_LOG_SCORE).astype(np.float32)


def format_scores(log_scores: np.ndarray) -> StringArray:
    """Return the scores field of a table entry for each row of `log_scores`, inverting `compute_floored_log`."""
    return format_numbers(np.where(log_scores > MIN_LOG_SCORE, np.exp(log_scores, dtype=np.float64), 0))


class _GrowingArray:
    """A flat array that grows in place. Concatenating its blocks at the end would need twice the memory."""

    def __init__(self, dtype: type, initial_values: Sequence[int] = ()) -> None:
        self._dtype = np.dtype(dtype)
        self._bytes = bytearray()
        self.extend(np.array(initial_values))

    def __len__(self) -> int:
        return len(self._bytes) // self._dtype.itemsize

    def extend(self, values: np.ndarray) -> None:
        """Append the flattened `values`."""
        self._bytes += values.astype(self._dtype, copy=False).tobytes()

    def to_array(self) -> np.ndarray:
        """Return a view of the values, after which `extend` must not be called."""
        return np.frombuffer(self._bytes, self._dtype)


def _read_tables(paths: Sequence[Path], score_counts: Sequence[int], source_filter: np.ndarray | None) -> _PhraseTables:
    """Read the entries of the tables at `paths` whose source is in `source_filter`, or all entries if it is None."""
    keys = _GrowingArray(np.uint64)
    group_offsets = _GrowingArray(np.int64)
    scores = _GrowingArray(np.float32)
    target_ids = _GrowingArray(np.int32)
    target_offsets = _GrowingArray(np.int64, [0])
    table_offsets = [0]
    source_words = WordIds()
    target_words = WordIds()
    entry_count = 0
    for table_index, path in enumerate(paths):
        last_source_hash = None
        for block in read_entries(path, source_filter):
            source_hashes = block.source.compute_hashes()
            group_starts = np.flatnonzero(
                np.append(source_hashes[0] != last_source_hash, source_hashes[1:] != source_hashes[:-1])
            )
            last_source_hash = source_hashes[-1]
            keys.extend(source_hashes[group_starts] + np.uint64(table_index))
            group_offsets.extend(entry_count + group_starts)
            entry_count += len(block)

            tokens, offsets = block.source[group_starts].split_tokens()
            source_words.encode_tokens(tokens[offsets[:-1][np.diff(offsets) == 1]])
            tokens, offsets = block.target.split_tokens()
            target_offsets.extend(len(target_ids) + offsets[1:])
            target_ids.extend(target_words.encode_tokens(tokens))
            scores.extend(compute_floored_log(block.parse_scores(score_counts[table_index])))
        table_offsets.append(entry_count)
    group_offsets.extend(np.array([entry_count]))
    tables = _PhraseTables(
        groups_by_key=build_index(keys.to_array()),
        keys=keys.to_array(),
        group_offsets=group_offsets.to_array(),
        table_offsets=np.array(table_offsets),
        scores=scores.to_array(),
        target_ids=target_ids.to_array(),
        target_offsets=target_offsets.to_array(),
        target_words=pack_words(list(target_words)),
        source_words=pack_words(list(source_words)),
    )
    return _merge_duplicate_groups(tables, score_counts)


def _merge_duplicate_groups(tables: _PhraseTables, score_counts: Sequence[int]) -> _PhraseTables:
    """Merge groups with the same key. They occur in an unsorted file, such as one to which entries were appended."""
    first_groups = find_rows(tables.groups_by_key, tables.keys)
    is_first = first_groups == np.arange(len(first_groups))
    if is_first.all():
        return tables
    entry_groups = np.repeat(first_groups, np.diff(tables.group_offsets))
    order = np.argsort(entry_groups, kind="stable")  # each entry stays within its table
    entry_score_counts = np.repeat(score_counts, np.diff(tables.table_offsets))
    target_ids, target_offsets = take_rows(tables.target_ids, tables.target_offsets, order)
    return tables._replace(
        groups_by_key=build_index(tables.keys[is_first]),
        keys=tables.keys[is_first],
        group_offsets=compute_offsets(np.bincount(entry_groups, minlength=len(is_first))[is_first]),
        scores=take_rows(tables.scores, compute_offsets(entry_score_counts), order)[0],
        target_ids=target_ids,
        target_offsets=target_offsets,
    )
