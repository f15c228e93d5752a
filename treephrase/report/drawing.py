"""SVG drawings of an aligned tree pair, after Figures 1 and 2 of Tinsley, Hearne and Way (2009).

A drawing has two panels: the two trees with their subtree alignment, and optionally the word alignment matrix with the
list of phrase pairs. This module computes the layout, in pixels, and ``templates/pair.svg`` renders it.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import combining, east_asian_width

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from moses_integration.alignment.word_alignment import WordAlignment
from moses_integration.phrase_table.extraction import extract_phrases
from moses_integration.runtime.io import StrPath, iter_lines
from moses_integration.text.corpus import Corpus
from parser.trees.tree import Tree
from treephrase.defaults import Side
from treephrase.errors import ValidationError
from treephrase.io.atomic import validate_outputs_are_not_inputs, write_lines
from treephrase.report.comparison import render_template
from treephrase.systems import Recipe
from treephrase.treebank.tree_pairs import AlignedTreePair, SpanPair, find_pairs, read_pair

_CHARACTER_WIDTH = 7.4
_LEVEL_HEIGHT = 34  # between a node and its children
_SENTENCE_DISTANCE = 64  # between the source words and the target words
_CELL_SIZE = 20  # in the word alignment matrix
_LINE_HEIGHT = 19
_MARGIN = 16
_MAX_LISTED_PHRASE_PAIRS = 200
_UNSUPPORTED_SUFFIXES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".pdf", ".eps", ".ps"}


class _PositionedLabel(NamedTuple):
    """A word or a node's label, with the coordinates of its centre."""

    text: str
    x: float
    y: float


def show(
    treebank: StrPath,
    output: StrPath,
    *,
    pair: int | None = None,
    find: str | None = None,
    links: StrPath | None = None,
) -> None:
    """Draw one tree pair of a parallel treebank as SVG. Without `pair` and `find`, it is the first pair.

    Args:
        treebank: The treebank file.
        output: The SVG file to write.
        pair: The number of the pair, counted from 1.
        find: A word or phrase. The first pair that contains it is drawn.
        links: The word alignment file from which phrase pairs are extracted. The default is the treebank's
            alignment of single words.

    Raises:
        ValidationError: `output` has the suffix of another image format, both `pair` and `find` are given, or the
            treebank has no such pair.
    """
    validate_outputs_are_not_inputs([treebank, links], [output])
    if (suffix := Path(output).suffix.lower()) in _UNSUPPORTED_SUFFIXES:
        raise ValidationError(
            f"`output` must be an SVG file, got {suffix[1:].upper()}; name it {Path(output).with_suffix('.svg')}"
        )
    if pair is not None and find is not None:
        raise ValidationError("`pair` and `find` cannot be combined")
    tree_pair = read_pair(treebank, 1 if pair is None else pair) if find is None else next(find_pairs(treebank, find))
    lengths = [[len(tree.words)] for tree in tree_pair.trees]
    alignment = read_alignment_slice(links, tree_pair.number - 1, lengths) if links else None
    write_lines(output, [draw_tree_pair(tree_pair, alignment)])


def read_alignment_slice(path: StrPath, first_index: int, lengths: ArrayLike) -> WordAlignment:
    """Read the word alignment of consecutive sentence pairs.

    Args:
        path: The word alignment file of the whole corpus.
        first_index: The index of the first sentence pair to return, counted from 0.
        lengths: The sentence lengths of the pairs to return, [side, pairs]. A failed parse has the length 0.

    Returns:
        The alignment of those pairs. A pair with a failed parse has no alignment points.

    Raises:
        ValidationError: The file is malformed or too short, or an alignment point lies outside its sentences.
    """
    lengths = np.asarray(lengths)
    indexes = slice(first_index, first_index + lengths.shape[1])
    all_lengths = np.full((2, max(indexes.stop, sum(1 for _ in iter_lines(path)))), -1)  # -1 skips a line
    all_lengths[:, indexes] = np.where(lengths, lengths, -1)
    return WordAlignment.read(path, *all_lengths, allow_empty=True)[indexes]


def draw_tree_pair(pair: AlignedTreePair, alignment: WordAlignment | None = None, with_phrases: bool = True) -> Markup:
    """Draw an aligned tree pair.

    Args:
        pair: The tree pair.
        alignment: Its word alignment, as a corpus of one sentence pair. The default is the node pairs of `pair` that
            have one word on each side.
        with_phrases: Whether to add the word alignment matrix and the list of phrase pairs.

    Returns:
        An ``svg`` element.
    """
    trees = _lay_out_tree_panel(pair)
    if alignment is None:
        points = np.array([spans[::2] for spans in pair.node_pairs if _is_word_pair(spans)], np.int64).reshape(-1, 2)
        alignment = WordAlignment.from_points(np.zeros(len(points), np.int64), points, 1)
    phrases = _lay_out_phrase_panel(pair, alignment) if with_phrases else None
    panels = [trees, *filter(None, [phrases])]
    width = max(panel["width"] for panel in panels)
    height = sum(panel["height"] for panel in panels)
    sizes = {"width": round(width + 2 * _MARGIN), "height": round(height + 2 * _MARGIN)}
    return render_template(
        "pair.svg",
        trees=trees,
        phrases=phrases,
        margin=_MARGIN,
        cell_size=_CELL_SIZE,
        line_height=_LINE_HEIGHT,
        **sizes,
    )


def _estimate_text_width(text: str) -> float:
    return _CHARACTER_WIDTH * sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)


def _is_word_pair(spans: SpanPair) -> bool:
    return spans[1] - spans[0] == spans[3] - spans[2] == 1


