"""Phrase pair instances, and their extraction from a word alignment by Moses' heuristic (Och and Ney 2004)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.runtime.string_array import StringArray, format_phrases
from moses_integration.text.corpus import Corpus

SOURCE_START, SOURCE_END, TARGET_START, TARGET_END = range(4)
"""The columns of `PhraseInstances.spans`."""


@dataclass(frozen=True)
class PhraseInstances:
    """Phrase pair instances: pairs of spans in a parallel corpus.

    Attributes:
        sentences: The sentence index of each instance, int32 [instances].
        spans: Source start, source end, target start and target end within that sentence, int16 [instances, 4].
            Ends are exclusive.
    """

    sentences: np.ndarray
    spans: np.ndarray

    @classmethod
    def empty(cls, count: int = 0) -> PhraseInstances:
        """Allocate `count` uninitialised instances."""
        return cls(np.empty(count, np.int32), np.empty((count, 4), np.int16))

    @classmethod
    def from_packed(cls, sentences: np.ndarray, packed_spans: np.ndarray) -> PhraseInstances:
        """Create instances from their `sentences` and `packed_spans`, without copying."""
        return cls(sentences, packed_spans.view(np.int16).reshape(-1, 4))

    @property
    def packed_spans(self) -> np.ndarray:
        """Each row of `spans` as one integer, which is many times faster to gather: int64 [instances]."""
        return self.spans.view(np.int64)[:, 0]

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, indexes: np.ndarray | slice) -> PhraseInstances:
        return PhraseInstances.from_packed(self.sentences[indexes], self.packed_spans[indexes])

    @classmethod
    def concatenate(cls, batches: Sequence[PhraseInstances]) -> PhraseInstances:
        """Concatenate zero or more `batches` of instances, keeping their sentence indexes."""
        batches = [cls.empty(), *batches]
        return cls(
            np.concatenate([batch.sentences for batch in batches]), np.vstack([batch.spans for batch in batches])
        )

    def sort_unique(self) -> PhraseInstances:
        """Return the distinct instances by sentence and then by source span, each span before those it contains."""
        source_start, source_end, target_start, target_end = self.spans.T
        sentences = self.sentences - self.sentences.min(initial=np.iinfo(np.int32).max)
        digits = sentences, source_start, MAX_ALIGNED_TOKENS - source_end, target_start, MAX_ALIGNED_TOKENS - target_end
        keys = np.ravel_multi_index(digits, (sentences.max(initial=0) + 1, *[MAX_ALIGNED_TOKENS + 1] * 4))
        return self[np.unique(keys, return_index=True)[1]]

    def get_lengths(self, side: int) -> np.ndarray:
        """Return the number of words in each source (`side` 0) or target (`side` 1) phrase."""
        return self.spans[:, 2 * side + 1] - self.spans[:, 2 * side]

    def get_start_offsets(self, side: int, corpus: Corpus) -> np.ndarray:
        """Return the offset of each phrase of one `side` in the token ids of that side's `corpus`."""
        return corpus.offsets[self.sentences] + self.spans[:, 2 * side]

    def format_phrases(self, side: int, corpus: Corpus, vocabulary: StringArray) -> StringArray:
        """Format the phrases of one side as text.

        Args:
            side: 0 for the source, 1 for the target.
            corpus: The text of that side.
            vocabulary: The string to write for each word id of `corpus`.

        Returns:
            The phrase of each instance.
        """
        starts = self.get_start_offsets(side, corpus)
        return format_phrases(vocabulary, corpus.ids, starts, starts + self.get_lengths(side))

    def get_max_lengths(self) -> np.ndarray:
        """Return the number of words on the longer side of each instance."""
        return np.maximum(self.get_lengths(0), self.get_lengths(1))

    def is_word_pair(self) -> np.ndarray:
        """Return a mask of the instances that have one word on each side."""
        return self.get_max_lengths() == 1

    def to_word_alignment(self, sentence_count: int) -> WordAlignment:
        """Convert the instances with one word on each side to the word alignment of `sentence_count` sentences."""
        word_pairs = self[self.is_word_pair()]
        points = word_pairs.spans[:, [SOURCE_START, TARGET_START]]
        return WordAlignment.from_points(word_pairs.sentences, points, sentence_count)


