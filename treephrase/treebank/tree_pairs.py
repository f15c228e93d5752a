"""Access to single tree pairs of a treebank, by number or by phrase, and to the labels of its aligned nodes."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import regex

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.runtime.io import StrPath
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.runtime.string_array import StringArray
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import WordIds
from moses_integration.text.escapes import unescape
from moses_integration.text.normalizer import UNSPACED_SCRIPTS
from parser.trees.bracket_reader import TreeBatch
from parser.trees.tree import ROOT_LABELS, Tree, strip_function_tags
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.treebank.compatibility import extract_leaves, normalize_token
from treephrase.treebank.formats import ParallelTreebank, TreebankBlock, iter_treebank

SpanPair = tuple[int, ...]
"""(source start, source end, target start, target end), with exclusive ends."""

# A word of a script with spaces, or any other single character.
_QUERY_TOKEN = regex.compile(rf"(?P<word>[\w--[{UNSPACED_SCRIPTS}]]+)|\S", regex.VERSION1)


@dataclass(frozen=True)
class AlignedTreePair:
    """One tree pair of a treebank.

    Attributes:
        number: Its number in the treebank, counted from 1.
        trees: The source tree and the target tree.
        node_pairs: The spans of the aligned nodes.
    """

    number: int
    trees: list[Tree]
    node_pairs: list[SpanPair]


def iter_block_pairs(block: TreebankBlock, indexes: Iterable[int]) -> Iterator[AlignedTreePair]:
    """Yield the tree pairs of `block` at `indexes`, which count from the block's start, in the order of the file."""
    selected = set(indexes)
    tree_pairs = islice(zip(*block.tree_batches, strict=True), max(selected, default=-1) + 1)
    offsets = compute_offsets(
        np.bincount(block.node_pairs.sentences - block.first_index, minlength=len(block.line_numbers))
    )
    for index, trees in enumerate(tree_pairs):
        if index in selected:
            span_pairs = block.node_pairs.spans[offsets[index] : offsets[index + 1]].tolist()
            yield AlignedTreePair(block.first_index + index + 1, list(trees), list(map(tuple, span_pairs)))


def read_pair(path: StrPath, pair_number: int) -> AlignedTreePair:
    """Read one tree pair.

    Args:
        path: The treebank file.
        pair_number: The number of the pair, counted from 1.

    Raises:
        ValidationError: `pair_number` is out of range.
    """
    pair_count = 0
    for block in iter_treebank(path):
        if (pair_count := block.first_index + len(block.line_numbers)) >= pair_number > 0:
            return next(iter_block_pairs(block, [pair_number - 1 - block.first_index]))
    raise ValidationError(f"`pair` must be between 1 and {pair_count:,} for {path}, got {pair_number}")


def read_pairs(path: StrPath, phrase: str | None = None) -> Iterator[AlignedTreePair]:
    """Read tree pairs lazily.

    Args:
        path: The treebank file.
        phrase: A word or phrase that a pair must contain on either side, or None for all pairs.

    Yields:
        The tree pairs.

    Raises:
        ValidationError: `phrase` is blank.
    """
    pattern = None if phrase is None else _compile_phrase_pattern(phrase)
    for block in iter_treebank(path):
        indexes = _find_matching_indexes(pattern, block) if pattern else range(len(block.line_numbers))
        yield from iter_block_pairs(block, indexes)


def find_pairs(path: StrPath, phrase: str) -> Iterator[AlignedTreePair]:
    """Search a treebank for a word or phrase.

    Args:
        path: The treebank file.
        phrase: The word or phrase.

    Returns:
        An iterator over the tree pairs that contain `phrase` on either side.

    Raises:
        ValidationError: `phrase` is blank, or no pair contains it.
    """
    pairs = read_pairs(path, phrase)
    if (first_pair := next(pairs, None)) is None:
        raise ValidationError(f"no tree pair in {path} contains {phrase!r}")
    return chain([first_pair], pairs)


def _find_matching_indexes(pattern: regex.Pattern, block: TreebankBlock) -> Iterator[int]:
    """Yield the index of each tree pair in `block`, once for each side that matches `pattern`."""
    for trees in block.tree_batches:
        lines = extract_leaves(trees).map_words(normalize_token).format_lines(escaped=False).to_strings()
        yield from (index for index, line in enumerate(lines) if pattern.search(unescape(line)))


def _compile_phrase_pattern(phrase: str) -> regex.Pattern:
    """Return a pattern that matches `phrase` as whole words in normalised text, however punctuation was tokenised.

    >>> pattern = _compile_phrase_pattern("L’Europe")
    >>> [bool(pattern.search(text)) for text in ("de l' europe", "l ' europe", "l' européen")]
    [True, True, False]
    """
    tokens = list(_QUERY_TOKEN.finditer(" ".join(map(normalize_token, phrase.split()))))
    if not tokens:
        raise ValidationError(f"`find` must contain a word or a phrase, got {phrase!r}")
    return regex.compile(" ?".join(rf"\b{token[0]}\b" if token["word"] else regex.escape(token[0]) for token in tokens))


