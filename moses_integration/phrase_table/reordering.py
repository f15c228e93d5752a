"""Lexicalised reordering: the orientations of phrase pair instances, and the entries of reordering tables.

An instance has one orientation to its previous neighbour in the target and one to its next, both computed as in Moses'
extraction. The neighbour is a word (Koehn and others 2005), a phrase (Tillmann 2004), or a block of any size (Galley
and Manning 2008). A phrase or block is any pair of spans that is consistent with the word alignment.

An entry's scores are smoothed relative frequencies of orientations, from which the counts can be recovered.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS
from moses_integration.config.reordering_types import (
    DISCONTINUOUS_LEFT,
    DISCONTINUOUS_RIGHT,
    MONOTONE,
    N_NEIGHBORS,
    NEXT,
    PREVIOUS,
    SWAP,
    ReorderingType,
)
from moses_integration.phrase_table.extraction import (
    SOURCE_END,
    SOURCE_START,
    TARGET_END,
    TARGET_START,
    PhraseInstances,
)
from moses_integration.phrase_table.format_detection import round_near_integers
from moses_integration.phrase_table.phrase_alignment import AlignmentIndex, Bitext
from moses_integration.phrase_table.phrase_pairs import PhrasePairs
from moses_integration.phrase_table.scoring import FIELD_SEPARATOR, PhraseScorer
from moses_integration.runtime.float_format import format_numbers
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.runtime.string_array import StringArray, join_columns

OrientationCounts = Mapping[str, np.ndarray]
"""The orientation counts of some pairs by `ReorderingType.unit`: int64 [pairs, provenance, neighbor, orientation]."""

_WORD_BASED = 0
"""The maximum block length that selects word-based orientations."""

_ADJACENT_BEFORE, _ADJACENT_AFTER, _DISTANT_BEFORE, _DISTANT_AFTER = 1, 2, 4, 8
"""Bit flags for a neighbour's source position relative to the instance. A word may be aligned to several positions."""

_PSEUDO_COUNT = 0.5
_RELATIVE_TOLERANCE = 1e-5  # the precision of printed scores


class _InstanceContext(NamedTuple):
    """An instance's source span, the corpus offset of its target sentence, and the lengths of its sentence pair."""

    start: int
    end: int
    target_offset: int
    source_length: int
    target_length: int


def compute_orientations(
    bitext: Bitext, alignment: AlignmentIndex, instances: PhraseInstances, unit: str, max_length: int
) -> np.ndarray:
    """Compute the orientation of each instance to its previous and its next neighbour.

    Args:
        bitext: The corpus.
        alignment: Its word alignment.
        instances: The phrase pair instances.
        unit: The type of neighbour, as in `ReorderingType`: ``wbe``, ``phrase`` or ``hier``.
        max_length: The maximum number of words in a neighbour, if `unit` is ``phrase``.

    Returns:
        int8 [instances, (PREVIOUS, NEXT)].
    """
    max_block_length = {"wbe": _WORD_BASED, "phrase": max_length, "hier": MAX_ALIGNED_TOKENS}[unit]
    return _compute_orientations(bitext, alignment, instances.sentences, instances.spans, max_block_length)


@kernel
def _compute_orientations(
    bitext: Bitext, alignment: AlignmentIndex, sentences: np.ndarray, spans: np.ndarray, max_length: int
) -> np.ndarray:
    """Compute orientations to blocks of at most `max_length` words, or to words if that is `_WORD_BASED`."""
    orientations = np.empty((len(sentences), N_NEIGHBORS), np.int8)
    prefix_sums = np.empty(0, np.int64)
    for k in range(len(sentences)):
        sentence = sentences[k]
        context = _InstanceContext(
            spans[k, SOURCE_START],
            spans[k, SOURCE_END],
            bitext.target_offsets[sentence],
            bitext.source_offsets[sentence + 1] - bitext.source_offsets[sentence],
            bitext.target_offsets[sentence + 1] - bitext.target_offsets[sentence],
        )
        previous_position = np.int64(spans[k, TARGET_START]) - 1
        next_position = np.int64(spans[k, TARGET_END])
        previous_flags = _locate_word(alignment, context, previous_position)
        next_flags = _locate_word(alignment, context, next_position)
        if max_length != _WORD_BASED:
            if len(prefix_sums) <= context.source_length:
                prefix_sums = np.empty(context.source_length + 1, np.int64)
            _compute_prefix_sums(alignment, context, prefix_sums)
            previous_flags = _locate_blocks(
                alignment, context, previous_position, previous_flags, prefix_sums, max_length
            )
            next_flags = _locate_blocks(alignment, context, next_position, next_flags, prefix_sums, max_length)
        orientations[k, PREVIOUS] = _classify_orientation(previous_flags)
        orientations[k, NEXT] = _classify_orientation(_mirror_flags(next_flags))
    return orientations


