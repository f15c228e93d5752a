"""Minimum error rate training (Och 2003): coordinate ascent with exact line searches and random restarts.

As a function of one weight, each hypothesis' score is a line. BLEU can change only at a breakpoint of a sentence's
upper envelope, so a line search evaluates one step in each interval between breakpoints.
"""

import numpy as np

from moses_integration.runtime.jit import inline_kernel, kernel, map_in_threads
from moses_integration.tuning.nbest_pool import N_STATISTICS, NBestPool, compute_bleu

_RANDOM_RESTARTS = 20
_MIN_BLEU_GAIN = 1e-5
_EPSILON = 1e-6  # a narrower interval is an artefact of rounding; also the minimum norm of the weights
_UNBOUNDED_MARGIN = 0.1  # how far to step past the outermost breakpoint


def optimize_weights(pool: NBestPool, weights: np.ndarray, rng: np.random.Generator, threads: int) -> np.ndarray:
    """Maximise the BLEU of the pool's highest-scoring hypotheses.

    Args:
        pool: The hypotheses.
        weights: The first starting point, [features].
        rng: Generates the other starting points.
        threads: The number of starting points that are optimised concurrently.

    Returns:
        The best weights from all starting points.
    """
    features = pool.features.T.copy()
    orders = _sort_by_feature(features, pool.offsets)
    starts = [weights.copy(), *rng.uniform(-1, 1, (_RANDOM_RESTARTS, len(weights)))]
    results = map_in_threads(
        lambda start: _run_coordinate_ascent(features, orders, pool.statistics, pool.offsets, start), starts, threads
    )
    return max(results, key=lambda result: result[0])[1]


@kernel
def _sort_by_feature(features: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the indexes that sort each sentence's hypotheses by each feature, int32 [features, hypotheses]."""
    orders = np.empty(features.shape, np.int32)
    for feature in range(len(features)):
        for sentence in range(len(offsets) - 1):
            start = offsets[sentence]
            end = offsets[sentence + 1]
            orders[feature, start:end] = start + np.argsort(features[feature, start:end])
    return orders


@kernel
def _run_coordinate_ascent(
    features: np.ndarray, orders: np.ndarray, statistics: np.ndarray, offsets: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Run a line search along each feature in turn, until none improves. Returns the final BLEU and weights.

    `features` is [features, hypotheses], and `orders` is the result of `_sort_by_feature`.
    """
    weights = weights / max(np.abs(weights).sum(), _EPSILON)
    scores = np.zeros(features.shape[1])
    for feature in range(len(weights)):
        scores += weights[feature] * features[feature]
    best_bleu = -1.0
    feature = converged_count = 0
    while converged_count < len(weights):
        step, bleu = run_line_search(scores, features[feature], orders[feature], statistics, offsets)
        converged_count += 1
        if bleu > best_bleu + _MIN_BLEU_GAIN:
            best_bleu = bleu
            converged_count = 1  # this weight is optimal until another one changes
            weights[feature] += step
            scale = 1 / max(np.abs(weights).sum(), _EPSILON)
            weights *= scale
            for row in range(len(scores)):
                scores[row] = (scores[row] + step * features[feature, row]) * scale
        feature = (feature + 1) % len(weights)
    return best_bleu, weights


@inline_kernel
def _compute_upper_envelope(
    scores: np.ndarray, slopes: np.ndarray, order: np.ndarray, rows: np.ndarray, breakpoints: np.ndarray
) -> int:
    """Compute the upper envelope of the lines `order`, which are sorted by slope, and return its number of segments.

    The hypothesis of each segment is written to `rows`, and its left end to `breakpoints`.
    """
    segment_count = 0
    for row in order:
        if segment_count and slopes[row] == slopes[rows[segment_count - 1]]:
            if scores[row] <= scores[rows[segment_count - 1]]:
                continue
            segment_count -= 1
        intersection = -np.inf
        while segment_count:
            last_row = rows[segment_count - 1]
            intersection = (scores[last_row] - scores[row]) / (np.float64(slopes[row]) - slopes[last_row])
            if intersection > breakpoints[segment_count - 1]:
                break
            segment_count -= 1
        rows[segment_count] = row
        breakpoints[segment_count] = intersection if segment_count else -np.inf
        segment_count += 1
    return segment_count


@kernel
def run_line_search(
    scores: np.ndarray, slopes: np.ndarray, order: np.ndarray, statistics: np.ndarray, offsets: np.ndarray
) -> tuple[float, float]:
    """Find the change of one weight that maximises BLEU.

    Args:
        scores: [hypotheses], the model scores under the current weights.
        slopes: [hypotheses], the values of that weight's feature.
        order: [hypotheses], the indexes that sort each sentence's hypotheses by `slopes`.
        statistics: [hypotheses, `N_STATISTICS`], the BLEU statistics.
        offsets: [sentences + 1], the offsets of each sentence's hypotheses.

    Returns:
        The step, and its BLEU from 0 to 1.
    """
    rows = np.empty(len(scores), np.int64)
    breakpoints = np.empty(len(scores))
    segment_count = 0
    for sentence in range(len(offsets) - 1):
        hypotheses = order[offsets[sentence] : offsets[sentence + 1]]
        segment_count += _compute_upper_envelope(
            scores, slopes, hypotheses, rows[segment_count:], breakpoints[segment_count:]
        )

    segments = np.argsort(breakpoints[:segment_count])
    totals = np.zeros(N_STATISTICS)
    best_step = 0.0
    best_bleu = -1.0
    for k, segment in enumerate(segments):
        low = breakpoints[segment]
        high = breakpoints[segments[k + 1]] if k + 1 < segment_count else np.inf
        for column in range(N_STATISTICS):  # a hypothesis replaces its predecessor on the sentence's envelope
            replaced = statistics[rows[segment - 1], column] if low > -np.inf else 0
            totals[column] += statistics[rows[segment], column] - replaced
        if high > low + _EPSILON and compute_bleu(totals) > best_bleu:
            best_bleu = compute_bleu(totals)
            best_step = _choose_step(low, high)
    return best_step, best_bleu


@inline_kernel
def _choose_step(low: float, high: float) -> float:
    """Return the midpoint of a bounded interval. For an unbounded one, 0 if it is inside, or a point near its end."""
    if low > -np.inf and high < np.inf:
        return (low + high) / 2
    if low < 0 < high:
        return 0.0
    return high - _UNBOUNDED_MARGIN if low == -np.inf else low + _UNBOUNDED_MARGIN
