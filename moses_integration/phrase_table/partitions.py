"""Out-of-core counting and scoring of the phrase pairs of a corpus of any size.

There are two passes, each over one partition at a time:

1. Instances are spilled to disk by the hash of their target phrase. Each partition yields the totals of its target
   phrases, and its instances are spilled again with those totals, by ranges of source phrases.
2. Each source range then has all the counts for a contiguous block of table entries, which is scored and formatted.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from operator import add
from pathlib import Path

import numpy as np

from moses_integration.config.reordering_types import ReorderingType
from moses_integration.phrase_table.counting import (
    PROVENANCE_DTYPE,
    JointCorpus,
    PairCounts,
    count_by_provenance,
    extend_sort_keys,
)
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.phrase_table.phrase_pairs import PAIR_COUNT, TableStatistics
from moses_integration.phrase_table.reordering import ReorderingEntries
from moses_integration.phrase_table.scoring import (
    FieldLayout,
    Mixture,
    PhraseScorer,
    TableText,
    compute_count_of_counts,
    compute_relative_frequencies,
    format_provenance_table,
    mix_counts,
    smooth_good_turing,
    smooth_kneser_ney,
)
from moses_integration.phrase_table.sources import (
    INSTANCE_FIELDS,
    CorpusSource,
    Partitioning,
    pack_instances,
    unpack_instances,
)
from moses_integration.runtime.executor import SpillFile, Workspace, delete_spills, read_partition, write_spill
from moses_integration.runtime.hashing import factorize_keys, find_rows, hash_pairs
from moses_integration.runtime.string_array import join_lines
from moses_integration.text.corpus import Corpus

_INSTANCES_PER_WORD = 6  # approximately, for Moses' extraction heuristic
_BYTES_PER_WORD = 36
_BYTES_PER_INSTANCE = 700  # an instance may become a formatted entry that is buffered for writing
_SAMPLES_PER_RANGE = 200
_PREFIX_LENGTH = 2  # the number of leading words that determine a source phrase's range
_PAIRS_PER_BLOCK = 20_000


def compute_partition_size(source: Corpus, target: Corpus, workspace: Workspace) -> int:
    """Return the number of phrase pair instances that one job may hold.

    Args:
        source: The source side of the corpus, which stays in memory.
        target: The target side.
        workspace: Gives the memory limit and the number of threads.

    Returns:
        The maximum size of a partition.

    Raises:
        ValueError: The memory limit is too small for the corpus.
    """
    return workspace.compute_partition_size(_BYTES_PER_WORD * (len(source.ids) + len(target.ids)), _BYTES_PER_INSTANCE)


class PartitionedTable:
    """The counts of some corpus sources, spilled to disk and ready to be scored.

    Args:
        sources: The phrase sources, by provenance.
        corpus: Their joint corpus.
        scorer: Combines their counts.
        reordering_types: The types of the reordering tables.
        source_filter: A hash index of the source phrases to write, or None for all.
        workspace: The workers, the temporary directory and the memory limit.

    Attributes:
        statistics: The statistics of the unfiltered table.
        max_source_length: The number of words in the longest source phrase.
        part_count: The number of parts that `render_parts` yields.
    """

    def __init__(
        self,
        sources: Sequence[CorpusSource],
        corpus: JointCorpus,
        scorer: PhraseScorer,
        reordering_types: Sequence[ReorderingType],
        source_filter: np.ndarray | None,
        workspace: Workspace,
    ) -> None:
        partition_size = compute_partition_size(*corpus.corpora, workspace)
        partition_count = 1 + len(corpus.bitext.source_ids) * _INSTANCES_PER_WORD // partition_size
        partitioning = Partitioning(workspace, partition_count, partition_size)
        with ExitStack() as stack:
            spills = [stack.enter_context(source.spill_instances(partitioning)) for source in sources]
            instance_count = sum(int(file.offsets[-1]) for files in spills for file in files)
            ranges = _SourceRanges(corpus.corpora[0], corpus.word_ranks[0], 1 + instance_count // partition_size)
            counter = _TargetCounter(
                spills,
                corpus.sentence_offsets,
                corpus.sentence_weights,
                ranges,
                scorer,
                source_filter,
                workspace.temp_directory,
            )
            totals = reduce(add, workspace.workers.map(counter.count_partition, range(partition_count)))
        self._workers = workspace.workers
        self._renderer = _PartitionRenderer(corpus, totals, scorer, reordering_types)
        self.statistics = totals.statistics
        self.max_source_length = totals.max_source_length
        self.part_count = len(ranges)

    def render_parts(self) -> Iterator[list[TableText]]:
        """Score the pairs, and then delete the spilled counts.

        Yields:
            The text of all tables for each range of source phrases, in table order.
        """
        yield from self._workers.map(self._renderer.render_partition, range(self.part_count))
        delete_spills(self._renderer.totals.spills)


@dataclass(frozen=True)
class _PartitionTotals:
    """The result of the first pass, for one partition or summed over several.

    Attributes:
        spills: The filtered instances, by source range. The other fields describe the unfiltered table.
        statistics: The table statistics.
        count_of_counts: One row for each of the scorer's mixtures.
        max_source_length: The number of words in the longest source phrase.
    """

    spills: list[SpillFile]
    statistics: TableStatistics
    count_of_counts: np.ndarray
    max_source_length: int

    def __add__(self, other: _PartitionTotals) -> _PartitionTotals:
        return _PartitionTotals(
            self.spills + other.spills,
            self.statistics + other.statistics,
            self.count_of_counts + other.count_of_counts,
            max(self.max_source_length, other.max_source_length),
        )


class _SourceRanges:
    """Divides the source phrases, in table order, into at most `n_ranges` of similar size by sampling prefixes."""

    def __init__(self, source: Corpus, word_ranks: np.ndarray, n_ranges: int) -> None:
        self._source = source
        self._word_ranks = word_ranks
        n_samples = n_ranges * _SAMPLES_PER_RANGE if len(source.ids) >= _PREFIX_LENGTH else 0
        starts = np.linspace(0, len(source.ids) - _PREFIX_LENGTH, n_samples).astype(np.int64)
        is_one_word = np.arange(n_samples) % _INSTANCES_PER_WORD == 0  # the same fraction as among real instances
        lengths = np.where(is_one_word, 1, _PREFIX_LENGTH).astype(np.int16)
        sample_keys = np.sort(self._compute_prefix_keys(starts, lengths))
        self._boundaries = np.unique(sample_keys[_SAMPLES_PER_RANGE::_SAMPLES_PER_RANGE])

    def __len__(self) -> int:
        return len(self._boundaries) + 1

    def find_ranges(self, instances: PhraseInstances) -> np.ndarray:
        """Return the index of the range that contains the source phrase of each of `instances`."""
        keys = self._compute_prefix_keys(instances.get_start_offsets(0, self._source), instances.get_lengths(0))
        return np.searchsorted(self._boundaries, keys)

    def _compute_prefix_keys(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return keys that sort in the table order of each phrase's first `_PREFIX_LENGTH` words."""
        keys = np.zeros(len(starts), np.int64)
        word_bits = len(self._word_ranks).bit_length()
        return extend_sort_keys(self._source.ids, self._word_ranks, starts, lengths, keys, 0, _PREFIX_LENGTH, word_bits)


