"""Interpolated modified Kneser-Ney estimation (Chen and Goodman 1998), as in lmplz (Heafield and others 2013).

    p(w | context) = (a(context w) - D) / a(context •)  +  backoff(context) · p(w | context without its first word)

The *adjusted count* a is the raw count at the highest order and after ``<s>``, and otherwise the number of distinct
words that precede the n-gram. The discount D is estimated for each order, and for counts of 1, 2 and more. A context's
back-off weight is the probability mass that the discounts remove from it. Unigrams are interpolated with the uniform
distribution.

An n-gram has the same second-to-last word as its suffix, its left extensions, and the n-grams of the same context. So
the n-grams are partitioned by that word, and each partition is counted and scored independently; only the unigrams and
the discounts are global. An n-gram is identified by its *end position*: the index in the text of the last word of its
first occurrence.

The text ``a b`` is so short that the fallback discount, 0.5, applies. The unigrams are ``<unk> <s> a b </s>``, and the
last three have p = 0.5 / 3 + 0.5 / 4. Each of the three bigrams has 0.5 + 0.5 p:

>>> from tempfile import TemporaryDirectory
>>> from moses_integration.runtime.executor import Workers
>>> with TemporaryDirectory() as directory:
...     model = estimate_kneser_ney(Corpus.from_sentences([["a", "b"]]), 2, Workspace(Workers(1), Path(directory)))
...     for order in (1, 2):
...         print(*(f"{10**score:.3f}" for score in model.read_ngrams(order, partition=0).probabilities))
0.125 1.000 0.292 0.292 0.292
0.646 0.646 0.646
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.runtime.executor import SpillFile, Workspace, delete_spills, read_partition, write_spill
from moses_integration.runtime.hashing import factorize_keys
from moses_integration.runtime.jit import kernel, make_slices
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus

SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
UNK_ID, BOS_ID, EOS_ID = range(3)
"""The word IDs of `SPECIAL_TOKENS`. The IDs of a corpus' words follow them."""

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
"""The discounts for counts of 1, 2 and more, for an order with too little data to estimate them."""

_MAX_TOKENS = 2_000_000_000  # positions are int32
_COUNT_DTYPE = np.dtype(
    [
        ("end", np.int32),  # the n-gram's end position
        ("count", np.int32),
        ("context", np.int32),  # the index of all but its last word, among the contexts of its order and partition
        ("suffix", np.int32),  # the index of all but its first word in the next lower order; for a bigram, a word ID
    ]
)
_SCORE_DTYPE = np.dtype([("end", np.int32), ("score", np.float32)])
_RESIDENT_BYTES_PER_TOKEN = 20
_JOB_BYTES_PER_POSITION = 300
_N_DISCOUNTS = 3  # for counts of 1, 2 and more
_MAX_COUNT_BIN = _N_DISCOUNTS + 2  # the last discount needs the next count; this bin collects all higher counts


class ScoredNGrams(NamedTuple):
    """Estimated n-grams of one order n. The one that ends at `end` is ``ids[end - n + 1 : end + 1]``.

    Attributes:
        ids: The word IDs of the whole training text, with sentence boundaries: int32 [tokens].
        ends: The end position of each n-gram: [n-grams].
        probabilities: Log10 probabilities: float32 [n-grams].
        backoffs: Log10 back-off weights: float32 [n-grams].
    """

    ids: np.ndarray
    ends: np.ndarray
    probabilities: np.ndarray
    backoffs: np.ndarray


