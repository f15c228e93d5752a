"""The preorderer's input: source text and its parse trees, as flat arrays for feature extraction.

A *local tree* is a branching node with its children. A unary chain counts as one node.

>>> from parser.trees.bracket_reader import read_tree_batch
>>> batch = read_tree_batch(b"(S (NP (J new) (N laws)) (V pass))")
>>> spans = np.column_stack([batch.spans, [100, 200]]).astype(np.uint32)  # 100 is the label S, and 200 is NP
>>> trees = extract_local_trees(batch.word_offsets, np.array([1, 2, 3], np.uint32), spans, batch.span_offsets, False)
>>> trees.offsets.tolist()  # the two children of the NP, then those of the S
[0, 2, 4]
>>> trees.label.tolist(), trees.parent_label.tolist(), trees.parent_row.tolist(), trees.head.tolist()
([1, 2, 200, 3, -1], [200, 200, 100, 100, -1], [2, 2, -1, -1, -1], [0, 1, 1, 2, -1])
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from moses_integration.runtime.jit import inline_kernel, kernel, make_slices
from moses_integration.runtime.log_linear import hash_names
from moses_integration.runtime.ragged import compute_offsets, slice_rows
from moses_integration.runtime.string_array import StringArray
from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import TreeBatch

NO_INDEX = -1
"""The index of a missing token or node. Arrays end in a sentinel element, which this index selects."""

SPAN_START, SPAN_END, SPAN_LABEL = range(3)
"""The columns of an array of constituents."""

_SENTENCES_PER_SHARD = 2_000
_SUFFIX_LENGTH = 3


class LocalTrees(NamedTuple):
    """The local trees of a text in bottom-up order, with one row for each child node.

    All arrays are int64, and token positions are offsets into the whole text. The first six arrays have the shape
    [children + 1], and end in a sentinel.

    Attributes:
        start: The position of the child's first token.
        end: The position after its last token.
        label: The top label of its unary chain.
        head: The position of its head word.
        parent_label: The label of its parent.
        parent_row: The row of its parent, or `NO_INDEX` if the parent is the root.
        leaf_rows: [tokens], the row of each token.
        offsets: [local trees + 1]. Local tree t has the children in the rows ``offsets[t]:offsets[t + 1]``.
        tree_heads: [local trees], the position of each local tree's head word.
    """

    start: np.ndarray
    end: np.ndarray
    label: np.ndarray
    head: np.ndarray
    parent_label: np.ndarray
    parent_row: np.ndarray
    leaf_rows: np.ndarray
    offsets: np.ndarray
    tree_heads: np.ndarray


class _Frontier(NamedTuple):
    """For each token, the highest node that starts there among those built so far. Each array is [tokens].

    Attributes:
        end: The position after the node's last token.
        label: The top label of its unary chain.
        head: The position of its head word.
        tree_index: The index of its local tree, or `NO_INDEX` if it does not branch.
        is_head: Whether it is a token without a bracket in a converted dependency tree, which marks a head.
    """

    end: np.ndarray
    label: np.ndarray
    head: np.ndarray
    tree_index: np.ndarray
    is_head: np.ndarray


def extract_local_trees(
    token_offsets: np.ndarray, tags: np.ndarray, spans: np.ndarray, span_offsets: np.ndarray, has_heads: bool
) -> LocalTrees:
    """Convert lists of constituents to local trees.

    Args:
        token_offsets: [sentences + 1], the position of each sentence's first token.
        tags: uint32 [tokens], the hashed part-of-speech tags.
        spans: uint32 [constituents, (start, end, label)] in pre-order, with positions relative to the sentence.
        span_offsets: [sentences + 1], the row of each sentence's first constituent.
        has_heads: Whether the trees are converted dependency trees, and so mark the head of each constituent.

    Returns:
        The local trees of all sentences.
    """
    token_count = len(tags)
    max_children = 2 * token_count
    start, end, label, head, parent_label, parent_row = np.full((6, max_children + 1), NO_INDEX, np.int64)
    leaf_rows = np.full(token_count, NO_INDEX, np.int64)
    trees = LocalTrees(
        start,
        end,
        label,
        head,
        parent_label,
        parent_row,
        leaf_rows,
        np.zeros(token_count + 1, np.int64),
        np.zeros(token_count, np.int64),
    )
    positions = np.arange(token_count)
    frontier = _Frontier(
        positions + 1,
        tags.astype(np.int64),
        positions,
        np.full(token_count, NO_INDEX, np.int64),
        np.full(token_count, has_heads),
    )
    tree_count = _fill_local_trees(trees, frontier, token_offsets, spans, span_offsets)
    row_count = trees.offsets[tree_count] + 1  # including the sentinel
    columns = (column[:row_count] for column in (start, end, label, head, parent_label, parent_row))
    return LocalTrees._make([*columns, leaf_rows, trees.offsets[: tree_count + 1], trees.tree_heads[:tree_count]])


@kernel
def _fill_local_trees(
    trees: LocalTrees, frontier: _Frontier, token_offsets: np.ndarray, spans: np.ndarray, span_offsets: np.ndarray
) -> int:
    """Fill `trees` bottom-up, starting from a `frontier` of single tokens, and return the number of local trees."""
    tree_count = 0
    for sentence in range(len(token_offsets) - 1):
        for row in range(span_offsets[sentence + 1] - 1, span_offsets[sentence] - 1, -1):
            start = token_offsets[sentence] + spans[row, SPAN_START]
            end = token_offsets[sentence] + spans[row, SPAN_END]
            if start == end:
                continue
            if frontier.end[start] < end:  # otherwise the constituent only extends a unary chain
                _add_local_tree(trees, frontier, tree_count, start, end, spans[row, SPAN_LABEL])
                tree_count += 1
            frontier.label[start] = spans[row, SPAN_LABEL]
            frontier.is_head[start] = False
    return tree_count


@inline_kernel
def _add_local_tree(trees: LocalTrees, frontier: _Frontier, tree_index: int, start: int, end: int, label: int) -> None:
    """Make the nodes of `frontier` within ``start:end`` the children of a new node with `label`.

    If no head is marked, the head is the last token if the first and the last child are single tokens, and otherwise
    the head of the first child.
    """
    child = trees.offsets[tree_index]
    marked_head = NO_INDEX
    position = start
    while position < end:
        if frontier.is_head[position] and marked_head == NO_INDEX:
            marked_head = position
        trees.start[child] = position
        trees.end[child] = frontier.end[position]
        trees.label[child] = frontier.label[position]
        trees.head[child] = frontier.head[position]
        trees.parent_label[child] = label
        child_tree = frontier.tree_index[position]
        if child_tree == NO_INDEX:
            trees.leaf_rows[position] = child
        else:
            for grandchild in range(trees.offsets[child_tree], trees.offsets[child_tree + 1]):
                trees.parent_row[grandchild] = child
        position = frontier.end[position]
        child += 1
    trees.offsets[tree_index + 1] = child
    if marked_head != NO_INDEX:
        frontier.head[start] = marked_head
    elif frontier.end[start] == start + 1 and trees.start[child - 1] == end - 1:
        frontier.head[start] = end - 1
    trees.tree_heads[tree_index] = frontier.head[start]
    frontier.end[start] = end
    frontier.tree_index[start] = tree_index


@dataclass(frozen=True)
class PreorderingInput:
    """Source text with its parse trees, if any. Words, tags and labels are uint32 hashes from `hash_names`.

    Attributes:
        text: The tokens.
        word_hashes: [vocabulary], the hash of each word, indexed by the ids of `text`.
        suffix_hashes: [vocabulary], the hash of each word's last three characters.
        tags: [tokens], the hash of each token's part-of-speech tag, or 0 in a sentence without a tree.
        spans: [constituents, (start, end, label)], which is empty for text without trees.
        span_offsets: [sentences + 1], the row of each sentence's first constituent.
        has_trees: Whether the text was parsed.
        has_heads: Whether the trees are converted dependency trees, and so mark the head of each constituent.
    """

    text: Corpus
    word_hashes: np.ndarray
    suffix_hashes: np.ndarray
    tags: np.ndarray
    spans: np.ndarray
    span_offsets: np.ndarray
    has_trees: bool
    has_heads: bool = False

    @classmethod
    def from_corpus(cls, text: Corpus, tree_batches: Iterable[TreeBatch] | None) -> PreorderingInput:
        """Hash a text and its trees.

        Args:
            text: The source sentences.
            tree_batches: One tree over the tokens of each sentence, which is empty if the parse failed. None if the
                text is not parsed.

        Returns:
            The input, with `has_heads` unset.
        """
        tags = np.zeros(len(text.ids), np.uint32)
        spans = [np.empty((0, 3), np.uint32)]
        span_counts = np.zeros(len(text), np.int64)
        first_sentence = 0
        for batch in tree_batches or ():
            sentences = slice(first_sentence, first_sentence + len(batch))
            is_parsed = np.repeat(batch.lengths > 0, text[sentences].lengths)
            tags[text.offsets[sentences.start] : text.offsets[sentences.stop]][is_parsed] = _hash_labels(batch.tag_text)
            spans.append(np.column_stack([batch.spans.astype(np.uint32), _hash_labels(batch.label_text)]))
            span_counts[sentences] = np.diff(batch.span_offsets)
            first_sentence = sentences.stop
        return cls(
            text=text,
            word_hashes=hash_names(text.words),
            suffix_hashes=hash_names(word[-_SUFFIX_LENGTH:] for word in text.words),
            tags=tags,
            spans=np.vstack(spans),
            span_offsets=compute_offsets(span_counts),
            has_trees=tree_batches is not None,
        )

    @property
    def token_count(self) -> int:
        """The number of tokens in all sentences."""
        return len(self.text.ids)

    @property
    def shards(self) -> list[slice]:
        """Consecutive ranges of sentences, each small enough that its features fit in memory."""
        return make_slices(len(self.text), _SENTENCES_PER_SHARD)

    def __getitem__(self, sentences: slice) -> PreorderingInput:
        """Return the range `sentences` with its trees."""
        tags, _ = slice_rows(self.tags, self.text.offsets, sentences)
        spans, span_offsets = slice_rows(self.spans, self.span_offsets, sentences)
        return replace(self, text=self.text[sentences], tags=tags, spans=spans, span_offsets=span_offsets)

    def build_local_trees(self) -> LocalTrees:
        """Return the local trees of all sentences."""
        return extract_local_trees(self.text.offsets, self.tags, self.spans, self.span_offsets, self.has_heads)


def _hash_labels(labels: bytes) -> np.ndarray:
    """Return the hash of each of `labels`, which are each terminated by a space."""
    ids, distinct_labels = StringArray.from_lines(labels.replace(b" ", b"\n")).factorize()
    return hash_names(distinct_labels)[ids]


def append_sentinel(values: np.ndarray) -> np.ndarray:
    """Return `values` followed by a zero, which `NO_INDEX` selects."""
    return np.append(values, np.zeros(1, values.dtype))


def get_neighbor_indices(group_ids: np.ndarray, indices: np.ndarray, offset: int) -> np.ndarray:
    """Shift indices without leaving their group.

    >>> get_neighbor_indices(np.array([0, 0, 1]), np.arange(3), offset=1).tolist()
    [1, -1, -1]

    Args:
        group_ids: The sentence of each token, or the local tree of each child.
        indices: Indices into `group_ids`.
        offset: The shift, which is negative for left neighbors.

    Returns:
        ``indices + offset``, with `NO_INDEX` wherever that lies in another group or out of bounds.
    """
    neighbors = indices + offset
    is_in_group = (
        (neighbors >= 0) & (neighbors < len(group_ids)) & (group_ids.take(neighbors, mode="clip") == group_ids[indices])
    )
    return np.where(is_in_group, neighbors, NO_INDEX)
