"""The input of the compiled search: the translation options of a batch, weighted, ranked and stored in flat arrays.

An option's *backward* reordering scores apply to its orientation to the previous phrase, and its *forward* scores to
the orientation of the next phrase. Arrays hold them at the neighbor indices `PREVIOUS` and `NEXT`.
"""

from typing import NamedTuple

import numpy as np

from moses_integration.config.reader import Weights
from moses_integration.config.reordering_types import (
    DISCONTINUOUS_LEFT,
    DISCONTINUOUS_RIGHT,
    N_NEIGHBORS,
    N_ORIENTATIONS,
    NEXT,
    PREVIOUS,
)
from moses_integration.decoder.features.basic import Distortion
from moses_integration.decoder.features.language_model import (
    LanguageModelFeature,
    SearchLanguageModels,
    build_search_language_models,
)
from moses_integration.decoder.features.reordering import LexicalReordering
from moses_integration.decoder.model import LogLinearModel
from moses_integration.decoder.translation_options import TranslationOptions
from moses_integration.runtime.hashing import extend_hash
from moses_integration.runtime.jit import inline_kernel, kernel

OPTION = np.dtype(
    [
        ("score", np.float32),  # the weighted sum of the stateless features
        ("max_forward_score", np.float32),  # the upper bound of its weighted forward reordering scores
        ("reordering", np.float32, (N_NEIGHBORS, N_ORIENTATIONS)),  # weighted scores of non-hierarchical models
        ("forward_hash", np.uint64),  # a hash of its weighted forward reordering scores, for recombination
        ("target_start", np.int32),  # its target phrase is ``SearchSpace.target_ids[target_start:target_end]``
        ("target_end", np.int32),
    ],
    align=True,
)
RANKED_OPTION = np.dtype([("priority", np.float32), ("option", np.int32)], align=True)
"""The index of an option, with an estimate of the score that it adds to a hypothesis in one orientation."""


class SearchSpace(NamedTuple):
    """The translation options of a batch of sentences, grouped by source span. Spans without options are omitted.

    Attributes:
        sentence_offsets: int64 [sentences + 1], the range of spans of each sentence.
        span_starts: int64 [spans], the start of each span in its sentence.
        span_ends: int64 [spans], the exclusive end of each span in its sentence.
        span_offsets: int64 [spans + 1], the range of each span in `options` and in each row of `ranked_options`.
        options: `OPTION` [options].
        ranked_options: `RANKED_OPTION` [orientations, options], each span's options by descending priority. If no
            reordering model distinguishes the two discontinuous orientations, `DISCONTINUOUS_LEFT` is the last row and
            serves both. With hierarchical reordering, the row is the orientation to the previous block.
        is_hierarchical: Whether any reordering model is hierarchical.
        hierarchical_scores: float32 [options, neighbors, orientations], the weighted scores of the hierarchical
            models. It is empty if there are none.
        target_ids: int32, the concatenated word ids of all target phrases.
        language_models: The language models, with their own ids for `target_ids`.
        distortion_weight: The weight of the distortion feature, or 0 without one.
    """

    sentence_offsets: np.ndarray
    span_starts: np.ndarray
    span_ends: np.ndarray
    span_offsets: np.ndarray
    options: np.ndarray
    ranked_options: np.ndarray
    is_hierarchical: bool
    hierarchical_scores: np.ndarray
    target_ids: np.ndarray
    language_models: SearchLanguageModels
    distortion_weight: float


def build_search_space(
    model: LogLinearModel, weights: Weights, options: TranslationOptions, sentences: slice
) -> SearchSpace:
    """Weight and rank the translation options of a batch.

    Args:
        model: The feature functions.
        weights: The weights of all features of `model`.
        options: The translation options of the batch.
        sentences: The range of sentence indices for which `options` were collected.

    Returns:
        The search space, in which sentence 0 is ``sentences.start``.
    """
    is_new_span = np.arange(len(options)) == 0
    for column in (options.sentences, options.starts, options.ends):
        is_new_span[1:] |= column[1:] != column[:-1]
    first_options = np.flatnonzero(is_new_span)
    span_offsets = np.append(first_options, len(options))

    reordering_features = model.get_features(LexicalReordering)
    hierarchical_features = [feature for feature in reordering_features if feature.reordering_type.is_hierarchical]
    other_features = [feature for feature in reordering_features if feature not in hierarchical_features]
    reordering_scores = _sum_reordering_scores(other_features, weights, options)
    records = _build_option_records(options.pair_indices, options.scores, reordering_scores, options.targets.offsets)
    hierarchical_scores = reordering_scores[:0]
    backward_scores = records["reordering"][:, PREVIOUS]
    if hierarchical_features:
        hierarchical_scores = _sum_reordering_scores(hierarchical_features, weights, options)[options.pair_indices]
        _add_hierarchical_forward_scores(records, hierarchical_scores)
        backward_scores = hierarchical_scores[:, PREVIOUS] + backward_scores.max(axis=1, keepdims=True)
    distinguishes_direction = any(
        feature.reordering_type.classes[DISCONTINUOUS_LEFT] != feature.reordering_type.classes[DISCONTINUOUS_RIGHT]
        for feature in reordering_features
    )
    backward_scores = backward_scores if distinguishes_direction else backward_scores[:, :DISCONTINUOUS_RIGHT]
    sentence_indices = np.arange(sentences.start, sentences.stop + 1)
    return SearchSpace(
        sentence_offsets=np.searchsorted(options.sentences[first_options], sentence_indices),
        span_starts=options.starts[first_options],
        span_ends=options.ends[first_options],
        span_offsets=span_offsets,
        options=records,
        ranked_options=_rank_options(records, options.estimates, backward_scores, span_offsets),
        is_hierarchical=bool(hierarchical_features),
        hierarchical_scores=hierarchical_scores,
        target_ids=options.targets.ids,
        language_models=build_search_language_models(
            model.get_features(LanguageModelFeature), weights, options.targets
        ),
        distortion_weight=float(sum(weights[feature.name][0] for feature in model.get_features(Distortion))),
    )