@dataclass(frozen=True)
class KneserNeyModel:
    """An estimated model, whose scores are in spill files until `delete_files` is called.

    Attributes:
        ngram_counts: The number of n-grams of each order, starting with the unigrams.
        fallback_orders: The orders that use `FALLBACK_DISCOUNTS`.
        _text: The word IDs of the training text, with sentence boundaries.
        _probabilities: At index n, the spill files for order n + 1, partitioned by end position.
        _backoffs: The same for the back-off weights.
    """

    ngram_counts: list[int]
    fallback_orders: list[int]
    _text: np.ndarray
    _probabilities: Sequence[Sequence[SpillFile]]
    _backoffs: Sequence[Sequence[SpillFile]]

    @property
    def n_partitions(self) -> int:
        """The number of ranges of end positions that `read_ngrams` accepts."""
        return len(self._probabilities[0][0].offsets) - 1

    def delete_files(self) -> None:
        """Delete the spill files. The model cannot be read afterwards."""
        delete_spills(chain(*self._probabilities, *self._backoffs))

    def read_ngrams(self, order: int, partition: int) -> ScoredNGrams:
        """Read the n-grams whose first occurrence is in one range of the text.

        Args:
            order: The n-gram order, from 1.
            partition: The index of the range, less than `n_partitions`.

        Returns:
            The n-grams, sorted by end position.
        """
        ngrams = read_partition(self._probabilities[order - 1], partition)
        contexts = (
            read_partition(self._backoffs[order - 1], partition) if order < len(self.ngram_counts) else ngrams[:0]
        )
        # Scattering both by end position sorts the n-grams, and joins each to its back-off weight.
        min_end = ngrams["end"].min(initial=len(self._text))
        size = max(0, ngrams["end"].max(initial=0) + 1 - min_end)
        is_end = np.zeros(size, bool)
        probabilities, backoffs = np.zeros((2, size), np.float32)
        is_end[ngrams["end"] - min_end] = True
        probabilities[ngrams["end"] - min_end] = ngrams["score"]
        backoffs[contexts["end"] - min_end] = contexts["score"]
        ends = np.flatnonzero(is_end)
        return ScoredNGrams(self._text, ends + min_end, probabilities[ends], backoffs[ends])


class _PaddedText(NamedTuple):
    """The training text with sentence boundaries. Its vocabulary starts with `SPECIAL_TOKENS`.

    Attributes:
        ids: One ``<unk>``, then each sentence between ``<s>`` and ``</s>``: int32 [tokens].
        frequencies: The count of each word: int64 [vocabulary].
        first_positions: Each word's first index in `ids`, or -1 if it does not occur: int64 [vocabulary].
    """

    ids: np.ndarray
    frequencies: np.ndarray
    first_positions: np.ndarray


class _PartitionCounts(NamedTuple):
    """The adjusted counts of one partition.

    Attributes:
        ngrams: `_COUNT_DTYPE` records for each order from 2.
        predecessor_counts: How many of the partition's bigrams end in each word: int64 [vocabulary].
        count_of_counts: The number of n-grams with each adjusted count: int64 [orders from 2, counts].
    """

    ngrams: list[SpillFile]
    predecessor_counts: np.ndarray
    count_of_counts: np.ndarray


class _PartitionScores(NamedTuple):
    """The scores of one partition, as `_SCORE_DTYPE` records.

    Attributes:
        probabilities: Log10 probabilities for each order from 2.
        backoffs: Log10 back-off weights for the contexts of each of those orders.
    """

    probabilities: list[SpillFile]
    backoffs: list[SpillFile]


