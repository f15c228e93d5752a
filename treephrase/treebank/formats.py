"""Reading and writing parallel treebanks, and reading files of trees.

A treebank is written as JSON Lines, with one tree pair per line. Each element of ``links`` is one aligned node pair:
the start and end of the source span, then those of the target span, with exclusive ends::

    {"version":1,"source":"(X a)","target":"(X b)","links":[[0,1,0,1]]}

The output of the Dublin subtree aligner can also be read.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.runtime.float_format import format_numbers
from moses_integration.runtime.io import StrPath, read_blocks, read_bytes, validate_parallel
from moses_integration.runtime.ragged import compute_offsets
from moses_integration.runtime.string_array import join_lines
from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import TreeBatch, build_tree_batch, read_tree_batch
from parser.trees.conll import is_conll, read_conll
from parser.trees.tree import Tree
from treephrase.defaults import SIDES, Side
from treephrase.errors import ValidationError
from treephrase.treebank.compatibility import extract_leaves, validate_leaves
lazy from treephrase.parsing.user_trees import iter_projected_trees

FORMAT_VERSION = 1


class _VersionedLine(msgspec.Struct, kw_only=True, gc=False):
    """The field that every version of the format has."""

    version: int = FORMAT_VERSION


class _TreebankLine(_VersionedLine, gc=False):
    """One line of a treebank file."""

    source: str
    target: str
    links: list[tuple[int, int, int, int]]


@dataclass(frozen=True)
class ParallelTreebank:
    """A treebank's sentences and subtree alignment, without its trees.

    Attributes:
        leaves: The leaves of the source and the target side.
        node_pairs: The spans of the aligned nodes.
    """

    leaves: tuple[Corpus, Corpus]
    node_pairs: PhraseInstances

    @classmethod
    def from_block(cls, block: TreebankBlock) -> ParallelTreebank:
        """Convert `block`. The sentence indexes of `node_pairs` stay relative to the whole file."""
        source_trees, target_trees = block.tree_batches
        return cls((extract_leaves(source_trees), extract_leaves(target_trees)), block.node_pairs)

    @classmethod
    def concatenate(cls, blocks: Sequence[ParallelTreebank]) -> ParallelTreebank:
        """Join `blocks`, the results of `from_block` for all blocks of one file, in order."""
        source, target = (Corpus.concatenate([block.leaves[side] for block in blocks]) for side in Side)
        return cls((source, target), PhraseInstances.concatenate([block.node_pairs for block in blocks]))

    def __len__(self) -> int:
        """Return the number of tree pairs."""
        return len(self.leaves[Side.SOURCE])


@dataclass(frozen=True)
class TreebankBlock:
    """Consecutive tree pairs of a treebank file.

    Attributes:
        first_index: The index of the first pair in the file, counted from 0.
        line_numbers: The line on which each pair begins, counted from 1.
        tree_batches: The source trees and the target trees.
        node_pairs: The spans of the aligned nodes, with sentence indexes relative to the whole file.
    """

    first_index: int
    line_numbers: np.ndarray
    tree_batches: list[TreeBatch]
    node_pairs: PhraseInstances


def format_treebank_lines(
    source_trees: Sequence[str], target_trees: Sequence[str], node_pairs: PhraseInstances
) -> Iterator[bytes]:
    """Serialise tree pairs as JSON Lines.

    Args:
        source_trees: The bracketed source trees.
        target_trees: The bracketed target trees.
        node_pairs: Their subtree alignment, sorted by sentence.

    Yields:
        One line for each tree pair, with its newline.
    """
    # All node pairs are formatted at once, as ``0,2,0,2],[0,1,1,2],[``, and each tree pair takes a slice of that.
    spans = format_numbers(node_pairs.spans)
    text = join_lines(spans, b"],").replace(b" ", b",").replace(b"\n", b"[")
    node_pair_offsets = compute_offsets(spans.lengths + len("],["))
    offsets = node_pair_offsets[compute_offsets(np.bincount(node_pairs.sentences, minlength=len(source_trees)))]
    for source, target, (start, end) in zip(source_trees, target_trees, pairwise(offsets.tolist()), strict=True):
        elements = b"[" + text[start : end - len(",[")] if end > start else b""
        trees = msgspec.json.encode(source), msgspec.json.encode(target)
        yield b'{"version":%d,"source":%b,"target":%b,"links":[%b]}\n' % (FORMAT_VERSION, *trees, elements)


def read_treebank(path: StrPath) -> ParallelTreebank:
    """Read the leaves and the subtree alignment of a whole treebank.

    Args:
        path: The treebank file.

    Raises:
        ValueError: The file is empty or malformed.
    """
    return ParallelTreebank.concatenate(list(map(ParallelTreebank.from_block, iter_treebank(path))))


def read_subtree_alignment(path: StrPath, corpora: Sequence[Corpus]) -> PhraseInstances:
    """Read the subtree alignment of a parallel corpus.

    Args:
        path: The treebank file.
        corpora: The source and the target side of the corpus.

    Returns:
        The spans of the aligned nodes.

    Raises:
        ValueError: The file is malformed, or its leaves are not the tokens of `corpora`.
    """
    node_pairs = []
    pair_count = 0
    for block in iter_treebank(path):
        pair_count = block.first_index + len(block.line_numbers)
        for trees, corpus in zip(block.tree_batches, corpora, strict=True):
            if pair_count <= len(corpus):
                validate_leaves(
                    extract_leaves(trees),
                    corpus[block.first_index : pair_count].prune_vocabulary(),
                    path,
                    block.line_numbers,
                )
        node_pairs.append(block.node_pairs)
    validate_parallel(("the corpus", len(corpora[Side.SOURCE])), (path, pair_count), unit="sentences")
    return PhraseInstances.concatenate(node_pairs)


def iter_source_trees(path: StrPath, corpus: Corpus | None = None) -> Iterator[TreeBatch]:
    """Read the source trees of a treebank in batches.

    Args:
        path: The treebank file.
        corpus: The sentences that the leaves must match, or None to skip that check.

    Returns:
        An iterator over the batches.

    Raises:
        ValueError: During iteration, if the file is malformed or does not match `corpus`.
    """
    batches = ((block.tree_batches[Side.SOURCE], block.line_numbers) for block in iter_treebank(path))
    return _iter_validated_batches(corpus, batches, path)


def iter_trees(path: StrPath, corpus: Corpus | None = None) -> Iterator[TreeBatch]:
    """Read a file of bracketed trees in batches of a few thousand.

    Args:
        path: The file of trees.
        corpus: The sentences that the leaves must match, or None to skip that check.

    Returns:
        An iterator over the batches.

    Raises:
        ValueError: During iteration, if a tree is malformed or the trees do not match `corpus`.
    """

    def iter_batches() -> Iterator[tuple[TreeBatch, np.ndarray]]:
        for first_line_number, text in _iter_tree_blocks(path):
            line_numbers = range(first_line_number, first_line_number + text.count(b"\n") + 1)
            trees = read_tree_batch(text, str(path), line_numbers)
            yield trees, trees.line_numbers + first_line_number - 1

    return _iter_validated_batches(corpus, iter_batches(), path)


def iter_corpus_trees(path: StrPath, corpus: Corpus) -> Iterator[TreeBatch]:
    """Read the trees of a corpus in batches, from a file of constituency or dependency trees.

    Args:
        path: A file of bracketed trees whose leaves are the tokens of `corpus`, or a CoNLL file in any tokenisation.
        corpus: The sentences that were parsed.

    Returns:
        An iterator over the batches.

    Raises:
        ValueError: The file is malformed or does not match `corpus`. For bracketed trees, iteration raises it.
    """
    _, first_block = next(read_blocks(path), (0, b""))
    if not is_conll(first_block):
        return iter_trees(path, corpus)
    sentences = list(read_conll(read_bytes(path), str(path)))
    return iter([build_tree_batch(iter_projected_trees(sentences, enumerate(corpus, 1), str(path)))])


def _iter_validated_batches(
    corpus: Corpus | None, batches: Iterable[tuple[TreeBatch, np.ndarray]], path: StrPath
) -> Iterator[TreeBatch]:
    """Yield the trees of each (trees, line numbers) in `batches`, after checking their leaves against `corpus`."""
    tree_count = 0
    for trees, line_numbers in batches:
        indexes = slice(tree_count, tree_count + len(trees))
        tree_count = indexes.stop
        if corpus is None:
            yield trees
        elif tree_count <= len(corpus):
            validate_leaves(extract_leaves(trees), corpus[indexes].prune_vocabulary(), path, line_numbers)
            yield trees
    if corpus is not None:
        validate_parallel(("the corpus", len(corpus)), (path, tree_count), unit="sentences")


def _iter_tree_blocks(path: StrPath) -> Iterator[tuple[int, bytes]]:
    """Yield (first line number, text) for blocks of complete trees. A file with indented trees is a single block."""
    blocks = deque(read_blocks(path))
    if any(block.startswith((b" ", b"\t")) or b"\n " in block or b"\n\t" in block for _, block in blocks):
        blocks = deque([(1, b"".join(block for _, block in blocks))])
    while blocks:
        yield blocks.popleft()


class _UnvalidatedBlock(NamedTuple):
    """Tree pairs as parsed from either format. `spans` is [node pairs, 4], with `node_pair_counts` rows for each."""

    line_numbers: list[int]
    tree_batches: list[TreeBatch]
    node_pair_counts: list[int]
    spans: np.ndarray


def iter_treebank(path: StrPath) -> Iterator[TreebankBlock]:
    """Read a treebank in blocks.

    Args:
        path: The treebank file, in JSON Lines or the Dublin aligner's format. The latter is a single block.

    Yields:
        The blocks in order.

    Raises:
        ValueError: The file is empty, malformed or of a newer version, a tree is too long, or a span is out of range.
    """
    first_index = 0
    for block in _iter_unvalidated_blocks(path):
        sentence_indexes = np.repeat(np.arange(len(block.line_numbers), dtype=np.int32), block.node_pair_counts)
        _validate_spans(block, sentence_indexes, path)
        node_pairs = PhraseInstances(sentence_indexes + first_index, block.spans.astype(np.int16)).sort_unique()
        yield TreebankBlock(first_index, np.array(block.line_numbers), block.tree_batches, node_pairs)
        first_index += len(block.line_numbers)
    if not first_index:
        raise ValidationError(f"{path} contains no tree pairs")


def _validate_spans(block: _UnvalidatedBlock, sentence_indexes: np.ndarray, path: StrPath) -> None:
    """Reject a tree that is too long, or a span outside its tree. `sentence_indexes` has each node pair's tree pair."""
    lengths = np.column_stack([trees.lengths for trees in block.tree_batches])  # [tree pairs, side]
    is_too_long = lengths > MAX_ALIGNED_TOKENS
    if is_too_long.any():
        line_number = block.line_numbers[is_too_long.any(axis=1).argmax()]
        raise ValidationError(f"{path}, line {line_number}: a tree has more than {MAX_ALIGNED_TOKENS:,} words")
    starts = block.spans[:, 0::2]  # [node pairs, side]
    ends = block.spans[:, 1::2]
    is_valid = (starts >= 0) & (starts < ends) & (ends <= lengths[sentence_indexes])
    if not is_valid.all():
        index = is_valid.all(axis=1).argmin()
        source_length, target_length = lengths[sentence_indexes[index]]
        raise ValidationError(
            f"{path}, line {block.line_numbers[sentence_indexes[index]]}: the node pair {block.spans[index].tolist()} "
            f"has an empty or out-of-range span for trees of {source_length} and {target_length} words"
        )


