"""What a combination of tables by weighted counts needs besides each pair's entries (Sennrich 2012).

A table's c(e) and c(f) count for every pair with that phrase, including the pairs that only other tables have, so the
weighted totals of the phrases are computed in a pass of their own. Lexical weights need the counts of word pairs.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moses_integration.alignment.lexicon import BACKWARD, FORWARD, NULL, Lexicon, find_lexicon_files
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, parse_alignment_lines
from moses_integration.phrase_table.merge import TableFile
from moses_integration.phrase_table.phrase_alignment import AlignmentIndex, Bitext, compute_lexical_weights
from moses_integration.phrase_table.phrase_pairs import PAIR_COUNT
from moses_integration.phrase_table.reader import ALIGNMENT_FIELD, EntryBlock
from moses_integration.runtime.executor import SpillFile, Workspace, delete_spills, read_partition, write_spill
from moses_integration.runtime.float_format import parse_numbers
from moses_integration.runtime.hashing import factorize_keys
from moses_integration.runtime.io import read_blocks
from moses_integration.runtime.jit import map_in_threads
from moses_integration.runtime.string_array import StringArray
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus, WordIds

LEXICAL_COUNTS_PREFIX = "lex.counts"
"""The name, without ``.f2e`` and ``.e2f``, of the files that Moses' training writes with ``-write-lexical-counts``."""

_BYTES_PER_RECORD = 200
_PHRASE_RECORD = np.dtype([("hash", np.uint64), ("count", np.float64), ("slot", np.int64)])
_TOTAL_RECORD = np.dtype([("total", np.float64), ("slot", np.int64)])
_TOTAL_BYTES = np.dtype(np.float64).itemsize
_LEXICAL_COUNT_FIELDS = 4  # two words, their count, and the count of the second word