class _ExtractionInput(NamedTuple):
    """The sentence lengths of both sides, int64 [sentences], and the arrays of their `WordAlignment`."""

    source_lengths: np.ndarray
    target_lengths: np.ndarray
    points: np.ndarray
    point_offsets: np.ndarray


def extract_phrases(source: Corpus, target: Corpus, alignment: WordAlignment, max_length: int) -> PhraseInstances:
    """Extract all phrase pairs that are consistent with a word alignment.

    A pair of spans is consistent if it contains an alignment point, and none of its words is aligned outside it. An
    unaligned word, such as "do" here, may attach to adjacent phrases:

    >>> source, target = Corpus.from_sentences([["do", "not", "go"]]), Corpus.from_sentences([["no", "vayas"]])
    >>> alignment = WordAlignment.from_points(np.zeros(2, np.int64), np.array([(1, 0), (2, 1)]), 1)
    >>> source_words, target_words = source.get_sentence(0), target.get_sentence(0)
    >>> for source_start, source_end, target_start, target_end in extract_phrases(source, target, alignment, 2).spans:
    ...     print(*source_words[source_start:source_end], "=", *target_words[target_start:target_end])
    not = no
    do not = no
    not go = no vayas
    go = vayas

    Args:
        source: The source sentences.
        target: The target sentences.
        alignment: Their word alignment.
        max_length: The maximum number of words on each side of a pair.

    Returns:
        The instances, by sentence and then by target span.
    """
    corpus = _ExtractionInput(source.lengths, target.lengths, alignment.points, alignment.offsets)
    empty_buffer = PhraseInstances.empty()
    count = _extract_spans(corpus, max_length, empty_buffer.sentences, empty_buffer.spans)
    instances = PhraseInstances.empty(count)
    _extract_spans(corpus, max_length, instances.sentences, instances.spans)
    return instances


@kernel
def _extract_spans(corpus: _ExtractionInput, max_length: int, sentences: np.ndarray, spans: np.ndarray) -> int:
    """Return the number of instances, and store as many as fit in `sentences` and `spans`."""
    points = corpus.points
    count = 0
    for sentence in range(len(corpus.source_lengths)):
        source_length = corpus.source_lengths[sentence]
        target_length = corpus.target_lengths[sentence]
        first = corpus.point_offsets[sentence]
        stop = corpus.point_offsets[sentence + 1]
        prefix_sums = np.zeros(source_length + 1, np.int64)
        _compute_prefix_sums(points, first, stop, prefix_sums)
        for target_start in range(target_length):
            while first < stop and points[first, 1] < target_start:
                first += 1
            # The target span has the alignment points `first:last`, which cover the source words `low:high`.
            last = first
            low = source_length
            high = 0
            for target_end in range(target_start + 1, min(target_length, target_start + max_length) + 1):
                while last < stop and points[last, 1] < target_end:
                    low = min(low, points[last, 0])
                    high = max(high, points[last, 0] + 1)
                    last += 1
                if last == first or prefix_sums[high] - prefix_sums[low] != last - first:
                    continue  # there is no point, or a source word is aligned outside the target span
                # Extend the source span over unaligned words in both directions.
                source_start = low
                while source_start >= max(0, high - max_length) and prefix_sums[source_start] == prefix_sums[low]:
                    source_end = high
                    max_end = min(source_length, source_start + max_length)
                    while source_end <= max_end and prefix_sums[source_end] == prefix_sums[high]:
                        if count < len(sentences):
                            sentences[count] = sentence
                            spans[count, SOURCE_START] = source_start
                            spans[count, SOURCE_END] = source_end
                            spans[count, TARGET_START] = target_start
                            spans[count, TARGET_END] = target_end
                        count += 1
                        source_end += 1
                    source_start -= 1
    return count


@inline_kernel
def _compute_prefix_sums(points: np.ndarray, first: int, stop: int, out: np.ndarray) -> None:
    """Fill the zeroed array `out` with the number of ``points[first:stop]`` before each source position."""
    for k in range(first, stop):
        out[points[k, 0] + 1] += 1
    for position in range(len(out) - 1):
        out[position + 1] += out[position]
