"""Phrase-internal alignments, and the lexical weights that Moses computes from them (Koehn, Och and Marcu 2003).

    lex(e|f) = the product, over the words of e, of the mean of p(that word | a word of f that it is aligned to)

An unaligned word contributes p(word | NULL). The instances of a pair may differ in their phrase-internal alignment,
and the most frequent one is used. The kernels take instances as the two arrays of a `PhraseInstances`.
"""

from typing import NamedTuple

import numpy as np

from moses_integration.alignment.lexicon import BACKWARD, FORWARD, NULL, LexiconTable, find_lexicon_row
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.phrase_table.extraction import SOURCE_END, SOURCE_START, TARGET_END, TARGET_START
from moses_integration.runtime.hashing import extend_hash
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.text.corpus import Corpus

LEXICON_FLOOR = 1e-7
"""The probability of a word pair that is not in the lexicon. Moses uses 1, which favours the worst pairs."""

_MIN_LEXICAL_WEIGHT = 1e-44  # not 0 in float32, and at the decoder's floor of e^-100
_SENTINEL_KEY = -1


class Bitext(NamedTuple):
    """The arrays of a parallel corpus, for kernels.

    Attributes:
        source_ids: The source word ids, int32 [words].
        source_offsets: The offset of each source sentence in `source_ids`, int64 [sentences + 1].
        target_ids: The target word ids.
        target_offsets: The offset of each target sentence in `target_ids`.
    """

    source_ids: np.ndarray
    source_offsets: np.ndarray
    target_ids: np.ndarray
    target_offsets: np.ndarray


class AlignmentIndex(NamedTuple):
    """A word alignment, indexed by target word.

    Attributes:
        source_positions: The source position of each alignment point within its sentence, int16 [points].
        offsets: The target word at corpus offset p is aligned to ``source_positions[offsets[p]:offsets[p + 1]]``.
        max_point_count: An upper bound on the number of alignment points in a sentence pair.
    """

    source_positions: np.ndarray
    offsets: np.ndarray
    max_point_count: int

    @classmethod
    def from_alignment(cls, alignment: WordAlignment, target: Corpus) -> AlignmentIndex:
        """Index `alignment` by the words of `target`."""
        offsets = _compute_point_offsets(alignment.points, alignment.offsets, target.offsets)
        return cls(alignment.points[:, 0].copy(), offsets, int(np.diff(alignment.offsets).max(initial=1)))


@kernel
def _compute_point_offsets(points: np.ndarray, point_offsets: np.ndarray, word_offsets: np.ndarray) -> np.ndarray:
    """Return the offset of each target word's `points`, given each sentence's `point_offsets` and `word_offsets`."""
    offsets = np.zeros(word_offsets[-1] + 1, np.int64)
    point = 0
    for sentence in range(len(point_offsets) - 1):
        for position in range(word_offsets[sentence + 1] - word_offsets[sentence]):
            while point < point_offsets[sentence + 1] and points[point, 1] == position:
                point += 1
            offsets[word_offsets[sentence] + position + 1] = point
    return offsets


@inline_kernel
def _write_internal_alignment(
    alignment: AlignmentIndex, target_offset: int, spans: np.ndarray, k: int, out: np.ndarray
) -> int:
    """Write the alignment points inside instance `k` to `out`, [points, (source, target)], and return their number.

    Positions are relative to the phrases. `target_offset` is the corpus offset of the instance's target sentence.
    """
    source_start = spans[k, SOURCE_START]
    source_end = spans[k, SOURCE_END]
    target_start = spans[k, TARGET_START]
    target_end = spans[k, TARGET_END]
    count = 0
    for t in range(target_start, target_end):
        for point in range(alignment.offsets[target_offset + t], alignment.offsets[target_offset + t + 1]):
            if source_start <= alignment.source_positions[point] < source_end:
                out[count, 0] = alignment.source_positions[point] - source_start
                out[count, 1] = t - target_start
                count += 1
    if count == 0 and source_end - source_start == 1 and target_end - target_start == 1:
        out[0, 0] = out[0, 1] = 0  # a pair of single words is aligned by definition
        count = 1
    return count