@dataclass(frozen=True)
class PhraseTotals:
    """The weighted c(e) and c(f) over all tables, for each line of each table, in a temporary file.

    The file is an array of float64 [lines of all tables, (c(e), c(f))]. A *slot* is an index into the flattened array.

    Attributes:
        path: The file.
        line_offsets: The index in the array of each table's first line, and the number of all lines.
    """

    path: Path
    line_offsets: Sequence[int]

    @classmethod
    def compute(
        cls, tables: Sequence[TableFile], stored_counts: Sequence[int], weights: Iterable[float], workspace: Workspace
    ) -> PhraseTotals:
        """Read the tables once, and sum their counts in partitions on disk.

        Args:
            tables: The phrase tables.
            stored_counts: The number of counts in each table's entries: 2 or 3.
            weights: The factor of each table's counts.
            workspace: The number of threads, the temporary directory and the memory limit.

        Returns:
            The totals.

        Raises:
            ValidationError: An entry's counts are malformed, or the memory limit is too small.
        """
        directory = workspace.temp_directory
        threads = workspace.workers.threads
        partition_size = workspace.compute_partition_size(0, _BYTES_PER_RECORD)
        line_offsets = [0]
        block_spills: list[SpillFile] = []
        for table, count_columns in zip(tables, stored_counts, strict=True):
            line_count = 0
            jobs = ((entries, count_columns, line_offsets[-1]) for entries in table.read_blocks())
            for records in map_in_threads(lambda job: _create_phrase_records(*job), jobs, threads):
                block_spills.append(write_spill(directory, records))
                line_count = int(records["slot"][-1]) // PAIR_COUNT + 1 - line_offsets[-1]
            line_offsets.append(line_offsets[-1] + line_count)
        slot_count = line_offsets[-1] * PAIR_COUNT
        partition_count = 1 + slot_count // partition_size
        table_weights = np.array(list(weights))

        def partition_by_hash(spill: SpillFile) -> SpillFile:
            records = read_partition([spill])
            delete_spills([spill])
            partitions = records["hash"] % np.uint64(partition_count)
            return write_spill(directory, records, partitions.view(np.int64), partition_count)

        hash_spills = list(map_in_threads(partition_by_hash, block_spills, threads))

        def sum_partition(partition: int) -> SpillFile:
            totals = _sum_phrase_counts(read_partition(hash_spills, partition), line_offsets, table_weights)
            return write_spill(directory, totals, totals["slot"] // partition_size, partition_count)

        slot_spills = list(map_in_threads(sum_partition, range(partition_count), threads))
        delete_spills(hash_spills)
        path = directory / secrets.token_hex(8)
        with path.open("wb") as stream:
            for partition in range(partition_count):
                records = read_partition(slot_spills, partition)
                totals = np.zeros(partition_size)
                totals[records["slot"] - partition * partition_size] = records["total"]
                stream.write(totals.data)
        delete_spills(slot_spills)
        return cls(path, line_offsets)

    def read_totals(self, table_index: int, entries: EntryBlock) -> np.ndarray:
        """Return the totals of consecutive `entries` of the table `table_index`, float64 [entries, (c(e), c(f))]."""
        if not len(entries):
            return np.empty((0, PAIR_COUNT))
        lines = self.line_offsets[table_index] + entries.line_numbers - 1
        count = (lines[-1] + 1 - lines[0]) * PAIR_COUNT
        totals = np.fromfile(self.path, np.float64, count, offset=lines[0] * PAIR_COUNT * _TOTAL_BYTES)
        return totals.reshape(-1, PAIR_COUNT).take(lines - lines[0], axis=0)


def _create_phrase_records(entries: EntryBlock, count_columns: int, line_offset: int) -> np.ndarray:
    """Return a record for the target and for the source of each of `entries`, whose table starts at `line_offset`."""
    records = np.empty((len(entries), PAIR_COUNT), _PHRASE_RECORD)
    # Inverting one side's hashes separates a source phrase from the same text as a target phrase.
    records["hash"] = np.column_stack([entries.target.compute_hashes(), ~entries.source.compute_hashes()])
    records["count"] = entries.parse_counts(count_columns)[:, :PAIR_COUNT]
    records["slot"] = (line_offset + entries.line_numbers[:, None] - 1) * PAIR_COUNT + np.arange(PAIR_COUNT)
    return records.ravel()


def _sum_phrase_counts(records: np.ndarray, line_offsets: Sequence[int], weights: np.ndarray) -> np.ndarray:
    """Return the total for each of `records`, which include all records of their phrases."""
    phrase_ids, first_records = factorize_keys(records["hash"].copy())
    tables = np.searchsorted(line_offsets, records["slot"] // PAIR_COUNT, side="right") - 1
    counts = np.zeros((len(first_records), len(weights)))
    counts[phrase_ids, tables] = records["count"]  # all entries of a phrase in one table have the same count
    totals = np.empty(len(records), _TOTAL_RECORD)
    totals["total"] = (counts @ weights)[phrase_ids]
    totals["slot"] = records["slot"]
    return totals


class CombinedLexicon:
    """Word translation probabilities from the weighted sum of several models' lexical counts. It is held in memory.

    Args:
        prefixes: The path of each model's count files, without ``.f2e`` and ``.e2f``.
        weights: The factor of each model's counts.

    Raises:
        ValidationError: A line is malformed.
    """

    def __init__(self, prefixes: Sequence[Path], weights: Sequence[float]) -> None:
        self._vocabularies = WordIds(), WordIds()
        for vocabulary in self._vocabularies:
            vocabulary.encode(["NULL"])  # an index in a vocabulary, plus `NULL`, is the word's id in the lexicon
        files = [find_lexicon_files(prefix) for prefix in prefixes]
        forward_pairs, forward = _sum_lexical_counts([paths[FORWARD] for paths in files], weights, *self._vocabularies)
        backward_pairs, backward = _sum_lexical_counts(
            [paths[BACKWARD] for paths in files], weights, *reversed(self._vocabularies)
        )
        pairs, rows = _factorize_pairs(np.vstack([forward_pairs, backward_pairs[:, ::-1]]))
        probabilities = np.full((len(pairs), 2), np.nan)
        probabilities[rows[: len(forward)], FORWARD] = forward
        probabilities[rows[len(forward) :], BACKWARD] = backward
        source, target = (
            Corpus(list(vocabulary)[1:], np.empty(0, np.int32), np.zeros(1, np.int64))
            for vocabulary in self._vocabularies
        )
        self._table = Lexicon(source.words, target.words, pairs + NULL, probabilities).build_table(source, target)

    def compute_lexical_weights(self, entries: EntryBlock) -> np.ndarray:
        """Compute lexical weights from the phrase-internal alignments that a table stores.

        Args:
            entries: Consecutive entries of a phrase table.

        Returns:
            float64 [entries, (lex(f|e), lex(e|f))].

        Raises:
            ValidationError: An alignment is malformed, or a phrase is too long.
        """
        if not len(entries):
            return np.empty((0, 2))
        source, target = map(self._encode_phrases, (entries.source, entries.target), self._vocabularies, strict=True)
        lengths = np.column_stack([source.lengths, target.lengths])
        if lengths.max() > MAX_ALIGNED_TOKENS:
            entries.raise_error(int(lengths.max(axis=1).argmax()), f"a phrase has over {MAX_ALIGNED_TOKENS} tokens")
        points = Corpus.from_columns([entries.fields[ALIGNMENT_FIELD]])
        alignment = parse_alignment_lines(points, lengths, entries.path, int(entries.line_numbers[0]))
        spans = np.zeros((len(entries), 4), np.int16)
        spans[:, 1::2] = lengths
        bitext = Bitext(source.ids, source.offsets, target.ids, target.offsets)
        index = AlignmentIndex.from_alignment(alignment, target)
        sentences = np.arange(len(entries), dtype=np.int32)
        return np.column_stack(
            [compute_lexical_weights(bitext, index, self._table, sentences, spans, side) for side in range(2)]
        )

    @staticmethod
    def _encode_phrases(phrases: StringArray, vocabulary: WordIds) -> Corpus:
        """Return `phrases` with the lexicon's word ids, and without words. An unknown word gets an unused id."""
        corpus = Corpus.from_columns([phrases])
        ids = np.array([vocabulary.get(word, len(vocabulary)) for word in corpus.words], np.int32) + NULL
        return Corpus((), ids[corpus.ids], corpus.offsets)


def _sum_lexical_counts(
    paths: Sequence[str], weights: Sequence[float], given_vocabulary: WordIds, generated_vocabulary: WordIds
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct (given, generated) word pairs of one direction's files, and p(generated | given) of each."""
    pairs = [np.empty((0, 2), np.int32)]
    pair_counts = [np.empty(0)]
    given_totals = np.empty(0)
    for path, weight in zip(paths, weights, strict=True):
        file_totals = np.empty(0)
        for first_line, block in read_blocks(path):
            generated, given, counts = _parse_lexical_counts(block, path, first_line)
            given_ids = given_vocabulary.encode_tokens(given)
            pairs.append(np.column_stack([given_ids, generated_vocabulary.encode_tokens(generated)]))
            pair_counts.append(weight * counts[:, 0])
            file_totals = np.pad(file_totals, (0, len(given_vocabulary) - len(file_totals)))
            file_totals[given_ids] = weight * counts[:, 1]
        given_totals = np.pad(given_totals, (0, len(given_vocabulary) - len(given_totals)))
        given_totals[: len(file_totals)] += file_totals
    distinct_pairs, rows = _factorize_pairs(np.vstack(pairs))
    return distinct_pairs, np.bincount(rows, np.concatenate(pair_counts)) / given_totals[distinct_pairs[:, 0]]


def _parse_lexical_counts(block: bytes, path: str, first_line: int) -> tuple[StringArray, StringArray, np.ndarray]:
    """Return the generated words, the given words, and the counts [lines, (pair, given word)] of a `block` of lines."""
    tokens, offsets = StringArray.from_lines(block).split_tokens()
    is_entry = np.diff(offsets) == _LEXICAL_COUNT_FIELDS
    starts = offsets[:-1][is_entry]
    counts = np.column_stack([parse_numbers(tokens[starts + 2]), parse_numbers(tokens[starts + 3])])
    is_invalid = np.diff(offsets) > 0
    is_invalid[is_entry] = ~(counts > 0).all(axis=1)
    if is_invalid.any():
        raise ValidationError(
            f"{path}, line {first_line + is_invalid.argmax()}: expected two words and two positive counts"
        )
    return tokens[starts], tokens[starts + 1], counts


def _factorize_pairs(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of `pairs`, int32 [rows, 2], and the index of each row among them."""
    ids, first_rows = factorize_keys(np.ascontiguousarray(pairs, np.int32).view(np.uint64).ravel())
    return pairs[first_rows], ids