@dataclass(frozen=True)
class _TargetCounter:
    """The first pass: counts a partition of target phrases, and spills its filtered instances by source range.

    `spills` and `sentence_offsets` are indexed by provenance.
    """

    spills: list[list[SpillFile]]
    sentence_offsets: np.ndarray
    sentence_weights: np.ndarray | None
    ranges: _SourceRanges
    scorer: PhraseScorer
    source_filter: np.ndarray | None
    directory: Path

    def count_partition(self, partition: int) -> _PartitionTotals:
        """Count the instances whose target phrase hashes to `partition`."""
        records = read_partition([file for files in self.spills for file in files], partition)
        sizes = [sum(file.offsets[partition + 1] - file.offsets[partition] for file in files) for files in self.spills]
        provenance_count = len(sizes)
        provenances = np.repeat(np.arange(provenance_count, dtype=PROVENANCE_DTYPE), sizes)
        records["sentence"] += np.repeat(self.sentence_offsets, sizes)
        instances = unpack_instances(records)
        source_hashes = records["source"].copy()
        target_hashes = records["target"].copy()
        target_ids, first_by_target = factorize_keys(target_hashes)
        pair_ids, first_by_pair = factorize_keys(hash_pairs(source_hashes, target_hashes))
        target_count = len(first_by_target)
        joint_counts = count_by_provenance(pair_ids, provenances, len(first_by_pair), provenance_count)
        mixed_counts = [mix_counts(joint_counts, mixture) for mixture in self.scorer.mixtures]

        # A target's totals are c(e) by provenance, and for Kneser-Ney its distinct sources in each mixture's table.
        columns = [count_by_provenance(target_ids, provenances, target_count, provenance_count)]
        if self.scorer.scoring.smoothing == "kneser-ney":
            columns += [np.bincount(target_ids[first_by_pair], counts > 0, target_count) for counts in mixed_counts]
        if self.sentence_weights is not None:  # the last columns are the weighted c(e) by provenance
            weights = self.sentence_weights[instances.sentences]
            columns.append(count_by_provenance(target_ids, provenances, target_count, provenance_count, weights))
        target_totals = np.column_stack(columns).astype(np.int32 if self.sentence_weights is None else np.float64)

        source_filter = self.source_filter
        kept = slice(None) if source_filter is None else np.flatnonzero(find_rows(source_filter, source_hashes) >= 0)
        spill = self._spill_by_source(instances[kept], provenances[kept], target_totals.take(target_ids[kept], axis=0))
        return _PartitionTotals(
            spills=[spill],
            statistics=self.scorer.compute_statistics(joint_counts, instances.get_max_lengths()[first_by_pair]),
            count_of_counts=np.array([compute_count_of_counts(counts) for counts in mixed_counts]),
            max_source_length=int(instances.get_lengths(0).max(initial=0)),
        )

    def _spill_by_source(
        self, instances: PhraseInstances, provenances: np.ndarray, target_totals: np.ndarray
    ) -> SpillFile:
        """Write `instances` with their `provenances` and `target_totals`, partitioned by source range."""
        fields = [
            *INSTANCE_FIELDS,
            ("provenance", PROVENANCE_DTYPE),
            ("target_totals", target_totals.dtype, target_totals.shape[1:]),
        ]
        records = pack_instances(instances, np.dtype(fields))
        records["provenance"] = provenances
        records["target_totals"] = target_totals
        return write_spill(self.directory, records, self.ranges.find_ranges(instances), len(self.ranges))


