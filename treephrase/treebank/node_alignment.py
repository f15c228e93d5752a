"""The kernels of the subtree aligner for one tree pair: scoring node pairs, and selecting them greedily.

The method is that of Tinsley et al. (2007), with their rules "score2", "skip2" and "span1". A node is its span, and an
array of nodes is int64 [nodes, (start, end)]. A *hypothesis* is a source node s and a target node t that might be
aligned.

Scoring (`score_hypotheses`) uses the words inside and outside each node::

    score(s, t) = A(inside t | inside s) · A(outside t | outside s) · A(inside s | inside t) · A(outside s | outside t)
    A(Y | X)    = the product, over the words y in Y, of the mean over the words x in X of p(y | x)

The NULL word belongs to every X and every Y. Each mean depends only on one node and one word, so prefix sums of their
logarithms give each A in constant time. In a matrix of p(y | x), the rows are the words of the *conditioning* sentence
and the columns those of the *generated* one. Row 0 and column 0 are NULL's, so the span ``start:end`` has the rows
``start + 1 : end + 1``.

Selection (`select_node_pairs`) uses these terms:

- The *relation* of two nodes is that one dominates the other, is dominated by it, or neither. Two hypotheses (s, t) and
  (s', t') *conflict* if they have a node in common, or if the relation of s to s' differs from that of t to t'.
- A hypothesis is *active* while it conflicts with no selected one. To test that in constant time, each node has a
  *signature*, a hash of its relations to the selected nodes of its tree. A hypothesis is active if and only if the
  signatures of its two nodes are equal.
- Hypotheses with equal scores have the same *rank*. Each *step* selects the best rank whose active hypotheses do not
  conflict with each other. If they do, their nodes are *skipped* for the rest of that step (skip2).
- A *lexical* hypothesis has a node of one word, and the others are *phrasal*. Lexical hypotheses are considered only
  when a step over the phrasal ones selects nothing (span1).
"""

import math
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.lexicon import BACKWARD, FORWARD, NULL, LexiconTable, find_lexicon_rows
from moses_integration.runtime.hashing import mix_hash
from moses_integration.runtime.jit import fma_jitable, inline_kernel, jitable

# The columns of an array of nodes.
START = 0
END = 1

UNALIGNED = -1

_NULL_INDEX = 0  # the row and the column of the NULL word
_INSIDE = 0
_OUTSIDE = 1
_MANTISSA_BITS = 52  # of a float64, below its exponent
_SQRT_HALF_BITS = np.float64(math.sqrt(0.5)).view(np.int64)
_MAX_SERIES_POWER = 15  # in the series for a logarithm

_TIE_TOLERANCE = 1e-9  # log scores closer than this are equal
# The bits of a relation. A node has both with itself, and neither with a disjoint node.
_DOMINATES = 1
_IS_DOMINATED = 2
# Added to the signature of an aligned node, so that it equals no signature in the other tree.
_ALIGNED_SOURCE_TAG = 4
_ALIGNED_TARGET_TAG = 5
# The columns of a queue of hypotheses. A group of tied hypotheses has only the first two.
_SOURCE = 0
_TARGET = 1
_RANK = 2
# The indexes of the two queues.
_PHRASAL = 0
_LEXICAL = 1
_NODE_BITS = 32


@jitable
def score_hypotheses(
    source_words: np.ndarray,
    target_words: np.ndarray,
    source_nodes: np.ndarray,
    target_nodes: np.ndarray,
    lexicon: LexiconTable,
) -> np.ndarray:
    """Score every pair of a source node and a target node.

    Args:
        source_words: The word ids of the source sentence.
        target_words: The word ids of the target sentence.
        source_nodes: The source nodes, int64 [nodes, (start, end)].
        target_nodes: The target nodes, likewise.
        lexicon: The lexical translation probabilities for these word ids.

    Returns:
        Log scores, float64 [source nodes, target nodes], with minus infinity for a score of 0.
    """
    forward, backward = _build_translation_matrices(source_words, target_words, lexicon)
    scores = _score_direction(backward, target_nodes, source_nodes)
    forward_scores = _score_direction(forward, source_nodes, target_nodes)
    for s in range(len(source_nodes)):
        for t in range(len(target_nodes)):
            scores[s, t] += forward_scores[t, s]
    return scores


@jitable
def _build_translation_matrices(
    source_words: np.ndarray, target_words: np.ndarray, lexicon: LexiconTable
) -> tuple[np.ndarray, np.ndarray]:
    """Return p(target word | source word) as float64 [source words + 1, target words + 1], and the reverse matrix."""
    rows = find_lexicon_rows(lexicon, _prepend_null(source_words), _prepend_null(target_words))
    forward = np.empty(rows.shape)
    backward = np.empty(rows.T.shape)
    for i in range(len(source_words) + 1):
        for j in range(len(target_words) + 1):
            forward[i, j] = lexicon.probabilities[rows[i, j], FORWARD]
            backward[j, i] = lexicon.probabilities[rows[i, j], BACKWARD]
    _fill_missing_entries(forward)
    _fill_missing_entries(backward)
    return forward, backward


