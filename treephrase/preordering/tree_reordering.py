"""Syntactic pre-ordering: the children of each node are permuted into the order of their translations.

For each pair of siblings, a and the later b, a classifier predicts the log odds that they should be swapped. Its label
is whether the swap reduces the number of crossing alignment points. Each local tree then takes the permutation whose
swaps have the highest total score, as in Jehl, de Gispert, Hopkins and Byrne (2014).

>>> from moses_integration.text.corpus import Corpus
>>> from parser.trees.bracket_reader import read_tree_batch
>>> batch = read_tree_batch(b"(S (NP (J new) (N laws)) (V pass))")
>>> swaps = SiblingSwaps(PreorderingInput.from_corpus(Corpus.from_sentences([["new", "laws", "pass"]]), [batch]))
>>> alignment = WordAlignment.from_points(np.zeros(3, np.int64), np.array([(0, 2), (1, 1), (2, 0)]), 1)
>>> swaps.compute_labels(alignment).tolist()  # "new" with "laws", and "new laws" with "pass"
[1, 2]
>>> swaps.compute_displacements(log_odds=np.array([1, 2], np.float32)).tolist()  # "pass laws new"
[2, 0, -2]
"""

import numpy as np

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.runtime.jit import inline_kernel, kernel
from moses_integration.runtime.log_linear import ExampleBatch, build_binary_examples, hash_contexts
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from treephrase.defaults import Side
from treephrase.preordering.local_trees import (
    NO_INDEX,
    LocalTrees,
    PreorderingInput,
    append_sentinel,
    get_neighbor_indices,
)

_MAX_CHILDREN = 10  # a larger local tree keeps its order, since the search is exponential
_MAX_DEPENDENCY_CHILDREN = 14  # the same in converted dependency trees, whose clauses are flat
_MAX_BUCKET = 3  # greater distances and sizes share this variable value

# The template strings are hashed to index stored weights, so they must not change. "ending" is a word's suffix.
_TEMPLATES = (
    *("", "a", "b", "a b", "a_last", "b_last", "a_last b_last"),
    *("parent a_first b", "parent a_last b", "parent a b_first", "parent a b_last"),
    *(
        f"parent a b {variables}"
        for variables in (
            *("", "distance", "between distance", "before", "after", "before after distance", "a_size b_size"),
            *("a_first_tag a_last_tag", "b_first_tag b_last_tag", "a_ending", "b_ending", "word_before", "tag_after"),
        )
    ),
)
_HEAD_TEMPLATES = (
    *("a b a_side b_side", "a b a_side b_side head_tag", "a b a_side b_side head_tag opening"),
    *("a b a_side b_side head_ending", "a b a_side b_side head_word", "a b a_side b_side a_tag b_tag"),
    *("parent a b a_side b_side", "a b a_word b_side", "a b a_side b_word", "a b a_first b_word"),
    *("a b a_side b_side before after", "a b a_side b_side a_first_tag b_first_tag", "a b_tag b_side a_size"),
)
"""Additional templates for converted dependency trees.

A child's ``side`` is before, at or after the local tree's head, and its ``word`` and ``tag`` are those of its own head.
``opening`` is the label of the first child.
"""


class SiblingSwaps:
    """The candidate swaps of all pairs of siblings in a text, sorted by local tree, then by b, then by a.

    Args:
        source: The parsed text.
    """

    def __init__(self, source: PreorderingInput) -> None:
        self._source = source
        self._trees = source.build_local_trees()
        self._max_children = _MAX_DEPENDENCY_CHILDREN if source.has_heads else _MAX_CHILDREN
        self._a_rows, self._b_rows = _list_sibling_pairs(self._trees.offsets, self._max_children)

    def extract_features(self) -> ExampleBatch:
        """Return one binary classification example for each swap."""
        source = self._source
        trees = self._trees
        a_rows = self._a_rows
        b_rows = self._b_rows
        words = append_sentinel(source.word_hashes[source.text.ids])
        suffixes = source.suffix_hashes[source.text.ids]
        tags = append_sentinel(source.tags)
        tree_indices = compute_row_indexes(trees.offsets)
        sentence_indices = compute_row_indexes(source.text.offsets)
        variables = {
            "parent": trees.parent_label[a_rows],
            "distance": np.minimum(b_rows - a_rows, _MAX_BUCKET),
            "between": trees.label[np.where(a_rows + 1 < b_rows, a_rows + 1, NO_INDEX)],
            "before": trees.label[get_neighbor_indices(tree_indices, a_rows, -1)],
            "after": trees.label[get_neighbor_indices(tree_indices, b_rows, +1)],
            "word_before": words[get_neighbor_indices(sentence_indices, trees.start[a_rows], -1)],
            "tag_after": tags[get_neighbor_indices(sentence_indices, trees.end[b_rows] - 1, +1)],
        }
        for name, rows in (("a", a_rows), ("b", b_rows)):
            first = trees.start[rows]
            last = trees.end[rows] - 1
            variables |= {
                name: trees.label[rows],
                f"{name}_size": np.minimum(last - first, _MAX_BUCKET),
                f"{name}_first": words[first],
                f"{name}_last": words[last],
                f"{name}_ending": suffixes[last],
                f"{name}_first_tag": tags[first],
                f"{name}_last_tag": tags[last],
            }
        if not source.has_heads:
            return build_binary_examples(hash_contexts(_TEMPLATES, variables))

        heads = trees.tree_heads[tree_indices[a_rows]]
        variables["opening"] = trees.label[trees.offsets[tree_indices[a_rows]]]
        variables |= {"head_word": words[heads], "head_tag": tags[heads], "head_ending": suffixes[heads]}
        for name, rows in (("a", a_rows), ("b", b_rows)):
            child_heads = trees.head[rows]
            variables |= {
                f"{name}_side": np.sign(child_heads - heads) + 1,
                f"{name}_word": words[child_heads],
                f"{name}_tag": tags[child_heads],
            }
        return build_binary_examples(hash_contexts(_TEMPLATES + _HEAD_TEMPLATES, variables))

    def compute_labels(self, alignment: WordAlignment) -> np.ndarray:
        """Derive training labels from a word alignment.

        Args:
            alignment: The word alignment of the text.

        Returns:
            int64 [swaps], the net number of crossings that each swap removes. It is positive for a correct swap.
        """
        source_positions = alignment.get_side_positions(self._source.text, Side.SOURCE)
        target_positions = alignment.points[np.argsort(source_positions, kind="stable"), Side.TARGET]
        point_offsets = compute_offsets(np.bincount(source_positions, minlength=self._source.token_count))
        starts = point_offsets[self._trees.start]
        ends = point_offsets[self._trees.end]
        return _count_removed_crossings(target_positions, starts, ends, self._a_rows, self._b_rows)

    def compute_displacements(self, log_odds: np.ndarray) -> np.ndarray:
        """Apply the best permutation to each local tree.

        Args:
            log_odds: [swaps], the classifier's score of each swap.

        Returns:
            int16 [tokens], each token's new position minus its old one.
        """
        return _permute_local_trees(self._trees, log_odds, self._max_children)


