"""The distortion, word penalty, phrase penalty, unknown word penalty and phrase table features."""

from typing import override

import numpy as np

from moses_integration.config.reader import FeatureFunction, MosesConfig
from moses_integration.decoder.features.base import DecoderFeature, Derivations
from moses_integration.decoder.phrase_index import MIN_LOG_SCORE, PhraseIndex, PhrasePairBatch
from moses_integration.runtime.jit import inline_kernel, kernel

_NO_TABLE_LIMIT = 2**31


class Distortion(DecoderFeature):
    """The negated sum of the distances between consecutive source spans.

    The first span is measured from position 0. The distance from the last span to the sentence end is not counted.
    """

    MAX_INSTANCES = 1
    IS_STATEFUL = True

    @override
    def score_pairs(self, pairs: PhrasePairBatch) -> np.ndarray:
        return np.zeros((len(pairs), 1), np.float32)

    @override
    def score_derivations(self, derivations: Derivations, pair_values: np.ndarray) -> np.ndarray:
        return _score_distortion(derivations.starts, derivations.ends, derivations.offsets)


@inline_kernel
def compute_distortion(last_end: int, start: int) -> int:
    """Return the distance from `last_end`, the exclusive end of one source span, to the `start` of the next."""
    return abs(start - last_end)


@kernel
def _score_distortion(starts: np.ndarray, ends: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the negated total distortion of each derivation, as float64 [derivations, 1]."""
    values = np.zeros((len(offsets) - 1, 1))
    for derivation in range(len(values)):
        last_end = 0
        for step in range(offsets[derivation], offsets[derivation + 1]):
            values[derivation, 0] -= compute_distortion(last_end, starts[step])
            last_end = ends[step]
    return values


class WordPenalty(DecoderFeature):
    """The value -1 for each target word."""

    @override
    def score_pairs(self, pairs: PhrasePairBatch) -> np.ndarray:
        return (-pairs.target_lengths).astype(np.float32)[:, None]


class PhrasePenalty(DecoderFeature):
    """The value 1 for each phrase pair."""

    @override
    def score_pairs(self, pairs: PhrasePairBatch) -> np.ndarray:
        return np.ones((len(pairs), 1), np.float32)


class UnknownWordPenalty(DecoderFeature):
    """The value -100 for each source word that is copied because no phrase table translates it."""

    MAX_INSTANCES = 1
    IS_IN_NBEST_LIST = False

    @override
    def score_pairs(self, pairs: PhrasePairBatch) -> np.ndarray:
        return (MIN_LOG_SCORE * pairs.is_copy).astype(np.float32)[:, None]


class PhraseTableFeature(DecoderFeature):
    """The log scores of one phrase table. As in Moses, they are 0 for a copied word and for another table's entry.

    Attributes:
        table_limit: The maximum number of entries that become translation options for one source phrase.
    """

    ARGUMENTS = frozenset({"path", "input-factor", "output-factor", "table-limit", "cache-size"})
    SCORE_COUNT = None

    @override
    def __init__(self, config: MosesConfig, line: FeatureFunction, phrase_index: PhraseIndex) -> None:
        super().__init__(config, line, phrase_index)
        self.table_limit = config.get_table_limit(line) or _NO_TABLE_LIMIT
        table_index = config.tables.index(line)
        self._first_entry = phrase_index.table_offsets[table_index]
        self._scores = phrase_index.get_table_scores(table_index)
        self._is_first_table = table_index == 0

    @override
    def score_pairs(self, pairs: PhrasePairBatch) -> np.ndarray:
        rows = np.append(pairs.entries - self._first_entry, np.full(len(pairs) - len(pairs.entries), -1))
        score_count = self._scores.shape[1]
        if len(self._scores):
            values = self._scores.take(rows, axis=0, mode="clip")
            values[(rows < 0) | (rows >= len(self._scores))] = 0
        else:
            values = np.zeros((len(rows), score_count), np.float32)
        if pairs.forced and self._is_first_table:
            values[pairs.forced_offset :] = pairs.forced.log_probabilities[:, None] / score_count
        return values