@jitable
def _prepend_null(words: np.ndarray) -> np.ndarray:
    extended = np.full(len(words) + 1, NULL)
    for k in range(len(words)):
        extended[k + 1] = words[k]
    return extended


@jitable
def _fill_missing_entries(matrix: np.ndarray) -> None:
    """Replace each NaN, which marks a word pair that is not in the lexicon, by 0.

    A word that has no entry with any word of the other sentence is instead paired with NULL, with probability 1.
    """
    n_rows, n_columns = matrix.shape
    column_has_entry = np.zeros(n_columns, np.bool_)
    for i in range(1, n_rows):
        row_has_entry = False
        for j in range(1, n_columns):
            has_entry = matrix[i, j] >= 0
            matrix[i, j] = matrix[i, j] if has_entry else 0
            row_has_entry |= has_entry
            column_has_entry[j] |= has_entry
        if np.isnan(matrix[i, _NULL_INDEX]):
            matrix[i, _NULL_INDEX] = 0 if row_has_entry else 1
    for j in range(1, n_columns):
        if not column_has_entry[j]:
            matrix[_NULL_INDEX, j] = 1
        elif np.isnan(matrix[_NULL_INDEX, j]):
            matrix[_NULL_INDEX, j] = 0
    matrix[_NULL_INDEX, _NULL_INDEX] = 0


@jitable
def _score_direction(matrix: np.ndarray, conditioning_nodes: np.ndarray, generated_nodes: np.ndarray) -> np.ndarray:
    """Return log A(inside | inside) + log A(outside | outside), float64 [generated nodes, conditioning nodes].

    For each conditioning node, it starts from the score with all generated words outside, and adds the change from
    moving the words of a generated node inside. Factors of 0 have no logarithm, so they are counted separately.
    """
    n_columns = matrix.shape[1]
    n_nodes = len(conditioning_nodes)
    means = _compute_span_means(matrix, conditioning_nodes)
    logs = _compute_logs(means.ravel()).reshape(means.shape)
    log_all_outside = np.empty(n_nodes)
    zeros_all_outside = np.zeros(n_nodes, np.int32)
    log_deltas = np.zeros((n_columns, n_nodes))  # row j: the change from moving the first j words inside
    zero_deltas = np.zeros((n_columns, n_nodes), np.int32)
    for node in range(n_nodes):
        log_all_outside[node] = logs[_NULL_INDEX, _INSIDE, node] + logs[_NULL_INDEX, _OUTSIDE, node]
    for j in range(1, n_columns):
        for node in range(n_nodes):
            log_inside = logs[j, _INSIDE, node]
            log_outside = logs[j, _OUTSIDE, node]
            log_all_outside[node] += log_outside
            log_deltas[j, node] = log_deltas[j - 1, node] + (log_inside - log_outside)
        for node in range(n_nodes):
            inside_is_zero = means[j, _INSIDE, node] == 0
            outside_is_zero = means[j, _OUTSIDE, node] == 0
            zeros_all_outside[node] += outside_is_zero
            zero_deltas[j, node] = zero_deltas[j - 1, node] + inside_is_zero - outside_is_zero

    scores = np.empty((len(generated_nodes), n_nodes))
    for generated_node in range(len(generated_nodes)):
        start = generated_nodes[generated_node, START]
        end = generated_nodes[generated_node, END]
        for node in range(n_nodes):
            score = log_all_outside[node] + (log_deltas[end, node] - log_deltas[start, node])
            n_zeros = zeros_all_outside[node] + zero_deltas[end, node] - zero_deltas[start, node]
            scores[generated_node, node] = -np.inf if n_zeros else score
    return scores


