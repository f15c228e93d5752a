"""Merging additional phrase pairs into an existing phrase table and its reordering tables.

The existing tables are streamed, and only the added pairs are held in memory. The first pass over the phrase table
collects its counts of the added pairs and of their phrases. The second re-estimates its entries and merges in the new
ones.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from moses_integration.phrase_table.counting import PairCounts
from moses_integration.phrase_table.format_detection import get_trailing_fields, recover_counts
from moses_integration.phrase_table.phrase_pairs import (
    BASE,
    LEXICAL_SCORES,
    N_STANDARD_SCORES,
    PAIR_COUNT,
    PROBABILITY_SCORES,
    SOURCE_COUNT,
    TARGET_COUNT,
    PhrasePairs,
    compute_max_lengths,
)
from moses_integration.phrase_table.reader import ALIGNMENT_FIELD, EntryBlock, read_entries
from moses_integration.phrase_table.reordering import ReorderingEntries, recover_orientation_counts
from moses_integration.phrase_table.scoring import (
    Mixture,
    PhraseScorer,
    TableText,
    apply_discounts,
    compute_count_of_counts,
    compute_relative_frequencies,
    format_provenance_table,
    mix_counts,
    smooth_good_turing,
)
from moses_integration.phrase_table.sources import ReorderingTable, TableSource
from moses_integration.runtime.hashing import build_index, find_rows, hash_pairs
from moses_integration.runtime.jit import map_in_threads
from moses_integration.runtime.string_array import StringArray, join_lines, merge_sorted


class _ArraysByCountType(NamedTuple):
    """One array for each count type, in the order `TARGET_COUNT`, `SOURCE_COUNT`, `PAIR_COUNT`."""

    target: np.ndarray
    source: np.ndarray
    pair: np.ndarray

    @classmethod
    def from_hashes(cls, source_hashes: np.ndarray, target_hashes: np.ndarray) -> _ArraysByCountType:
        """Return the keys of all three count types for pairs with these `source_hashes` and `target_hashes`."""
        return cls(target_hashes, source_hashes, hash_pairs(source_hashes, target_hashes))


@dataclass
class _BaseOnlyTotals:
    """Totals over the existing table's pairs that no added source has. `entry_count` is that after pruning."""

    count_of_counts: np.ndarray
    token_count: float = 0.0
    type_count: int = 0
    entry_count: int = 0


