"""The public view of a parallel treebank: pairs of nltk trees, which a notebook displays as SVG."""

from collections.abc import Iterator
from typing import NamedTuple

import nltk  # type: ignore[import-untyped]

from moses_integration.runtime.io import StrPath
from parser.trees.tree import ROOT_LABELS, Tree
from treephrase.parsing.parse import build_nltk_nodes
from treephrase.report.drawing import draw_tree_pair
from treephrase.treebank.tree_pairs import AlignedTreePair, read_pairs

Span = tuple[int, int]
"""The position of a node's first leaf, and the position after its last leaf."""


class NodeLink(NamedTuple):
    """One pair of aligned nodes.

    Attributes:
        source: The source node, a subtree of `TreePair.source`.
        target: The target node, a subtree of `TreePair.target`.
        source_span: The span of the source node.
        target_span: The span of the target node.
    """

    source: nltk.Tree
    target: nltk.Tree
    source_span: Span
    target_span: Span


class TreePair:
    """Two parse trees and their subtree alignment.

    Args:
        pair: The pair as it was read from the treebank.

    Attributes:
        number: The pair's number in the treebank, counted from 1 as by ``show --pair``.
        source: The source tree.
        target: The target tree.
        links: The aligned node pairs, in pre-order of their source nodes.
    """

    def __init__(self, pair: AlignedTreePair) -> None:
        self._pair = pair
        source, target = map(_NodeIndex, pair.trees)
        self.number = pair.number
        self.source = source.root
        self.target = target.root
        span_pairs = [((spans[0], spans[1]), (spans[2], spans[3])) for spans in pair.node_pairs]
        self.links = [
            NodeLink(source.get_node(source_span), target.get_node(target_span), source_span, target_span)
            for source_span, target_span in span_pairs
        ]

    def __repr__(self) -> str:
        """Return the pair's number, its sentences and the number of aligned node pairs."""
        source, target = (" ".join(tree.words) for tree in self._pair.trees)
        return f"<TreePair {self.number}: {source!r}, {target!r}, {len(self.links)} links>"

    def _repr_svg_(self) -> str:
        return str(draw_tree_pair(self._pair, with_phrases=False))


class _NodeIndex:
    """The nltk nodes of one tree, by span."""

    def __init__(self, tree: Tree) -> None:
        self._nodes_by_span = build_nltk_nodes(tree)
        self.root = self._nodes_by_span[0, len(tree.words)][0]

    def get_node(self, span: Span) -> nltk.Tree:
        """Return the highest node with `span` below the root, or a new unlabelled node if `span` is no constituent."""
        if unary_chain := self._nodes_by_span.get(span):
            return next((node for node in unary_chain if node.label() not in ROOT_LABELS), unary_chain[0])
        return nltk.Tree("", [self._nodes_by_span[position, position + 1][-1] for position in range(*span)])


def read_treebank(path: StrPath, *, find: str | None = None) -> Iterator[TreePair]:
    """Iterate over the pairs of a parallel treebank, in bounded memory.

    Args:
        path: The treebank file.
        find: A word or phrase. Only the pairs that contain it on either side are returned.

    Returns:
        An iterator over the tree pairs.

    Raises:
        ValueError: During iteration, if the file is malformed or `find` is blank.
    """
    return map(TreePair, read_pairs(path, find))