def estimate_kneser_ney(corpus: Corpus, order: int, workspace: Workspace) -> KneserNeyModel:
    """Estimate a language model.

    Args:
        corpus: The training text.
        order: The highest n-gram order, at least 2.
        workspace: The workers, the memory limit, and the directory for the model's spill files.

    Returns:
        The model. It has a lower order than `order` if no sentence is long enough.

    Raises:
        ValidationError: The corpus has too many tokens, or does not fit the memory limit.
    """
    n_tokens = len(corpus.ids) + 2 * len(corpus)
    if n_tokens > _MAX_TOKENS:
        raise ValidationError(f"a language model's text must have at most {_MAX_TOKENS:,} tokens, got {n_tokens:,}")
    partition_size = workspace.compute_partition_size(
        _RESIDENT_BYTES_PER_TOKEN * len(corpus.ids), _JOB_BYTES_PER_POSITION
    )
    text = _add_sentence_boundaries(corpus.ids, corpus.offsets, len(corpus.words))
    estimator = _PartitionEstimator(
        text.ids, _partition_words(text.frequencies, partition_size), order, partition_size, workspace.temp_directory
    )
    workers = workspace.workers

    position_files = list(workers.map(estimator.partition_positions, make_slices(len(text.ids) - 1, partition_size)))
    count_files = []
    unigram_counts = np.zeros(len(text.frequencies), np.int64)
    count_of_counts = np.zeros((order, _MAX_COUNT_BIN + 1), np.int64)
    for counts in workers.map(partial(estimator.count_ngrams, position_files), range(estimator.n_partitions)):
        count_files.append(counts.ngrams)
        unigram_counts += counts.predecessor_counts
        count_of_counts[1:] += counts.count_of_counts
    count_of_counts[0] = _compute_count_of_counts(unigram_counts)
    delete_spills(position_files)

    estimated_discounts = [_estimate_discounts(histogram) for histogram in count_of_counts]
    discounts = [np.array([0.0, *(estimate or FALLBACK_DISCOUNTS)]) for estimate in estimated_discounts]
    words = np.flatnonzero(text.first_positions >= 0)
    unigrams = _compute_unigram_probabilities(unigram_counts, len(words), discounts[0])
    partition_scores = list(workers.map(partial(estimator.score_ngrams, unigrams, discounts), count_files))
    delete_spills(chain(*count_files))

    # The highest orders are empty if all sentences are short.
    ngram_counts = [len(words), *filter(None, count_of_counts[1:].sum(axis=1).tolist())]
    probabilities = [[estimator.write_scores(text.first_positions[words], unigrams[words])]]
    probabilities += [[scores.probabilities[n] for scores in partition_scores] for n in range(order - 1)]
    backoffs = [[scores.backoffs[n] for scores in partition_scores] for n in range(order - 1)]
    fallback_orders = [n for n, estimate in enumerate(estimated_discounts[: len(ngram_counts)], 1) if estimate is None]
    return KneserNeyModel(ngram_counts, fallback_orders, text.ids, probabilities, backoffs)


