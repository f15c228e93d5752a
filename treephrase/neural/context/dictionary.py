"""Word translation counts: how often each source word is translated by each target word.

The counts select the candidate words of a sentence's softmax, and give each candidate a prior probability, so that the
network has to learn only what the context changes (Arthur et al. 2016).

In array shapes, B is the number of sentences, S of source positions, T of target tokens and C of candidate words.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moses_integration.runtime.jit import kernel
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.text.corpus import Corpus

NULL_WORD_ID = 0
"""The id of the empty word in both languages. It marks sentence boundaries, and translates a deleted source word."""

_MAX_TRANSLATIONS_PER_WORD = 256


class DictionaryEntries(NamedTuple):
    """The translations of each source word, in descending order of count. The field names are stored in model files.

    Attributes:
        offsets: [source words + 2]. Source word s has the entries ``offsets[s]:offsets[s + 1]``.
        targets: int32 [entries], the target word ids.
        counts: float32 [entries], the translation counts.
    """

    offsets: np.ndarray
    targets: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True)
class TranslationDictionary:
    """Both vocabularies, with their translation counts. An unknown word's id is the length of its vocabulary.

    Attributes:
        source_words: The source words by id, as ordered by `renumber_by_frequency`.
        target_words: The target words, likewise.
        entries: The translation counts.
    """

    source_words: Sequence[str]
    target_words: Sequence[str]
    entries: DictionaryEntries

    @classmethod
    def from_corpus(cls, source: Corpus, target: Corpus, affiliations: np.ndarray) -> TranslationDictionary:
        """Count the word translations of a corpus.

        Args:
            source: The source side, after `renumber_by_frequency`.
            target: The target side, likewise.
            affiliations: For each target token, the position in its source sentence of the token that it translates.

        Returns:
            The dictionary. A source token without an affiliated target token counts as translated by the empty word.
        """
        source_positions = source.offsets[compute_row_indexes(target.offsets)] + affiliations
        deleted_ids = np.delete(source.ids, source_positions)
        source_ids = np.append(source.ids[source_positions], deleted_ids).astype(np.int64)
        target_ids = np.append(target.ids, np.full(len(deleted_ids), NULL_WORD_ID))
        pair_keys, counts = np.unique(source_ids * len(target.words) + target_ids, return_counts=True)
        source_ids, target_ids = np.divmod(pair_keys, len(target.words))

        entry_counts = np.bincount(source_ids, minlength=len(source.words) + 1)
        ranks = np.arange(len(pair_keys)) - compute_offsets(entry_counts)[source_ids]
        selected = np.lexsort((-counts, source_ids))[ranks < _MAX_TRANSLATIONS_PER_WORD]
        offsets = compute_offsets(np.minimum(entry_counts, _MAX_TRANSLATIONS_PER_WORD))
        return cls(
            source.words,
            target.words,
            DictionaryEntries(offsets, target_ids[selected].astype(np.int32), counts[selected].astype(np.float32)),
        )

    @cached_property
    def base_probabilities(self) -> np.ndarray:
        """The back-off probability of each target word as an unseen translation: float32 [target words + 1]."""
        source_type_counts = np.bincount(self.entries.targets, minlength=len(self.target_words) + 1) + 0.5
        return (source_type_counts / source_type_counts.sum()).astype(np.float32)

    def select_candidates(
        self, source_ids: np.ndarray, required_ids: np.ndarray, frequent_word_count: int, candidate_count: int
    ) -> np.ndarray:
        """Select the distinct target words that each sentence's softmax runs over.

        Args:
            source_ids: The word ids of the source sentences, [B, S].
            required_ids: The target word ids that each sentence's candidates must include, [B, T].
            frequent_word_count: How many of the most frequent target words to include.
            candidate_count: C, unless the target vocabulary is smaller.

        Returns:
            Target word ids [B, C]: the frequent words, the required words, and then the translations of the source
            words by rank.
        """
        vocabulary_size = len(self.target_words)
        return _select_candidates(
            self.entries,
            source_ids,
            required_ids,
            min(frequent_word_count, vocabulary_size),
            min(candidate_count, vocabulary_size),
            vocabulary_size,
        )

    def get_counts(self, source_ids: np.ndarray, target_ids: np.ndarray) -> np.ndarray:
        """Return how often each of `source_ids` [B, S] is translated by each of `target_ids` [B, C]: [B, S, C]."""
        return _gather_counts(self.entries, source_ids, target_ids, len(self.target_words))

    def count_translations(self, source_ids: np.ndarray) -> np.ndarray:
        """Return the number of distinct translations of each of `source_ids`, but at least 1, as float32."""
        offsets = self.entries.offsets
        return np.maximum(offsets[source_ids + 1] - offsets[source_ids], 1).astype(np.float32)


def renumber_by_frequency(text: Corpus) -> Corpus:
    """Return `text` with word ids in descending order of frequency, starting after `NULL_WORD_ID`."""
    counts = np.bincount(text.ids, minlength=len(text.words))
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    new_ids = np.zeros(len(text.words), np.int32)
    new_ids[order] = np.arange(1, len(order) + 1)
    return Corpus(["", *(text.words[word_id] for word_id in order.tolist())], new_ids[text.ids], text.offsets)


@kernel
def _select_candidates(
    entries: DictionaryEntries,
    source_ids: np.ndarray,
    required_ids: np.ndarray,
    frequent_word_count: int,
    candidate_count: int,
    vocabulary_size: int,
) -> np.ndarray:
    """Implement `TranslationDictionary.select_candidates`."""
    candidates = np.empty((len(source_ids), candidate_count), np.int64)
    last_sentence_by_word = np.full(vocabulary_size, -1, np.int32)  # detects duplicates within a sentence
    for sentence in range(len(source_ids)):
        candidate_ids = list(range(frequent_word_count))
        candidate_ids.extend(required_ids[sentence])
        starts = entries.offsets[source_ids[sentence]]
        ends = entries.offsets[source_ids[sentence] + 1]
        for rank in range((ends - starts).max()):
            for position in range(len(starts)):
                if starts[position] + rank < ends[position]:
                    candidate_ids.append(entries.targets[starts[position] + rank])
        candidate_ids.extend(range(candidate_count))  # further frequent words, in case there are too few translations

        count = 0
        for word_id in candidate_ids:
            if count < candidate_count and last_sentence_by_word[word_id] != sentence:
                last_sentence_by_word[word_id] = sentence
                candidates[sentence, count] = word_id
                count += 1
    return candidates


@kernel
def _gather_counts(
    entries: DictionaryEntries, source_ids: np.ndarray, target_ids: np.ndarray, vocabulary_size: int
) -> np.ndarray:
    """Implement `TranslationDictionary.get_counts`."""
    counts = np.zeros((len(source_ids), source_ids.shape[1], target_ids.shape[1]), np.float32)
    column_by_word = np.full(vocabulary_size + 1, -1, np.int32)
    for sentence in range(len(source_ids)):
        for column, target_id in enumerate(target_ids[sentence]):
            column_by_word[target_id] = column
        for position, source_id in enumerate(source_ids[sentence]):
            for entry in range(entries.offsets[source_id], entries.offsets[source_id + 1]):
                column = column_by_word[entries.targets[entry]]
                if column >= 0:
                    counts[sentence, position, column] = entries.counts[entry]
        for target_id in target_ids[sentence]:
            column_by_word[target_id] = -1
    return counts
