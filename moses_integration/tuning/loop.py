"""The tuning loop: decode the dev set, merge the n-best lists into a pool, optimise the weights, and repeat.

The optimiser needs diverse hypotheses more than the very best ones, so all iterations except the first decode with a
reduced pop limit. The result is the mean of the best iterations' weights, which has less variance than any one of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from moses_integration.config.reader import MosesConfig, Weights
from moses_integration.decoder.nbest_lists import NBestLists
from moses_integration.decoder.settings import SearchSettings
from moses_integration.runtime.validation import ValidationError
from moses_integration.text.corpus import Corpus
from moses_integration.tuning import mert, mira
from moses_integration.tuning.nbest_pool import NBestPool, compute_bleu, compute_sentence_statistics

_OPTIMIZERS = {"mira": mira.optimize_weights, "mert": mert.optimize_weights}
_N_BEST = 50
_POP_LIMIT_DIVISOR = 6
_MIN_POP_LIMIT = 100
_TRUST_RADIUS = 0.25
"""The maximum L1 norm of a step. More distant weights select bad translations that the pool does not contain."""
_STEPS_BEFORE_GROWTH = 3
"""The number of consecutive clipped steps after which the trust radius starts to double."""
_MAX_STALLED_ITERATIONS = 3
_MIN_BLEU_GAIN = 0.05
"""Tuning stops after `_MAX_STALLED_ITERATIONS` iterations without a gain of this many BLEU points."""
_DIVERGENCE_MARGIN = 2.0
"""An iteration that is this many BLEU points below the best has found translations that the pool lacked."""
_MAX_AVERAGED_ITERATIONS = 3
_AVERAGING_MARGIN = 0.3
"""Only the iterations within this many BLEU points of the best are averaged."""


@dataclass(frozen=True)
class TuningResult:
    """The result of one tuning run. The field names are stored in an experiment's stage records.

    Attributes:
        weights: The tuned weights.
        bleu: Their BLEU on the dev set, from 0 to 100.
        history: The BLEU of the initial weights, and then of each iteration.
    """

    weights: Weights
    bleu: float
    history: list[float]


class _Iteration(NamedTuple):
    """The result of one iteration.

    Attributes:
        weights: The weight vector, with an L1 norm of 1 as in Moses.
        bleu: Its BLEU on the dev set.
        is_clipped: Whether the optimiser's step was shortened to the trust radius.
    """

    weights: np.ndarray
    bleu: float
    is_clipped: bool = False


def tune_weights(
    decode: Callable[[Weights, SearchSettings], NBestLists],
    config: MosesConfig,
    references: Corpus,
    search: SearchSettings,
    optimizer: str,
    iterations: int,
    seed: int,
    threads: int = 1,
    advance: Callable[[int], object] = lambda iterations: None,
) -> TuningResult:
    """Tune the feature weights for BLEU on a dev set.

    Args:
        decode: Returns the n-best lists of the dev set for the given weights and search settings. Every feature in
            those lists is tuned, even if `config` does not list it, unless `config` marks it as not tuneable.
        config: The model's configuration, with the initial weights.
        references: One reference translation for each sentence of the dev set.
        search: The search settings for the first iteration and for the final evaluation.
        optimizer: ``mira`` or ``mert``.
        iterations: The maximum number of iterations after decoding with the initial weights.
        seed: The optimiser's random seed.
        threads: The number of threads for the optimiser.
        advance: Called with 1 after the initial decoding and after each iteration.

    Returns:
        The tuned weights, or the initial ones if the tuned ones do not have a higher BLEU under `search`.

    Raises:
        ValidationError: No feature is tuneable.
    """
    rng = np.random.default_rng(seed)
    reduced_pop_limit = min(search.pop_limit, max(search.pop_limit // _POP_LIMIT_DIVISOR, _MIN_POP_LIMIT))
    reduced_search = replace(search, pop_limit=reduced_pop_limit, n_best=_N_BEST)
    initial_lists = decode(config.weights, replace(search, n_best=_N_BEST))
    initial_weights = _get_tuneable_weights(config, initial_lists)
    split_indexes = np.cumsum([len(values) for values in initial_weights.values()])[:-1]

    def to_named_weights(vector: np.ndarray) -> Weights:
        return {
            name: values.tolist() for name, values in zip(initial_weights, np.split(vector, split_indexes), strict=True)
        }

    def to_pool(nbest: NBestLists) -> NBestPool:
        features = np.hstack([nbest.features[name] for name in initial_weights], dtype=np.float32)
        return NBestPool(features, compute_sentence_statistics(nbest.text, nbest.offsets, references), nbest.offsets)

    pool = to_pool(initial_lists)
    results = [_Iteration(_normalize_l1(np.concatenate(list(initial_weights.values()))), _compute_one_best_bleu(pool))]
    advance(1)
    while len(results) <= iterations and not _has_stalled(results):
        previous_weights = results[-1].weights
        step = _normalize_l1(_OPTIMIZERS[optimizer](pool, previous_weights, rng, threads)) - previous_weights
        clip_factor = max(1.0, np.abs(step).sum() / _compute_trust_radius(results))
        weights = _normalize_l1(previous_weights + step / clip_factor)
        new_pool = to_pool(decode({**config.weights, **to_named_weights(weights)}, reduced_search))
        results.append(_Iteration(weights, _compute_one_best_bleu(new_pool), is_clipped=clip_factor > 1))
        pool += new_pool
        advance(1)

    history = [iteration.bleu for iteration in results]
    if iterations:
        mean_weights = to_named_weights(_average_best_weights(results[1:]))
        bleu = _compute_one_best_bleu(to_pool(decode({**config.weights, **mean_weights}, replace(search, n_best=1))))
        if bleu > history[0]:
            return TuningResult(mean_weights, bleu, history)
    return TuningResult(initial_weights, history[0], history)


def _get_tuneable_weights(config: MosesConfig, nbest: NBestLists) -> Weights:
    """Return the initial weights of the tuneable features of `nbest`, which are 1 if `config` has none."""
    fixed_names = {feature.name for feature in config.features if not config.is_tuneable(feature)}
    names = sorted(set(nbest.features) - fixed_names)
    if not names:
        raise ValidationError(f"{config.name} has no feature whose weights can be tuned")
    return {name: config.weights.get(name, [1.0] * nbest.features[name].shape[1]) for name in names}


def _compute_one_best_bleu(pool: NBestPool) -> float:
    """Return the corpus BLEU, from 0 to 100, of each sentence's first hypothesis."""
    return 100 * compute_bleu(pool.statistics[pool.offsets[:-1]].sum(axis=0, dtype=np.float64))