@jitable
def _compute_span_means(matrix: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Average each column over the rows inside, and outside, each node, both with NULL's row.

    Returns float64 [columns, (inside, outside), nodes].
    """
    n_words = len(matrix) - 1
    n_columns = matrix.shape[1]
    # An outside sum is a prefix sum plus a suffix sum, not the total minus the inside sum, so that zeros stay exact.
    prefix_sums = np.zeros((n_words + 1, n_columns))
    suffix_sums = np.zeros((n_words + 1, n_columns))
    for i in range(n_words):
        for j in range(n_columns):
            prefix_sums[i + 1, j] = prefix_sums[i, j] + matrix[i + 1, j]
            suffix_sums[n_words - i - 1, j] = suffix_sums[n_words - i, j] + matrix[n_words - i, j]
    means = np.empty((n_columns, 2, len(nodes)))
    inside_sums = np.empty(n_columns)
    for node in range(len(nodes)):
        start = np.uint64(nodes[node, START])  # unsigned indexes avoid numba's check for negative ones
        end = np.uint64(nodes[node, END])
        for j in range(n_columns):
            inside_sums[j] = matrix[_NULL_INDEX, j]
        for i in range(start, end):
            for j in range(n_columns):
                inside_sums[j] += matrix[i + np.uint64(1), j]
        inside_weight = 1 / (end - start + 1)
        outside_weight = 1 / (n_words + 1 - (end - start))
        for j in range(n_columns):
            means[j, _INSIDE, node] = inside_sums[j] * inside_weight
            means[j, _OUTSIDE, node] = (
                matrix[_NULL_INDEX, j] + (prefix_sums[start, j] + suffix_sums[end, j])
            ) * outside_weight
        # NULL's column never makes a score 0: a sum of 0 counts as 1 there.
        means[_NULL_INDEX, _INSIDE, node] = means[_NULL_INDEX, _INSIDE, node] or inside_weight
        means[_NULL_INDEX, _OUTSIDE, node] = means[_NULL_INDEX, _OUTSIDE, node] or outside_weight
    return means


@fma_jitable
def _compute_logs(values: np.ndarray) -> np.ndarray:
    """Return the logarithms of `values` to 14 decimal places, and 0 for 0, by a series that the compiler vectorises.

    A value is split into m · 2^exponent, with m between √(1/2) and √2. With r = (m - 1) / (m + 1),
    log m = 2 (r + r³/3 + r⁵/5 + ...).
    """
    logs = np.empty(len(values))
    for k in range(len(values)):
        bits = np.float64(values[k]).view(np.int64)
        exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
        mantissa = np.int64(bits - (exponent << _MANTISSA_BITS)).view(np.float64)
        ratio = (mantissa - 1) / (mantissa + 1)
        series = 0.0
        for power in range(_MAX_SERIES_POWER, 0, -2):
            series = series * (ratio * ratio) + 2 / power
        logs[k] = series * ratio + np.int32(exponent) * math.log(2) if bits else 0.0
    return logs


class _TreeState(NamedTuple):
    """One tree during selection.

    Attributes:
        nodes: int64 [nodes, (start, end)].
        signatures: uint64 [nodes].
        skipped_at_step: int64 [nodes], the last step that skipped each node. Steps count from 1.
    """

    nodes: np.ndarray
    signatures: np.ndarray
    skipped_at_step: np.ndarray


@jitable
def select_node_pairs(scores: np.ndarray, source_nodes: np.ndarray, target_nodes: np.ndarray) -> np.ndarray:
    """Select node pairs greedily, so that no two of them conflict.

    Args:
        scores: The log scores from `score_hypotheses`, [source nodes, target nodes].
        source_nodes: The source nodes, int64 [nodes, (start, end)].
        target_nodes: The target nodes, likewise.

    Returns:
        int64 [source nodes], the index of each source node's target node, or `UNALIGNED`.
    """
    source = _TreeState(source_nodes, np.zeros(len(source_nodes), np.uint64), np.zeros(len(source_nodes), np.int64))
    target = _TreeState(target_nodes, np.zeros(len(target_nodes), np.uint64), np.zeros(len(target_nodes), np.int64))
    alignment = np.full(len(source_nodes), UNALIGNED, np.int64)
    group = np.empty((scores.size, 2), np.int64)
    queues = [_build_queue(scores, source, target, np.bool_(False))]  # numba would specialise on a literal bool
    queue_starts = np.zeros(2, np.int64)  # the rows of a queue before its start are inactive
    queue_index = _PHRASAL
    step = 0
    while queue_index <= _LEXICAL:
        if queue_index == len(queues):  # built lazily, when most lexical hypotheses are inactive and need no sorting
            queues.append(_build_queue(scores, source, target, np.bool_(True)))
        step += 1
        group_size, end = _find_best_group(queues[queue_index], queue_starts[queue_index], source, target, step, group)
        queue_starts[queue_index] = _drop_inactive(queues[queue_index], queue_starts[queue_index], end, source, target)
        for k in range(group_size):
            s = group[k, _SOURCE]
            t = group[k, _TARGET]
            alignment[s] = t
            pair_hash = mix_hash(s + 1)
            _update_signatures(source, s, pair_hash, _ALIGNED_SOURCE_TAG)
            _update_signatures(target, t, pair_hash, _ALIGNED_TARGET_TAG)
        queue_index = _PHRASAL if group_size else queue_index + 1
    return alignment


@jitable
def _build_queue(scores: np.ndarray, source: _TreeState, target: _TreeState, is_lexical: bool) -> np.ndarray:
    """Return the active lexical or phrasal hypotheses, the best first: int64 [hypotheses, (source, target, rank)]."""
    costs = np.empty(scores.size)
    packed_pairs = np.empty(scores.size, np.int64)  # the source node in the high 32 bits, the target node in the low
    size = 0
    for s in range(len(source.nodes)):
        is_word = _is_word(source, s)
        if is_word and not is_lexical:
            continue
        for t in range(len(target.nodes)):
            if not _is_active(source, target, s, t):
                continue
            if (is_word | _is_word(target, t)) == is_lexical and scores[s, t] > -np.inf:
                costs[size] = -scores[s, t]
                packed_pairs[size] = s << _NODE_BITS | t
                size += 1
    order = np.argsort(costs[:size])
    queue = np.empty((size, 3), np.int64)
    rank = 0
    for k in range(size):
        rank += k > 0 and costs[order[k]] - costs[order[k - 1]] > _TIE_TOLERANCE
        queue[k, _SOURCE] = packed_pairs[order[k]] >> _NODE_BITS
        queue[k, _TARGET] = packed_pairs[order[k]] & ((1 << _NODE_BITS) - 1)
        queue[k, _RANK] = rank
    return queue


@inline_kernel
def _find_best_group(
    queue: np.ndarray, row: int, source: _TreeState, target: _TreeState, step: int, group: np.ndarray
) -> tuple[int, int]:
    """Scan `queue` from `row` for the best rank without a conflict, and write its active hypotheses to `group`.

    Returns the size of the group, which is 0 if there is no such rank, and the row after the last one read.
    """
    size = 0
    while row < len(queue) and not size:
        rank = queue[row, _RANK]
        while row < len(queue) and queue[row, _RANK] == rank:
            s = queue[row, _SOURCE]
            t = queue[row, _TARGET]
            if (
                _is_active(source, target, s, t)
                and source.skipped_at_step[s] != step
                and target.skipped_at_step[t] != step
            ):
                group[size, _SOURCE] = s
                group[size, _TARGET] = t
                size += 1
            row += 1
        if _has_conflict(group, size, source, target):
            for k in range(size):
                source.skipped_at_step[group[k, _SOURCE]] = step
                target.skipped_at_step[group[k, _TARGET]] = step
            size = 0
    return size, row


@inline_kernel
def _drop_inactive(queue: np.ndarray, start: int, end: int, source: _TreeState, target: _TreeState) -> int:
    """Compact the active hypotheses in the rows ``start:end`` towards `end`, and return their first row."""
    new_start = end
    for row in range(end - 1, start - 1, -1):
        if _is_active(source, target, queue[row, _SOURCE], queue[row, _TARGET]):
            new_start -= 1
            for column in range(_RANK + 1):
                queue[new_start, column] = queue[row, column]
    return new_start


@inline_kernel
def _has_conflict(group: np.ndarray, size: int, source: _TreeState, target: _TreeState) -> bool:
    """Return whether any two of the first `size` hypotheses of `group` conflict."""
    for k in range(size):
        for other in range(k):
            source_relation = _compute_node_relation(source.nodes, group[k, _SOURCE], group[other, _SOURCE])
            target_relation = _compute_node_relation(target.nodes, group[k, _TARGET], group[other, _TARGET])
            if source_relation != target_relation:
                return True
    return False


@inline_kernel
def _update_signatures(tree: _TreeState, aligned_node: int, pair_hash: np.uint64, aligned_tag: int) -> None:
    """Add to each node's signature its relation to `aligned_node` times `pair_hash`, which identifies the new pair."""
    start = tree.nodes[aligned_node, START]
    end = tree.nodes[aligned_node, END]
    for node in range(len(tree.nodes)):
        relation = _compute_span_relation(tree.nodes[node, START], tree.nodes[node, END], start, end)
        tree.signatures[node] += np.uint64(relation) * pair_hash
    tree.signatures[aligned_node] += np.uint64(aligned_tag) * pair_hash


@inline_kernel
def _compute_node_relation(nodes: np.ndarray, node: int, other: int) -> int:
    return _compute_span_relation(nodes[node, START], nodes[node, END], nodes[other, START], nodes[other, END])


@inline_kernel
def _compute_span_relation(start: int, end: int, other_start: int, other_end: int) -> int:
    """Return the relation bits of one span to another. It is branch-free, since a branch would be unpredictable."""
    dominates = (start <= other_start) & (other_end <= end)
    is_dominated = (other_start <= start) & (end <= other_end)
    return dominates * _DOMINATES + is_dominated * _IS_DOMINATED


@inline_kernel
def _is_active(source: _TreeState, target: _TreeState, s: int, t: int) -> bool:
    return source.signatures[s] == target.signatures[t]


@inline_kernel
def _is_word(tree: _TreeState, node: int) -> bool:
    return tree.nodes[node, END] - tree.nodes[node, START] == 1
