"""Combining existing phrase tables and reordering tables, with the arithmetic of Moses' tools.

``interpolate`` and ``counts`` are the modes of tmcombine (Sennrich 2012), and ``fill-up`` is that of combine-ptables
(Bisazza, Ruiz and Federico 2011).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moses_integration.config.reordering_types import ReorderingType
from moses_integration.phrase_table.format_detection import TableFormat, get_trailing_fields, recover_counts
from moses_integration.phrase_table.merge import MergeWindow, TableMerge
from moses_integration.phrase_table.mixture_weights import DevPairs
from moses_integration.phrase_table.phrase_pairs import (
    LEXICAL_SCORES,
    N_COUNTS,
    N_STANDARD_SCORES,
    PAIR_COUNT,
    PROBABILITY_SCORES,
    SOURCE_COUNT,
)
from moses_integration.phrase_table.reader import ALIGNMENT_FIELD, SCORES_FIELD, EntryBlock, read_entries
from moses_integration.phrase_table.scoring import FIELD_SEPARATOR
from moses_integration.phrase_table.settings import TableCombination
from moses_integration.phrase_table.weighted_counts import CombinedLexicon, PhraseTotals
from moses_integration.runtime.executor import Workspace
from moses_integration.runtime.float_format import format_numbers
from moses_integration.runtime.hashing import build_index, factorize_keys, find_rows, hash_pairs
from moses_integration.runtime.jit import map_in_threads
from moses_integration.runtime.string_array import StringArray, join_lines

_INDICATOR_SCORE = 2.718  # e, as both of Moses' tools round it


class CombinedBlock(NamedTuple):
    """Consecutive entries of a combined phrase table.

    Attributes:
        text: Their lines.
        is_present: Whether each input table has each entry, bool [tables, entries].
    """

    text: bytes
    is_present: np.ndarray


class DevMatches(NamedTuple):
    """The result of looking up a dev set's phrase pair instances in all tables.

    Attributes:
        pairs: The distinct pairs that some table has.
        has_source: Whether some table has the source phrase of each instance.
    """

    pairs: DevPairs
    has_source: np.ndarray


@dataclass(frozen=True)
class TableCombiner:
    """Combines the phrase tables of several models, and their reordering tables.

    Attributes:
        formats: The format of each model's phrase table.
        combination: The method.
        weights: The positive weight of each model, on any scale. A fill-up ignores them.
        provenance: Whether to append an indicator score for each model; in a fill-up, for each but the first.
        keep_smoothing: Whether ``counts`` uses the discounted c(f,e) that a smoothed table's probabilities imply.
        lexicon: The lexicon from which ``counts`` recomputes lexical weights. Without one, they are the mean of the
            stored ones, weighted by each table's weighted c(f,e).
    """

    formats: Sequence[TableFormat]
    combination: TableCombination
    weights: Sequence[float]
    provenance: bool = False
    keep_smoothing: bool = False
    lexicon: CombinedLexicon | None = None

    @property
    def shared_score_count(self) -> int:
        """The number of scores that are combined: all if the tables have equally many, and else the standard ones."""
        score_counts = {table.n_scores for table in self.formats}
        return score_counts.pop() if len(score_counts) == 1 else N_STANDARD_SCORES

    @property
    def indicator_count(self) -> int:
        """The number of provenance scores that follow the combined ones."""
        return (len(self.formats) - (self.combination == "fill-up")) * self.provenance

    @cached_property
    def normalized_weights(self) -> np.ndarray:
        """`weights`, scaled so that the first is 1 for ``counts``, and otherwise so that they sum to 1."""
        return np.array(self.weights) / (self.weights[0] if self.combination == "counts" else sum(self.weights))

    def render_phrase_table(self, merge: TableMerge, workspace: Workspace) -> Iterator[CombinedBlock]:
        """Combine the phrase tables.

        Args:
            merge: A merge of the files of `formats`, or of sorted copies of them.
            workspace: The number of threads, the temporary directory and the memory limit.

        Yields:
            The combined table, in key order.

        Raises:
            UnsortedTableError: A table is not sorted.
            ValidationError: An entry is malformed.
        """
        totals = None
        if self.combination == "counts":
            stored_counts = [table.layout.n_counts for table in self.formats]
            totals = PhraseTotals.compute(merge.tables, stored_counts, self.normalized_weights, workspace)
        yield from map_in_threads(
            lambda window: self._render_window(window, totals), merge.iter_windows(), workspace.workers.threads
        )

    def _render_window(self, window: MergeWindow, totals: PhraseTotals | None) -> CombinedBlock:
        """Format the entries of one `window`. `totals` is given for a combination by counts."""
        blocks = list(zip(window.blocks, self.formats, strict=True))
        scores = [entries.parse_scores(table.n_scores)[:, : self.shared_score_count] for entries, table in blocks]
        if totals:
            combined_scores, counts = self._combine_counts(window, scores, totals)
            score_text = format_numbers(combined_scores)
            suffixes = self._format_optional_fields(window, format_numbers(counts))
        else:
            if self.combination == "interpolate":
                score_text = format_numbers(self._interpolate_scores(window, scores))
            elif all(table.n_scores == self.shared_score_count for table in self.formats):
                score_text = window.select_first_strings([entries.fields[SCORES_FIELD] for entries in window.blocks])
            else:
                score_text = format_numbers(window.select_first_values(scores))
            suffixes = self._format_optional_fields(window, counts=None)
        indicators: list[StringArray | bytes] = []
        if self.provenance:
            is_set = window.is_present
            if self.combination == "fill-up":
                is_set = window.first_tables == np.arange(1, len(blocks))[:, None]
            indicators = [b" ", format_numbers(np.where(is_set.T, _INDICATOR_SCORE, 1.0))]
        return CombinedBlock(join_lines(window.keys, b" ", score_text, *indicators, *suffixes), window.is_present)

    def _interpolate_scores(self, window: MergeWindow, scores: Sequence[np.ndarray]) -> np.ndarray:
        """Return the weighted mean of the tables' `scores`, in which a table without the pair has the scores 0.

        An extra score that is constant, such as the phrase penalty of older tables, is averaged over the tables that
        have the pair, so that it stays constant.
        """
        weights = self.normalized_weights / self.normalized_weights.sum()
        combined = window.sum_values(scores, weights)
        for index in range(self.shared_score_count - N_STANDARD_SCORES):
            if all(table.extra_scores[index] != 1 for table in self.formats):
                combined[:, N_STANDARD_SCORES + index] /= weights @ window.is_present
        return combined

    def _combine_counts(
        self, window: MergeWindow, scores: Sequence[np.ndarray], totals: PhraseTotals
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and the weighted counts, [rows, (c(e), c(f), c(f,e))], of a combination by counts."""
        terms = []
        for entries, table, table_scores in zip(window.blocks, self.formats, scores, strict=True):
            counts = recover_counts(entries, table_scores, table.layout)
            pair_counts = counts[:, [PAIR_COUNT]]
            numerators = self._get_numerators(table, table_scores, counts)
            terms.append(np.hstack([pair_counts, numerators, pair_counts * table_scores[:, LEXICAL_SCORES]]))
        pair_counts, numerators, lexical_sums = np.hsplit(window.sum_values(terms, self.normalized_weights), [1, 3])
        phrase_counts = window.select_first_values([totals.read_totals(*item) for item in enumerate(window.blocks)])
        combined = self._interpolate_scores(window, scores)  # only the extra scores keep these values
        combined[:, PROBABILITY_SCORES] = np.divide(
            numerators, phrase_counts, out=np.zeros_like(phrase_counts), where=phrase_counts > 0
        )
        combined[:, LEXICAL_SCORES] = (
            window.select_first_values([self.lexicon.compute_lexical_weights(entries) for entries in window.blocks])
            if self.lexicon
            else lexical_sums / pair_counts
        )
        return combined, np.hstack([phrase_counts, pair_counts])

    def _get_numerators(self, table: TableFormat, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the c(f,e) in p(f|e) and in p(e|f) of some entries of `table`, given their `scores` and `counts`."""
        is_smoothed = table.discount_factors or table.count_error
        if table.layout.n_counts < N_COUNTS or (self.keep_smoothing and is_smoothed):
            return scores[:, PROBABILITY_SCORES] * counts[:, :PAIR_COUNT]
        return counts[:, [PAIR_COUNT] * 2]

    def _format_optional_fields(self, window: MergeWindow, counts: StringArray | None) -> list[StringArray | bytes]:
        """Return the columns after the scores, from the first table with each pair. `counts` replaces its counts.

        If the tables differ in their optional fields, the stored counts are dropped, since readers expect one layout.
        """
        layouts = {(table.layout.has_alignment, table.layout.n_counts) for table in self.formats}
        blocks = window.blocks
        if counts is None and len(layouts) == 1:
            return [window.select_first_strings([_get_text_after_scores(entries) for entries in blocks])]
        alignments = window.select_first_strings([entries.fields[ALIGNMENT_FIELD] for entries in blocks])
        if counts is None:
            remainders = window.select_first_strings([entries.fields[-1] for entries in blocks])
            return [FIELD_SEPARATOR, alignments, b" ||| ||| ", remainders]
        trailing_fields = window.select_first_strings(
            [get_trailing_fields(entries, table.layout) for entries, table in zip(blocks, self.formats, strict=True)]
        )
        return [FIELD_SEPARATOR, alignments, FIELD_SEPARATOR, counts, trailing_fields]

    def render_reordering_table(
        self, reordering_type: ReorderingType, weights: Sequence[float], merge: TableMerge, threads: int
    ) -> Iterator[bytes]:
        """Combine reordering tables: by fill-up, or else by the weighted mean over the tables that have an entry.

        Args:
            reordering_type: The type of the tables.
            weights: The weight of each reordering table.
            merge: A merge of the reordering tables, followed by the phrase tables of any models that have none. A key
                that only those have gets uniform probabilities, since the decoder charges nothing for a missing entry.
            threads: The number of threads.

        Returns:
            The combined table, in key order.

        Raises:
            UnsortedTableError: A table is not sorted.
            ValidationError: An entry is malformed.
        """
        score_count = reordering_type.n_scores

        def render_window(window: MergeWindow) -> bytes:
            scores = [entries.parse_scores(score_count) for entries in window.blocks[: len(weights)]]
            phrase_blocks = window.blocks[len(weights) :]
            scores += [np.full((len(entries), score_count), 1 / reordering_type.n_classes) for entries in phrase_blocks]
            if self.combination == "fill-up" and not phrase_blocks:
                text = window.select_first_strings([entries.scores_and_remainder for entries in window.blocks])
            elif self.combination == "fill-up":
                text = format_numbers(window.select_first_values(scores))
            else:
                sums = window.sum_values(scores, [*weights, *[0.0] * len(phrase_blocks)])
                sums = sums.reshape(-1, reordering_type.n_classes)
                totals = (sums @ np.ones(reordering_type.n_classes))[:, None]
                uniform = np.full_like(sums, 1 / reordering_type.n_classes)
                text = format_numbers(np.divide(sums, totals, out=uniform, where=totals > 0).reshape(-1, score_count))
            return join_lines(window.keys, b" ", text)

        return map_in_threads(render_window, merge.iter_windows(), threads)

    def match_dev_pairs(self, source_hashes: np.ndarray, target_hashes: np.ndarray, threads: int) -> DevMatches:
        """Read each phrase table once, and collect what it has for the phrase pair instances of a dev set.

        Args:
            source_hashes: The hash of each instance's source phrase.
            target_hashes: The hash of each instance's target phrase.
            threads: The number of threads.

        Returns:
            The matches. Smoothing is ignored in a combination by counts.

        Raises:
            ValidationError: An entry is malformed.
        """
        pair_ids, first_instances = factorize_keys(hash_pairs(source_hashes, target_hashes))
        keys = _hash_by_count_type(source_hashes[first_instances], target_hashes[first_instances])
        indexes = [build_index(type_keys) for type_keys in keys]
        counts = np.zeros((len(first_instances), len(self.formats), N_COUNTS))
        probabilities = np.zeros((len(first_instances), len(self.formats), len(PROBABILITY_SCORES)))

        def match_block(job: tuple[int, EntryBlock]) -> None:
            table_index, entries = job
            table = self.formats[table_index]
            hashes = _hash_by_count_type(entries.source.compute_hashes(), entries.target.compute_hashes())
            matches = np.array(list(map(find_rows, indexes, hashes, strict=True)))
            is_relevant = (matches >= 0).any(axis=0)
            scores = entries[is_relevant].parse_scores(table.n_scores)
            entry_counts = recover_counts(entries[is_relevant], scores, table.layout)
            for count_type, rows in enumerate(matches[:, is_relevant]):
                counts[rows[rows >= 0], table_index, count_type] = entry_counts[rows >= 0, count_type]
            rows = matches[PAIR_COUNT, is_relevant]
            probabilities[rows[rows >= 0], table_index] = scores[rows >= 0][:, PROBABILITY_SCORES]

        jobs = ((index, entries) for index, table in enumerate(self.formats) for entries in read_entries(table.path))
        for _ in map_in_threads(match_block, jobs, threads):
            pass
        for count_type in range(PAIR_COUNT):  # copy a phrase's counts from its first pair to its other pairs
            counts[:, :, count_type] = counts[find_rows(indexes[count_type], keys[count_type]), :, count_type]
        frequencies = np.bincount(pair_ids, minlength=len(first_instances))
        if self.combination == "counts":
            pairs = DevPairs.from_counts(counts, frequencies)
        else:
            pairs = DevPairs.from_probabilities(probabilities, frequencies)
        return DevMatches(pairs, counts[:, :, SOURCE_COUNT].any(axis=1)[pair_ids])


def _hash_by_count_type(source_hashes: np.ndarray, target_hashes: np.ndarray) -> list[np.ndarray]:
    """Return the keys of c(e), c(f) and c(f,e) of some pairs."""
    return [target_hashes, source_hashes, hash_pairs(source_hashes, target_hashes)]


def _get_text_after_scores(entries: EntryBlock) -> StringArray:
    return StringArray(entries.lines.data, entries.fields[SCORES_FIELD].ends, entries.lines.ends)