@dataclass(frozen=True)
class _PartitionRenderer:
    """The second pass: scores and formats the pairs of one range of source phrases."""

    corpus: JointCorpus
    totals: _PartitionTotals
    scorer: PhraseScorer
    reordering_types: Sequence[ReorderingType]

    def render_partition(self, partition: int) -> list[TableText]:
        """Return the text of all tables for the source range `partition`, in blocks."""
        records = read_partition(self.totals.spills, partition)
        counts = PairCounts(self.corpus, unpack_instances(records), records["provenance"], records["target_totals"])
        numerators = {mixture: self._smooth_counts(counts, index) for index, mixture in enumerate(self.scorer.mixtures)}
        sentence_weights = self.corpus.sentence_weights
        weighted_counts = None if sentence_weights is None else counts.compute_weighted_counts(sentence_weights)
        # All pairs of a source phrase belong to the same block.
        starts = np.searchsorted(counts.source_ranks, counts.source_ranks[::_PAIRS_PER_BLOCK])
        blocks = [slice(*bounds) for bounds in pairwise([*np.unique(starts).tolist(), len(counts)])]
        return list(map(partial(self._render_block, counts, weighted_counts, numerators), blocks))

    def _smooth_counts(self, counts: PairCounts, mixture_index: int) -> np.ndarray:
        """Return the numerator of both probabilities of each pair, in the table of one of the scorer's mixtures."""
        joint_counts = mix_counts(counts.joint_counts, self.scorer.mixtures[mixture_index])
        count_of_counts = self.totals.count_of_counts[mixture_index]
        if self.scorer.scoring.smoothing == "good-turing":
            return smooth_good_turing(joint_counts, count_of_counts)
        if self.scorer.scoring.smoothing == "kneser-ney":
            distinct_sources = counts.target_totals[:, self.corpus.provenance_count + mixture_index]
            return smooth_kneser_ney(joint_counts, counts.source_ranks, distinct_sources, count_of_counts)
        return joint_counts

    def _render_block(
        self,
        counts: PairCounts,
        weighted_counts: np.ndarray | None,
        numerators: dict[Mixture, np.ndarray],
        block: slice,
    ) -> TableText:
        """Return the text of all tables for the pairs ``counts[block]``."""
        pairs, orientation_counts = counts.build_pairs(np.arange(block.start, block.stop), self.reordering_types)

        def estimate_probabilities(mixture: Mixture) -> np.ndarray:
            mixed = mix_counts(pairs.counts, mixture)
            if weighted_counts is None:
                return compute_relative_frequencies(mixed, numerators[mixture][block])
            # A weighted count is discounted by the same factor as the unweighted count.
            weighted = mix_counts(weighted_counts[block], mixture)
            discount_factors = numerators[mixture][block] / np.where(mixed[:, PAIR_COUNT] > 0, mixed[:, PAIR_COUNT], 1)
            return compute_relative_frequencies(weighted, weighted[:, PAIR_COUNT] * discount_factors)

        tables, is_kept = self.scorer.format_tables(pairs, estimate_probabilities, FieldLayout())
        reordering_entries = [
            ReorderingEntries.from_pairs(reordering_type, pairs, orientation_counts)
            for reordering_type in self.reordering_types
        ]
        reordering_tables = [
            join_lines(entries.format_lines(self.scorer)[entries.select_for_pairs(is_kept)])
            for entries in reordering_entries
        ]
        return TableText([join_lines(table) for table in tables], reordering_tables, format_provenance_table(pairs))
