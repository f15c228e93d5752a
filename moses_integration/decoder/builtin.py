"""The built-in phrase-based decoder, whose feature values and model scores equal those of Moses.

Each batch of sentences goes through option collection (`translation_options`), weighting and ranking (`search_space`),
stack decoding (`search`) and n-best extraction (`nbest`).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event

import numpy as np

from moses_integration.config.reader import MosesConfig, Weights
from moses_integration.decoder.coverage import MAX_DISTORTION_LIMIT, REORDERING_RULE, build_reordering_rules
from moses_integration.decoder.features.base import Derivations, sum_step_values
from moses_integration.decoder.model import MAX_TRANSLATED_TOKENS, LogLinearModel
from moses_integration.decoder.nbest import find_best_derivations
from moses_integration.decoder.nbest_lists import NBestLists
from moses_integration.decoder.search import PruningSettings
from moses_integration.decoder.search_space import SearchSpace, build_search_space
from moses_integration.decoder.settings import DEFAULT_SEARCH, SearchSettings
from moses_integration.decoder.source import Constraints, SourceBatch
from moses_integration.decoder.translation_options import OptionCollector, OptionScorer, TranslationOptions
from moses_integration.runtime.jit import make_slices, map_buffered
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.text.corpus import Corpus

_SENTENCES_PER_BATCH = 64
_STACK_SIZE_FRACTION = 0.25  # of the pop limit; larger stacks do not improve the model score
_RETRY_BEAM_FACTOR = 16
_MAX_RETRY_HYPOTHESES = 4_000_000  # which take about 250 MB
_NO_RULES = np.empty(0, REORDERING_RULE)


class BuiltinDecoder:
    """A `Decoder` that loads a model once. It is thread-safe.

    Large tables are indexed into the array cache on first use, and then memory-mapped.

    Args:
        config: The model's configuration.
        filter_text: The only text that will be translated. If given, only the table entries that match it are read,
            and no phrase index is cached.

    Attributes:
        config: The model's configuration.
        model: Its loaded feature functions.

    Raises:
        ValueError: If the model has an unsupported setting, or a model file is invalid.
    """

    def __init__(self, config: MosesConfig, filter_text: Corpus | None = None) -> None:
        self.config = config
        self.model = LogLinearModel(config, filter_text)
        self._cached_collector: tuple[object, OptionCollector] | None = None

    def translate(
        self,
        text: Corpus,
        search: SearchSettings = DEFAULT_SEARCH,
        *,
        weights: Weights | None = None,
        scorers: Sequence[OptionScorer] = (),
        threads: int = 1,
        advance: Callable[[int], object] | None = None,
    ) -> NBestLists:
        """Translate sentences. A sentence's result depends neither on `threads` nor on the other sentences.

        Args:
            text: A `SourceBatch`, or a plain `Corpus` for unconstrained sentences in input order.
            search: The search settings.
            weights: Weights that override those of `config`, and the weights of `scorers`.
            scorers: Additional features that score the translation options of `text`.
            threads: The number of threads.
            advance: A callback that receives the number of sentences completed since its last call.

        Returns:
            An n-best list for each sentence. Its spans are in decoding order.

        Raises:
            ValueError: If a sentence has more than `MAX_TRANSLATED_TOKENS` tokens, or a scorer returns invalid values.
        """
        text.validate_max_tokens(MAX_TRANSLATED_TOKENS, "the text to translate")
        threads = max(threads, 1)
        resolved_weights = self._resolve_weights(weights)
        collector = self._get_option_collector(resolved_weights, scorers)
        pruning = self._build_pruning_settings(search)
        is_cancelled = Event()

        def decode_batch(sentences: slice) -> NBestLists:
            batch = SourceBatch.from_corpus(text[sentences].prune_vocabulary())
            options = collector.collect_options(batch, sentences.start, scorers)
            search_space = build_search_space(self.model, resolved_weights, options, sentences)
            results = [(np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0))]  # so that a batch can be empty
            for sentence, token_count in enumerate(batch.lengths.tolist()):
                if is_cancelled.is_set():
                    raise CancelledError
                constraints = batch.constraints[sentence] if batch.constraints else None
                results.append(
                    _decode_sentence(search_space, sentence, token_count, pruning, constraints, search.n_best)
                )
            option_indices, lengths, total_scores = map(np.concatenate, zip(*results, strict=True))
            list_offsets = compute_offsets([len(list_scores) for _, _, list_scores in results[1:]])
            return self.build_nbest_lists(options, option_indices, compute_offsets(lengths), list_offsets, total_scores)

        batch_size = max(1, min(_SENTENCES_PER_BATCH, math.ceil(len(text) / threads)))
        batches = make_slices(len(text), batch_size) or [slice(0, 0)]
        batch_results = []
        # Use a worker thread even if `threads` is 1: numba turns a Ctrl-C in the main thread into a SystemError.
        with ThreadPoolExecutor(threads) as pool:
            try:
                for lists in map_buffered(pool, decode_batch, batches, 2 * threads):
                    batch_results.append(lists)
                    if advance:
                        advance(len(lists.offsets) - 1)
            finally:
                is_cancelled.set()
        return NBestLists.concatenate(batch_results)

    def iter_options(
        self, text: Corpus, *, weights: Weights | None = None, scorers: Sequence[OptionScorer] = ()
    ) -> Iterator[TranslationOptions]:
        """Collect the translation options that `translate` would search.

        Args:
            text: The source sentences.
            weights: Weights that override those of `config`, and the weights of `scorers`.
            scorers: Additional features that score the translation options of `text`.

        Yields:
            The options of each batch of consecutive sentences. Their sentence indices refer to `text`.
        """
        collector = self._get_option_collector(self._resolve_weights(weights), scorers)
        for sentences in make_slices(len(text), _SENTENCES_PER_BATCH):
            yield collector.collect_options(text[sentences].prune_vocabulary(), sentences.start, scorers)

    def build_nbest_lists(
        self,
        options: TranslationOptions,
        option_indices: np.ndarray,
        derivation_offsets: np.ndarray,
        list_offsets: np.ndarray,
        total_scores: np.ndarray,
    ) -> NBestLists:
        """Compute the target text and the feature values of derivations.

        Args:
            options: The translation options of a batch.
            option_indices: The indices into `options` of all derivations, concatenated, each in target order.
            derivation_offsets: [derivations + 1], the range of each derivation in `option_indices`.
            list_offsets: [sentences + 1], the range of derivations of each sentence.
            total_scores: [derivations], the model score of each derivation.

        Returns:
            An n-best list for each sentence, with its features in Moses' order.
        """
        option_indices = option_indices.astype(np.int64)
        pair_indices = options.pair_indices[option_indices]
        derivations = Derivations(
            options.targets,
            pair_indices,
            options.starts[option_indices],
            options.ends[option_indices],
            derivation_offsets,
        )
        features = [feature for feature in self.model.features if feature.IS_IN_NBEST_LIST]
        features.sort(key=lambda feature: not feature.IS_STATEFUL)  # Moses lists stateful features first
        feature_values = {
            feature.name: feature.score_derivations(derivations, options.pair_values[feature.name])
            for feature in features
        }
        feature_values |= {
            name: sum_step_values(values, option_indices, derivation_offsets)
            for name, values in options.scorer_values.items()
        }
        spans = np.column_stack(
            [derivations.starts, derivations.ends, options.phrase_pairs.target_lengths[pair_indices]]
        )
        return NBestLists(
            derivations.text, list_offsets, feature_values, total_scores, spans.astype(np.int32), derivation_offsets
        )

    def _resolve_weights(self, overrides: Weights | None) -> Weights:
        """Return the configuration's weights with `overrides` applied, including any default weight of a feature."""
        config = self.config.with_weights(overrides or {})
        return {**config.weights, **{line.name: config.get_weights(line) for line in config.features}}

    def _get_option_collector(self, weights: Weights, scorers: Sequence[OptionScorer]) -> OptionCollector:
        """Return the previous collector if its settings match, since it caches shortlists, or else a new one."""
        candidate_count = max((scorer.candidate_count for scorer in scorers), default=0)
        weights = {name: list(values) for name, values in weights.items()}
        shortlist_weights = {
            name: list(values) for scorer in scorers for name, values in scorer.shortlist_weights.items()
        }
        key = weights, candidate_count, shortlist_weights
        cached = self._cached_collector
        if cached is None or cached[0] != key:
            self._cached_collector = cached = key, OptionCollector(self.model, *key)
        return cached[1]

    def _build_pruning_settings(self, search: SearchSettings) -> PruningSettings:
        limit = search.distortion_limit
        if limit is None:
            limit = self.config.get_integer("distortion-limit", -1)
        return PruningSettings(
            pop_limit=search.pop_limit,
            stack_size=max(1, round(search.pop_limit * _STACK_SIZE_FRACTION)),
            distortion_limit=MAX_DISTORTION_LIMIT if limit < 0 else min(limit, MAX_DISTORTION_LIMIT),
            keep_recombined=search.n_best > 1,
        )


def _decode_sentence(
    search_space: SearchSpace,
    sentence: int,
    token_count: int,
    pruning: PruningSettings,
    constraints: Constraints | None,
    n_best: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the result of `find_best_derivations` under the zones and walls of `constraints`.

    Zones can leave the beam with only hypotheses that cannot be completed. The search is then repeated with a wider
    beam, and as a last resort monotonically, which satisfies all zones and walls.
    """
    rules = build_reordering_rules(constraints, token_count) if constraints else _NO_RULES
    attempts = [pruning]
    if len(rules) and token_count:
        factor = min(_RETRY_BEAM_FACTOR, _MAX_RETRY_HYPOTHESES // (token_count * pruning.pop_limit))
        if factor > 1:
            attempts.append(
                pruning._replace(pop_limit=factor * pruning.pop_limit, stack_size=factor * pruning.stack_size)
            )
        attempts.append(pruning._replace(distortion_limit=0))
    for attempt in attempts:
        option_indices, lengths, scores = find_best_derivations(
            search_space, sentence, token_count, attempt, rules, n_best
        )
        if len(option_indices):
            break
    return option_indices, lengths, scores