@inline_kernel
def _classify_orientation(flags: int) -> int:
    """Return the orientation to a previous neighbour with these `flags`. Ambiguous cases are discontinuous right."""
    adjacent = flags & (_ADJACENT_BEFORE | _ADJACENT_AFTER)
    if adjacent == _ADJACENT_BEFORE:
        return MONOTONE
    if adjacent == _ADJACENT_AFTER:
        return SWAP
    return DISCONTINUOUS_LEFT if flags == _DISTANT_AFTER else DISCONTINUOUS_RIGHT


@inline_kernel
def _mirror_flags(flags: int) -> int:
    """Exchange before and after in `flags`, which gives the instance's position relative to its neighbour."""
    return (flags & (_ADJACENT_BEFORE | _DISTANT_BEFORE)) << 1 | (flags & (_ADJACENT_AFTER | _DISTANT_AFTER)) >> 1


@inline_kernel
def _locate_word(alignment: AlignmentIndex, context: _InstanceContext, t: int) -> int:
    """Return the flags of the source words aligned to target position `t`. Sentence boundaries count as aligned."""
    if t < 0:
        return _ADJACENT_BEFORE if context.start == 0 else 0
    if t == context.target_length:
        return _ADJACENT_AFTER if context.end == context.source_length else 0
    flags = 0
    for point in range(alignment.offsets[context.target_offset + t], alignment.offsets[context.target_offset + t + 1]):
        s = alignment.source_positions[point]
        if s < context.start:
            flags |= _ADJACENT_BEFORE if s == context.start - 1 else _DISTANT_BEFORE
        elif s >= context.end:
            flags |= _ADJACENT_AFTER if s == context.end else _DISTANT_AFTER
    return flags


@inline_kernel
def _locate_blocks(
    alignment: AlignmentIndex,
    context: _InstanceContext,
    t: int,
    word_flags: int,
    prefix_sums: np.ndarray,
    max_length: int,
) -> int:
    """Return the flags of the blocks that end at target position `t`, or `word_flags` if those are monotone or swap.

    The blocks are nested, so all are on the same side of the instance. Moses also finds the next block by its last
    word, and not by its first.
    """
    if _classify_orientation(word_flags) <= SWAP or t < 0 or t == context.target_length:
        return word_flags
    flags = 0
    # The alignment points of the target words `first:t + 1` cover the source words `low:high`.
    low = context.source_length
    high = 0
    for first in range(t, max(t - max_length, -1), -1):
        for point in range(
            alignment.offsets[context.target_offset + first], alignment.offsets[context.target_offset + first + 1]
        ):
            low = min(low, alignment.source_positions[point])
            high = max(high, alignment.source_positions[point] + 1)
        if high - low > max_length or (low < context.end and high > context.start):
            break
        n_points = alignment.offsets[context.target_offset + t + 1] - alignment.offsets[context.target_offset + first]
        if not n_points or prefix_sums[high] - prefix_sums[low] != n_points:
            continue
        if high <= context.start:
            if _is_block(prefix_sums, low, context.start, n_points, max_length):
                return _ADJACENT_BEFORE
            flags = _DISTANT_BEFORE
        else:
            if _is_block(prefix_sums, context.end, high, n_points, max_length):
                return _ADJACENT_AFTER
            start = min(low, context.source_length - 2)  # Moses misses a block that starts at the last source word
            if _is_block(prefix_sums, start, high, n_points, max_length):
                flags = _DISTANT_AFTER
    return flags


@inline_kernel
def _is_block(prefix_sums: np.ndarray, start: int, end: int, n_points: int, max_length: int) -> bool:
    """Return whether a block of `n_points` points extends over unaligned words to the source span ``start:end``."""
    return end - start <= max_length and prefix_sums[end] - prefix_sums[start] == n_points


