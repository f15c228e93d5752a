"""Subtree alignment of a corpus: statistical if both sides are parsed, and by projection if only one is.

`align_subtrees` implements Tinsley, Zhechev, Hearne and Way (2007) with the default rules of the Dublin aligner
("score2, skip2, span1"). It scores each pair of a source node and a target node by how well the words inside the two
nodes, and those outside, translate each other in both directions. It then selects pairs greedily so that they preserve
dominance in both trees. A sentence pair takes O(n²) time where the original takes O(n⁴). The kernels are in
`treephrase.treebank.node_alignment`.

>>> from moses_integration.alignment.lexicon import Lexicon
>>> from parser.trees.bracket_reader import read_tree_batch
>>> source = read_tree_batch(b"(S (NP (J new) (N laws)) (V pass))")
>>> target = read_tree_batch(b"(S (V pasan) (N (N leyes) (J nuevas)))")
>>> corpora = [Corpus.from_sentences([trees.get_words()]) for trees in (source, target)]
>>> alignment = WordAlignment.from_points(np.zeros(3, np.int64), np.array([(0, 2), (1, 1), (2, 0)]), 1)
>>> lexicon = Lexicon.estimate(*corpora, alignment).build_table(*corpora)
>>> for source_start, source_end, target_start, target_end in align_subtrees(corpora, (source, target), lexicon).spans:
...     print(*source.get_words()[source_start:source_end], "=", *target.get_words()[target_start:target_end])
new laws pass = pasan leyes nuevas
new laws = leyes nuevas
new = nuevas
laws = leyes
pass = pasan

`project_nodes` instead maps the nodes of the parsed side to spans of the other side through the word alignment.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.lexicon import LexiconTable
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.runtime.jit import jitable, kernel
from moses_integration.runtime.ragged import compute_offsets, compute_row_indexes
from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import TreeBatch
from parser.trees.tree import ROOT, Tree
from treephrase.defaults import Side
from treephrase.treebank.node_alignment import END, START, UNALIGNED, score_hypotheses, select_node_pairs

_PLACEHOLDER_LABEL = "X"
_PLACEHOLDER_TAG = "XX"


class _ParsedSide(NamedTuple):
    """One side of a parsed corpus, as arrays for the kernels.

    Attributes:
        word_ids: int32 [words].
        word_offsets: int64 [sentences + 1], the start of each sentence in `word_ids`.
        spans: int32 [constituents, (start, end)], in pre-order.
        span_offsets: int64 [sentences + 1], the start of each sentence in `spans`.
    """

    word_ids: np.ndarray
    word_offsets: np.ndarray
    spans: np.ndarray
    span_offsets: np.ndarray


def align_subtrees(
    corpora: Sequence[Corpus], tree_batches: Sequence[TreeBatch], lexicon: LexiconTable
) -> PhraseInstances:
    """Align the nodes of tree pairs.

    Args:
        corpora: The source and the target sentences.
        tree_batches: The source and the target trees. A pair with an empty tree stays unaligned.
        lexicon: The lexical translation probabilities for the word ids of `corpora`.

    Returns:
        The spans of the aligned nodes, sorted.
    """
    source, target = (
        _ParsedSide(corpus.ids, corpus.offsets, trees.spans, trees.span_offsets)
        for corpus, trees in zip(corpora, tree_batches, strict=True)
    )
    parsed_indexes = np.flatnonzero((tree_batches[Side.SOURCE].lengths > 0) & (tree_batches[Side.TARGET].lengths > 0))
    capacity = 2 * int(corpora[Side.SOURCE].lengths[parsed_indexes].sum())  # n words have fewer than 2n distinct spans
    node_pairs = PhraseInstances.empty(capacity)
    pair_count = _align_sentences(source, target, lexicon, parsed_indexes, node_pairs.sentences, node_pairs.spans)
    return node_pairs[:pair_count].sort_unique()


@kernel
def _align_sentences(
    source: _ParsedSide,
    target: _ParsedSide,
    lexicon: LexiconTable,
    parsed_indexes: np.ndarray,
    sentences: np.ndarray,
    spans: np.ndarray,
) -> int:
    """Align the tree pairs `parsed_indexes`. Fill `sentences` and `spans` of a `PhraseInstances`; return its length."""
    pair_count = 0
    for sentence in parsed_indexes:
        source_words, source_nodes = _get_words_and_nodes(source, sentence)
        target_words, target_nodes = _get_words_and_nodes(target, sentence)
        scores = score_hypotheses(source_words, target_words, source_nodes, target_nodes, lexicon)
        for s, t in enumerate(select_node_pairs(scores, source_nodes, target_nodes)):
            if t != UNALIGNED:
                sentences[pair_count] = sentence
                spans[pair_count, 0] = source_nodes[s, START]
                spans[pair_count, 1] = source_nodes[s, END]
                spans[pair_count, 2] = target_nodes[t, START]
                spans[pair_count, 3] = target_nodes[t, END]
                pair_count += 1
    return pair_count


@jitable
def _get_words_and_nodes(side: _ParsedSide, sentence: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a sentence's word ids, and its distinct spans with the single words first, int64 [nodes, (start, end)]."""
    words = side.word_ids[side.word_offsets[sentence] : side.word_offsets[sentence + 1]]
    nodes = np.empty((2 * len(words), 2), np.int64)
    for position in range(len(words)):
        nodes[position, START] = position
        nodes[position, END] = position + 1
    n_nodes = len(words)
    for row in range(side.span_offsets[sentence], side.span_offsets[sentence + 1]):
        start = side.spans[row, START]
        end = side.spans[row, END]
        is_duplicate = start == nodes[n_nodes - 1, START] and end == nodes[n_nodes - 1, END]  # in a unary chain
        if end - start > 1 and not is_duplicate:
            nodes[n_nodes, START] = start
            nodes[n_nodes, END] = end
            n_nodes += 1
    return words, nodes[:n_nodes]