def _list_sibling_pairs(tree_offsets: np.ndarray, max_children: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of a and of b for each swap within the local trees that have at most `max_children`."""
    tree_indices = compute_row_indexes(tree_offsets)
    is_permutable = np.diff(tree_offsets) <= max_children
    left_sibling_counts = (np.arange(len(tree_indices)) - tree_offsets[tree_indices]) * is_permutable[tree_indices]
    swap_offsets = compute_offsets(left_sibling_counts)  # the first swap in which each child is b
    b_rows = compute_row_indexes(swap_offsets)
    a_rows = tree_offsets[tree_indices[b_rows]] + np.arange(len(b_rows)) - swap_offsets[b_rows]
    return a_rows, b_rows


@kernel
def _count_removed_crossings(
    target_positions: np.ndarray, starts: np.ndarray, ends: np.ndarray, a_rows: np.ndarray, b_rows: np.ndarray
) -> np.ndarray:
    """Return the number of crossings that each swap removes, minus the number that it creates.

    The child in row r is aligned to ``target_positions[starts[r]:ends[r]]``.
    """
    gains = np.zeros(len(a_rows), np.int64)
    for swap in range(len(a_rows)):
        for a_target in target_positions[starts[a_rows[swap]] : ends[a_rows[swap]]]:
            for b_target in target_positions[starts[b_rows[swap]] : ends[b_rows[swap]]]:
                gains[swap] += np.sign(a_target - b_target)
    return gains


@inline_kernel
def _count_pairs(child_count: int) -> int:
    """Return the number of swaps among `child_count` children: also the index of the first whose b is the next one."""
    return child_count * (child_count - 1) // 2


@kernel
def _permute_local_trees(trees: LocalTrees, log_odds: np.ndarray, max_children: int) -> np.ndarray:
    """Permute each local tree, and return each token's displacement, which is the sum over its ancestors."""
    displacements = np.zeros(len(trees.leaf_rows), np.int16)
    first_swap = 0
    for tree_index in range(len(trees.offsets) - 1):
        first_child = trees.offsets[tree_index]
        child_count = trees.offsets[tree_index + 1] - first_child
        if child_count > max_children:
            continue
        tree_log_odds = log_odds[first_swap : first_swap + _count_pairs(child_count)]
        first_swap += len(tree_log_odds)
        if tree_log_odds.max() > 0:
            position = trees.start[first_child]
            for child in first_child + find_best_order(tree_log_odds, child_count):
                displacements[trees.start[child] : trees.end[child]] += position - trees.start[child]
                position += trees.end[child] - trees.start[child]
    return displacements


@kernel
def find_best_order(log_odds: np.ndarray, child_count: int) -> np.ndarray:
    """Find the permutation of a local tree's children whose swaps have the highest sum of log odds.

    This is dynamic programming over the set of children in a prefix of the permutation, represented as a bit mask.

    Args:
        log_odds: The score of swapping each pair of children a < b, sorted by b and then by a.
        child_count: The number of children.

    Returns:
        int64 [children], the child indices in their new order.
    """
    mask_count = 1 << child_count
    best_scores = np.full(mask_count, -np.inf)
    best_scores[0] = 0
    last_children = np.zeros(mask_count, np.int64)  # backpointers: the last child in each set's best order
    for mask in range(mask_count):
        for child in range(child_count):
            if mask >> child & 1:
                continue
            score = best_scores[mask]
            for sibling in range(child):  # appending the child swaps it with each left sibling that is not in the set
                score += 0 if mask >> sibling & 1 else log_odds[_count_pairs(child) + sibling]
            extended_mask = mask | 1 << child
            if score > best_scores[extended_mask]:
                best_scores[extended_mask] = score
                last_children[extended_mask] = child
    order = np.empty(child_count, np.int64)
    mask = mask_count - 1
    for position in range(child_count - 1, -1, -1):
        order[position] = last_children[mask]
        mask ^= 1 << order[position]
    return order