def _compute_column_widths(tree: Tree) -> list[float]:
    """Return for each word the width that fits it, its tag, and the labels of the nodes that span only it."""
    widths = [
        max(_estimate_text_width(word), _estimate_text_width(tag))
        for word, tag in zip(tree.words, tree.tags, strict=True)
    ]
    for label, start, end in tree.spans:
        if end - start == 1:
            widths[start] = max(widths[start], _estimate_text_width(label))
    return [width + 22 for width in widths]


def _lay_out_tree_panel(pair: AlignedTreePair) -> dict[str, Any]:
    """Lay out the source tree above the target tree, which is inverted so that the two sentences are adjacent."""
    column_widths = list(map(_compute_column_widths, pair.trees))
    width = max(1, *map(sum, column_widths))
    words = []
    nodes = []
    edges = []
    highest_nodes: list[dict[tuple[int, ...], _PositionedLabel]] = [{}, {}]  # by side and span
    for side, (tree, widths) in enumerate(zip(pair.trees, column_widths, strict=True)):
        word_xs = [
            round((right - column_width / 2) * width / sum(widths))
            for right, column_width in zip(accumulate(widths), widths, strict=True)
        ]
        word_y = _SENTENCE_DISTANCE if side == Side.TARGET else 0
        y_step = _LEVEL_HEIGHT if side == Side.TARGET else -_LEVEL_HEIGHT
        words.append([_PositionedLabel(word, x, word_y) for word, x in zip(tree.words, word_xs, strict=True)])
        for span, node, children in _lay_out_nodes(tree, word_xs, word_y + y_step * 0.55, y_step):
            nodes.append(node)
            # An edge bends at the next level and then runs vertically, so that it crosses no other edge.
            edges += [
                (node.x, node.y - y_step / 4, child.x, node.y - y_step * 3 / 4, child.y + y_step / 4)
                for child in children
            ]
            highest_nodes[side][span] = node
    source_words, target_words = words
    source_nodes, target_nodes = highest_nodes
    phrasal_pairs = [
        spans
        for spans in pair.node_pairs
        if not _is_word_pair(spans) and spans[:2] in source_nodes and spans[2:] in target_nodes
    ]
    node_ys = [node.y for node in nodes] or [0]
    return {
        "width": width + 20,
        "height": max(node_ys) - min(node_ys) + 2 * _LINE_HEIGHT,
        "y_offset": _LINE_HEIGHT / 2 - min(node_ys),
        "words": source_words + target_words,
        "nodes": nodes,
        "edges": edges,
        "word_pairs": [
            (source_words[spans[0]], target_words[spans[2]]) for spans in pair.node_pairs if _is_word_pair(spans)
        ],
        "phrasal_pairs": [
            [(node, _estimate_text_width(node.text) / 2) for node in (source_nodes[spans[:2]], target_nodes[spans[2:]])]
            for spans in phrasal_pairs
        ],
    }


def _lay_out_nodes(
    tree: Tree, word_xs: Sequence[float], tag_y: float, y_step: float
) -> Iterator[tuple[tuple[int, int], _PositionedLabel, list[_PositionedLabel]]]:
    """Yield (span, node, children) for each node of `tree`, bottom-up. `y_step` leads from a child to its parent."""
    # The nodes that have no parent yet, by start position, each with its end position.
    roots = {
        index: (index + 1, _PositionedLabel(tag, x, tag_y))
        for index, (tag, x) in enumerate(zip(tree.tags, word_xs, strict=True))
    }
    yield from (((index, index + 1), node, []) for index, (_, node) in roots.items())
    for label, start, end in reversed(tree.spans):
        children = []
        position = start
        while position < end:
            position, child = roots.pop(position)
            children.append(child)
        highest_child_y = max((child.y for child in children), key=lambda y: y * y_step)
        roots[start] = end, _PositionedLabel(label, (children[0].x + children[-1].x) / 2, highest_child_y + y_step)
        yield (start, end), roots[start][1], children


def _lay_out_phrase_panel(pair: AlignedTreePair, alignment: WordAlignment) -> dict[str, Any]:
    """Lay out the word alignment matrix, and beside it the phrase pairs with their provenance."""
    source, target = (list(tree.words) for tree in pair.trees)
    instances = extract_phrases(
        Corpus.from_sentences([source]), Corpus.from_sentences([target]), alignment, Recipe.max_length
    )
    extracted = set(map(tuple, instances.spans.tolist()))
    node_pairs = set(pair.node_pairs)
    span_pairs = sorted(extracted | node_pairs, key=lambda spans: (spans not in node_pairs, spans in extracted, spans))
    rows = [
        (
            "moses" if spans not in node_pairs else "both" if spans in extracted else "treebank",
            " ".join(source[spans[0] : spans[1]]),
            " ".join(target[spans[2] : spans[3]]),
        )
        for spans in span_pairs[:_MAX_LISTED_PHRASE_PAIRS]
    ]
    matrix_x, matrix_y = (round(max(map(_estimate_text_width, words), default=0)) + 10 for words in (source, target))
    list_x = matrix_x + _CELL_SIZE * len(target) + 40
    return {
        "width": list_x + 80 + max([300, *(_estimate_text_width(f"{f}  →  {e}") for _, f, e in rows)]),
        "height": 50 + max(matrix_y + _CELL_SIZE * len(source), _LINE_HEIGHT * (len(rows) + 2)),
        "matrix_x": matrix_x,
        "matrix_y": matrix_y,
        "list_x": list_x,
        "source": source,
        "target": target,
        "points": alignment.points.tolist(),
        "phrasal_pairs": [spans for spans in pair.node_pairs if not _is_word_pair(spans)],
        "rows": rows,
        "omitted_count": len(span_pairs) - len(rows),
    }