def _sum_reordering_scores(
    features: list[LexicalReordering], weights: Weights, options: TranslationOptions
) -> np.ndarray:
    """Return the sum of the weighted scores of `features`, as float32 [pairs, neighbors, orientations]."""
    scores = np.zeros((len(options.targets), N_NEIGHBORS, N_ORIENTATIONS), np.float32)
    for feature in features:
        feature.add_weighted_scores(scores, options.pair_values[feature.name], weights[feature.name])
    return scores


@kernel
def _build_option_records(
    pair_indices: np.ndarray, scores: np.ndarray, reordering_scores: np.ndarray, target_offsets: np.ndarray
) -> np.ndarray:
    """Return `OPTION` [options]. `pair_indices` and `scores` are indexed by option, and the other arrays by pair."""
    records = np.empty(len(pair_indices), OPTION)
    score_bits = reordering_scores.view(np.uint32)
    for option in range(len(pair_indices)):
        pair = pair_indices[option]
        record = records[option]
        record["score"] = scores[option]
        record["target_start"] = target_offsets[pair]
        record["target_end"] = target_offsets[pair + 1]
        record["max_forward_score"] = record["forward_hash"] = 0
        for orientation in range(N_ORIENTATIONS):
            record["reordering"][PREVIOUS, orientation] = reordering_scores[pair, PREVIOUS, orientation]
            record["reordering"][NEXT, orientation] = reordering_scores[pair, NEXT, orientation]
        _add_forward_scores(records, option, reordering_scores, score_bits, pair)
    return records


@kernel
def _add_hierarchical_forward_scores(records: np.ndarray, hierarchical_scores: np.ndarray) -> None:
    """Apply `_add_forward_scores` to each option and its row of `hierarchical_scores`."""
    score_bits = hierarchical_scores.view(np.uint32)
    for option in range(len(records)):
        _add_forward_scores(records, option, hierarchical_scores, score_bits, option)


@inline_kernel
def _add_forward_scores(records: np.ndarray, option: int, scores: np.ndarray, score_bits: np.ndarray, row: int) -> None:
    """Update `max_forward_score` and `forward_hash` with ``scores[row]``. `score_bits` is its uint32 view."""
    record = records[option]
    max_score = scores[row, NEXT, 0]
    for orientation in range(N_ORIENTATIONS):
        max_score = max(max_score, scores[row, NEXT, orientation])
        record["forward_hash"] = extend_hash(record["forward_hash"], score_bits[row, NEXT, orientation])
    record["max_forward_score"] += max_score


@kernel
def _rank_options(
    records: np.ndarray, estimates: np.ndarray, backward_scores: np.ndarray, span_offsets: np.ndarray
) -> np.ndarray:
    """Return `SearchSpace.ranked_options`. `backward_scores` [options, orientations] are upper bounds."""
    ranked_options = np.empty((backward_scores.shape[1], len(records)), RANKED_OPTION)
    for orientation in range(len(ranked_options)):
        ranking = ranked_options[orientation]
        for span in range(len(span_offsets) - 1):
            for option in range(span_offsets[span], span_offsets[span + 1]):
                priority = (
                    np.float32(estimates[option])
                    + records[option]["max_forward_score"]
                    + backward_scores[option, orientation]
                )
                _insert_option(ranking, span_offsets[span], option, priority)
    return ranked_options


@inline_kernel
def _insert_option(ranking: np.ndarray, first_option: int, option: int, priority: float) -> None:
    """Insert `option` into the sorted range ``ranking[first_option:option]``, after any of equal `priority`."""
    index = option
    while index > first_option and ranking[index - 1]["priority"] < priority:
        ranking[index]["priority"] = ranking[index - 1]["priority"]
        ranking[index]["option"] = ranking[index - 1]["option"]
        index -= 1
    ranking[index]["priority"] = priority
    ranking[index]["option"] = option
