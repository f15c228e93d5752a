"""Coverage vectors, future cost estimation, and the zones and walls that restrict which span is covered next.

A coverage vector is a pair of integers. `first_uncovered` is the first source position that is not covered, and bit k
of `mask` is set if position ``first_uncovered + k`` is covered. The distortion limit keeps every later covered
position within `MAX_DISTORTION_LIMIT` of `first_uncovered`, so one 64-bit mask is enough for any sentence length.

>>> from moses_integration.runtime.jit import kernel
>>> cover_span = kernel(cover_span)
>>> cover_span(0, 0b000, 1, 3)  # positions 1 and 2 are translated first
(0, 6)
>>> cover_span(0, 0b110, 0, 1)  # then position 0, so the first uncovered position becomes 3
(3, 0)
"""

from typing import NamedTuple

import numpy as np

from moses_integration.config.reordering_types import MONOTONE
from moses_integration.decoder.features.basic import compute_distortion
from moses_integration.decoder.search_space import SearchSpace
from moses_integration.decoder.source import Constraints
from moses_integration.runtime.jit import inline_kernel, jitable, trailing_zeros

MAX_DISTORTION_LIMIT = 62
"""The largest distortion limit for which a coverage mask fits in a signed 64-bit integer."""

NO_SPAN = -1
NO_WALL = -1
REORDERING_RULE = np.dtype([("start", np.int64), ("end", np.int64), ("wall", np.int64)])
"""The zone ``start:end`` if `wall` is `NO_WALL`, or else the position of a wall that applies within that span."""

_TO_SENTENCE_END = 0  # the column of `FutureCostTable.estimates` for all tokens from a start position on


class FutureCostTable(NamedTuple):
    """The future cost estimates of one sentence, and an index of its spans that have translation options.

    Attributes:
        token_count: The length of the sentence.
        span_indices: int32 [start, length], the index of the span in the `SearchSpace`, or `NO_SPAN`.
        estimates: float32 [start, length], the best estimated score of the span; higher is better. Length 0 denotes
            the span from `start` to the end of the sentence.
    """

    token_count: int
    span_indices: np.ndarray
    estimates: np.ndarray


@jitable
def build_future_cost_table(search_space: SearchSpace, sentence: int, token_count: int) -> FutureCostTable:
    """Estimate each span's score as the best sum of estimates of options that partition it (Koehn 2004).

    Args:
        search_space: The translation options of a batch of sentences.
        sentence: The index of the sentence in `search_space`.
        token_count: The length of the sentence.

    Returns:
        The table of the sentence.
    """
    first_span = search_space.sentence_offsets[sentence]
    end_span = search_space.sentence_offsets[sentence + 1]
    max_length = 1
    for span in range(first_span, end_span):
        max_length = max(max_length, search_space.span_ends[span] - search_space.span_starts[span])
    span_indices = np.full((token_count, max_length + 1), NO_SPAN, np.int32)
    estimates = np.full((token_count + 1, MAX_DISTORTION_LIMIT + 1), -np.inf, np.float32)
    estimates[token_count, _TO_SENTENCE_END] = 0
    for span in range(end_span - 1, first_span - 1, -1):  # right to left, so the estimates from `end` on are final
        start = search_space.span_starts[span]
        end = search_space.span_ends[span]
        length = end - start
        span_indices[start, length] = span
        best_estimate = search_space.ranked_options[MONOTONE, search_space.span_offsets[span]]["priority"]
        estimates[start, _TO_SENTENCE_END] = max(
            estimates[start, _TO_SENTENCE_END], best_estimate + estimates[end, _TO_SENTENCE_END]
        )
        for total_length in range(length, min(MAX_DISTORTION_LIMIT, token_count - start) + 1):
            suffix_estimate = estimates[end, total_length - length] if total_length > length else 0
            estimates[start, total_length] = max(estimates[start, total_length], best_estimate + suffix_estimate)
    return FutureCostTable(token_count, span_indices, estimates)


@inline_kernel
def overlaps_coverage(first_uncovered: int, mask: int, start: int, length: int) -> bool:
    """Return whether any position of a span is covered.

    Args:
        first_uncovered: The first uncovered position.
        mask: The coverage from `first_uncovered` on.
        start: The start of the span, at least `first_uncovered`.
        length: The length of the span.
    """
    span_bits = (1 << min(length, MAX_DISTORTION_LIMIT)) - 1
    return (mask >> (start - first_uncovered)) & span_bits != 0


@inline_kernel
def is_uncovered(first_uncovered: int, mask: int, position: int) -> bool:
    """Return whether `position` is uncovered in the coverage vector (`first_uncovered`, `mask`)."""
    return position >= first_uncovered and (
        position - first_uncovered > MAX_DISTORTION_LIMIT or not overlaps_coverage(first_uncovered, mask, position, 1)
    )


