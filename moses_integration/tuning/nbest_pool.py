"""The accumulated n-best lists of a tuning run, and their BLEU statistics.

Tuning uses BLEU-4 on the decoder's tokens, computed from additive sufficient statistics. A row of statistics has the
n-gram matches of orders 1 to 4, the n-gram totals of those orders, and the reference length.
"""

import math
from dataclasses import dataclass

import numpy as np

from moses_integration.runtime.hashing import (
    MISSING,
    create_index,
    extend_hash,
    factorize_keys,
    find_row,
    hash_pairs,
    hash_spans,
    insert_key,
)
from moses_integration.runtime.jit import inline_kernel, jitable, kernel
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.text.corpus import Corpus

MAX_ORDER = 4

# The column at which each part of a row of statistics starts.
MATCHES = 0
TOTALS = MAX_ORDER
REFERENCE_LENGTH = 2 * MAX_ORDER
HYPOTHESIS_LENGTH = TOTALS  # the unigram total
N_STATISTICS = REFERENCE_LENGTH + 1

_ID_SHIFT = 2  # a word that no reference contains has the id -1, and a word hash must not be 0


@dataclass(frozen=True)
class NBestPool:
    """The hypotheses for all sentences of a dev set.

    Attributes:
        features: float32 [hypotheses, features].
        statistics: float32 [hypotheses, `N_STATISTICS`].
        offsets: int64 [sentences + 1]. Sentence k has the hypotheses ``offsets[k]:offsets[k + 1]``.
    """

    features: np.ndarray
    statistics: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        """Return the number of hypotheses."""
        return len(self.features)

    def __add__(self, other: NBestPool) -> NBestPool:
        """Merge with `other`. Hypotheses with the same sentence, features and statistics are kept only once."""
        sentence_indexes = np.append(compute_row_indexes(self.offsets), compute_row_indexes(other.offsets))
        features = np.vstack([self.features, other.features])
        statistics = np.vstack([self.statistics, other.statistics])
        hashes = hash_pairs(
            hash_pairs(_hash_rows(features), _hash_rows(statistics)), sentence_indexes.astype(np.uint64)
        )
        _, rows = factorize_keys(hashes)
        rows = rows[np.argsort(sentence_indexes[rows], kind="stable")]
        offsets = compute_offsets(np.bincount(sentence_indexes[rows]))
        return NBestPool(features.take(rows, axis=0), statistics.take(rows, axis=0), offsets)


def _hash_rows(values: np.ndarray) -> np.ndarray:
    """Hash the bits of each row of the float32 matrix `values`."""
    starts = np.arange(len(values)) * values.shape[1]
    return hash_spans(values.view(np.uint32).ravel(), starts, starts + values.shape[1])


def compute_sentence_statistics(hypotheses: Corpus, offsets: np.ndarray, references: Corpus) -> np.ndarray:
    """Compute the BLEU statistics of each hypothesis.

    Args:
        hypotheses: The hypotheses of all sentences.
        offsets: [references + 1]. Reference k has the hypotheses ``offsets[k]:offsets[k + 1]``.
        references: One reference for each sentence.

    Returns:
        float32 [hypotheses, `N_STATISTICS`].
    """
    ids = hypotheses.map_vocabulary(references.words)[hypotheses.ids]
    return _compute_statistics(ids, hypotheses.offsets, offsets, references.ids, references.offsets)


@inline_kernel
def compute_bleu(statistics: np.ndarray) -> float:
    """Return the unsmoothed BLEU, from 0 to 1, of one row of `statistics`, or of a sum of rows."""
    matches = totals = 1.0
    for n in range(MAX_ORDER):
        matches *= statistics[MATCHES + n]
        totals *= statistics[TOTALS + n]
    if matches == 0:
        return 0.0
    brevity_penalty = math.exp(min(0.0, 1 - statistics[REFERENCE_LENGTH] / statistics[HYPOTHESIS_LENGTH]))
    return math.sqrt(math.sqrt(matches / totals)) * brevity_penalty


@kernel
def _compute_statistics(
    ids: np.ndarray,
    token_offsets: np.ndarray,
    nbest_offsets: np.ndarray,
    reference_ids: np.ndarray,
    reference_offsets: np.ndarray,
) -> np.ndarray:
    """Compute the statistics of the hypotheses `ids` and `token_offsets`, which `nbest_offsets` groups by sentence."""
    statistics = np.zeros((len(token_offsets) - 1, N_STATISTICS), np.float32)
    for sentence in range(len(nbest_offsets) - 1):
        reference = reference_ids[reference_offsets[sentence] : reference_offsets[sentence + 1]]
        ngram_index, counts = _count_ngrams(reference)
        for row in range(nbest_offsets[sentence], nbest_offsets[sentence + 1]):
            unmatched_counts = counts.copy()  # matches are clipped to the reference counts
            for start in range(token_offsets[row], token_offsets[row + 1]):
                ngram_hash = np.uint64(0)
                for n in range(min(MAX_ORDER, token_offsets[row + 1] - start)):
                    ngram_hash = extend_hash(ngram_hash, ids[start + n] + _ID_SHIFT)
                    ngram_id = find_row(ngram_index, ngram_hash)
                    if ngram_id == MISSING:
                        break
                    statistics[row, MATCHES + n] += unmatched_counts[ngram_id] > 0
                    unmatched_counts[ngram_id] -= 1
            for n in range(MAX_ORDER):
                statistics[row, TOTALS + n] = max(0, token_offsets[row + 1] - token_offsets[row] - n)
            statistics[row, REFERENCE_LENGTH] = len(reference)
    return statistics


@jitable
def _count_ngrams(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash index from each n-gram of the sentence `ids` to an id, and the count for each id."""
    ngram_index = create_index(MAX_ORDER * len(ids))
    counts = np.zeros(MAX_ORDER * len(ids), np.int64)
    for start in range(len(ids)):
        ngram_hash = np.uint64(0)
        for n in range(min(MAX_ORDER, len(ids) - start)):
            ngram_hash = extend_hash(ngram_hash, ids[start + n] + _ID_SHIFT)
            counts[insert_key(ngram_index, ngram_hash, MAX_ORDER * start + n)] += 1
    return ngram_index, counts