@dataclass(frozen=True)
class NodePairLabels:
    """The labels of a treebank's aligned nodes.

    Attributes:
        names: The labels by id, without function tags. A span that is no constituent has the empty label, with id 0.
        ids: int32 [node pairs, side], the label id of each node.
        is_selected: bool [node pairs], whether the pair passes the label filter.
    """

    names: list[str]
    ids: np.ndarray
    is_selected: np.ndarray


def read_labeled_treebank(path: StrPath, label_filter: Collection[str]) -> tuple[ParallelTreebank, NodePairLabels]:
    """Read a treebank, and the labels of its aligned nodes.

    If several nodes have the same span, the label is one in `label_filter`, or else that of the highest node below the
    root.

    Args:
        path: The treebank file.
        label_filter: A node pair is selected if either node has one of these labels. If empty, all are selected.

    Returns:
        The treebank and the labels.

    Raises:
        ValidationError: A label of `label_filter` does not occur in the treebank.
    """
    label_vocabulary = WordIds()
    label_vocabulary.encode([""])
    blocks = []
    block_label_ids = []
    for block in iter_treebank(path):
        blocks.append(ParallelTreebank.from_block(block))
        block_label_ids.append(
            np.column_stack([_find_label_ids(block, side, label_vocabulary, label_filter) for side in Side])
        )
    for label in label_filter:
        validate_choice("labels", label, sorted(filter(None, label_vocabulary)))
    label_ids = np.vstack(block_label_ids)
    is_selected = np.array([name in label_filter or not label_filter for name in label_vocabulary])[label_ids].any(
        axis=1
    )
    return ParallelTreebank.concatenate(blocks), NodePairLabels(list(label_vocabulary), label_ids, is_selected)


def _find_label_ids(
    block: TreebankBlock, side: Side, label_vocabulary: WordIds, label_filter: Collection[str]
) -> np.ndarray:
    """Return the label id of each aligned node on `side`, int32 [node pairs]. Adds new labels to `label_vocabulary`."""
    trees = block.tree_batches[side]
    raw_labels = StringArray.from_lines((trees.label_text + trees.tag_text).replace(b" ", b"\n"))
    label_ids = label_vocabulary.encode_tokens(raw_labels, lambda label: _select_chain_label(label, label_filter))
    ranks = np.array(
        [0 if name in label_filter else 2 if name in ROOT_LABELS else 1 for name in label_vocabulary], np.int64
    )
    node_keys = _compute_node_keys(trees)
    order = np.lexsort((ranks[label_ids], node_keys))  # stable, so the higher of two equally ranked nodes is first
    # A sentinel with the empty label keeps the results of the binary search in range.
    node_keys = np.append(node_keys[order], np.iinfo(np.int64).max)
    label_ids = np.append(label_ids[order], 0)
    aligned_keys = _compute_aligned_span_keys(block.node_pairs, side, trees.word_offsets, block.first_index)
    positions = np.searchsorted(node_keys, aligned_keys)
    return np.where(node_keys[positions] == aligned_keys, label_ids[positions], 0).astype(np.int32)


def _select_chain_label(label: str, label_filter: Collection[str]) -> str:
    """Select one label of a unary chain, which the Dublin aligner collapses to a single node such as ``NP::NN-7``."""
    chain_labels = map(strip_function_tags, label.split("::"))
    return min(chain_labels, key=lambda name: (name not in label_filter, name in ROOT_LABELS))


def _pack_span_keys(start_offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return a unique int64 key for each span, from its token offset in the block and its length."""
    return start_offsets.astype(np.int64) * (MAX_ALIGNED_TOKENS + 1) + lengths


def _compute_node_keys(trees: TreeBatch) -> np.ndarray:
    """Return the span keys of all constituents, followed by those of all words."""
    starts, ends = trees.spans.T
    constituent_keys = _pack_span_keys(
        trees.word_offsets[compute_row_indexes(trees.span_offsets)] + starts, ends - starts
    )
    token_offsets = np.arange(trees.word_offsets[-1])
    return np.append(constituent_keys, _pack_span_keys(token_offsets, np.ones_like(token_offsets)))


def _compute_aligned_span_keys(
    node_pairs: PhraseInstances, side: Side, word_offsets: np.ndarray, first_index: int
) -> np.ndarray:
    return _pack_span_keys(
        word_offsets[node_pairs.sentences - first_index] + node_pairs.spans[:, 2 * side], node_pairs.get_lengths(side)
    )
