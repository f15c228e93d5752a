"""A collapsed Gibbs sampler for the word alignment of one direction (Östling and Tiedemann 2016).

Each token f of the *generated* side is aligned to one position of its *given* sentence, or to NULL. A sweep visits
each generated token, removes its alignment from the counts, resamples it, and adds the result to the counts. If the
nearest aligned tokens on its left and right are aligned to the positions l and r, then

    P(position i)  ∝  p(f | e_i) · p(jump i - l) · p(jump r - i) · p(φ_i + 1 | e_i) / p(φ_i | e_i)
    P(NULL)        ∝  p(f | NULL) · p(jump r - l) · 0.2

where φ_i, the fertility, is the number of other tokens that are aligned to position i. With the lexicon integrated out
under a sparse Dirichlet prior, p(f | e) = (count(e, f) + prior) / (count(e) + prior · generated vocabulary size).

A sweep processes all occurrences of one generated word consecutively. Only that word's counts are then needed, so they
fit a dense array, and no table of word pairs is stored or searched.

If a token's current alignment is sampled again with a probability above 0.99, the next two sweeps skip that token.
This departs from exact sampling, and saves about half of the sampling steps.

The counts may be initialised with `PriorCounts`: those of a previously aligned corpus, which stay fixed.

Here, `alignment` is int16 [generated tokens]: each token's position in its given sentence, or `UNALIGNED`.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.sampler_corpus import N_FERTILITIES, N_JUMPS, ZERO_JUMP, PriorCounts, SamplerCorpus
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS
from moses_integration.runtime.hashing import mix_hash
from moses_integration.runtime.jit import inline_kernel, kernel, prefetch, reassoc_jitable

UNALIGNED = -1

_LEXICAL_PRIOR = 0.001
_JUMP_PRIOR = 0.5
_FERTILITY_PRIOR = 0.5
_NULL_PROBABILITY = 0.2
_EPSILON = 1e-10
_START_POSITION = -1  # a sentence's first jump starts here, and its last jump ends at the position after its end
_RANDOM_BITS = 24  # the precision of float32
_PREFETCH_DISTANCE = 6  # occurrences
_VALUES_PER_CACHE_LINE = 16
_SKIP_THRESHOLD = 0.99
_SKIPPED_SWEEPS = 2


class SamplingModel(IntEnum):
    """The model of a sweep. Each adds a factor to the previous one: lexical, then jump, then fertility."""

    IBM1 = 1
    HMM = 2
    FERTILITY = 3


class _SamplerState(NamedTuple):
    """The current sample.

    Attributes:
        alignment: int16 [generated tokens], in corpus order.
        aligned_ids: int32 [occurrences], the id of the given word, or NULL, that each token is aligned to.
        skip_counts: uint8 [occurrences], the number of sweeps for which each token is not resampled.
    """

    alignment: np.ndarray
    aligned_ids: np.ndarray
    skip_counts: np.ndarray


class _SampleCounts(NamedTuple):
    """The sufficient statistics of a sample.

    Attributes:
        fertility: int16 [given tokens], the number of tokens that are aligned to each position.
        word_totals: int64 [given vocabulary + 1], the alignment count of each given word, and last of NULL.
        jumps: int64 [jump distances].
        by_fertility: int32 [given vocabulary, fertilities], how often each word has each fertility.
    """

    fertility: np.ndarray
    word_totals: np.ndarray
    jumps: np.ndarray
    by_fertility: np.ndarray


class _LexiconColumn(NamedTuple):
    """The lexical model of the current generated word f. The arrays are [given vocabulary + 1].

    Attributes:
        counts: int64, count(e, f) for each given word e.
        totals: int64, count(e).
        probabilities: float32, p(f | e).
        prior_mass: The sum of the prior over all generated words.
    """

    counts: np.ndarray
    totals: np.ndarray
    probabilities: np.ndarray
    prior_mass: float


class _SamplingFactors(NamedTuple):
    """The factors of the sampling distribution. All except `fertility` are float32.

    Attributes:
        lexical: [given vocabulary + 1], p(f | e) for the current generated word; shared with `_LexiconColumn`.
        jumps: [jump distances], the jump probabilities.
        reversed_jumps: `jumps` in reverse order, so that both arrays are read with ascending indexes.
        fertility: As in `_SampleCounts`.
        fertility_odds: [given vocabulary, fertilities], p(φ + 1 | e) / p(φ | e).
        position_odds: [given tokens], those odds at each position's current fertility.
        position_weights: A buffer for the unnormalised probability of each position, for one generated token.
    """

    lexical: np.ndarray
    jumps: np.ndarray
    reversed_jumps: np.ndarray
    fertility: np.ndarray
    fertility_odds: np.ndarray
    position_odds: np.ndarray
    position_weights: np.ndarray


def sample_alignments(
    corpus: SamplerCorpus, prior: PriorCounts, schedule: Sequence[SamplingModel], rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Run one Markov chain from a random alignment.

    Args:
        corpus: The corpus to align.
        prior: Fixed counts that are added to those of the sample.
        schedule: The model of each sweep.
        rng: The chain's random number generator.

    Yields:
        The alignment after each sweep. It is the same array each time, updated in place.
    """
    given_lengths = np.repeat(np.diff(corpus.given_offsets).astype(np.int16), np.diff(corpus.generated_offsets))
    alignment = rng.integers(given_lengths, dtype=np.int16)
    alignment[rng.random(len(alignment), np.float32) < _NULL_PROBABILITY] = UNALIGNED
    state = _SamplerState(alignment, _get_aligned_ids(corpus, alignment), np.zeros(len(alignment), np.uint8))
    fertility_odds = np.ones((corpus.null_id, N_FERTILITIES), np.float32)
    for previous_model, model in pairwise([SamplingModel.IBM1, *schedule]):
        if model != previous_model:
            state.skip_counts[:] = 0
        counts = count_alignments(corpus, alignment)
        counts.word_totals[:] += prior.word_totals
        counts.jumps[:] += prior.jumps
        counts.by_fertility[:] += prior.by_fertility
        if model >= SamplingModel.FERTILITY:
            _sample_fertility_odds(counts.by_fertility, rng, out=fertility_odds)
        jumps = _normalize_jumps(counts.jumps) if model >= SamplingModel.HMM else np.ones(len(counts.jumps), np.float32)
        lexicon, factors = _initialize_factors(corpus, prior, counts, jumps, fertility_odds)
        _run_sweep(
            corpus, prior, state, np.flatnonzero(state.skip_counts == 0), lexicon, factors, int(rng.integers(2**62))
        )
        yield alignment