def _compute_trust_radius(results: Sequence[_Iteration]) -> float:
    """Return the maximum step. It doubles while steps are clipped, so that tuning can even negate bad weights."""
    clipped_count = len(list(takewhile(lambda iteration: iteration.is_clipped, reversed(results))))
    return _TRUST_RADIUS * 2 ** max(0, clipped_count + 1 - _STEPS_BEFORE_GROWTH)


def _has_stalled(results: Sequence[_Iteration]) -> bool:
    """Test the early stopping criterion. Diverged and clipped iterations do not count, or tuning could stop too early.

    >>> def make_results(*scores):
    ...     return [_Iteration(np.ones(1), score) for score in scores]
    >>> _has_stalled(make_results(23.0, 0.4, 0.5, 1.0, 19.7)), _has_stalled(make_results(23.0, 0.4, 22.9, 23.0, 22.8))
    (False, True)
    """
    best_bleu = -np.inf
    stalled_count = 0
    for iteration in results:
        if iteration.bleu >= best_bleu + _MIN_BLEU_GAIN:
            best_bleu = iteration.bleu
            stalled_count = 0
        elif iteration.bleu > best_bleu - _DIVERGENCE_MARGIN and not iteration.is_clipped:
            stalled_count += 1
    return stalled_count >= _MAX_STALLED_ITERATIONS


def _average_best_weights(results: Sequence[_Iteration]) -> np.ndarray:
    """Return the normalised mean weights of the iterations with the highest BLEU."""
    ranked = sorted(results, key=lambda iteration: -iteration.bleu)[:_MAX_AVERAGED_ITERATIONS]
    return _normalize_l1(
        np.mean([result.weights for result in ranked if result.bleu > ranked[0].bleu - _AVERAGING_MARGIN], axis=0)
    )


def _normalize_l1(weights: np.ndarray) -> np.ndarray:
    return weights / (np.abs(weights).sum() or 1.0)