@inline_kernel
def cover_span(first_uncovered: int, mask: int, start: int, end: int) -> tuple[int, int]:
    """Return the coverage vector (`first_uncovered`, `mask`) after the positions from `start` up to `end` are added."""
    if start > first_uncovered:
        span_bits = (1 << (end - start)) - 1
        return first_uncovered, mask | (span_bits << (start - first_uncovered))
    mask >>= min(end - first_uncovered, MAX_DISTORTION_LIMIT + 1)
    covered_count = trailing_zeros(~mask)
    return end + covered_count, mask >> covered_count


@inline_kernel
def compute_future_cost(
    future_costs: FutureCostTable, distortion_weight: float, first_uncovered: int, mask: int, last_end: int
) -> float:
    """Estimate the score of the uncovered tokens, with the minimum remaining distortion (Moore and Quirk 2007).

    Args:
        future_costs: The table of the sentence.
        distortion_weight: The weight of the distortion feature. A negative weight counts as 0.
        first_uncovered: The first uncovered position.
        mask: The coverage from `first_uncovered` on.
        last_end: The end of the last translated source span.

    Returns:
        The estimate, to be added to the score of the hypothesis.
    """
    estimate = np.float32(0)
    distortion = compute_distortion(last_end, first_uncovered) if first_uncovered < future_costs.token_count else 0
    position = first_uncovered
    while mask:  # each iteration consumes a run of uncovered positions and the following run of covered positions
        uncovered_count = trailing_zeros(mask)
        mask >>= uncovered_count
        estimate += future_costs.estimates[position, uncovered_count]
        covered_count = trailing_zeros(~mask)
        mask >>= covered_count
        position += uncovered_count + covered_count
        distortion += covered_count if position < future_costs.token_count else 0
    return estimate + future_costs.estimates[position, _TO_SENTENCE_END] - max(distortion_weight, 0) * distortion


def build_reordering_rules(constraints: Constraints, token_count: int) -> np.ndarray:
    """Convert the zones and walls of a sentence to an array for the compiled search.

    Args:
        constraints: The constraints of the sentence.
        token_count: The length of the sentence.

    Returns:
        `REORDERING_RULE` [zones + walls]. The span of a wall is the innermost zone around it, or the sentence.
    """
    rules = [(start, end, NO_WALL) for start, end in constraints.zones]
    rules += [(*constraints.get_wall_scope(wall, token_count), wall) for wall in constraints.walls]
    return np.array(rules, REORDERING_RULE)


@inline_kernel
def violates_rules(
    rules: np.ndarray, distortion_limit: int, first_uncovered: int, mask: int, start: int, end: int
) -> bool:
    """Return whether zones or walls forbid covering a span next, as Moses' ``ReorderingConstraint`` decides it.

    Args:
        rules: `REORDERING_RULE` [rules].
        distortion_limit: The distortion limit of the search.
        first_uncovered: The first uncovered position.
        mask: The coverage from `first_uncovered` on.
        start: The start of the span, which is uncovered.
        end: The exclusive end of the span.
    """
    for index in range(len(rules)):
        rule_start = rules[index]["start"]
        rule_end = rules[index]["end"]
        wall = rules[index]["wall"]
        if wall != NO_WALL:
            is_violated = (
                start < rule_end and wall < end and _has_uncovered(first_uncovered, mask, rule_start, min(start, wall))
            )
        elif end <= rule_start or start >= rule_end:  # the span is outside the zone, which must not be partly covered
            is_violated = _has_uncovered(first_uncovered, mask, rule_start, rule_end) and _has_covered(
                first_uncovered, mask, rule_start, rule_end
            )
        elif start > first_uncovered and rule_end - first_uncovered > distortion_limit:
            is_violated = True  # returning from the zone's end to `first_uncovered` would exceed the limit
        else:
            is_violated = end > rule_end and _has_uncovered(first_uncovered, mask, rule_start, start)
        if is_violated:
            return True
    return False


@inline_kernel
def _has_uncovered(first_uncovered: int, mask: int, start: int, end: int) -> bool:
    """Return whether any position in ``start:end`` is uncovered."""
    start = max(start, first_uncovered)
    return start < end and (
        end - first_uncovered > MAX_DISTORTION_LIMIT or overlaps_coverage(first_uncovered, ~mask, start, end - start)
    )


@inline_kernel
def _has_covered(first_uncovered: int, mask: int, start: int, end: int) -> bool:
    """Return whether any position in ``start:end`` is covered."""
    return start < first_uncovered or (
        start - first_uncovered < MAX_DISTORTION_LIMIT and overlaps_coverage(first_uncovered, mask, start, end - start)
    )
