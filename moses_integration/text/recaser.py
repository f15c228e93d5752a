"""Recasing: restoring the letter case of lower-cased text.

Inside a sentence, a word that is frequent in the training corpus and nearly always has one case gets that case. For
any other word, a log-linear classifier over hashed features predicts the case from the word's characters and from the
two words on each side.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

import numpy as np

from moses_integration.runtime.jit import make_slices
from moses_integration.runtime.ragged import compute_row_indexes
from moses_integration.text.corpus import Corpus, WordIds
from moses_integration.text.truecaser import capitalize_word, find_sentence_starts, to_lowercase, to_uppercase
lazy from moses_integration.runtime.log_linear import train_classifier

_UNAMBIGUOUS_MIN_COUNT = 20
_UNAMBIGUOUS_MIN_FRACTION = 0.998
_MIN_DIFFERING_FRACTION = 0.1
_MAX_TRAINING_TOKENS = 4_000_000
_SHARD_SIZE = 10_000  # sentences
_EPOCHS = 3
_LEARNING_RATE = 0.25
_MAX_HASH_BITS = 20
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ATTRIBUTES = _WORD, _SUFFIX_2, _SUFFIX_3, _SUFFIX_4, _PREFIX_3, _PREFIX_5, _SHAPE, _CASE_PRIOR = range(8)
_FEATURE_TEMPLATES = (
    *[[(attribute, 0)] for attribute in _ATTRIBUTES],
    *[[(_WORD, offset)] for offset in (-2, -1, 1, 2)],
    *[[(_WORD, 0), (_WORD, offset)] for offset in (-2, -1, 1, 2)],
    [(_WORD, -2), (_WORD, -1), (_WORD, 0)],
    [(_WORD, -1), (_WORD, 0), (_WORD, 1)],
    [(_WORD, 0), (_WORD, 1), (_WORD, 2)],
    *[[(attribute, 0), (_CASE_PRIOR, offset)] for attribute in (_WORD, _SUFFIX_2) for offset in (-1, 1)],
    *[[(_CASE_PRIOR, 0), (attribute, offset)] for attribute in (_WORD, _SUFFIX_2) for offset in (-1, 1)],
    [(_WORD, 0), (_WORD, 1), (_CASE_PRIOR, 2)],
    [(_CASE_PRIOR, -1), (_CASE_PRIOR, 0), (_CASE_PRIOR, 1)],
    [(_SUFFIX_2, 0), (_WORD, -1)],
    [(_WORD, -1), (_CASE_PRIOR, 1)],
)
"""Each is a conjunction of (attribute, offset from the current token). Stored weights depend on their order."""
_MAX_OFFSET = 2


class _CaseClass(IntEnum):
    """The case of a token. `SPECIAL` is a word-specific form, such as ``NATO`` or ``McCain``."""

    LOWER = 0
    CAPITALIZED = 1
    SPECIAL = 2


class RecasedWord(NamedTuple):
    """The recaser's result for one token.

    Attributes:
        text: The word with its predicted case.
        is_known: Whether the word occurs in the training corpus.
        differs_from_source: Whether the source language has the same word in another case.
    """

    text: str
    is_known: bool
    differs_from_source: bool


@dataclass(frozen=True)
class Recaser:
    """A trained recaser. The names of the array fields are the tensor names in a model's recaser file.

    >>> text = Corpus.from_sentences(30 * [["Then", "the", "EU", "met", "Spain"]])
    >>> (words,) = Recaser.train(text, text, "en")([["spain", "met", "the", "eu"]])
    >>> [word.text for word in words]
    ['Spain', 'met', 'the', 'EU']

    Attributes:
        language: The canonical language code.
        keys: uint64 [words], the sorted hashes of the lower-cased words.
        counts: [words, case classes], how often each word has each case inside a sentence.
        differs: bool [words], whether the source language has the same word in another case.
        special_forms: The most frequent word-specific form of each lower-cased word that has one.
        weights: [a power of two, case classes], the classifier's weights.
    """

    language: str
    keys: np.ndarray
    counts: np.ndarray
    differs: np.ndarray
    special_forms: Mapping[str, str]
    weights: np.ndarray

    @classmethod
    def train(cls, target: Corpus, source: Corpus, language: str) -> Recaser:
        """Train a recaser on a cased parallel corpus.

        Args:
            target: The side to learn from. Lines without any upper-case letter are ignored.
            source: The other side.
            language: The canonical code of the target language.

        Returns:
            The recaser.
        """
        statistics = _CaseStatistics(target, language)
        differs = _find_case_differences(statistics, _CaseStatistics(source, language))
        seen_ids = np.flatnonzero(statistics.counts.any(axis=1))
        keys = _hash_words([statistics.lowercased.words[word_id] for word_id in seen_ids.tolist()])
        rows = seen_ids[np.argsort(keys)]
        return cls(
            language,
            np.sort(keys),
            statistics.counts[rows],
            differs[rows],
            statistics.special_forms,
            _train_weights(statistics),
        )

    def __call__(self, sentences: Sequence[Sequence[str]]) -> list[list[RecasedWord]]:
        """Recase lower-cased `sentences`. The first word of each gets the case that it has inside a sentence."""
        corpus = Corpus.from_sentences(sentences)
        counts, differs = self._look_up_words(corpus.words)
        attributes = np.column_stack([_hash_word_attributes(corpus.words), _encode_case_priors(counts)])[corpus.ids]
        features = _extract_features(corpus, attributes, np.arange(len(corpus.ids)), len(self.weights))
        scores = self.weights[features].sum(axis=1, dtype=np.float32)

        is_unambiguous = _is_unambiguous(counts)[corpus.ids]
        sentence_starts = find_sentence_starts(corpus)
        is_line_start = np.diff(compute_row_indexes(corpus.offsets)[sentence_starts], prepend=-1) > 0
        is_unambiguous[sentence_starts[~is_line_start]] = False
        cases = np.where(is_unambiguous, counts.argmax(axis=1)[corpus.ids], scores.argmax(axis=1))

        flags = list(zip((counts.sum(axis=1) > 0).tolist(), differs.tolist(), strict=True))
        words = [
            RecasedWord(self._apply_case(corpus.words[word_id], case), *flags[word_id])
            for word_id, case in zip(corpus.ids.tolist(), cases.tolist(), strict=True)
        ]
        return [words[start:end] for start, end in pairwise(corpus.offsets.tolist())]

    def _look_up_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of `counts` and `differs` for `words`, with zeros for an unseen word."""
        keys = _hash_words(words)
        rows = np.searchsorted(self.keys, keys)
        is_seen = rows < len(self.keys)
        is_seen[is_seen] = self.keys[rows[is_seen]] == keys[is_seen]
        counts = np.zeros((len(words), len(_CaseClass)), np.int32)
        counts[is_seen] = self.counts[rows[is_seen]]
        differs = np.zeros(len(words), bool)
        differs[is_seen] = self.differs[rows[is_seen]]
        return counts, differs

    def _apply_case(self, word: str, case: int) -> str:
        """Convert the lower-cased `word` to the class `case`."""
        if case == _CaseClass.SPECIAL:
            return self.special_forms.get(word) or to_uppercase(word, self.language)
        return capitalize_word(word, self.language) if case == _CaseClass.CAPITALIZED else word


