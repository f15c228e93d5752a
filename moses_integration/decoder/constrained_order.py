"""Reconciliation of a pre-ordering with constraints whose positions refer to the input order.

The pre-ordering is kept as far as the constraints permit. A forced span or a zone moves as one block, to where the
pre-ordering has the earliest of its tokens, and no token crosses a wall. Spans that cross each other keep input order.

>>> order, constraints = constrain_order([3, 2, 0, 1], Constraints(zones=[(1, 3)]))
>>> order, constraints.zones
([3, 2, 1, 0], [(1, 3)])
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise

from moses_integration.decoder.source import Constraints, SourceBatch, SourceSentence

type _Span = tuple[int, int]


def apply_input_constraints(batch: SourceBatch, constraints: Sequence[Constraints]) -> SourceBatch:
    """Return a batch with its constraints replaced, and its tokens moved so that each constrained span is contiguous.

    Args:
        batch: The sentences, which may be pre-ordered.
        constraints: The constraints of each sentence, with positions in input order.
    """
    if (batch.input_indices[1:] > batch.input_indices[:-1]).all():
        return batch.with_constraints(constraints)
    sentences = []
    for row, input_constraints in enumerate(constraints):
        tokens, original, permutation, _ = batch.get_source_sentence(row)
        order, mapped_constraints = constrain_order(permutation, input_constraints)
        tokens_by_position = dict(zip(permutation, tokens, strict=True))
        ordered_tokens = [tokens_by_position[position] for position in order]
        sentences.append(SourceSentence(ordered_tokens, original, order, mapped_constraints))
    return SourceBatch.from_source_sentences(sentences)


def constrain_order(permutation: list[int], constraints: Constraints) -> tuple[list[int], Constraints]:
    """Adjust the pre-ordering of one sentence to its constraints.

    Args:
        permutation: The input position of each token in decoding order.
        constraints: The constraints, with positions in input order.

    Returns:
        The adjusted permutation, and the constraints with positions in its order.
    """
    if not constraints:
        return permutation, constraints
    token_count = len(permutation)
    ranks = _invert_permutation(permutation)
    spans = sorted({*constraints.zones, *((forced.start, forced.end) for forced in constraints.translations)})
    wall_scopes = {wall: constraints.get_wall_scope(wall, token_count) for wall in sorted(constraints.walls)}
    order: list[int] = []
    pending_blocks = [(0, token_count)]
    while pending_blocks:
        start, end = pending_blocks.pop()
        blocks = _split_into_blocks(start, end, spans)
        if len(blocks) <= 1:
            order += range(start, end)
            continue
        walls = [wall for wall, scope in wall_scopes.items() if scope[0] <= start and end <= scope[1]]
        pending_blocks += sorted(
            blocks,
            # A block that contains a wall sorts between the blocks on the two sides of that wall.
            key=lambda block: (bisect_right(walls, block[0]) + bisect_left(walls, block[1]), min(ranks[slice(*block)])),
            reverse=True,
        )

    new_positions = _invert_permutation(order)

    def map_span(start: int, end: int) -> _Span:
        new_start = min(new_positions[start:end], default=0)
        return new_start, new_start + end - start

    return order, Constraints(
        [
            forced._replace(start=new_start, end=new_end)
            for forced in constraints.translations
            for new_start, new_end in [map_span(forced.start, forced.end)]
        ],
        [map_span(*zone) for zone in constraints.zones],
        [map_span(*scope)[0] + wall - scope[0] for wall, scope in wall_scopes.items()],
    )


def _invert_permutation(permutation: list[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def _split_into_blocks(start: int, end: int, spans: list[_Span]) -> list[_Span]:
    """Partition ``start:end`` at each position that lies inside none of the shorter `spans` within it."""
    inner_positions = {
        position
        for span_start, span_end in spans
        if start <= span_start and span_end <= end and span_end - span_start < end - start
        for position in range(span_start + 1, span_end)
    }
    boundaries = [position for position in range(start, end + 1) if position not in inner_positions]
    return list(pairwise(boundaries))