@kernel
def extract_internal_alignments(
    bitext: Bitext, alignment: AlignmentIndex, sentences: np.ndarray, spans: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Extract the phrase-internal alignment of each instance.

    Args:
        bitext: The corpus.
        alignment: Its word alignment.
        sentences: The sentence index of each instance.
        spans: The spans of each instance.

    Returns:
        The points and the offsets of a `WordAlignment` with one sentence per instance.
    """
    capacity = 0
    for k in range(len(sentences)):
        offset = bitext.target_offsets[sentences[k]]
        capacity += (
            1 + alignment.offsets[offset + spans[k, TARGET_END]] - alignment.offsets[offset + spans[k, TARGET_START]]
        )
    points = np.empty((capacity, 2), np.int16)
    offsets = np.zeros(len(sentences) + 1, np.int64)
    for k in range(len(sentences)):
        offset = bitext.target_offsets[sentences[k]]
        offsets[k + 1] = offsets[k] + _write_internal_alignment(alignment, offset, spans, k, points[offsets[k] :])
    return points[: offsets[-1]], offsets


class _AlignmentCounter(NamedTuple):
    """The hash, the count and the first instance of each distinct phrase-internal alignment of one pair."""

    hashes: np.ndarray
    counts: np.ndarray
    first_instances: np.ndarray


@kernel
def select_frequent_alignments(
    bitext: Bitext,
    alignment: AlignmentIndex,
    sentences: np.ndarray,
    spans: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
) -> np.ndarray:
    """Select an instance of each pair that has the pair's most frequent phrase-internal alignment.

    Args:
        bitext: The corpus.
        alignment: Its word alignment.
        sentences: The sentence index of each instance.
        spans: The spans of each instance.
        starts: The index of each pair's first instance.
        ends: The exclusive end index of each pair's instances.

    Returns:
        Instance indexes, int64 [pairs, side]. As in Moses, a tie is broken by source position for lex(f|e) (side 0),
        and by target position for lex(e|f) (side 1).
    """
    capacity = alignment.max_point_count + 1
    points = np.empty((capacity, 2), np.int64)
    keys = np.empty(capacity, np.int64)
    best_keys = np.empty(capacity, np.int64)
    size = len(sentences)
    counter = _AlignmentCounter(np.empty(size, np.uint64), np.empty(size, np.int64), np.empty(size, np.int64))
    selected = np.empty((len(starts), 2), np.int64)
    for pair in range(len(starts)):
        selected[pair, 0] = selected[pair, 1] = starts[pair]
        if ends[pair] - starts[pair] == 1:
            continue
        n_alignments = max_count = 0
        for k in range(starts[pair], ends[pair]):
            n_points = _write_internal_alignment(alignment, bitext.target_offsets[sentences[k]], spans, k, points)
            n_alignments, count = _count_alignment(counter, n_alignments, _hash_points(points, n_points), k)
            max_count = max(max_count, count)
        if n_alignments == 1:
            continue
        for side in range(2):
            best_keys[0] = _SENTINEL_KEY
            for candidate in range(n_alignments):
                if counter.counts[candidate] == max_count:
                    k = counter.first_instances[candidate]
                    n_points = _write_internal_alignment(
                        alignment, bitext.target_offsets[sentences[k]], spans, k, points
                    )
                    _write_tie_break_keys(points, n_points, side, keys)
                    if best_keys[0] == _SENTINEL_KEY or _is_greater(keys, best_keys):
                        selected[pair, side] = k
                        keys, best_keys = best_keys, keys
    return selected


@inline_kernel
def _hash_points(points: np.ndarray, n_points: int) -> np.uint64:
    hash_value = np.uint64(0)
    for k in range(n_points):
        hash_value = extend_hash(hash_value, np.uint64(1 + points[k, 0] * MAX_ALIGNED_TOKENS + points[k, 1]))
    return hash_value


@inline_kernel
def _count_alignment(counter: _AlignmentCounter, size: int, hash_value: np.uint64, instance: int) -> tuple[int, int]:
    """Add an alignment to a `counter` of `size` distinct ones. Return the new size and this alignment's count."""
    index = 0
    while index < size and counter.hashes[index] != hash_value:
        index += 1
    if index == size:
        counter.hashes[index] = hash_value
        counter.counts[index] = 0
        counter.first_instances[index] = instance
    counter.counts[index] += 1
    return max(size, index + 1), counter.counts[index]


@inline_kernel
def _write_tie_break_keys(points: np.ndarray, n_points: int, side: int, keys: np.ndarray) -> None:
    """Encode an alignment in `keys`, so that the one that Moses prefers in a tie is lexicographically greater.

    Moses compares lists, indexed by one side's positions, of the other side's positions. So a point's key has two
    digits, its position on `side` counted down and its other position, and keys are insertion-sorted by the first.
    """
    for k in range(n_points):
        high_digit = MAX_ALIGNED_TOKENS - points[k, side]
        index = k
        while index and keys[index - 1] // MAX_ALIGNED_TOKENS < high_digit:
            keys[index] = keys[index - 1]
            index -= 1
        keys[index] = high_digit * MAX_ALIGNED_TOKENS + points[k, 1 - side]
    keys[n_points] = _SENTINEL_KEY


@inline_kernel
def _is_greater(keys: np.ndarray, other_keys: np.ndarray) -> bool:
    """Compare two sequences lexicographically. Both end in `_SENTINEL_KEY`."""
    k = 0
    while keys[k] == other_keys[k] and keys[k] != _SENTINEL_KEY:
        k += 1
    return keys[k] > other_keys[k]


@kernel
def compute_lexical_weights(
    bitext: Bitext,
    alignment: AlignmentIndex,
    lexicon: LexiconTable,
    sentences: np.ndarray,
    spans: np.ndarray,
    side: int,
) -> np.ndarray:
    """Compute the lexical weight of each instance in one direction.

    Args:
        bitext: The corpus.
        alignment: Its word alignment.
        lexicon: The word translation probabilities, by the word ids of `bitext`.
        sentences: The sentence index of each instance.
        spans: The spans of each instance.
        side: 0 for lex(f|e), 1 for lex(e|f).

    Returns:
        float64 [instances], rounded to single precision as in Moses.
    """
    direction = FORWARD if side else BACKWARD
    points = np.empty((alignment.max_point_count, 2), np.int64)
    sums = np.zeros(MAX_ALIGNED_TOKENS)  # of the probabilities of each word's points, by phrase position on `side`
    point_counts = np.zeros(MAX_ALIGNED_TOKENS, np.int64)
    weights = np.empty(len(sentences))
    for k in range(len(sentences)):
        target_offset = bitext.target_offsets[sentences[k]]
        source_start = bitext.source_offsets[sentences[k]] + spans[k, SOURCE_START]
        target_start = target_offset + spans[k, TARGET_START]
        for point in range(_write_internal_alignment(alignment, target_offset, spans, k, points)):
            source_id = bitext.source_ids[source_start + points[point, 0]]
            target_id = bitext.target_ids[target_start + points[point, 1]]
            sums[points[point, side]] += _get_probability(lexicon, source_id, target_id, direction)
            point_counts[points[point, side]] += 1
        weight = 1.0
        length = spans[k, 2 * side + 1] - spans[k, 2 * side]
        for position in range(length):
            if point_counts[position]:
                weight *= sums[position] / point_counts[position]
            elif side:
                weight *= _get_probability(lexicon, NULL, bitext.target_ids[target_start + position], direction)
            else:
                weight *= _get_probability(lexicon, bitext.source_ids[source_start + position], NULL, direction)
            sums[position] = point_counts[position] = 0
        weights[k] = max(float(np.float32(weight)), _MIN_LEXICAL_WEIGHT)
    return weights


@inline_kernel
def _get_probability(lexicon: LexiconTable, source_id: int, target_id: int, direction: int) -> float:
    probability = lexicon.probabilities[find_lexicon_row(lexicon, source_id, target_id), direction]
    return LEXICON_FLOOR if np.isnan(probability) else probability