def _get_aligned_ids(corpus: SamplerCorpus, alignment: np.ndarray) -> np.ndarray:
    """Return the id of the given word, or NULL, that each occurrence is aligned to."""
    given_positions = alignment[corpus.occurrences["position"]]
    ids = corpus.given_ids[corpus.occurrences["given_start"] + given_positions]
    ids[given_positions == UNALIGNED] = corpus.null_id
    return ids


def _initialize_factors(
    corpus: SamplerCorpus, prior: PriorCounts, counts: _SampleCounts, jumps: np.ndarray, fertility_odds: np.ndarray
) -> tuple[_LexiconColumn, _SamplingFactors]:
    """Return the factors at the start of a sweep, which fills in the lexical counts of each generated word."""
    vocabulary_size = len(corpus.occurrence_offsets) - 1
    prior_mass = _LEXICAL_PRIOR * (vocabulary_size + prior.n_other_words)
    unseen_probabilities = (_LEXICAL_PRIOR / (counts.word_totals + prior_mass)).astype(np.float32)
    factors = _SamplingFactors(
        lexical=unseen_probabilities,
        jumps=jumps,
        reversed_jumps=jumps[::-1].copy(),
        fertility=counts.fertility,
        fertility_odds=fertility_odds,
        position_odds=np.empty(len(corpus.given_ids), np.float32),
        position_weights=np.empty(MAX_ALIGNED_TOKENS + 1, np.float32),
    )
    lexicon = _LexiconColumn(np.zeros_like(counts.word_totals), counts.word_totals, unseen_probabilities, prior_mass)
    return lexicon, factors


def _normalize_jumps(counts: np.ndarray) -> np.ndarray:
    """Return the jump probabilities as float32. They are based on millions of counts, so a sweep keeps them fixed."""
    smoothed = counts + _JUMP_PRIOR
    return (smoothed / smoothed.sum()).astype(np.float32)