class _CaseStatistics:
    """The case of each token in those lines of a corpus that have an upper-case letter.

    Attributes:
        rows: The indexes of those lines.
        lowercased: Those lines in lower case.
        cases: [tokens], the case class of each token.
        is_informative: bool [tokens], false where the start of a sentence explains the token's case.
        counts: [lower-cased words, case classes], the counts of the informative tokens.
        special_forms: As in `Recaser`.
    """

    def __init__(self, corpus: Corpus, language: str) -> None:
        lowercased_forms = [to_lowercase(word, language) for word in corpus.words]
        form_cases = np.array(
            [_classify_case(*forms, language) for forms in zip(corpus.words, lowercased_forms, strict=True)]
        )
        form_cases = form_cases.astype(np.int8)
        cumulative_cased = np.append(0, np.cumsum(form_cases[corpus.ids] != _CaseClass.LOWER))
        self.rows = np.flatnonzero(np.diff(cumulative_cased[corpus.offsets]))
        corpus = corpus.select(self.rows)

        vocabulary = WordIds()
        lowercased_ids = vocabulary.encode(lowercased_forms)
        self.lowercased = Corpus(list(vocabulary), lowercased_ids[corpus.ids], corpus.offsets)
        self.cases = form_cases[corpus.ids]
        self.is_informative = np.ones(len(corpus.ids), bool)
        self.is_informative[find_sentence_starts(corpus)] = False
        self.is_informative |= self.cases == _CaseClass.SPECIAL  # such a form does not depend on its position

        form_counts = np.bincount(corpus.ids[self.is_informative], minlength=len(corpus.words))
        self.counts = np.zeros((len(vocabulary), len(_CaseClass)), np.int32)
        np.add.at(self.counts, (lowercased_ids, form_cases), form_counts)
        special_ids = np.flatnonzero((form_cases == _CaseClass.SPECIAL) & (form_counts > 0))
        rarest_first = special_ids[np.argsort(form_counts[special_ids], kind="stable")].tolist()
        self.special_forms = {lowercased_forms[form_id]: corpus.words[form_id] for form_id in rarest_first}