def _iter_unvalidated_blocks(path: StrPath) -> Iterator[_UnvalidatedBlock]:
    """Detect the format of `path`, and parse it."""
    blocks = read_blocks(path)
    for first_line_number, block in blocks:
        if first_line_number == 1 and block.lstrip().startswith(b"("):
            lines = b"".join([block, *(rest for _, rest in blocks)]).decode().split("\n")[:-1]
            yield _parse_dublin_format(lines, path)
        elif block.strip():
            yield _parse_json_lines(block, first_line_number, path)


def _parse_trees(trees: list[str], line_numbers: list[int], path: StrPath) -> TreeBatch:
    text = "\n".join([*(tree.replace("\n", " ") for tree in trees), ""])
    return read_tree_batch(text.encode(), str(path), line_numbers)


def _parse_json_lines(block: bytes, first_line_number: int, path: StrPath) -> _UnvalidatedBlock:
    line_numbers = []
    pairs = []
    for line_number, line in enumerate(block.split(b"\n"), first_line_number):
        if line.strip():
            line_numbers.append(line_number)
            pairs.append(_parse_json_line(line, f"{path}, line {line_number}"))
    tree_batches = [_parse_trees([getattr(pair, name) for pair in pairs], line_numbers, path) for name in SIDES]
    values = chain.from_iterable(chain.from_iterable(pair.links for pair in pairs))
    try:
        spans = np.fromiter(values, np.int64).reshape(-1, 4)
    except OverflowError:  # keep the value, so that `_validate_spans` reports it with its line number
        spans = np.array([node_pair for pair in pairs for node_pair in pair.links], object)
    return _UnvalidatedBlock(line_numbers, tree_batches, [len(pair.links) for pair in pairs], spans)


