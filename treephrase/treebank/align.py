"""The `align_trees` command: subtree alignment of a parsed corpus, which yields a parallel treebank."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from moses_integration.alignment.eflomal import AlignerModel, align_bidirectional
from moses_integration.alignment.heuristics import DEFAULT_HEURISTIC
from moses_integration.alignment.lexicon import Lexicon, LexiconTable, find_lexicon_files
from moses_integration.alignment.symmetrize import symmetrize
from moses_integration.alignment.word_alignment import MAX_ALIGNED_TOKENS, WordAlignment
from moses_integration.phrase_table.extraction import PhraseInstances
from moses_integration.runtime.executor import Workers
from moses_integration.runtime.io import StrPath, read_bytes, validate_parallel
from moses_integration.runtime.jit import make_slices
from moses_integration.runtime.validation import validate_choice
from moses_integration.text.corpus import Corpus
from parser.trees.bracket_reader import TreeBatch, read_tree_batch
from treephrase.defaults import SIDES, Side, SideName
from treephrase.errors import ValidationError
from treephrase.io.atomic import open_output, validate_outputs_are_not_inputs
from treephrase.progress import SILENT, Progress, resolve_thread_count
from treephrase.treebank.compatibility import extract_leaves, match_vocabulary, validate_vocabulary_match
from treephrase.treebank.formats import format_treebank_lines
from treephrase.treebank.subtree_aligner import align_subtrees, format_flat_tree, format_projected_trees, project_nodes

_PAIRS_PER_SHARD = 2_000


@dataclass(frozen=True)
class TreebankCounts:
    """The size of a parallel treebank.

    Attributes:
        pairs: The number of tree pairs.
        links: The number of aligned node pairs.
        word_links: The number of those that have one word on each side.
        failed_parses: The number of tree pairs that are unaligned because a tree is empty.
    """

    pairs: int
    links: int
    word_links: int
    failed_parses: int


class _TreeShard(NamedTuple):
    """The sentence pairs of one job. `tree_texts` has each side's trees, one per line, or None for an unparsed side."""

    indexes: slice
    tree_texts: list[str | None]


def write_treebank(
    output: StrPath,
    leaves: Sequence[Corpus],
    corpora: Sequence[Corpus],
    trees: Sequence[Iterable[str] | None],
    alignment_or_lexicon: WordAlignment | Lexicon,
    workers: Workers,
    progress: Progress,
) -> TreebankCounts:
    """Align the subtrees of a parsed corpus in shards, and write the treebank.

    Args:
        output: The treebank file to write.
        leaves: The tokens of each side, which become the leaves of an unparsed side and of a failed parse.
        corpora: The same tokens, normalised as for the lexicon.
        trees: The bracketed trees of each side, one line each, or None for an unparsed side.
        alignment_or_lexicon: The lexicon, or a word alignment from which to estimate it. An unparsed side requires a
            word alignment, through which the other side's nodes are projected.
        workers: The workers that align the shards.
        progress: The receiver of progress reports.

    Returns:
        The size of the treebank.
    """
    source, target = corpora
    with progress.task("align trees", len(source)) as advance, open_output(output) as stream:
        if isinstance(alignment_or_lexicon, WordAlignment) and None not in trees:
            alignment_or_lexicon = Lexicon.estimate(source, target, alignment_or_lexicon)
        alignment_or_table = (
            alignment_or_lexicon.build_table(source, target)
            if isinstance(alignment_or_lexicon, Lexicon)
            else alignment_or_lexicon
        )
        totals = np.zeros(4, np.int64)
        align_shard = partial(_align_shard, leaves, corpora, alignment_or_table)
        for result in workers.map(align_shard, _iter_shards(trees, len(source))):
            header, _, lines = result.partition(b"\n")
            counts = TreebankCounts(*json.loads(header))
            stream.write(lines)
            totals += astuple(counts)
            advance(counts.pairs)
    return TreebankCounts(*totals.tolist())


def _iter_shards(trees: Sequence[Iterable[str] | None], pair_count: int) -> Iterator[_TreeShard]:
    iterators = [None if lines is None else iter(lines) for lines in trees]
    for indexes in make_slices(pair_count, _PAIRS_PER_SHARD):
        texts = ["\n".join([*islice(lines, _PAIRS_PER_SHARD), ""]) if lines else None for lines in iterators]
        yield _TreeShard(indexes, texts)


def _align_shard(
    leaves: Sequence[Corpus],
    corpora: Sequence[Corpus],
    alignment_or_table: WordAlignment | LexiconTable,
    shard: _TreeShard,
) -> bytes:
    """Return a JSON line of `TreebankCounts`, then the shard's treebank lines. As bytes, they can be checkpointed."""
    tree_batches = [None if text is None else read_tree_batch(text.encode()) for text in shard.tree_texts]
    parsed_sides = [trees for trees in tree_batches if trees is not None]
    if isinstance(alignment_or_table, WordAlignment):
        parsed_side = Side.TARGET if tree_batches[Side.SOURCE] is None else Side.SOURCE
        node_pairs = project_nodes(parsed_sides[0], alignment_or_table[shard.indexes], side=parsed_side)
    else:
        node_pairs = align_subtrees([corpus[shard.indexes] for corpus in corpora], parsed_sides, alignment_or_table)
    source_trees, target_trees = (
        _format_trees(leaves[side][shard.indexes], tree_batches[side], node_pairs, side) for side in Side
    )
    has_failed = np.any([trees.lengths == 0 for trees in parsed_sides], axis=0)
    counts = TreebankCounts(
        len(has_failed), len(node_pairs), int(node_pairs.is_word_pair().sum()), int(has_failed.sum())
    )
    return b"".join(
        [json.dumps(astuple(counts)).encode(), b"\n", *format_treebank_lines(source_trees, target_trees, node_pairs)]
    )