@inline_kernel
def _compute_prefix_sums(alignment: AlignmentIndex, context: _InstanceContext, out: np.ndarray) -> None:
    """Fill `out` with the number of the sentence pair's alignment points before each source position."""
    for position in range(context.source_length + 1):
        out[position] = 0
    for point in range(
        alignment.offsets[context.target_offset], alignment.offsets[context.target_offset + context.target_length]
    ):
        out[alignment.source_positions[point] + 1] += 1
    for position in range(context.source_length):
        out[position + 1] += out[position]


@dataclass(frozen=True)
class ReorderingEntries:
    """A block of reordering table entries: one per phrase pair, or one per source phrase if the type has no targets.

    Attributes:
        reordering_type: The type of the table.
        source: The source phrases.
        target: The target phrases.
        counts: The orientation counts, [entries, provenance, neighbors, classes].
        first_pairs: The index of each entry's first phrase pair.
    """

    reordering_type: ReorderingType
    source: StringArray
    target: StringArray
    counts: np.ndarray
    first_pairs: np.ndarray

    @classmethod
    def from_pairs(
        cls, reordering_type: ReorderingType, pairs: PhrasePairs, orientation_counts: OrientationCounts
    ) -> ReorderingEntries:
        """Aggregate the orientation counts of phrase pairs into entries.

        Args:
            reordering_type: The type of the table.
            pairs: All pairs of some source phrases, in table order.
            orientation_counts: The orientation counts of `pairs`.

        Returns:
            The entries, in table order.
        """
        unit_counts = orientation_counts[reordering_type.unit]
        counts = np.zeros((*unit_counts.shape[:2], len(reordering_type.neighbors), reordering_type.n_classes))
        for neighbor_index, neighbor in enumerate(reordering_type.neighbors):
            for orientation, class_index in enumerate(reordering_type.classes):
                counts[:, :, neighbor_index, class_index] += unit_counts[:, :, neighbor, orientation]
        if reordering_type.has_targets or not len(pairs):
            return cls(reordering_type, pairs.source, pairs.target, counts, np.arange(len(pairs)))
        source_hashes = pairs.source.compute_hashes()
        starts = np.flatnonzero(np.append(True, source_hashes[1:] != source_hashes[:-1]))
        return cls(reordering_type, pairs.source[starts], pairs.target[starts], np.add.reduceat(counts, starts), starts)

    def __getitem__(self, indexes: np.ndarray) -> ReorderingEntries:
        return ReorderingEntries(
            self.reordering_type,
            self.source[indexes],
            self.target[indexes],
            self.counts[indexes],
            self.first_pairs[indexes],
        )

    def select_for_pairs(self, pair_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the entries that apply to at least one pair in `pair_mask`."""
        if len(self.first_pairs) < len(pair_mask):
            return np.logical_or.reduceat(pair_mask, self.first_pairs)
        return pair_mask

    def format_lines(self, scorer: PhraseScorer) -> StringArray:
        """Format the entries of the reordering table.

        Args:
            scorer: Combines the phrase sources' orientation counts.

        Returns:
            A line for each entry.
        """
        class_count = self.reordering_type.n_classes
        counts = scorer.combine_counts(self.counts)
        totals = sum(counts[:, :, [k]] for k in range(class_count))  # faster than `np.sum` along so short an axis
        scores = (counts + _PSEUDO_COUNT) / (totals + class_count * _PSEUDO_COUNT)
        target: list[StringArray | bytes] = [self.target, FIELD_SEPARATOR] if self.reordering_type.has_targets else []
        score_field = format_numbers(scores.reshape(len(scores), self.reordering_type.n_scores))
        return join_columns(self.source, FIELD_SEPARATOR, *target, score_field)


def recover_orientation_counts(reordering_type: ReorderingType, scores: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Recover the orientation counts from which a reordering table's scores were estimated.

    Args:
        reordering_type: The type of the table.
        scores: The scores of some entries, [entries, scores].
        totals: The number of instances of each entry's phrase pair or source phrase.

    Returns:
        [entries, neighbors, classes].
    """
    smoothed_counts = scores * (totals[:, None] + reordering_type.n_classes * _PSEUDO_COUNT)
    counts = round_near_integers(smoothed_counts - _PSEUDO_COUNT, _RELATIVE_TOLERANCE * smoothed_counts).clip(min=0)
    return counts.reshape(len(scores), len(reordering_type.neighbors), reordering_type.n_classes)