def _find_case_differences(target: _CaseStatistics, source: _CaseStatistics) -> np.ndarray:
    """Return a mask of the target words that mostly have another case on the source side of the same sentence pair.

    German nouns that are copied into English are an example. If many words differ, the mask also includes each word
    whose most frequent case differs between the sides, and that never occurs on both sides of one pair.
    """
    vocabulary_size = len(target.lowercased.words)
    target_ids = source.lowercased.map_vocabulary(target.lowercased.words)
    source_counts = np.zeros_like(target.counts)
    source_counts[target_ids[target_ids >= 0]] = source.counts[target_ids >= 0]
    is_shared = (source_counts.sum(axis=1) > 0) & (target.counts.sum(axis=1) > 0)

    def find_shared_tokens(statistics: _CaseStatistics, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a (sentence pair, word) key and the case of each informative token of a shared word."""
        positions = np.flatnonzero(statistics.is_informative & (ids >= 0) & is_shared[ids])
        sentence_indexes = statistics.rows[np.searchsorted(statistics.lowercased.offsets, positions, "right") - 1]
        return sentence_indexes * vocabulary_size + ids[positions], statistics.cases[positions]

    target_keys, target_cases = find_shared_tokens(target, target.lowercased.ids)
    source_keys, source_cases = find_shared_tokens(source, target_ids[source.lowercased.ids])
    keys, target_indexes, source_indexes = np.intersect1d(target_keys, source_keys, return_indices=True)
    cooccurrence_counts = np.bincount(keys % vocabulary_size, minlength=vocabulary_size)
    difference_counts = np.bincount(
        keys % vocabulary_size, target_cases[target_indexes] != source_cases[source_indexes], vocabulary_size
    )
    differs = difference_counts > cooccurrence_counts / 2
    if differs.sum() > _MIN_DIFFERING_FRACTION * (cooccurrence_counts > 0).sum():
        differs |= (
            is_shared & (cooccurrence_counts == 0) & (source_counts.argmax(axis=1) != target.counts.argmax(axis=1))
        )
    return differs


def _classify_case(form: str, lowercased: str, language: str) -> _CaseClass:
    if form == lowercased:
        return _CaseClass.LOWER
    return _CaseClass.CAPITALIZED if form == capitalize_word(lowercased, language) else _CaseClass.SPECIAL


def _hash_words(words: Sequence[str]) -> np.ndarray:
    """Return the 64-bit BLAKE2b hash of each of `words`."""
    return np.frombuffer(b"".join(blake2b(word.encode(), digest_size=8).digest() for word in words), "<u8")


def _is_unambiguous(counts: np.ndarray) -> np.ndarray:
    """Return a mask of the words whose `counts` determine their case without the classifier."""
    totals = counts.sum(axis=1)
    is_only_special = (totals > 1) & (counts[:, _CaseClass.SPECIAL] == totals)
    return is_only_special | (
        (totals >= _UNAMBIGUOUS_MIN_COUNT) & (counts.max(axis=1) >= _UNAMBIGUOUS_MIN_FRACTION * totals)
    )


def _encode_case_priors(counts: np.ndarray) -> np.ndarray:
    """Encode each word's most frequent case and its binned relative frequency as one integer, or 0 if it is unseen."""
    totals = counts.sum(axis=1)
    confidence_bins = np.digitize(counts.max(axis=1) / (totals + 0.5), [0.55, 0.7, 0.85, 0.95, 0.99])
    return ((1 + counts.argmax(axis=1) + len(_CaseClass) * confidence_bins) * (totals > 0)).astype(np.uint64)


def _hash_word_attributes(words: Sequence[str]) -> np.ndarray:
    """Return the hashes of all attributes except `_CASE_PRIOR`, uint64 [words, attributes - 1]."""

    def get_attributes(word: str) -> tuple[str, ...]:
        shape = f"{min(len(word), 12)} {'-' in word} {word.isalpha()} {any(vowel in word for vowel in 'aeiou')}"
        return word, word[-2:], word[-3:], word[-4:], word[:3], word[:5], shape

    hashes = [crc32(attribute.encode()) for word in words for attribute in get_attributes(word)]
    return np.array(hashes, np.uint64).reshape(len(words), _CASE_PRIOR)


def _extract_features(corpus: Corpus, attributes: np.ndarray, positions: np.ndarray, row_count: int) -> np.ndarray:
    """Hash features to `row_count` weight rows, int32 [positions, templates]. `attributes` is [tokens, attributes]."""
    padded_positions = np.arange(len(corpus.ids)) + _MAX_OFFSET * (compute_row_indexes(corpus.offsets) + 1)
    padded = np.zeros((len(corpus.ids) + _MAX_OFFSET * (len(corpus) + 1), attributes.shape[1]), np.uint64)
    padded[padded_positions] = attributes
    window = {offset: padded[padded_positions[positions] + offset] for offset in range(-_MAX_OFFSET, _MAX_OFFSET + 1)}
    features = np.empty((len(positions), len(_FEATURE_TEMPLATES)), np.uint64)
    for index, template in enumerate(_FEATURE_TEMPLATES):
        hashes = np.full(len(positions), index + 1, np.uint64) * _HASH_MULTIPLIER
        for attribute, offset in template:
            hashes = (hashes + window[offset][:, attribute]) * _HASH_MULTIPLIER
        features[:, index] = hashes
    return ((features >> np.uint64(40)) % np.uint64(row_count)).astype(np.int32)


def _train_weights(statistics: _CaseStatistics) -> np.ndarray:
    """Train the classifier. A token's case prior uses leave-one-out counts, to match those of an unseen sentence."""
    corpus = statistics.lowercased
    sample_fraction = min(1.0, _MAX_TRAINING_TOKENS / max(len(corpus.ids), 1))
    rng = np.random.default_rng(1)
    is_sampled = (rng.random(len(corpus)) < sample_fraction)[compute_row_indexes(corpus.offsets)]
    has_case = np.array([word != word.upper() for word in corpus.words], bool)[corpus.ids]
    is_example = is_sampled & has_case & (~_is_unambiguous(statistics.counts)[corpus.ids] | ~statistics.is_informative)
    is_example[corpus.offsets[:-1]] = False
    row_count = 1 << min(int(is_example.sum() * 4).bit_length(), _MAX_HASH_BITS)

    word_attributes = _hash_word_attributes(corpus.words)
    one_hot = np.eye(len(_CaseClass), dtype=np.int32)
    shard_features = [np.empty((0, len(_FEATURE_TEMPLATES)), np.int32)]
    for rows in make_slices(len(corpus), _SHARD_SIZE):
        shard = corpus[rows]
        tokens = slice(corpus.offsets[rows.start], corpus.offsets[rows.stop])
        counts = (
            statistics.counts[shard.ids] - one_hot[statistics.cases[tokens]] * statistics.is_informative[tokens, None]
        )
        attributes = np.column_stack([word_attributes[shard.ids], _encode_case_priors(counts)])
        shard_features.append(_extract_features(shard, attributes, np.flatnonzero(is_example[tokens]), row_count))
    features = np.vstack(shard_features)

    epochs = (rng.permutation(len(features)) for _ in range(_EPOCHS))
    weights = train_classifier(
        features, statistics.cases[is_example], (row_count, len(_CaseClass)), epochs, _LEARNING_RATE
    )
    return weights.astype(np.float16)