def _format_trees(leaves: Corpus, trees: TreeBatch | None, node_pairs: PhraseInstances, side: Side) -> list[str]:
    """Return one side's bracketed trees: projected ones if it is unparsed, and a flat one for each failed parse."""
    if trees is None:
        return format_projected_trees(leaves, node_pairs, side)
    texts = list(trees.texts)
    for index in np.flatnonzero(trees.lengths == 0).tolist():
        texts[index] = format_flat_tree(leaves.get_sentence(index))
    return texts


def read_leaf_alignment(path: StrPath, leaves: Sequence[Corpus]) -> WordAlignment:
    """Read the word alignment of the leaves of tree pairs.

    Args:
        path: The word alignment file.
        leaves: The leaves of each side.

    Returns:
        The alignment. A pair with a failed parse has no leaves, so its line is skipped and it has no alignment points.

    Raises:
        ValidationError: The file is malformed, or does not match the number or the lengths of the sentences.
    """
    return WordAlignment.read(path, *(np.where(corpus.lengths, corpus.lengths, -1) for corpus in leaves))


def align_bidirectionally(
    corpora: Sequence[Corpus], seed: int, threads: int | None, progress: Progress, model: AlignerModel | None = None
) -> tuple[WordAlignment, WordAlignment]:
    """Align the words of a parallel corpus in both directions.

    Args:
        corpora: The source and the target side.
        seed: The seed of the sampler.
        threads: The number of threads; by default one for each core.
        progress: The receiver of progress reports.
        model: A saved aligner to apply instead of training one.

    Returns:
        The forward and the reverse word alignment.
    """
    with progress.task("align words", 100) as advance:
        return align_bidirectional(
            corpora[Side.SOURCE], corpora[Side.TARGET], seed, resolve_thread_count(threads), advance, model
        )


def align_trees(
    source_trees: StrPath,
    target_trees: StrPath,
    output: StrPath,
    *,
    links: StrPath | None = None,
    lex: StrPath | None = None,
    unparsed: SideName | None = None,
    seed: int = 1,
    threads: int | None = None,
    progress: Progress = SILENT,
) -> TreebankCounts:
    """Align the subtrees of tree pairs, and write a parallel treebank.

    Args:
        source_trees: The file of source trees.
        target_trees: The file of target trees.
        output: The treebank file to write.
        links: A word alignment of the leaves, from which the lexicons are estimated. Without it and `lex`, the words
            are aligned first.
        lex: The path prefix of the lexicons ``lex.f2e`` and ``lex.e2f``.
        unparsed: The side whose file is tokenised text. The other side's nodes are projected onto it through the
            word alignment.
        seed: The seed of the word aligner.
        threads: The number of threads; by default one for each core.
        progress: The receiver of progress reports.

    Returns:
        The numbers of tree pairs, aligned node pairs and failed parses.

    Raises:
        ValidationError: `lex` is combined with `links` or `unparsed`, or the files do not match.
    """
    if unparsed:
        validate_choice("unparsed", unparsed, SIDES)
    if lex and (links or unparsed):
        raise ValidationError("`lex` needs two parsed sides, and cannot be combined with `links` or `unparsed`")
    paths = source_trees, target_trees
    validate_outputs_are_not_inputs([*paths, links, *find_lexicon_files(lex)], [output])
    with progress.task("read trees"):
        tree_batches = [
            None if side_name == unparsed else read_tree_batch(read_bytes(path), str(path))
            for side_name, path in zip(SIDES, paths, strict=True)
        ]
        leaves = [
            Corpus.read(path) if batch is None else extract_leaves(batch)
            for batch, path in zip(tree_batches, paths, strict=True)
        ]
    validate_parallel(*zip(paths, map(len, leaves), strict=True), unit="sentences")
    for side_leaves, path in zip(leaves, paths, strict=True):
        side_leaves.validate_max_tokens(MAX_ALIGNED_TOKENS, path)
    alignment_or_lexicon: WordAlignment | Lexicon
    if lex:
        alignment_or_lexicon = Lexicon.read(lex)
        vocabularies = alignment_or_lexicon.count_entries_by_word()
        corpora = [
            match_vocabulary(side_leaves, vocabulary)
            for side_leaves, vocabulary in zip(leaves, vocabularies, strict=True)
        ]
        validate_vocabulary_match([corpus.count_words() for corpus in corpora], vocabularies, f"the lexicon {lex}")
    else:
        corpora = [side_leaves.map_words(str.lower) for side_leaves in leaves]
        alignment_or_lexicon = (
            read_leaf_alignment(links, leaves)
            if links
            else symmetrize(*align_bidirectionally(corpora, seed, threads, progress), DEFAULT_HEURISTIC)
        )
    trees = [None if batch is None else batch.texts for batch in tree_batches]
    workers = Workers(resolve_thread_count(threads))
    return write_treebank(output, leaves, corpora, trees, alignment_or_lexicon, workers, progress)