def project_nodes(trees: TreeBatch, alignment: WordAlignment, side: Side) -> PhraseInstances:
    """Align each node of one side with the smallest span of the other side that covers its words' alignment points.

    A node stays unaligned if it has no such points, or if that span is also aligned with a word outside the node. Here
    "pass" is aligned between the words of the noun phrase, which therefore has no projection:

    >>> from parser.trees.bracket_reader import read_tree_batch
    >>> trees = read_tree_batch(b"(S (NP (J new) (N laws)) (V pass))")
    >>> alignment = WordAlignment.from_points(np.zeros(3, np.int64), np.array([(0, 0), (1, 2), (2, 1)]), 1)
    >>> project_nodes(trees, alignment, side=Side.SOURCE).spans.tolist()
    [[0, 3, 0, 3], [0, 1, 0, 1], [1, 2, 2, 3], [2, 3, 1, 2]]

    Args:
        trees: The trees of the parsed side.
        alignment: The word alignment of the same sentence pairs.
        side: The parsed side.

    Returns:
        The aligned spans, sorted.
    """
    word_sentences = compute_row_indexes(trees.word_offsets)
    word_positions = np.arange(len(word_sentences)) - trees.word_offsets[word_sentences]
    sentences = np.append(word_sentences, compute_row_indexes(trees.span_offsets)).astype(np.int32)
    spans = np.vstack([np.column_stack([word_positions, word_positions + 1]), trees.spans])
    projected = _project_spans(sentences, spans, alignment.points, alignment.offsets, int(side))
    span_pairs = np.hstack(
        [projected, spans] if side == Side.TARGET else [spans, projected], dtype=np.int16, casting="unsafe"
    )
    has_projection = projected[:, END] > 0
    return PhraseInstances(sentences, np.ascontiguousarray(span_pairs))[has_projection].sort_unique()


def format_projected_trees(corpus: Corpus, node_pairs: PhraseInstances, side: Side) -> list[str]:
    """Build trees for an unparsed side, with its projected spans as constituents.

    Args:
        corpus: The sentences of the unparsed side.
        node_pairs: The result of `project_nodes`.
        side: The unparsed side.

    Returns:
        A bracketed tree for each sentence.
    """
    offsets = compute_offsets(np.bincount(node_pairs.sentences, minlength=len(corpus))).tolist()
    spans = node_pairs.spans[:, 2 * side : 2 * side + 2].tolist()
    trees = []
    for index, words in enumerate(corpus):
        phrase_spans = {(start, end) for start, end in spans[offsets[index] : offsets[index + 1]] if end - start > 1}
        top_down_spans = sorted(phrase_spans, key=lambda span: (span[START], -span[END]))
        trees.append(format_flat_tree(words, [(_PLACEHOLDER_LABEL, start, end) for start, end in top_down_spans]))
    return trees


def format_flat_tree(words: list[str], nodes: Sequence[tuple[str, int, int]] = ()) -> str:
    """Return a bracketed tree with placeholder tags for an unparsed sentence.

    Args:
        words: The leaves.
        nodes: The (label, start, end) of any constituents below the root, in pre-order.
    """
    return str(Tree(words, [_PLACEHOLDER_TAG] * len(words), [(ROOT, 0, len(words)), *nodes]))


@kernel
def _project_spans(
    sentences: np.ndarray, spans: np.ndarray, points: np.ndarray, offsets: np.ndarray, side: int
) -> np.ndarray:
    """Return the other side's span for each of `spans`, or (0, 0) if it has none: int64 [spans, (start, end)]."""
    projected = np.zeros((len(spans), 2), np.int64)
    for node in range(len(spans)):
        rows = range(offsets[sentences[node]], offsets[sentences[node] + 1])
        start = MAX_ALIGNED_TOKENS
        end = 0
        node_point_count = 0
        for k in rows:
            if spans[node, 0] <= points[k, side] < spans[node, 1]:
                start = min(start, points[k, 1 - side])
                end = max(end, points[k, 1 - side] + 1)
                node_point_count += 1
        projection_point_count = 0
        for k in rows:
            projection_point_count += start <= points[k, 1 - side] < end
        if node_point_count and projection_point_count == node_point_count:
            projected[node, 0] = start
            projected[node, 1] = end
    return projected