def _partition_words(frequencies: np.ndarray, partition_size: int) -> np.ndarray:
    """Return each word's partition: a range of word IDs that about `partition_size` positions of the text follow."""
    successor_counts = frequencies.copy()
    successor_counts[[UNK_ID, EOS_ID]] = 0
    return np.unique(np.cumsum(successor_counts) // partition_size, return_inverse=True)[1]


@dataclass(frozen=True)
class _PartitionEstimator:
    """The steps of the estimation that run on the workers.

    Attributes:
        text: The word IDs of the training text, with sentence boundaries.
        word_partitions: The partition of the n-grams that have each word as their second-to-last: [vocabulary].
        order: The highest n-gram order.
        partition_size: The number of end positions in each partition of the resulting scores.
        directory: Where to write spill files.
    """

    text: np.ndarray
    word_partitions: np.ndarray
    order: int
    partition_size: int
    directory: Path

    @property
    def n_partitions(self) -> int:
        """The number of partitions by word."""
        return self.word_partitions[-1] + 1

    def partition_positions(self, span: slice) -> SpillFile:
        """Spill the position after each token in `span` of the text, partitioned by that token."""
        has_successor = (self.text[span] != EOS_ID) & (self.text[span] != UNK_ID)
        previous_positions = span.start + np.flatnonzero(has_successor)
        ends = (previous_positions + 1).astype(np.int32)
        return write_spill(self.directory, ends, self.word_partitions[self.text[previous_positions]], self.n_partitions)

    def count_ngrams(self, position_files: list[SpillFile], partition: int) -> _PartitionCounts:
        """Compute the adjusted counts of `partition`, from the `position_files` that `partition_positions` wrote."""
        ngrams_by_order = list(self._iter_raw_counts(read_partition(position_files, partition)))
        for ngrams, longer_ngrams in pairwise(ngrams_by_order):
            predecessor_counts = np.bincount(longer_ngrams["suffix"], minlength=len(ngrams))
            # An n-gram that starts with <s> has no predecessor, and keeps its raw count.
            ngrams["count"] = np.where(predecessor_counts, predecessor_counts, ngrams["count"])
        return _PartitionCounts(
            ngrams=[write_spill(self.directory, ngrams) for ngrams in ngrams_by_order],
            predecessor_counts=np.bincount(ngrams_by_order[0]["suffix"], minlength=len(self.word_partitions)),
            count_of_counts=np.array([_compute_count_of_counts(ngrams["count"]) for ngrams in ngrams_by_order]),
        )

    def _iter_raw_counts(self, ends: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the distinct n-grams that end at the positions `ends`, for each order from 2.

        Each iteration extends the n-grams by one word to the left. `rows` indexes the elements of `ends` whose
        sentence is long enough for that, and `contexts` and `suffixes` are parallel to `rows`.
        """
        history = _gather_history(self.text, ends, self.order)
        rows = np.arange(len(ends))
        contexts = np.zeros(len(ends), np.int32)
        suffixes = history[0]
        for distance in range(1, self.order):
            first_words = history[distance][rows]
            contexts, _ = _factorize_pairs(contexts, first_words)
            ngram_ids, first_indices = _factorize_pairs(contexts, history[0][rows])
            ngrams = np.empty(len(first_indices), _COUNT_DTYPE)
            ngrams["end"] = ends[rows[first_indices]]
            ngrams["count"] = np.bincount(ngram_ids)
            ngrams["context"] = contexts[first_indices]
            ngrams["suffix"] = suffixes[first_indices]
            yield ngrams
            extensible = np.flatnonzero(first_words != BOS_ID)
            rows = rows[extensible]
            contexts = contexts[extensible]
            suffixes = ngram_ids[extensible]

    def score_ngrams(
        self, unigrams: np.ndarray, discounts: list[np.ndarray], count_files: list[SpillFile]
    ) -> _PartitionScores:
        """Interpolate each order of a partition with the next lower order.

        Args:
            unigrams: The probability of each word: [vocabulary].
            discounts: For each order from 1, the discounts indexed by count.
            count_files: The partition's adjusted counts, for each order from 2.

        Returns:
            The spill files of the scores.
        """
        scores = _PartitionScores([], [])
        probabilities = unigrams
        for count_file, order_discounts in zip(count_files, discounts[1:], strict=True):
            ngrams = read_partition([count_file])
            contexts = ngrams["context"].astype(np.int64)
            suffix_probabilities = probabilities[ngrams["suffix"]]
            probabilities, backoffs = _interpolate(ngrams["count"], contexts, suffix_probabilities, order_discounts)
            # Contexts are indexed by first occurrence, and each ends one position before the first n-gram that has it.
            has_new_context = np.diff(np.maximum.accumulate(contexts), prepend=-1) > 0
            scores.probabilities.append(self.write_scores(ngrams["end"], probabilities))
            scores.backoffs.append(self.write_scores(ngrams["end"][has_new_context] - 1, backoffs))
        return scores

    def write_scores(self, ends: np.ndarray, values: np.ndarray) -> SpillFile:
        """Spill the log10 of `values`, partitioned by the end positions `ends` of their n-grams."""
        records = np.empty(len(ends), _SCORE_DTYPE)
        records["end"] = ends
        records["score"] = np.log10(values)
        return write_spill(
            self.directory, records, ends // self.partition_size, 1 + len(self.text) // self.partition_size
        )


def _factorize_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply `factorize_keys` to pairs of int32, packed into the two halves of a key."""
    return factorize_keys(first.astype(np.uint64) << np.uint64(32) | second.astype(np.uint64))


def _compute_unigram_probabilities(counts: np.ndarray, n_words: int, discounts: np.ndarray) -> np.ndarray:
    """Return float64 [vocabulary]. Of the model's `n_words`, ``<s>`` is never predicted, and has 1 by convention."""
    empty_context = np.zeros(len(counts), np.int64)
    uniform = np.array([1 / (n_words - 1)])
    probabilities, _ = _interpolate(counts, empty_context, uniform, discounts)
    probabilities[BOS_ID] = 1
    return probabilities


def _interpolate(
    counts: np.ndarray, contexts: np.ndarray, suffix_probabilities: np.ndarray, discounts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Apply the formula of the module docstring.

    Args:
        counts: Adjusted counts: [n-grams].
        contexts: The index of each n-gram's context: [n-grams].
        suffix_probabilities: The probability of each n-gram without its first word: [n-grams].
        discounts: The discounts indexed by count, from 0.

    Returns:
        The probability of each n-gram, and the back-off weight of each context.
    """
    ngram_discounts = discounts[np.minimum(counts, _N_DISCOUNTS)]
    totals = np.bincount(contexts, counts)
    backoffs = np.bincount(contexts, ngram_discounts) / totals
    return (counts - ngram_discounts) / totals[contexts] + backoffs[contexts] * suffix_probabilities, backoffs


def _compute_count_of_counts(counts: np.ndarray) -> np.ndarray:
    """Return the histogram of `counts`, clipped to `_MAX_COUNT_BIN`."""
    return np.bincount(np.minimum(counts, _MAX_COUNT_BIN), minlength=_MAX_COUNT_BIN + 1)


def _estimate_discounts(n: np.ndarray) -> list[float] | None:
    """Return Chen and Goodman's discounts from n[k], the number of n-grams with count k, or None for too few data."""
    if not n[1 : _N_DISCOUNTS + 1].all():
        return None
    y = n[1] / (n[1] + 2 * n[2])
    discounts = [k - (k + 1) * y * n[k + 1] / n[k] for k in range(1, _N_DISCOUNTS + 1)]
    return discounts if min(discounts) > 0 else None


@kernel
def _add_sentence_boundaries(ids: np.ndarray, offsets: np.ndarray, n_words: int) -> _PaddedText:
    """Insert the special tokens into a corpus with a vocabulary of `n_words`, and count its words."""
    n_sentences = len(offsets) - 1
    text = np.empty(1 + len(ids) + 2 * n_sentences, np.int32)
    text[0] = UNK_ID
    for sentence in range(n_sentences):
        n_inserted = 2 + 2 * sentence  # including this sentence's <s>
        text[offsets[sentence] + n_inserted - 1] = BOS_ID
        for k in range(offsets[sentence], offsets[sentence + 1]):
            text[k + n_inserted] = ids[k] + len(SPECIAL_TOKENS)
        text[offsets[sentence + 1] + n_inserted] = EOS_ID
    frequencies = np.zeros(n_words + len(SPECIAL_TOKENS), np.int64)
    first_positions = np.full(n_words + len(SPECIAL_TOKENS), -1)
    for position in range(len(text) - 1, -1, -1):
        frequencies[text[position]] += 1
        first_positions[text[position]] = position
    return _PaddedText(text, frequencies, first_positions)


@kernel
def _gather_history(text: np.ndarray, ends: np.ndarray, order: int) -> np.ndarray:
    """Return the last `order` words up to each of `ends`, in one pass over `text`: int32 [distance back, ends]."""
    words = np.empty((order, len(ends)), np.int32)
    for row in range(len(ends)):
        for distance in range(order):
            words[distance, row] = text[max(0, ends[row] - distance)]
    return words