def _sample_fertility_odds(by_fertility: np.ndarray, rng: np.random.Generator, out: np.ndarray) -> None:
    """Write p(φ + 1 | e) / p(φ | e) to `out`, float32 [given vocabulary, fertilities].

    Each word's distribution is sampled from its Dirichlet posterior, as gamma variates whose sum cancels out.
    """
    variates = rng.standard_gamma(by_fertility + _FERTILITY_PRIOR, dtype=np.float32) + np.float32(_EPSILON)
    out[:, :-1] = variates[:, 1:] / variates[:, :-1]
    out[:, -1] = _EPSILON


@kernel
def count_alignments(corpus: SamplerCorpus, alignment: np.ndarray) -> _SampleCounts:
    """Compute the fertility, word and jump counts of an `alignment` of `corpus`."""
    fertility = np.zeros(len(corpus.given_ids), np.int16)
    word_totals = np.zeros(corpus.null_id + 1, np.int64)
    jumps = np.zeros(N_JUMPS, np.int64)
    for sentence in range(len(corpus.generated_offsets) - 1):
        given_start = corpus.given_offsets[sentence]
        given_length = corpus.given_offsets[sentence + 1] - given_start
        previous_position = _START_POSITION
        for position in range(corpus.generated_offsets[sentence], corpus.generated_offsets[sentence + 1]):
            given_position = alignment[position]
            if given_position >= 0:
                fertility[given_start + given_position] += 1
                jumps[ZERO_JUMP + given_position - previous_position] += 1
                previous_position = given_position
            else:
                word_totals[corpus.null_id] += 1
        jumps[ZERO_JUMP + given_length - previous_position] += 1
    by_fertility = np.zeros((corpus.null_id, N_FERTILITIES), np.int32)
    for position in range(len(fertility)):
        word_id = corpus.given_ids[position]
        word_totals[word_id] += fertility[position]
        by_fertility[word_id, min(fertility[position], N_FERTILITIES - 1)] += 1
    return _SampleCounts(fertility, word_totals, jumps, by_fertility)


@kernel
def _run_sweep(
    corpus: SamplerCorpus,
    prior: PriorCounts,
    state: _SamplerState,
    active: np.ndarray,
    lexicon: _LexiconColumn,
    factors: _SamplingFactors,
    seed: int,
) -> None:
    """Resample, in place, the occurrences whose ascending indexes are in `active`."""
    for position in range(len(corpus.given_ids)):
        _update_position_odds(factors, position, corpus.given_ids[position])
    for k in range(len(state.skip_counts)):
        state.skip_counts[k] -= state.skip_counts[k] > 0
    cursor = 0
    for word_id in range(len(corpus.occurrence_offsets) - 1):
        start = corpus.occurrence_offsets[word_id]
        end = corpus.occurrence_offsets[word_id + 1]
        for k in range(prior.offsets[word_id], prior.offsets[word_id + 1]):  # load this word's counts
            _set_lexical_count(lexicon, prior.given[k], prior.counts[k])
        for k in range(start, end):
            _set_lexical_count(lexicon, state.aligned_ids[k], lexicon.counts[state.aligned_ids[k]] + 1)
        while cursor < len(active) and active[cursor] < end:
            k = active[cursor]
            _prefetch_occurrence(corpus, state, factors, active[min(cursor + _PREFETCH_DISTANCE, len(active) - 1)])
            _update_counts(corpus, state, k, lexicon, factors, -1)
            _resample_occurrence(corpus, state, k, factors, mix_hash(seed + k))
            _update_counts(corpus, state, k, lexicon, factors, +1)
            cursor += 1
        for k in range(start, end):  # clear them for the next word
            _set_lexical_count(lexicon, state.aligned_ids[k], 0)
        for k in range(prior.offsets[word_id], prior.offsets[word_id + 1]):
            _set_lexical_count(lexicon, prior.given[k], 0)


@inline_kernel
def _set_lexical_count(lexicon: _LexiconColumn, given_id: int, count: int) -> None:
    """Set count(e, f) for the word `given_id`, and update p(f | e)."""
    lexicon.counts[given_id] = count
    lexicon.probabilities[given_id] = (count + _LEXICAL_PRIOR) / (lexicon.totals[given_id] + lexicon.prior_mass)


@inline_kernel
def _update_position_odds(factors: _SamplingFactors, position: int, given_id: int) -> None:
    """Look up the fertility odds of the word `given_id` at the current fertility of `position`."""
    index = np.uint64(position)  # unsigned indexes avoid numba's check for negative ones
    fertility = min(factors.fertility[index], N_FERTILITIES - 1)
    factors.position_odds[index] = factors.fertility_odds[np.uint64(given_id), np.uint64(fertility)]


