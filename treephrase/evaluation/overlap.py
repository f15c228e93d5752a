"""N-gram matches between hypotheses and their references, computed for a whole test set at once.

Positions are token offsets in a whole corpus. The two corpora must use the same word ids.

>>> corpus = Corpus.from_sentences(["the vote is a test".split(), "a test is the vote".split()])
>>> overlap = NgramOverlap.from_corpora(corpus[:1], corpus[1:])
>>> overlap.unigram_alignment.tolist(), overlap.max_match_lengths.tolist()
([3, 4, 2, 0, 1], [2, 1, 1, 2, 1])
>>> overlap.compute_bleu_statistics().tolist()
[[5, 5, 5, 2, 0, 0, 5, 4, 3, 2]]
>>> overlap.compute_ribes()  # two of the ten word pairs are in order
20.0
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.text.corpus import Corpus

BLEU_ORDERS = range(1, 5)
UNMATCHED = -1
_RIBES_ALPHA = 0.25  # the exponent of unigram precision
_RIBES_BETA = 0.1  # the exponent of the brevity penalty


class _CommonNgrams(NamedTuple):
    """The n-grams of one order that occur in both a hypothesis and its reference.

    Attributes:
        order: Their length.
        all_reference_starts: The start positions of all their instances in the reference.
        reference_starts: The start position of each clipped match in the reference.
        hypothesis_starts: The same in the hypothesis. An n-gram's k-th instance matches its k-th in the reference.
        is_unique: For each match, whether its n-gram occurs only once in each of the two sentences.
    """

    order: int
    all_reference_starts: np.ndarray
    reference_starts: np.ndarray
    hypothesis_starts: np.ndarray
    is_unique: np.ndarray


@dataclass(frozen=True)
class NgramOverlap:
    """The n-gram matches between one system's output and one reference text.

    Attributes:
        reference: The reference text.
        hypothesis: The system's output.
        match_starts: For each of `BLEU_ORDERS`, the start positions of the clipped matches in `hypothesis`.
        unigram_alignment: [hypothesis tokens], the position of the matching reference token, or `UNMATCHED`.
        ribes_alignment: [hypothesis tokens], the same for RIBES, which disambiguates repeated words by their context.
        max_match_lengths: [reference tokens], the length of the longest n-gram that starts there and also occurs in
            the sentence's hypothesis.
    """

    reference: Corpus
    hypothesis: Corpus
    match_starts: list[np.ndarray]
    unigram_alignment: np.ndarray
    ribes_alignment: np.ndarray
    max_match_lengths: np.ndarray

    @classmethod
    def from_corpora(cls, reference: Corpus, hypothesis: Corpus) -> NgramOverlap:
        """Match each sentence of `hypothesis` with that of `reference`, which must use the same word ids."""
        match_starts = [np.empty(0, np.int64) for _ in BLEU_ORDERS]
        unigram_alignment = np.full(len(hypothesis.ids), UNMATCHED)
        ribes_alignment = np.full(len(hypothesis.ids), UNMATCHED)
        max_match_lengths = np.zeros(len(reference.ids), np.int64)
        for ngrams in _iter_common_ngrams(reference, hypothesis):
            if ngrams.order == 1:
                unigram_alignment[ngrams.hypothesis_starts] = ngrams.reference_starts
            if ngrams.order in BLEU_ORDERS:
                match_starts[ngrams.order - 1] = ngrams.hypothesis_starts
            max_match_lengths[ngrams.all_reference_starts] = ngrams.order
            for offset in (ngrams.order - 1, 0):  # a word's left context is tried before its right context
                is_new = ngrams.is_unique & (ribes_alignment[ngrams.hypothesis_starts + offset] == UNMATCHED)
                ribes_alignment[ngrams.hypothesis_starts[is_new] + offset] = ngrams.reference_starts[is_new] + offset
        return cls(reference, hypothesis, match_starts, unigram_alignment, ribes_alignment, max_match_lengths)

    def compute_bleu_statistics(self) -> np.ndarray:
        """Compute BLEU's sufficient statistics.

        Returns:
            int64 [sentences, 10]: the hypothesis length, the reference length, the number of matches of each order,
            and the number of n-grams of each order.
        """
        sentence_indexes = compute_row_indexes(self.hypothesis.offsets)
        lengths = self.hypothesis.lengths
        match_counts = [np.bincount(sentence_indexes[starts], minlength=len(lengths)) for starts in self.match_starts]
        ngram_counts = [np.maximum(lengths - order + 1, 0) for order in BLEU_ORDERS]
        return np.column_stack([lengths, self.reference.lengths, *match_counts, *ngram_counts])

    def iter_matched_ngrams(self) -> Iterator[tuple[int, ...]]:
        """Yield the word ids of each clipped match."""
        for order, starts in zip(BLEU_ORDERS, self.match_starts, strict=True):
            yield from zip(*(self.hypothesis.ids[starts + offset].tolist() for offset in range(order)), strict=True)

    def compute_ribes(self) -> float:
        """Return RIBES, the word order metric of Isozaki et al. (2010), averaged over sentences and in per cent."""
        alignment = self.ribes_alignment.tolist()
        spans = pairwise(self.hypothesis.offsets.tolist())
        scores = [
            _compute_sentence_ribes(alignment[start:end], reference_length)
            for (start, end), reference_length in zip(spans, self.reference.lengths.tolist(), strict=True)
        ]
        return 100 * sum(scores) / len(scores)


def _iter_common_ngrams(reference: Corpus, hypothesis: Corpus) -> Iterator[_CommonNgrams]:
    """Yield the common n-grams of each order from 1 up, by extending those of the previous order until none remain."""
    n_reference_tokens = len(reference.ids)
    ids = np.concatenate([reference.ids, hypothesis.ids])
    ends = np.concatenate([reference.offsets[1:], n_reference_tokens + hypothesis.offsets[1:]])
    ends = np.repeat(ends, np.concatenate([reference.lengths, hypothesis.lengths]))  # of each token's sentence
    starts = np.arange(len(ids))
    # A group holds the instances of one n-gram in one sentence's reference and hypothesis.
    groups = np.concatenate([compute_row_indexes(reference.offsets), compute_row_indexes(hypothesis.offsets)])
    for order in count(1):
        is_in_sentence = starts + order <= ends[starts]
        if not is_in_sentence.any():
            return
        starts = starts[is_in_sentence]
        keys = groups[is_in_sentence] * len(reference.words) + ids[starts + order - 1]
        # The sort is stable, so a group has the reference's instances first, and each side's from left to right.
        sort_order = np.argsort(keys, kind="stable")
        starts = starts[sort_order]
        groups = np.cumsum(np.diff(keys[sort_order], prepend=-1) > 0) - 1

        group_sizes = np.bincount(groups)
        reference_counts = np.bincount(groups[starts < n_reference_tokens], minlength=len(group_sizes))
        match_counts = np.minimum(reference_counts, group_sizes - reference_counts)
        ranks = np.arange(len(starts)) - compute_offsets(group_sizes)[groups]
        matched = np.flatnonzero(ranks < match_counts[groups])
        is_common = match_counts[groups] > 0
        yield _CommonNgrams(
            order,
            all_reference_starts=starts[is_common & (starts < n_reference_tokens)],
            reference_starts=starts[matched],
            hypothesis_starts=starts[matched + reference_counts[groups[matched]]] - n_reference_tokens,
            is_unique=group_sizes[groups[matched]] == 2,
        )
        starts = starts[is_common]
        groups = groups[is_common]


def _compute_sentence_ribes(alignment: list[int], reference_length: int) -> float:
    """Return the normalised Kendall's tau of `alignment`, penalised for unaligned words and for brevity."""
    sorted_positions: list[int] = []
    concordant_count = 0
    for position in alignment:
        if position != UNMATCHED:
            concordant_count += bisect_left(sorted_positions, position)
            insort(sorted_positions, position)
    if len(sorted_positions) < 2:
        return 0.0
    precision = len(sorted_positions) / len(alignment)
    brevity_penalty = min(1.0, math.exp(1 - reference_length / len(alignment)))
    normalized_tau = concordant_count / math.comb(len(sorted_positions), 2)
    return normalized_tau * precision**_RIBES_ALPHA * brevity_penalty**_RIBES_BETA
