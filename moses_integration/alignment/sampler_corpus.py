"""The inputs of the Gibbs sampler for one alignment direction: the corpus, and prior counts from another corpus.

The model is p(generated side | given side). In the forward direction, the given side is the source.
"""

from typing import NamedTuple

import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.text.corpus import Corpus

N_FERTILITIES = 8  # the last bin also counts all higher fertilities
ZERO_JUMP = MAX_ALIGNED_TOKENS + 1  # a jump of distance d has the index `ZERO_JUMP + d`
N_JUMPS = 2 * ZERO_JUMP + 1

_OCCURRENCE_DTYPE = np.dtype(
    [
        ("position", np.int32),  # the token's index in the generated side
        ("given_start", np.int32),  # the offset of its given sentence in the given side
        ("given_length", np.int16),
        ("n_before", np.int16),  # the number of tokens before and after it in its own sentence
        ("n_after", np.int16),
    ],
    align=True,
)


class SamplerCorpus(NamedTuple):
    """A parallel corpus in the sampler's memory layout. Word ids are frequency ranks, for cache locality.

    Attributes:
        given_ids: int32 [given tokens].
        null_id: The id of the NULL word, which equals the size of the given vocabulary.
        occurrences: `_OCCURRENCE_DTYPE` [generated tokens], grouped by word id.
        occurrence_offsets: int64 [generated vocabulary + 1], the offsets of each word's `occurrences`.
        given_offsets: int64 [sentences + 1].
        generated_offsets: int64 [sentences + 1].
    """

    given_ids: np.ndarray
    null_id: int
    occurrences: np.ndarray
    occurrence_offsets: np.ndarray
    given_offsets: np.ndarray
    generated_offsets: np.ndarray

    @classmethod
    def from_corpora(cls, given: Corpus, generated: Corpus) -> SamplerCorpus:
        """Convert the two sides `given` and `generated` of a parallel corpus."""
        given_ids = _convert_to_ranks(given.ids)
        generated_ids = _convert_to_ranks(generated.ids)
        positions = np.argsort(generated_ids, kind="stable")
        sentence_indexes = compute_row_indexes(generated.offsets)[positions]
        occurrences = np.empty(len(positions), _OCCURRENCE_DTYPE)
        occurrences["position"] = positions
        occurrences["given_start"] = given.offsets[sentence_indexes]
        occurrences["given_length"] = given.lengths[sentence_indexes]
        occurrences["n_before"] = positions - generated.offsets[sentence_indexes]
        occurrences["n_after"] = generated.offsets[sentence_indexes + 1] - positions - 1
        return cls(
            given_ids=given_ids,
            null_id=int(given_ids.max(initial=-1)) + 1,
            occurrences=occurrences,
            occurrence_offsets=compute_offsets(np.bincount(generated_ids)),
            given_offsets=given.offsets,
            generated_offsets=generated.offsets,
        )


class PriorCounts(NamedTuple):
    """The alignment counts of a previously aligned corpus, in the word ids of a `SamplerCorpus`.

    Attributes:
        offsets: int64 [generated vocabulary + 1], each generated word's range in `given` and `counts`.
        given: int64 [word pairs], the id of the given word.
        counts: int64 [word pairs], how often the two words were aligned.
        word_totals: int64 [given vocabulary + 1], the alignment count of each given word, and last of NULL.
        jumps: int64 [jump distances].
        by_fertility: int32 [given vocabulary, fertilities], how often each word had each fertility.
        n_other_words: The number of distinct generated words that occur only in the previous corpus.
    """

    offsets: np.ndarray
    given: np.ndarray
    counts: np.ndarray
    word_totals: np.ndarray
    jumps: np.ndarray
    by_fertility: np.ndarray
    n_other_words: int

    @classmethod
    def create_empty(cls, corpus: SamplerCorpus) -> PriorCounts:
        """Return zero counts for the vocabularies of `corpus`."""
        return cls(
            offsets=np.zeros_like(corpus.occurrence_offsets),
            given=np.zeros(0, np.int64),
            counts=np.zeros(0, np.int64),
            word_totals=np.zeros(corpus.null_id + 1, np.int64),
            jumps=np.zeros(N_JUMPS, np.int64),
            by_fertility=np.zeros((corpus.null_id, N_FERTILITIES), np.int32),
            n_other_words=0,
        )


def sort_by_frequency(ids: np.ndarray) -> np.ndarray:
    """Return the distinct values of `ids` by descending frequency, which is the word order of a `SamplerCorpus`.

    Ties are broken by first occurrence, so the order does not depend on how the corpus assigned its ids.

    >>> sort_by_frequency(np.array([4, 0, 2, 2])).tolist()
    [2, 4, 0]
    """
    counts = np.bincount(ids)
    first_positions = np.zeros(len(counts), np.int64)
    first_positions[ids[::-1]] = np.arange(len(ids))[::-1]
    return np.lexsort((first_positions, -counts))[: np.count_nonzero(counts)]


def _convert_to_ranks(ids: np.ndarray) -> np.ndarray:
    """Replace each of `ids` with its frequency rank."""
    ranks = np.zeros(ids.max(initial=-1) + 1, np.int32)
    order = sort_by_frequency(ids)
    ranks[order] = np.arange(len(order))
    return ranks[ids]
