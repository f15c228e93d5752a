"""The constituents of a batch of trees as arrays, and a numba kernel that formats them in bracketed notation."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from parser.common.jit import kernel
from parser.trees.tree import ROOT, Span, UnaryChain, escape_brackets, sort_spans_top_down

_CLOSE, _SPACE, _NEWLINE = b") \n"
_NO_NODE = -1


class Constituents(NamedTuple):
    """The nodes of a batch of trees, children before their parents, and without ``ROOT``.

    Attributes:
        nodes: int32 [trees, max nodes, 3], each node's unary chain ID, start and exclusive end.
        counts: [trees]. Tree k has the first ``counts[k]`` rows of ``nodes[k]``.
    """

    nodes: np.ndarray
    counts: np.ndarray

    def get_spans(self, tree_index: int, word_count: int, chains: Sequence[UnaryChain]) -> list[Span]:
        """Return the `Tree.spans` of the tree `tree_index`, which has `word_count` words. Chain IDs index `chains`."""
        nodes = self.nodes[tree_index, : self.counts[tree_index]].tolist()
        return sort_spans_top_down(
            [(label, start, end) for chain_id, start, end in nodes for label in reversed(chains[chain_id])], word_count
        )


@kernel
def allocate_constituents(tree_count: int, max_nodes: int) -> Constituents:
    """Return `tree_count` empty trees, each with the capacity `max_nodes`."""
    return Constituents(np.empty((tree_count, max_nodes, 3), np.int32), np.zeros(tree_count, np.int64))


@njit(inline="always")
def add_node(constituents: Constituents, tree_index: int, chain_id: int, start: int, end: int) -> None:
    """Append the node (`chain_id`, `start`, `end`) to the tree `tree_index` of `constituents`."""
    node_index = constituents.counts[tree_index]
    constituents.nodes[tree_index, node_index, 0] = chain_id
    constituents.nodes[tree_index, node_index, 1] = start
    constituents.nodes[tree_index, node_index, 2] = end
    constituents.counts[tree_index] += 1


class PackedStrings(NamedTuple):
    """Strings in a form that a kernel can read.

    Attributes:
        data: The concatenated UTF-8 bytes.
        offsets: String k is ``data[offsets[k]:offsets[k + 1]]``.
    """

    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> PackedStrings:
        """Encode and concatenate `strings`."""
        encoded = [string.encode() for string in strings]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)]))


class BracketStrings(NamedTuple):
    """The text that `write_trees` emits for each ID.

    Attributes:
        words: The escaped words.
        tags: The opening bracket of each tag, such as ``(NN``, and a space.
        chains: The opening brackets of each unary chain. The last chain is ``ROOT``.
        depths: The number of brackets that each chain opens.
    """

    words: PackedStrings
    tags: PackedStrings
    chains: PackedStrings
    depths: np.ndarray

    @classmethod
    def from_vocabularies(
        cls, words: Sequence[str], tags: Sequence[str], chains: Sequence[UnaryChain]
    ) -> BracketStrings:
        """Format the vocabularies `words`, `tags` and `chains`."""
        chains = [*chains, (ROOT,)]
        return cls(
            PackedStrings.from_strings(map(escape_brackets, words)),
            PackedStrings.from_strings(f"({tag} " for tag in tags),
            PackedStrings.from_strings("".join(f"({label} " for label in chain) for chain in chains),
            np.array([len(chain) for chain in chains]),
        )


@kernel
def write_trees(
    constituents: Constituents, word_ids: np.ndarray, tag_ids: np.ndarray, lengths: np.ndarray, strings: BracketStrings
) -> np.ndarray:
    """Format trees exactly as `str` formats a `Tree`.

    Args:
        constituents: The nodes of the trees.
        word_ids: [trees, max length], indices into ``strings.words``.
        tag_ids: [trees, max length], indices into ``strings.tags``.
        lengths: [trees], the number of words of each tree.
        strings: The text for each ID.

    Returns:
        The UTF-8 bytes of one line for each tree.
    """
    output = np.empty(_compute_output_size(constituents, word_ids, tag_ids, lengths, strings), np.uint8)
    # The nodes that start at one position form a linked list, from the outermost to the innermost.
    first_nodes = np.empty(word_ids.shape[1], np.int64)
    next_nodes = np.empty(constituents.nodes.shape[1], np.int64)
    close_counts = np.empty(word_ids.shape[1], np.int64)  # the number of closing brackets after each word
    size = 0
    for tree, length in enumerate(lengths):
        first_nodes[:] = _NO_NODE
        close_counts[:] = 1  # for the tag
        close_counts[length - 1] += 1  # for ROOT
        for node in range(constituents.counts[tree]):
            start = constituents.nodes[tree, node, 1]
            next_nodes[node] = first_nodes[start]
            first_nodes[start] = node
            close_counts[constituents.nodes[tree, node, 2] - 1] += strings.depths[constituents.nodes[tree, node, 0]]

        size = _append_string(output, size, strings.chains, len(strings.depths) - 1)
        for position in range(length):
            node = first_nodes[position]
            while node != _NO_NODE:
                size = _append_string(output, size, strings.chains, constituents.nodes[tree, node, 0])
                node = next_nodes[node]
            size = _append_string(output, size, strings.tags, tag_ids[tree, position])
            size = _append_string(output, size, strings.words, word_ids[tree, position])
            for _ in range(close_counts[position]):
                output[size] = _CLOSE
                size += 1
            output[size] = _SPACE if position + 1 < length else _NEWLINE
            size += 1
    return output


@kernel
def _compute_output_size(
    constituents: Constituents, word_ids: np.ndarray, tag_ids: np.ndarray, lengths: np.ndarray, strings: BracketStrings
) -> int:
    """Return the number of bytes that `write_trees` emits for the same arguments."""
    size = len(lengths) * (_get_size(strings.chains, len(strings.depths) - 1) + len(")"))
    for tree, length in enumerate(lengths):
        for chain_id in constituents.nodes[tree, : constituents.counts[tree], 0]:
            size += _get_size(strings.chains, chain_id) + strings.depths[chain_id]
        for i in range(length):
            size += _get_size(strings.tags, tag_ids[tree, i]) + _get_size(strings.words, word_ids[tree, i])
        size += length * len(") ")
    return size


@njit(inline="always")
def _get_size(strings: PackedStrings, index: int) -> int:
    return strings.offsets[index + 1] - strings.offsets[index]


@njit(inline="always")
def _append_string(output: np.ndarray, size: int, strings: PackedStrings, index: int) -> int:
    """Copy the string `index` of `strings` to ``output[size:]``, and return the new size."""
    for offset in range(strings.offsets[index], strings.offsets[index + 1]):
        output[size] = strings.data[offset]
        size += 1
    return size
