"""A back-off n-gram model as a finite-state automaton that numba kernels can query.

A state is the longest suffix of the history that some n-gram extends, and state 0 is the empty context. Each n-gram is
an arc from the state of its context, labelled with its last word. Scores are natural logarithms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moses_integration.lm.arpa import SPECIAL_WORDS, read_ngram_counts, read_ngrams, validate_not_irstlm
from moses_integration.lm.kneser_ney import BOS_ID, EOS_ID, UNK_ID
from moses_integration.runtime.array_cache import load_or_build, pack_words, unpack_words
from moses_integration.runtime.hashing import compute_table_size, mix_hash
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus, WordIds

ARC_DTYPE = np.dtype([("key", np.uint64), ("score", np.float32), ("state", np.int32)], align=True)
"""An n-gram: the hash of its context's state and its last word, its log probability, and the next state.

Key 0 marks an empty slot.
"""

STATE_DTYPE = np.dtype(
    [("successor_mask", np.uint64), ("backoff", np.float32), ("backoff_state", np.int32)], align=True
)
"""A context: a 64-bit Bloom filter of the words that extend it, its log back-off weight, and the state to back off to.

The filter avoids most unsuccessful hash table lookups.
"""

_LN_10 = math.log(10)
_MISSING_UNK_SCORE = -100 * _LN_10  # for unknown words, if the model has no <unk>
_CACHE_SIZE = 1 << 15
_MAX_NGRAMS = 2**31 - 2
_ALL_WORDS = -1
_WORD_BITS = 32


class Automaton(NamedTuple):
    """The arrays of a language model, in a form that kernels accept.

    Attributes:
        arcs: An open-addressing hash table of `ARC_DTYPE`, whose size is a power of two.
        states: `STATE_DTYPE` records, indexed by state.
    """

    arcs: np.ndarray
    states: np.ndarray


EMPTY_AUTOMATON = Automaton(np.empty(0, ARC_DTYPE), np.empty(0, STATE_DTYPE))
"""A placeholder where a kernel needs a value of this type. It must never be queried."""


@dataclass(frozen=True)
class LanguageModel:
    """An n-gram language model in memory.

    Attributes:
        words: The unescaped word for each ID, starting with `SPECIAL_WORDS`.
        automaton: The n-grams.
    """

    words: Sequence[str]
    automaton: Automaton

    @cached_property
    def _word_ids(self) -> dict[str, int]:
        return dict(zip(self.words, range(len(self.words)), strict=True))

    @classmethod
    def from_arpa(cls, path: StrPath) -> LanguageModel:
        """Read a model without the array cache. `load_language_model` uses the cache.

        Args:
            path: An ARPA file, which may be compressed.

        Returns:
            The model.

        Raises:
            ValidationError: The file is malformed, or has too many n-grams.
        """
        ngram_counts = read_ngram_counts(path)
        if sum(ngram_counts) > _MAX_NGRAMS:
            raise ValidationError(f"{path} declares {sum(ngram_counts):,} n-grams; the limit is {_MAX_NGRAMS:,}")
        word_ids = WordIds()
        word_ids.encode(SPECIAL_WORDS)
        automaton = Automaton(
            np.zeros(compute_table_size(sum(ngram_counts) + 1), ARC_DTYPE),
            np.zeros(sum(ngram_counts[:-1]) + 1, STATE_DTYPE),
        )
        n_states = 1
        for ngrams in read_ngrams(path, word_ids):
            is_highest_order = ngrams.ids.shape[1] == len(ngram_counts)
            scores = ngrams.probabilities * _LN_10, ngrams.backoffs * _LN_10
            invalid_row = _add_ngrams(automaton, ngrams.ids, *scores, -1 if is_highest_order else n_states)
            if invalid_row >= 0:
                raise ValidationError(
                    f"{path}, line {ngrams.line_numbers[invalid_row]}: this n-gram's context is not listed"
                )
            n_states += 0 if is_highest_order else len(ngrams.ids)
        _minimize_states(automaton)
        return cls(list(word_ids), automaton)

    def encode_corpus(self, text: Corpus) -> np.ndarray:
        """Return this model's word ID, or `UNK_ID`, for each token of `text`: int32 [tokens]."""
        ids = map(self._word_ids.get, text.words, repeat(UNK_ID))
        return np.fromiter(ids, np.int32, len(text.words))[text.ids]

    def score_sentences(self, ids: np.ndarray, offsets: np.ndarray, add_boundaries: bool = True) -> np.ndarray:
        """Compute the log probability of sentences or phrases.

        Args:
            ids: The result of `encode_corpus`: [tokens].
            offsets: Sentence k is ``ids[offsets[k]:offsets[k + 1]]``: [sentences + 1].
            add_boundaries: Whether to add ``<s>`` and ``</s>``. False scores phrases without context.

        Returns:
            Natural logarithms: float64 [sentences].
        """
        return _sum_scores(self.automaton, _create_text_cache(ids), ids, offsets, add_boundaries, _ALL_WORDS)

    def score_unknown_words(self, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Compute the contribution of unknown words to each sentence's log probability.

        Args:
            ids: The result of `encode_corpus`: [tokens].
            offsets: Sentence k is ``ids[offsets[k]:offsets[k + 1]]``: [sentences + 1].

        Returns:
            Natural logarithms: float64 [sentences].
        """
        return _sum_scores(self.automaton, _create_text_cache(ids), ids, offsets, True, UNK_ID)


class _LanguageModel(NamedTuple):
    """A `LanguageModel` as the array cache stores it. The class and field names are in the cache's file names."""

    words: np.ndarray
    arcs: np.ndarray
    states: np.ndarray


def load_language_model(path: Path) -> LanguageModel:
    """Load a model through the array cache: a large file is parsed once, and memory-mapped afterwards.

    Args:
        path: An ARPA file, which may be compressed.

    Returns:
        The model.

    Raises:
        ValidationError: The file is not a valid ARPA file.
    """
    validate_not_irstlm(path)  # before the cache, which may hold such a file misread as ARPA

    def build_arrays() -> _LanguageModel:
        model = LanguageModel.from_arpa(path)
        return _LanguageModel(pack_words(model.words), *model.automaton)

    words, arcs, states = load_or_build(_LanguageModel, build_arrays, [path])
    # A stored record dtype loses its alignment flag, which makes it a different type to numba.
    return LanguageModel(unpack_words(words), Automaton(arcs.view(ARC_DTYPE), states.view(STATE_DTYPE)))


def create_lookup_caches(n_models: int) -> np.ndarray:
    """Return an empty cache for `score_word_cached` for each of `n_models` models. Threads must not share them."""
    return np.zeros((n_models, _CACHE_SIZE), ARC_DTYPE)


def _create_text_cache(ids: np.ndarray) -> np.ndarray:
    """Return a lookup cache for scoring `ids`. A short text gets a small cache, which is faster to zero."""
    return np.zeros(min(_CACHE_SIZE, 1 << len(ids).bit_length()), ARC_DTYPE)


@inline_kernel
def _compute_arc_key(state: int, word: int) -> np.uint64:
    """Return the unique key of an arc. It is never 0, because 1 is added to `state`."""
    return mix_hash(np.uint64((np.int64(state) + 1) << _WORD_BITS | np.int64(word)))


@inline_kernel
def _get_successor_bit(word: int) -> np.uint64:
    return np.uint64(1) << np.uint64(word & 63)


@inline_kernel
def _find_slot(arcs: np.ndarray, key: np.uint64) -> np.uint64:
    """Return the index of the arc with `key`, or of the empty slot where it belongs, by linear probing."""
    mask = np.uint64(len(arcs) - 1)
    slot = key & mask
    while arcs[slot]["key"] != key and arcs[slot]["key"] != 0:
        slot = (slot + np.uint64(1)) & mask
    return slot


@inline_kernel
def score_word(model: Automaton, state: int, word: int) -> tuple[np.float32, np.int32]:
    """Return the log probability under `model` of the word ID `word` after `state`, and the next state."""
    score = np.float32(0)
    context = np.int64(state)
    while True:
        if model.states[context]["successor_mask"] & _get_successor_bit(word):
            arc = model.arcs[_find_slot(model.arcs, _compute_arc_key(context, word))]
            if arc["key"]:
                return score + arc["score"], arc["state"]
        if context == 0:
            return score + np.float32(_MISSING_UNK_SCORE), np.int32(0)
        score += model.states[context]["backoff"]
        context = np.int64(model.states[context]["backoff_state"])


@inline_kernel
def get_start_state(model: Automaton) -> np.int32:
    """Return the state of `model` after ``<s>``."""
    return score_word(model, 0, BOS_ID)[1]


@inline_kernel
def score_word_cached(model: Automaton, cache: np.ndarray, state: int, word: int) -> tuple[np.float32, np.int32]:
    """Call `score_word` through a direct-mapped cache.

    Args:
        model: The language model.
        cache: The row of `create_lookup_caches` for `model`, which is updated.
        state: The state before the word.
        word: The word ID.

    Returns:
        The word's log probability and the next state.
    """
    key = _compute_arc_key(state, word)
    entry = cache[key & np.uint64(len(cache) - 1)]
    if entry["key"] != key:
        score, next_state = score_word(model, state, word)
        entry["key"] = key
        entry["score"] = score
        entry["state"] = next_state
    return entry["score"], entry["state"]


@kernel
def _add_ngrams(model: Automaton, ids: np.ndarray, scores: np.ndarray, backoffs: np.ndarray, first_state: int) -> int:
    """Add n-grams of one order, each with a new state numbered from `first_state`, or with none if that is -1.

    Returns:
        The index of an n-gram whose context is not in `model`, or -1 on success.
    """
    order = ids.shape[1]
    contexts = np.zeros(len(ids), np.int32)
    for k in range(order - 1):  # one word at a time, so that the memory accesses of many rows overlap
        for row in range(len(ids)):
            contexts[row] = model.arcs[_find_slot(model.arcs, _compute_arc_key(contexts[row], ids[row, k]))]["state"]
            if contexts[row] == 0:
                return row
    for row in range(len(ids)):
        context = model.states[contexts[row]]
        word = ids[row, order - 1]
        state = score_word(model, context["backoff_state"], word)[1] if order > 1 else 0
        if first_state >= 0:
            model.states[first_state + row]["backoff"] = backoffs[row]
            model.states[first_state + row]["backoff_state"] = state
            state = first_state + row
        key = _compute_arc_key(contexts[row], word)
        arc = model.arcs[_find_slot(model.arcs, key)]
        arc["key"] = key
        arc["score"] = scores[row]
        arc["state"] = state
        context["successor_mask"] |= _get_successor_bit(word)
    return -1


@kernel
def _minimize_states(model: Automaton) -> None:
    """Redirect arcs past states with no successor and no back-off weight, so that more hypotheses recombine."""
    for slot in range(len(model.arcs)):
        state = model.arcs[slot]["state"]
        while state and model.states[state]["successor_mask"] == 0 and model.states[state]["backoff"] == 0:
            state = model.states[state]["backoff_state"]
        model.arcs[slot]["state"] = state


@kernel
def _sum_scores(
    model: Automaton, cache: np.ndarray, ids: np.ndarray, offsets: np.ndarray, add_boundaries: bool, word_filter: int
) -> np.ndarray:
    """Sum each sentence's log probabilities: of the word ID `word_filter`, or of all words if it is `_ALL_WORDS`."""
    totals = np.zeros(len(offsets) - 1)
    start_state = get_start_state(model) if add_boundaries else 0
    for sentence in range(len(totals)):
        state = np.int32(start_state)
        for k in range(offsets[sentence], offsets[sentence + 1] + add_boundaries):
            word = ids[k] if k < offsets[sentence + 1] else EOS_ID
            score, state = score_word_cached(model, cache, state, word)
            totals[sentence] += score if word_filter in (_ALL_WORDS, word) else 0
    return totals