@inline_kernel
def _update_counts(
    corpus: SamplerCorpus, state: _SamplerState, k: int, lexicon: _LexiconColumn, factors: _SamplingFactors, delta: int
) -> None:
    """Add the alignment of occurrence `k` to the counts if `delta` is +1, or remove it if `delta` is -1."""
    occurrence = corpus.occurrences[k]
    given_id = state.aligned_ids[k]
    lexicon.totals[given_id] += delta
    _set_lexical_count(lexicon, given_id, lexicon.counts[given_id] + delta)
    given_position = state.alignment[occurrence["position"]]
    if given_position >= 0:
        factors.fertility[occurrence["given_start"] + given_position] += delta
        _update_position_odds(factors, occurrence["given_start"] + given_position, given_id)


@inline_kernel
def _resample_occurrence(
    corpus: SamplerCorpus, state: _SamplerState, k: int, factors: _SamplingFactors, random_bits: np.uint64
) -> None:
    """Resample occurrence `k` by the module's formula. Most keep their position, so that is tested first."""
    occurrence = corpus.occurrences[k]
    position = np.int64(occurrence["position"])
    start = np.int64(occurrence["given_start"])
    length = np.int64(occurrence["given_length"])  # also the index of NULL in `weights`
    left = _find_adjacent_alignment(state.alignment, position, -1, occurrence["n_before"], _START_POSITION)
    right = _find_adjacent_alignment(state.alignment, position, +1, occurrence["n_after"], length)
    weights = factors.position_weights
    total = _compute_position_weights(corpus, factors, start, length, left, right)
    weights[length] = _NULL_PROBABILITY * factors.lexical[corpus.null_id] * factors.jumps[ZERO_JUMP + right - left]
    total += weights[length]

    old_position = state.alignment[position] if state.alignment[position] >= 0 else length
    threshold = total * (random_bits >> np.uint64(64 - _RANDOM_BITS)) / 2**_RANDOM_BITS - weights[old_position]
    if threshold < 0:
        state.skip_counts[k] = _SKIPPED_SWEEPS * (weights[old_position] > _SKIP_THRESHOLD * total)
        return
    weights[old_position] = 0
    new_position = 0
    while new_position < length and threshold >= weights[new_position]:
        threshold -= weights[new_position]
        new_position += 1
    state.alignment[position] = new_position if new_position < length else UNALIGNED
    state.aligned_ids[k] = corpus.given_ids[start + new_position] if new_position < length else corpus.null_id


@reassoc_jitable
def _compute_position_weights(
    corpus: SamplerCorpus, factors: _SamplingFactors, start: int, length: int, left: int, right: int
) -> np.float32:
    """Fill `position_weights` for the given sentence at `start`, with l = `left` and r = `right`. Returns the sum."""
    total = np.float32(0)
    for i in range(np.uint64(length)):
        index = np.uint64(start) + i
        jump_in = factors.jumps[np.uint64(ZERO_JUMP - left) + i]
        jump_out = factors.reversed_jumps[np.uint64(ZERO_JUMP - right) + i]
        weight = factors.lexical[np.uint32(corpus.given_ids[index])] * factors.position_odds[index] * jump_in * jump_out
        factors.position_weights[i] = weight
        total += weight
    return total


@inline_kernel
def _find_adjacent_alignment(alignment: np.ndarray, position: int, step: int, max_distance: int, default: int) -> int:
    """Return the given position of the nearest aligned token in the direction `step`, or `default` if there is none."""
    for distance in range(1, max_distance + 1):
        if alignment[position + step * distance] >= 0:
            return alignment[position + step * distance]
    return default


@inline_kernel
def _prefetch_occurrence(corpus: SamplerCorpus, state: _SamplerState, factors: _SamplingFactors, k: int) -> None:
    """Prefetch the data of occurrence `k`. A sentence of typical length spans three cache lines of each array."""
    occurrence = corpus.occurrences[k]
    for offset in (0, _VALUES_PER_CACHE_LINE, 2 * _VALUES_PER_CACHE_LINE):
        prefetch(corpus.given_ids, occurrence["given_start"] + offset)
        prefetch(factors.position_odds, occurrence["given_start"] + offset)
        prefetch(factors.fertility, occurrence["given_start"] + offset)
    prefetch(state.alignment, occurrence["position"])
