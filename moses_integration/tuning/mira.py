"""K-best batch MIRA (Cherry and Foster 2012), with the maximum step size and the decay of Moses' kbmira.

For each sentence, it selects two hypotheses from the pool. The *hope* maximises model score plus gain, and the *fear*
maximises model score minus gain. A hypothesis' gain is the BLEU of a background pseudo-document of previous hopes, with
that hypothesis added. The update is the smallest one that makes the hope outscore the fear by their difference in
gain, clipped to a maximum step size.

Unlike kbmira, it whitens the features. Their standard deviations differ tenfold, and many are correlated, such as the
word and phrase penalties. Without whitening, the updates converge too slowly for the iterations of a tuning run.

For example, a sentence has a bad translation with the features (1, 0), and a good one with (0, 1). The weights (1, 0)
select the bad one. Each update adds 0.04 times (-1, 1), until they select the good one:

>>> bad = [2, 1, 0, 0, 9, 8, 7, 6, 9]  # n-gram matches of orders 1 to 4, their totals, and the reference length
>>> good = [9, 8, 7, 6, 9, 8, 7, 6, 9]
>>> pool = NBestPool(np.float32([[1, 0], [0, 1]] * 7), np.float32([bad, good] * 7), np.arange(0, 15, 2))
>>> optimize_weights(pool, np.array([1.0, 0.0]), np.random.default_rng(0), threads=1).round(2).tolist()
[0.41, 0.59]

That is the average of the weights over 4 epochs of these 7 sentences, the first average that selects the good one.
"""

from typing import NamedTuple

import numpy as np

from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.tuning.nbest_pool import (
    HYPOTHESIS_LENGTH,
    MATCHES,
    MAX_ORDER,
    N_STATISTICS,
    REFERENCE_LENGTH,
    TOTALS,
    NBestPool,
    compute_bleu,
)

_MAX_STEP_SIZE = 0.01  # the paper's C
_BACKGROUND_DECAY = 0.999  # applied whenever a hope is added
_EPOCHS = 20  # kbmira runs 60, which tuned no better
_WHITENED_STD = 1.5  # the standard deviation of each whitened feature
_VARIANCE_FLOOR = 0.05  # added in every direction, or a nearly constant feature would get huge steps
_HOPE = 1  # the factor of the gain in selecting a hypothesis
_FEAR = -1
_MODEL_BEST = 0


class _TransposedPool(NamedTuple):
    """A pool with hypotheses as its last axis, so that the loops over hypotheses are vectorised.

    Attributes:
        features: float32 [features, hypotheses].
        statistics: float32 [statistics, hypotheses].
        offsets: int64 [sentences + 1].
        scores: A float32 buffer for the model scores of one sentence's hypotheses.
        gains: A float64 buffer for their gains.
    """

    features: np.ndarray
    statistics: np.ndarray
    offsets: np.ndarray
    scores: np.ndarray
    gains: np.ndarray


def optimize_weights(pool: NBestPool, weights: np.ndarray, rng: np.random.Generator, threads: int) -> np.ndarray:
    """Train the weights on the pool for a fixed number of epochs.

    Args:
        pool: The hypotheses.
        weights: The initial weights, [features].
        rng: Shuffles the sentences in each epoch.
        threads: Ignored, because the updates are sequential.

    Returns:
        The averaged weights of the epoch after which they have the highest BLEU on the pool.
    """
    max_hypotheses = np.diff(pool.offsets).max()
    features, basis = _whiten_features(pool)
    transposed = _TransposedPool(
        features, pool.statistics.T.copy(), pool.offsets, np.zeros(max_hypotheses, np.float32), np.zeros(max_hypotheses)
    )
    sentence_count = len(pool.offsets) - 1
    weights = np.linalg.solve(basis, weights)
    weight_sums = np.zeros_like(weights)
    background = np.ones(N_STATISTICS)
    best_weights = weights
    best_bleu = -1.0
    for epoch in range(1, _EPOCHS + 1):
        _train_epoch(transposed, rng.permutation(sentence_count), weights, weight_sums, background)
        mean_weights = weight_sums / (epoch * sentence_count)
        bleu = _evaluate_weights(transposed, mean_weights)
        if bleu > best_bleu:
            best_weights = mean_weights
            best_bleu = bleu
    return basis @ best_weights