class AugmentedTable:
    """An existing table and the pairs that other sources add to it.

    Args:
        base: The existing table.
        added: The pairs of the other sources. Their counts for the provenance `BASE` are 0.
        scorer: Combines the counts of all sources.
        source_filter: A hash index of the source phrases to write, or None for all.
        threads: The number of threads.

    Attributes:
        statistics: The statistics of the unfiltered table.
        max_source_length: The number of words in the longest added source phrase.
        part_count: None, since the number of parts that `render_parts` yields is not known.
    """

    def __init__(
        self, base: TableSource, added: PairCounts, scorer: PhraseScorer, source_filter: np.ndarray | None, threads: int
    ) -> None:
        self._base = base
        self._table = base.table
        self._scorer = scorer
        self._source_filter = source_filter
        self._threads = threads
        self.max_source_length = added.compute_max_source_length()
        self.part_count = None
        reordering_types = [table.reordering_type for table in base.reordering_tables]
        self._added, self._orientation_counts = added.build_pairs(np.arange(len(added)), reordering_types)
        hashes = _ArraysByCountType.from_hashes(added.hash_phrases(0), added.hash_phrases(1))
        self._hash_indexes = _ArraysByCountType(*map(build_index, hashes))
        # The added pairs' counts, as in `PhrasePairs`. A failed lookup returns -1, which selects a final row of zeros.
        self._counts = np.concatenate([self._added.counts, np.zeros((1, *self._added.counts.shape[1:]))])
        base_only = self._read_base_counts()
        for count_type in (TARGET_COUNT, SOURCE_COUNT):  # copy a phrase's count from its first pair to its other pairs
            first_pairs = find_rows(self._hash_indexes[count_type], hashes[count_type])
            self._counts[:-1, BASE, count_type] = self._counts[first_pairs, BASE, count_type]

        joint_counts = self._counts[:-1, :, PAIR_COUNT]
        self._count_of_counts = {
            mixture: compute_count_of_counts(mix_counts(joint_counts, mixture))
            + base_only.count_of_counts * mixture[BASE]
            for mixture in scorer.mixtures
        }
        self._is_new = joint_counts[:, BASE] == 0
        self._matches_filter = (
            np.ones(len(added), bool) if source_filter is None else find_rows(source_filter, hashes.source) >= 0
        )
        self._is_contributed = scorer.select_contributed_pairs(joint_counts, added.first_instances.get_max_lengths)
        added_statistics = scorer.compute_statistics(joint_counts, added.first_instances.get_max_lengths())
        has_counts = base.table.layout.n_counts > 0
        self.statistics = replace(
            added_statistics,
            base_tokens=round(joint_counts[:, BASE].sum() + base_only.token_count) if has_counts else None,
            base_types=added_statistics.base_types + base_only.type_count,
            rows=added_statistics.rows + base_only.entry_count,
        )

    def _find_added_pairs(self, entries: EntryBlock) -> _ArraysByCountType:
        """Return the index of the first added pair with each entry's target, its source, and both; -1 if none."""
        hashes = _ArraysByCountType.from_hashes(entries.source.compute_hashes(), entries.target.compute_hashes())
        return _ArraysByCountType(*map(find_rows, self._hash_indexes, hashes, strict=True))

    def _read_base_counts(self) -> _BaseOnlyTotals:
        """First pass: store the table's counts of the added pairs and their phrases, and total its other pairs."""

        def scan_block(entries: EntryBlock) -> tuple[_ArraysByCountType, np.ndarray, np.ndarray]:
            counts = recover_counts(entries, entries.parse_scores(self._table.n_scores), self._table.layout)
            pair_counts = np.zeros((len(entries), len(self._scorer.weights)), order="F")
            pair_counts[:, BASE] = counts[:, PAIR_COUNT]
            masks = self._scorer.select_entries(
                pair_counts, lambda: compute_max_lengths(entries.source, entries.target)
            )
            return self._find_added_pairs(entries), counts, masks[0]

        totals = _BaseOnlyTotals(compute_count_of_counts(np.zeros(0)))
        for matches, counts, is_kept in map_in_threads(scan_block, read_entries(self._table.path), self._threads):
            for count_type, pair_indexes in enumerate(matches):
                is_matched = pair_indexes >= 0
                self._counts[pair_indexes[is_matched], BASE, count_type] = counts[is_matched, count_type]
            is_base_only = matches.pair < 0
            joint_counts = counts[is_base_only, PAIR_COUNT]
            totals.count_of_counts += compute_count_of_counts(joint_counts)
            totals.token_count += joint_counts.sum()
            totals.type_count += len(joint_counts)
            totals.entry_count += int(np.count_nonzero(is_kept[is_base_only]))
        return totals

    def render_parts(self) -> Iterator[Iterable[TableText]]:
        """Score the existing and the added pairs.

        Yields:
            The text of the phrase tables, and then that of the reordering tables.
        """
        yield self._render_phrase_tables()
        yield self._render_reordering_tables()

    def _render_phrase_tables(self) -> Iterator[TableText]:
        """Second pass: yield the provenance table, and then the rescored entries merged with the new ones."""
        yield TableText(provenance_table=format_provenance_table(self._mask_added_pairs(self._matches_filter)))
        new_pairs = self._mask_added_pairs(self._is_new & self._matches_filter)
        new_lines = self._score_pairs(new_pairs, stored_probabilities=None)
        blocks = read_entries(self._table.path, self._source_filter)
        old_blocks = map_in_threads(self._rescore_entries, blocks, self._threads)
        yield from map(TableText, _merge_lines(old_blocks, new_lines))

    def _mask_added_pairs(self, is_selected: np.ndarray) -> PhrasePairs:
        """Return all added pairs. Where `is_selected` is False, the counts are 0, so that no entry is written."""
        counts = self._counts[:-1] * is_selected[:, None, None]
        return replace(self._added, counts=counts, extra_scores=np.tile(self._table.extra_scores, (len(counts), 1)))

    def _rescore_entries(self, entries: EntryBlock) -> list[StringArray]:
        """Return the lines of each output table for a block of existing `entries`."""
        layout = self._table.layout
        scores = entries.parse_scores(self._table.n_scores)
        matches = self._find_added_pairs(entries)
        counts = np.stack([self._counts[indexes, :, count_type] for count_type, indexes in enumerate(matches)], axis=-1)
        counts[:, BASE] = recover_counts(entries, scores, layout)
        pairs = PhrasePairs(
            source=entries.source,
            target=entries.target,
            alignment=entries.fields[ALIGNMENT_FIELD],
            counts=counts,
            lexical_weights=scores[:, LEXICAL_SCORES],
            extra_scores=scores[:, N_STANDARD_SCORES:],
            trailing_fields=get_trailing_fields(entries, layout),
        )
        return self._score_pairs(pairs, stored_probabilities=scores[:, PROBABILITY_SCORES])

    def _score_pairs(self, pairs: PhrasePairs, stored_probabilities: np.ndarray | None) -> list[StringArray]:
        """Return the lines of each output table for `pairs`.

        The `stored_probabilities` of existing entries are kept as the base's, unless the whole table is smoothed again.
        """

        def estimate_probabilities(mixture: Mixture) -> np.ndarray:
            counts = mix_counts(pairs.counts, mixture)
            if self._scorer.scoring.smoothing == "good-turing":
                numerators = smooth_good_turing(counts[:, PAIR_COUNT], self._count_of_counts[mixture])
                return compute_relative_frequencies(counts, numerators)
            if not any(mixture[BASE + 1 :]) and stored_probabilities is not None:
                return stored_probabilities
            if self._table.discount_factors and self._scorer.scoring.combination == "counts":
                factors = np.array(self._table.discount_factors)
                return _update_smoothed_probabilities(pairs.counts[:, BASE], counts, stored_probabilities, factors)
            return compute_relative_frequencies(counts)

        tables, _ = self._scorer.format_tables(pairs, estimate_probabilities, self._table.layout)
        return tables

    def _render_reordering_tables(self) -> Iterator[TableText]:
        """Yield the blocks of each reordering table in turn."""
        for index, table in enumerate(self._base.reordering_tables):
            for (block,) in self._merge_reordering_table(table):
                yield TableText(reordering_tables=[b""] * index + [block])

    def _merge_reordering_table(self, table: ReorderingTable) -> Iterator[list[bytes]]:
        """Add the added pairs' orientation counts to the entries of `table`, and insert entries for new pairs.

        An added pair with an entry in `table` and none in the phrase table was pruned. Its entry is replaced, unless
        the model's other phrase tables share the reordering table.
        """
        reordering_type = table.reordering_type
        added = ReorderingEntries.from_pairs(reordering_type, self._added, self._orientation_counts)
        count_type = PAIR_COUNT if reordering_type.has_targets else SOURCE_COUNT
        read_blocks = partial(read_entries, table.path, self._source_filter, reordering_type.has_targets)
        is_new = np.append(self._counts[:-1, BASE, count_type] == 0, False)  # the last element is for failed lookups
        for entries in read_blocks() if self._base.shares_reordering and is_new.any() else ():
            is_new[self._find_added_pairs(entries)[count_type]] = False

        def rescore_block(entries: EntryBlock) -> list[StringArray]:
            matches = self._find_added_pairs(entries)[count_type]
            base_counts = self._counts[matches, BASE, count_type]
            is_shared = base_counts > 0
            is_kept = ~is_new[matches]
            if not self._table.layout.n_counts or not is_shared.any():
                return [entries.lines[is_kept]]
            old_entries = entries[is_shared]
            shared = added[np.searchsorted(added.first_pairs, matches[is_shared])]
            old_scores = old_entries.parse_scores(reordering_type.n_scores)
            shared.counts[:, BASE] = recover_orientation_counts(reordering_type, old_scores, base_counts[is_shared])
            new_lines = replace(shared, source=old_entries.source, target=old_entries.target).format_lines(self._scorer)
            line_indexes = np.where(is_shared, len(entries) + np.cumsum(is_shared) - 1, np.arange(len(entries)))
            return [StringArray.concatenate([entries.lines, new_lines])[line_indexes[is_kept]]]

        is_used = self._is_contributed | (not reordering_type.has_targets)  # such an entry serves several pairs
        new_entries = added[(is_new[:-1] & is_used & self._matches_filter)[added.first_pairs]]
        old_blocks = map_in_threads(rescore_block, read_blocks(), self._threads)
        return _merge_lines(old_blocks, [new_entries.format_lines(self._scorer)])


