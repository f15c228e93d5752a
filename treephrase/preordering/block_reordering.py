"""Pre-ordering without trees: a classifier swaps pairs of short adjacent token blocks, called a and b.

>>> from moses_integration.text.corpus import Corpus
>>> swaps = BlockSwaps(PreorderingInput.from_corpus(Corpus.from_sentences([["the", "new", "laws"]]), None))
>>> alignment = WordAlignment.from_points(np.zeros(3, np.int64), np.array([(0, 0), (1, 2), (2, 1)]), 1)
>>> swaps.compute_displacements(log_odds=10.0 * swaps.compute_labels(alignment)).tolist()
[0, 1, -1]
"""

import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.runtime.jit import kernel
from moses_integration.runtime.log_linear import ExampleBatch, build_binary_examples, hash_contexts
from moses_integration.runtime.ragged import compute_row_indexes
from treephrase.defaults import Side
from treephrase.preordering.local_trees import PreorderingInput, append_sentinel, get_neighbor_indices

_BLOCK_LENGTHS = np.array([(1, 1), (1, 2), (2, 1), (1, 3), (3, 1), (2, 2)])
"""The possible lengths of a and b. The template variable ``shape`` is an index into this array."""

_MAX_TARGET_DISTANCE = 3  # between the translations of two blocks that should be swapped
_SWAP_BIAS = 0.7  # added to the log odds, since overlapping swaps split the evidence for one reordering

# The minimum and the maximum aligned target position of an unaligned token.
_UNALIGNED_MIN = MAX_ALIGNED_TOKENS
_UNALIGNED_MAX = -1

# The template strings are hashed to index stored weights, so they must not change. "ending" is a word's suffix.
_BOUNDARY_VARIABLES = ("before", "a_first", "a_last", "b_first", "b_last", "after")
_TEMPLATES = [
    f"shape {variables}"
    for variables in (
        *("", "second", "last_but_one", *_BOUNDARY_VARIABLES, *(f"{name}_ending" for name in _BOUNDARY_VARIABLES)),
        *("before a_first", "a_last b_first", "a_first b_last", "b_last after", "before after"),
        *("a_first a_last", "b_first b_last", "before a_first_ending", "b_last_ending after"),
        *("a_last_ending b_first_ending", "a_first_ending b_last_ending", "b_last_ending after_ending"),
    )
]


class BlockSwaps:
    """The candidate swaps of all pairs of adjacent blocks in a text. It has the same interface as `SiblingSwaps`.

    Args:
        source: The text, whose trees are ignored.
    """

    def __init__(self, source: PreorderingInput) -> None:
        self._source = source
        self._sentence_indices = compute_row_indexes(source.text.offsets)
        remaining_tokens = source.text.offsets[self._sentence_indices + 1] - np.arange(source.token_count)
        starts, self._shape_indices = np.nonzero(remaining_tokens[:, None] >= _BLOCK_LENGTHS.sum(axis=1))
        # int64 [swaps, (start, middle, end)]: a is `start:middle`, and b is `middle:end`.
        self._boundaries = np.column_stack(
            [starts, starts[:, None] + _BLOCK_LENGTHS.cumsum(axis=1)[self._shape_indices]]
        )

    def extract_features(self) -> ExampleBatch:
        """Return one binary classification example for each swap."""
        start, middle, end = self._boundaries.T
        words = append_sentinel(self._source.word_hashes[self._source.text.ids])
        suffixes = append_sentinel(self._source.suffix_hashes[self._source.text.ids])
        before = get_neighbor_indices(self._sentence_indices, start, -1)
        after = get_neighbor_indices(self._sentence_indices, end - 1, +1)
        variables = {"shape": self._shape_indices, "second": words[start + 1], "last_but_one": words[end - 2]}
        boundary_positions = (before, start, middle - 1, middle, end - 1, after)
        for name, positions in zip(_BOUNDARY_VARIABLES, boundary_positions, strict=True):
            variables[name] = words[positions]
            variables[f"{name}_ending"] = suffixes[positions]
        return build_binary_examples(hash_contexts(_TEMPLATES, variables))

    def compute_labels(self, alignment: WordAlignment) -> np.ndarray:
        """Derive training labels from a word alignment.

        A swap is correct if its first and last token are aligned, and b's translation ends just before a's begins.

        Args:
            alignment: The word alignment of the text.

        Returns:
            int64 [swaps]: 1 for a correct swap, -1 for an incorrect one, and 0 if a block is unaligned.
        """
        source_positions = alignment.get_side_positions(self._source.text, Side.SOURCE)
        min_targets = np.full(self._source.token_count, _UNALIGNED_MIN, np.int16)
        max_targets = np.full(self._source.token_count, _UNALIGNED_MAX, np.int16)
        np.minimum.at(min_targets, source_positions, alignment.points[:, Side.TARGET])
        np.maximum.at(max_targets, source_positions, alignment.points[:, Side.TARGET])
        return _label_swaps(self._boundaries, min_targets, max_targets)

    def compute_displacements(self, log_odds: np.ndarray) -> np.ndarray:
        """Apply non-overlapping swaps greedily, in descending order of the expected number of removed crossings.

        Args:
            log_odds: [swaps], the classifier's score of each swap.

        Returns:
            int16 [tokens], each token's new position minus its old one.
        """
        margins = np.tanh((log_odds + _SWAP_BIAS) / 2)  # P(correct) - P(incorrect)
        gains = margins * _BLOCK_LENGTHS.prod(axis=1)[self._shape_indices]
        candidates = np.flatnonzero(gains > 0)
        swap_order = candidates[np.argsort(-gains[candidates], kind="stable")]
        return _apply_swaps(self._boundaries[swap_order], self._source.token_count)


@kernel
def _label_swaps(boundaries: np.ndarray, min_targets: np.ndarray, max_targets: np.ndarray) -> np.ndarray:
    """Implement `BlockSwaps.compute_labels`, given the range of each token's aligned target positions as int16."""
    labels = np.zeros(len(boundaries), np.int64)
    for swap in range(len(boundaries)):
        start, middle, end = boundaries[swap]
        a_min_target = _UNALIGNED_MIN
        for position in range(start, middle):
            a_min_target = min(a_min_target, min_targets[position])
        b_max_target = _UNALIGNED_MAX
        for position in range(middle, end):
            b_max_target = max(b_max_target, max_targets[position])
        if a_min_target != _UNALIGNED_MIN and b_max_target != _UNALIGNED_MAX:
            has_aligned_edges = max_targets[start] != _UNALIGNED_MAX and max_targets[end - 1] != _UNALIGNED_MAX
            labels[swap] = 1 if has_aligned_edges and 0 < a_min_target - b_max_target <= _MAX_TARGET_DISTANCE else -1
    return labels


@kernel
def _apply_swaps(boundaries: np.ndarray, token_count: int) -> np.ndarray:
    """Apply each swap in order unless one of its tokens has moved, and return the displacements: int16 [tokens]."""
    displacements = np.zeros(token_count, np.int16)
    for swap in range(len(boundaries)):
        start, middle, end = boundaries[swap]
        if not displacements[start:end].any():
            displacements[start:middle] = end - middle
            displacements[middle:end] = start - middle
    return displacements