def _whiten_features(pool: NBestPool) -> tuple[np.ndarray, np.ndarray]:
    """Return features [features, hypotheses] with equal, uncorrelated within-sentence variance, and their basis.

    Weights w on the whitened features rank each sentence's hypotheses as ``basis @ w`` does on the original ones.
    """
    features = pool.features.T.copy()
    hypothesis_counts = np.diff(pool.offsets)
    means = np.add.reduceat(features, pool.offsets[:-1], axis=1, dtype=np.float64) / hypothesis_counts
    features -= np.repeat(means.astype(np.float32), hypothesis_counts, axis=1)
    covariance = np.einsum("fh,gh->fg", features, features) / len(pool)  # a matrix product would start BLAS threads
    eigenvalues, eigenvectors = np.linalg.eigh(covariance.astype(np.float64))
    basis = eigenvectors * _WHITENED_STD / np.sqrt(np.abs(eigenvalues) + _VARIANCE_FLOOR)
    return np.einsum("fg,fh->gh", basis.astype(np.float32), features, order="C"), basis


@kernel
def _train_epoch(
    pool: _TransposedPool, sentences: np.ndarray, weights: np.ndarray, weight_sums: np.ndarray, background: np.ndarray
) -> None:
    """Update `weights` and `background` for each of `sentences`, and accumulate the weights in `weight_sums`."""
    for sentence in sentences:
        start = pool.offsets[sentence]
        count = pool.offsets[sentence + 1] - start
        _compute_scores(pool, start, count, weights)
        _compute_gains(pool, start, count, background)
        hope = _select_hypothesis(pool, count, _HOPE)
        fear = _select_hypothesis(pool, count, _FEAR)
        margin = pool.gains[hope] - pool.gains[fear]
        if margin > 0:
            difference = pool.features[:, start + hope] - pool.features[:, start + fear]
            loss = margin - (weights * difference).sum()
            if loss > 0:
                step_size = min(_MAX_STEP_SIZE, loss / (difference * difference).sum())
                weights += step_size * difference
            background *= _BACKGROUND_DECAY
            background += pool.statistics[:, start + hope]
        weight_sums += weights


@kernel
def _evaluate_weights(pool: _TransposedPool, weights: np.ndarray) -> float:
    """Return the corpus BLEU of the hypotheses that score highest under `weights`."""
    statistics = np.zeros(N_STATISTICS)
    for sentence in range(len(pool.offsets) - 1):
        start = pool.offsets[sentence]
        count = pool.offsets[sentence + 1] - start
        _compute_scores(pool, start, count, weights)
        statistics += pool.statistics[:, start + _select_hypothesis(pool, count, _MODEL_BEST)]
    return compute_bleu(statistics)


@inline_kernel
def _compute_scores(pool: _TransposedPool, start: int, count: int, weights: np.ndarray) -> None:
    """Fill `pool.scores` for `count` hypotheses from `start`. Unsigned indexes allow the loops to be vectorised."""
    scores = pool.scores
    for k in range(np.uint64(count)):
        scores[k] = 0
    for feature in range(len(weights)):
        weight = np.float32(weights[feature])
        for k in range(np.uint64(count)):
            scores[k] += weight * pool.features[feature, np.uint64(start) + k]


@inline_kernel
def _compute_gains(pool: _TransposedPool, start: int, count: int, background: np.ndarray) -> None:
    """Fill `pool.gains` with the BLEU of `background` plus each hypothesis, times the total reference length."""
    gains = pool.gains
    statistics = pool.statistics
    for k in range(np.uint64(count)):
        gains[k] = 1
    for n in range(MAX_ORDER):  # the product of the n-gram precisions
        matches = background[MATCHES + n]
        total = background[TOTALS + n]
        for k in range(np.uint64(count)):
            index = np.uint64(start) + k
            gains[k] *= (matches + statistics[MATCHES + n, index]) / (total + statistics[TOTALS + n, index])
    reference_length = background[REFERENCE_LENGTH] + statistics[REFERENCE_LENGTH, start]
    for k in range(np.uint64(count)):  # their geometric mean
        gains[k] = np.sqrt(np.sqrt(gains[k])) * reference_length
    for k in range(count):  # the brevity penalty
        length = background[HYPOTHESIS_LENGTH] + statistics[HYPOTHESIS_LENGTH, start + k]
        if length < reference_length:
            gains[k] *= np.exp(1 - reference_length / length)


@inline_kernel
def _select_hypothesis(pool: _TransposedPool, count: int, gain_factor: int) -> int:
    """Return the index, within its sentence, of the hypothesis that maximises score + `gain_factor` · gain."""
    best_index = 0
    best_value = -np.inf
    for k in range(count):
        value = pool.scores[k] + gain_factor * pool.gains[k]
        if value > best_value:
            best_index = k
            best_value = value
    return best_index