def _update_smoothed_probabilities(
    base_counts: np.ndarray, counts: np.ndarray, stored_probabilities: np.ndarray | None, factors: np.ndarray
) -> np.ndarray:
    """Return the probabilities of a smoothed table's entries after their counts grow from `base_counts` to `counts`.

    An entry keeps the discounted count that its `stored_probabilities` imply. The difference between its new and its
    old count, both discounted by the table's `factors`, is added to that.
    """
    numerators = apply_discounts(counts[:, PAIR_COUNT], factors) - apply_discounts(base_counts[:, PAIR_COUNT], factors)
    stored_numerators = 0 if stored_probabilities is None else stored_probabilities * base_counts[:, :PAIR_COUNT]
    numerators = numerators[:, None] + stored_numerators
    totals = counts[:, :PAIR_COUNT]
    return np.divide(numerators, totals, out=np.zeros_like(totals), where=totals > 0).clip(max=1)


def _merge_lines(old_blocks: Iterable[list[StringArray]], new_lines: list[StringArray]) -> Iterator[list[bytes]]:
    """Merge each table's sorted `new_lines` into its `old_blocks`. Every list has one element per table."""
    for block in old_blocks:
        merged = [merge_sorted(old_lines, lines) for old_lines, lines in zip(block, new_lines, strict=True)]
        new_lines = [lines[n_consumed:] for lines, (_, n_consumed) in zip(new_lines, merged, strict=True)]
        yield [text for text, _ in merged]
    yield [join_lines(lines) for lines in new_lines]
