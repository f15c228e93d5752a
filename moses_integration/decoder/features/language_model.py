"""The n-gram language model feature, and its compiled scoring function for the search."""

from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np

from moses_integration.config.reader import LANGUAGE_MODEL, FeatureFunction, MosesConfig, Weights
from moses_integration.decoder.features.base import DecoderFeature, Derivations
from moses_integration.decoder.phrase_index import PhraseIndex, PhrasePairBatch
from moses_integration.lm.arpa import detect_irstlm_format, is_kenlm_binary, read_ngram_counts
from moses_integration.lm.automaton import (
    EMPTY_AUTOMATON,
    Automaton,
    create_lookup_caches,
    load_language_model,
    score_word_cached,
)
from moses_integration.lm.kneser_ney import EOS_ID
from moses_integration.runtime.jit import inline_kernel
from moses_integration.text.corpus import Corpus

_MAX_LANGUAGE_MODELS = 8


class _PhraseEstimates(NamedTuple):
    """The cached language model estimates. The class name and the field name are file names in the array cache.

    Attributes:
        of_rows: float64 [entries], the log probability of each phrase table entry's target phrase without context.
    """

    of_rows: np.ndarray


class LanguageModelFeature(DecoderFeature):
    """The log probability of the translation, from ``<s>`` to ``</s>``.

    `score_pairs` scores each target phrase without context. As in Moses, that estimate ranks the translation options.

    Attributes:
        model: The language model.
    """

    ARGUMENTS = frozenset({"path", "factor", "order", "lazyken", "load"})
    MAX_INSTANCES = _MAX_LANGUAGE_MODELS
    IS_STATEFUL = True

    @override
    def __init__(self, config: MosesConfig, line: FeatureFunction, phrase_index: PhraseIndex) -> None:
        super().__init__(config, line, phrase_index)
        path = config.get_file(line)
        self.model = load_language_model(path)
        self._estimates = phrase_index.load_derived_arrays(
            _PhraseEstimates, lambda: _PhraseEstimates(self._score_without_context(phrase_index.targets)), path
        )

    @classmethod
    @override
    def find_unsupported_setting(cls, config: MosesConfig, line: FeatureFunction) -> str | None:
        path = config.get_file(line)
        if format_name := detect_irstlm_format(path):
            return f"a language model in IRSTLM's {format_name} format"
        if is_kenlm_binary(path):
            return "a binarised language model"
        if line.arguments.get("factor", "0") != "0":
            return f"a language model with factor={line.arguments['factor']}"
        if line.feature_type != LANGUAGE_MODEL and "order" in line.arguments:  # only KenLM ignores this argument
            order = config.parse_integer(line.arguments["order"], f"the order of {line.name}")
            if order < len(read_ngram_counts(path)):
                return f"{line.feature_type} with order={order}, a lower order than its file has,"
        return None

    @override
    def score_pairs(self, pairs: PhrasePairBatch) -> np.ndarray:
        values = self._estimates.of_rows[pairs.entries]
        if pairs.copied_words:
            values = np.append(values, self._score_without_context(pairs.copied_phrases))
        if pairs.forced:
            values = np.append(values, self._score_without_context(pairs.forced.targets))
        return values[:, None]

    @override
    def score_derivations(self, derivations: Derivations, pair_values: np.ndarray) -> np.ndarray:
        text = derivations.text
        scores = self.model.score_sentences(self.model.encode_corpus(text), text.offsets)
        scores[np.diff(derivations.offsets) == 0] = 0  # Moses does not score the translation of an empty line
        return scores[:, None]

    def _score_without_context(self, phrases: Corpus) -> np.ndarray:
        return self.model.score_sentences(self.model.encode_corpus(phrases), phrases.offsets, add_boundaries=False)


class SearchLanguageModels(NamedTuple):
    """The language models in the form that the compiled search reads, for one thread and one set of target phrases.

    Attributes:
        automata: The automaton of each model, padded to a fixed length so that the search is compiled once for any
            number of models.
        weights: float64 [models].
        word_ids: int32 [models, tokens], each model's ids for the concatenated target phrases.
        caches: [models, slots], the lookup cache of each model.
    """

    automata: tuple[Automaton, ...]
    weights: np.ndarray
    word_ids: np.ndarray
    caches: np.ndarray


def build_search_language_models(
    features: Sequence[LanguageModelFeature], weights: Weights, targets: Corpus
) -> SearchLanguageModels:
    """Prepare the language models for the search of one batch.

    Args:
        features: The language model features.
        weights: The weights by feature name.
        targets: The target phrases of the batch's translation options.

    Returns:
        The models, with empty lookup caches.
    """
    automata = [feature.model.automaton for feature in features]
    word_ids = np.array([feature.model.encode_corpus(targets) for feature in features], np.int32)
    return SearchLanguageModels(
        automata=(*automata, *[EMPTY_AUTOMATON] * (_MAX_LANGUAGE_MODELS - len(features))),
        weights=np.array([weights[feature.name][0] for feature in features], np.float64),
        word_ids=word_ids.reshape(len(features), len(targets.ids)),
        caches=create_lookup_caches(len(features)),
    )


@inline_kernel
def score_phrase(
    automaton: Automaton, cache: np.ndarray, state: int, word_ids: np.ndarray, start: int, end: int, is_last: bool
) -> tuple[np.float32, np.int32]:
    """Score a target phrase in context.

    Args:
        automaton: The language model.
        cache: Its lookup cache.
        state: The automaton's state before the phrase.
        word_ids: The language model's ids for the concatenated target phrases.
        start: The start of the phrase in `word_ids`.
        end: The exclusive end of the phrase in `word_ids`.
        is_last: Whether the phrase completes the translation, so that ``</s>`` is scored after it.

    Returns:
        The log probability, and the state after the phrase.
    """
    score = np.float32(0)
    for position in range(start, end):
        word_score, state = score_word_cached(automaton, cache, state, word_ids[position])
        score += word_score
    if is_last:
        score += score_word_cached(automaton, cache, state, EOS_ID)[0]
    return score, np.int32(state)