def _parse_json_line(line: bytes, location: str) -> _TreebankLine:
    try:
        if (version := msgspec.json.decode(line, type=_VersionedLine).version) <= FORMAT_VERSION:
            return msgspec.json.decode(line, type=_TreebankLine)
    except msgspec.DecodeError, RecursionError:
        raise ValidationError(
            f"{location}: expected a JSON object with the trees 'source' and 'target', "
            "and 'links' as lists of four integers"
        ) from None
    raise ValidationError(
        f"{location}: this treebank has a newer format, version {version}; upgrade treephrase to read it"
    )


def _parse_dublin_format(lines: list[str], path: StrPath) -> _UnvalidatedBlock:
    """Parse records of two trees whose labels end in ``-ID``, a line of aligned node IDs, and a blank line."""
    lines = [*lines, "", ""]  # pads a truncated last record to three lines
    starts = []  # the index of each record's first line
    index = 0
    while index < len(lines) - 2:
        if lines[index].strip():
            starts.append(index)
            index += 3
        else:
            index += 1
    tree_batches = [
        _parse_trees([lines[start + side] for start in starts], [start + side + 1 for start in starts], path)
        for side in Side
    ]
    node_pair_counts = []
    spans = []
    for start, source, target in zip(starts, *tree_batches, strict=True):
        node_ids = lines[start + 2].split()  # source and target IDs alternate
        spans_by_id = _index_spans_by_id(source), _index_spans_by_id(target)
        if len(node_ids) % 2 or not all(node_id in spans_by_id[i % 2] for i, node_id in enumerate(node_ids)):
            raise ValidationError(
                f"{path}, line {start + 3}: expected pairs of the node IDs in the two trees above, as the Dublin "
                "aligner writes them. To align plain trees, use align-trees"
            )
        node_pair_counts.append(len(node_ids) // 2)
        spans += [spans_by_id[i % 2][node_id] for i, node_id in enumerate(node_ids)]
    line_numbers = [start + 1 for start in starts]
    return _UnvalidatedBlock(line_numbers, tree_batches, node_pair_counts, np.array(spans, np.int64).reshape(-1, 4))


def _index_spans_by_id(tree: Tree) -> dict[str, tuple[int, int]]:
    """Return each node's span by the ID at the end of its label."""
    nodes = [*tree.spans, *((tag, position, position + 1) for position, tag in enumerate(tree.tags))]
    return {label.rpartition("-")[2]: (start, end) for label, start, end in nodes}
